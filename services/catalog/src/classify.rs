//! Guesses how much of a worker a command needs, from the programs that it runs. Only words in command position
//! count, so `echo pytest` and `cat make.log` are light. This is scheduling, not a guard.

use toolyard_proto::v1::CommandSpec;
use toolyard_proto::v1::ResourceClass::{self, Heavy, IoHeavy, Light, Watch};

use crate::command::program_name;

/// How deep `bash -c` inside `bash -c` is followed.
const MAX_NESTING: usize = 3;

/// Words that put another command in command position.
const WRAPPERS: &[&str] = &[
    "!", "{", "builtin", "bunx", "command", "do", "elif", "else", "env", "exec", "if", "ionice", "nice", "nohup",
    "npx", "setsid", "stdbuf", "sudo", "then", "time", "timeout", "until", "uvx", "while", "xargs",
];

const ALWAYS_HEAVY: &[&str] = &[
    "bazel",
    "gmake",
    "gradle",
    "gradlew",
    "make",
    "mingw32-make",
    "msbuild",
    "mvn",
    "mvnw",
    "ninja",
    "playwright",
    "py.test",
    "pytest",
    "rustc",
    "selenium",
    "tsc",
    "vite",
    "webpack",
];

const ALWAYS_IO_HEAVY: &[&str] = &["7z", "7zz", "du", "robocopy", "rsync", "tar", "unzip", "xcopy", "zip"];

const SYSTEM_PACKAGERS: &[&str] = &["apk", "apt", "apt-get", "choco", "dnf", "scoop", "winget", "yum"];

pub(crate) fn classify(spec: &CommandSpec) -> ResourceClass {
    heaviest(programs(spec).iter().map(|words| classify_program(&words[0], &words[1..])))
}

/// Whether the command only looks and deletes.
pub(crate) fn is_cleanup(spec: &CommandSpec) -> bool {
    let cleans = |words: &Vec<String>| {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        match words.as_slice() {
            ["find", rest @ ..] => !rest.iter().any(|word| word.starts_with("-exec") || word.starts_with("-fprint")),
            ["rm" | "rmdir" | "unlink" | "cd" | "ls" | "du" | "df" | "sort" | "head" | "tail" | "pwd", ..]
            | ["git" | "cargo" | "go" | "make", "clean", ..]
            | ["npm" | "yarn" | "pip" | "pip3" | "uv", "cache", "clean" | "purge", ..]
            | ["docker" | "podman", _, "prune", ..] => true,
            _ => false,
        }
    };
    let writes_by_redirection =
        spec.shell_line.replace("2>&1", "").replace("> /dev/null", "").replace(">/dev/null", "").contains('>');
    let programs = programs(spec);
    !writes_by_redirection && !programs.is_empty() && programs.iter().all(cleans)
}

/// Each program that the command runs, by its bare name and with its arguments.
fn programs(spec: &CommandSpec) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    if spec.program.is_empty() {
        simple_commands(&spec.shell_line).into_iter().for_each(|words| unwrap(words, 0, &mut found));
    } else {
        unwrap(std::iter::once(&spec.program).chain(&spec.args).cloned().collect(), 0, &mut found);
    }
    found
}

fn unwrap(mut words: Vec<String>, nesting: usize, found: &mut Vec<Vec<String>>) {
    let is_prelude = |word: &str| {
        WRAPPERS.contains(&word)
            || word.contains('=')
            || word.starts_with('-')
            || word.trim_end_matches(['s', 'm', 'h']).parse::<f64>().is_ok()
    };
    words.drain(..words.iter().take_while(|word| is_prelude(word)).count());
    let Some(first) = words.first_mut() else { return };
    *first = program_name(first);
    let texts: Vec<_> = words.iter().map(String::as_str).collect();
    match texts.as_slice() {
        _ if nesting == MAX_NESTING => found.push(words),
        ["bash" | "sh" | "dash" | "zsh", flags, line, ..] if flags.starts_with('-') && flags.ends_with('c') => {
            simple_commands(line).into_iter().for_each(|words| unwrap(words, nesting + 1, found));
        }
        ["python" | "python3" | "py", "-m", "build", ..] => found.push(words),
        ["python" | "python3" | "py", "-m", ..] | ["uv" | "poetry", "run", ..] => {
            unwrap(words[2..].to_vec(), nesting + 1, found)
        }
        _ => found.push(words),
    }
}

/// Splits a shell line at its operators, outside quotes, comments and here-documents.
fn simple_commands(line: &str) -> Vec<Vec<String>> {
    let mut commands = vec![String::new()];
    let (mut quote, mut here_document) = (None, None::<String>);
    let mut lines = line.lines();
    while let Some(line) = lines.next() {
        let (mut escaped, mut previous) = (false, ' ');
        for (at, c) in line.char_indices() {
            let mut separates = false;
            match c {
                _ if std::mem::take(&mut escaped) => {}
                '\\' if quote != Some('\'') => escaped = true,
                _ if quote == Some(c) => quote = None,
                _ if quote.is_some() => {}
                '\'' | '"' => quote = Some(c),
                '#' if previous.is_whitespace() => break,
                '<' if previous != '<' && line[at..].starts_with("<<") && !line[at..].starts_with("<<<") => {
                    let marker = line[at + 2..].trim_start_matches(['-', ' ', '\'', '"', '\\']);
                    here_document = marker.split(|c: char| !c.is_alphanumeric() && c != '_').next().map(String::from);
                }
                '&' => separates = previous != '>',
                ';' | '|' | '(' | ')' | '`' => separates = true,
                _ => {}
            }
            match commands.last_mut() {
                Some(command) if !separates => command.push(c),
                _ => commands.push(String::new()),
            }
            previous = c;
        }
        match commands.last_mut() {
            Some(command) if escaped => _ = command.pop(),
            Some(command) if quote.is_some() => command.push('\n'),
            _ => commands.push(String::new()),
        }
        if let Some(marker) = here_document.take() {
            lines.find(|line| line.trim() == marker);
        }
    }
    commands.iter().filter_map(|command| shlex::split(command)).collect()
}

fn classify_program(program: &str, args: &[String]) -> ResourceClass {
    let has = |flags: &[&str]| args.iter().any(|arg| flags.contains(&arg.as_str()));
    let has_letter = |letters: &[char]| {
        args.iter().any(|arg| arg.starts_with('-') && !arg.starts_with("--") && arg.contains(letters))
    };
    if has(&["--version", "--help"]) {
        return Light;
    }
    // `git -C dir clone`: the value of an option is not a subcommand.
    let takes_value = |arg: &String| matches!(arg.as_str(), "-C" | "-c" | "--prefix" | "--cwd" | "--manifest-path");
    let after_option = std::iter::once(false).chain(args.iter().map(takes_value));
    let words: Vec<_> =
        args.iter().zip(after_option).filter(|(arg, value)| !value && !arg.starts_with(['-', '+'])).collect();
    let words: Vec<_> = words.into_iter().map(|(arg, _)| arg.as_str()).collect();
    match (program, words.as_slice()) {
        _ if ALWAYS_HEAVY.contains(&program) => Heavy,
        ("cargo", ["build" | "test" | "bench" | "clippy" | "check" | "install" | "nextest", ..])
        | ("go", ["build" | "test" | "install", ..])
        | ("zig" | "python" | "python3" | "py", ["build", ..])
        | ("docker" | "podman", ["build", ..] | ["buildx", "build", ..])
        | ("npm" | "pnpm" | "yarn" | "bun", ["build" | "test", ..] | ["run", "build" | "test", ..])
        | ("pip" | "pip3", ["wheel", ..])
        | ("dotnet", ["build" | "test" | "publish" | "pack", ..]) => Heavy,
        ("cmake", _) if has(&["--build"]) => Heavy,
        _ if ALWAYS_IO_HEAVY.contains(&program) => IoHeavy,
        ("git", ["clone" | "fetch" | "gc" | "repack", ..])
        | ("npm" | "pnpm" | "yarn" | "bun", ["ci" | "install" | "i" | "add", ..])
        | ("pip" | "pip3", ["install", ..])
        | ("uv", ["sync" | "add", ..] | ["pip", "install", ..]) => IoHeavy,
        (_, ["install" | "add" | "upgrade" | "update", ..]) if SYSTEM_PACKAGERS.contains(&program) => IoHeavy,
        ("pacman", _) if has_letter(&['S']) => IoHeavy,
        ("cp", _) if has_letter(&['r', 'R', 'a']) || has(&["--recursive", "--archive"]) => IoHeavy,
        ("rm", _) if has_letter(&['r', 'R']) || has(&["--recursive"]) => IoHeavy,
        ("sleep", _) | ("gh", ["run", "watch", ..]) => Watch,
        ("tail", _) if has_letter(&['f', 'F']) => Watch,
        // Searches (`rg`, `grep -r`, `find`) stay light, so that none waits behind a package install.
        _ => Light,
    }
}

fn heaviest(classes: impl Iterator<Item = ResourceClass>) -> ResourceClass {
    let rank = |class: &ResourceClass| [Light, Watch, IoHeavy, Heavy].iter().position(|ranked| ranked == class);
    classes.max_by_key(rank).unwrap_or(Light)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_in_command_position_count() {
        for (line, expected) in [
            ("echo pytest", Light),
            ("cat make.log | grep 'cargo build'", Light),
            ("git commit -m 'npm install; make it so'", Light),
            ("git commit -m \"first\nmake it so\"", Light),
            ("ls tests/pytest_helpers # then make", Light),
            ("cat > notes <<'END'\nmake\ndon't tar it\nEND\nls", Light),
            ("cat > notes <<END\nhello\nEND\nmake", Heavy),
            ("rg make", Light),
            ("rustc --version", Light),
            ("", Light),
            ("'unclosed", Light),
            ("make -j2 2>&1 | tail", Heavy),
            ("cd app && CI=1 timeout 5m npm run test", Heavy),
            ("cargo +stable \\\n  build --release", Heavy),
            ("./gradlew assemble", Heavy),
            ("python3 -m pytest -q", Heavy),
            ("python -m build", Heavy),
            ("bash -lc 'cd x; uv run pytest'", Heavy),
            ("npm ci && npm test", Heavy),
            ("sudo apt-get -y install jq", IoHeavy),
            ("git -C /src fetch origin", IoHeavy),
            ("python3 -m pip install x", IoHeavy),
            ("x=$(du -s .)", IoHeavy),
            ("rm -rf build", IoHeavy),
            ("rm -f order", Light),
            ("for i in 1 2; do sleep 5; done", Watch),
            ("gh run watch 12", Watch),
        ] {
            assert_eq!(
                classify(&CommandSpec { shell_line: line.to_owned(), ..CommandSpec::default() }),
                expected,
                "{line}"
            );
        }
    }

    #[test]
    fn cleaning_up_is_told_from_what_only_begins_like_it() {
        let cleans = |line: &str| is_cleanup(&CommandSpec { shell_line: line.to_owned(), ..CommandSpec::default() });
        for line in [
            "rm -rf build",
            "cd app && cargo clean 2>&1",
            "du -sh * 2>/dev/null | sort -h",
            "find . -name '*.o' -delete",
        ] {
            assert!(cleans(line), "{line}");
        }
        for line in ["rm -rf build && make", "ls -R / > list", "find . -exec cp {} {}.bak ';'", "git clone x", ""] {
            assert!(!cleans(line), "{line}");
        }
    }

    #[test]
    fn a_program_is_read_like_a_line() {
        let spec =
            CommandSpec { program: "bash".into(), args: vec!["-c".into(), "make".into()], ..CommandSpec::default() };
        assert_eq!(classify(&spec), Heavy);
    }
}
