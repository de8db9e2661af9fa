//! `execute_sandboxed_code` with real toolchains.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;
use toolyard_e2e::{Engine, Server, WORKSPACE_IMAGE, eventually, until};

use crate::assert_has;
use crate::sandbox::{archive, files_of, with_python};

/// One program, which does what its input says: `hello` and a name, `spin`, `hog`, `fork`, `flood` or `large`.
struct Language {
    name: &'static str,
    program: &'static str,
    broken: &'static str,
    complaint: &'static str,
}

const PYTHON: Language = Language {
    name: "python",
    program: r#"
import os, subprocess, sys
mode = input()
print("began")
if mode == "hello": open("out.txt", "w").write(open("in.txt").read() + input()); print("oops", file=sys.stderr); sys.exit(3)
while mode == "spin": pass
if mode == "hog": x = b"x" * (2 << 30)
if mode == "fork":
    try:
        for _ in range(1000): subprocess.Popen(["sleep", "60"])
    except OSError: print("refused")
if mode == "flood":
    for _ in range(200): sys.stdout.write("q" * 1000000)
if mode == "large": open("big", "wb").write(os.urandom(2 << 20))
print("end")"#,
    broken: "x = 1\ndef f(:",
    complaint: "main.py\", line 2",
};

const NODE: Language = Language {
    name: "nodejs",
    program: r#"
const fs = require("fs"), say = text => new Promise(done => process.stdout.write(text, done));
const [mode, name] = fs.readFileSync(0, "utf8").split("\n");
setTimeout(async () => {
  await say("began\n");
  if (mode == "hello") { fs.writeFileSync("out.txt", fs.readFileSync("in.txt") + name); console.error("oops"); process.exit(3); }
  while (mode == "spin");
  for (const kept = []; mode == "hog"; ) kept.push(Buffer.alloc(1 << 26, 1));
  for (let i = 0; mode == "fork" && i < 1000; i++) {
    const child = require("child_process").spawn("sleep", ["60"], { stdio: "ignore" }).on("error", () => {});
    child.unref();
    if (!child.pid) { await say("refused\n"); break; }
  }
  for (let i = 0; mode == "flood" && i < 200; i++) await say("q".repeat(1000000));
  if (mode == "large") fs.writeFileSync("big", require("crypto").randomBytes(2 << 20));
  await say("end\n");
}, 20) // no final newline"#,
    broken: "let x = 1\nlet = = 2",
    complaint: "index.js:2",
};

const GO: Language = Language {
    name: "go",
    program: r#"package main
import ("bytes"; "fmt"; "math/rand"; "os"; "syscall")
func main() {
	var mode, name string
	fmt.Scan(&mode, &name)
	fmt.Println("began")
	switch mode {
	case "hello": in, _ := os.ReadFile("in.txt"); os.WriteFile("out.txt", append(in, name...), 0644); fmt.Fprintln(os.Stderr, "oops"); os.Exit(3)
	case "spin": for {}
	case "hog": var kept [][]byte; for { kept = append(kept, bytes.Repeat([]byte("x"), 1<<26)) }
	case "fork": for i := 0; i < 1000; i++ {
		if _, err := syscall.ForkExec("/bin/sleep", []string{"sleep", "60"}, nil); err != nil { fmt.Println("refused"); break } }
	case "flood": for i := 0; i < 200; i++ { os.Stdout.Write(bytes.Repeat([]byte("q"), 1000000)) }
	case "large": big := make([]byte, 2<<20); rand.Read(big); os.WriteFile("big", big, 0644)
	}
	fmt.Println("end")
}"#,
    broken: "package main\nfunc main() { missing() }",
    complaint: "main.go:2:15: undefined: missing",
};

const CPP: Language = Language {
    name: "cpp",
    program: r#"
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>
char mode[20], name[20], text[1000000];
bool is(const char* wanted) { return !strcmp(mode, wanted); }
int main() {
    setbuf(stdout, nullptr);
    if (scanf("%s %s", mode, name) > 0) puts("began");
    if (is("hello") && fgets(text, 99, fopen("in.txt", "r"))) { fprintf(fopen("out.txt", "w"), "%s%s", text, name); fputs("oops\n", stderr); return 3; }
    for (volatile bool spin = is("spin"); spin;) {}
    while (is("hog")) { volatile char* kept = (char*)malloc(1 << 26); for (int i = 0; i < 1 << 26; i += 4096) kept[i] = 1; }
    for (int i = 0; is("fork") && i < 1000; i++) { int pid = fork(); if (!pid) { sleep(60); _exit(0); } if (pid < 0) { puts("refused"); break; } }
    for (int i = 0; is("flood") && i < 200; i++) fwrite(memset(text, 'q', sizeof text), 1, sizeof text, stdout);
    if (is("large")) { FILE* big = fopen("big", "w"); for (int i = 0; i < 2 << 20; i++) fputc(rand(), big); }
    puts("end");
}"#,
    broken: "\nint main() { missing(); }",
    complaint: "main.cpp:2:14: error",
};

async fn every_ending(Language { name, program, broken, complaint }: Language) {
    let toml = format!("[code]\nmax_artifacts = '1mb'\n[languages.{name}]\nimage = 'toolyard-test/toolbox'\nwarm = 0");
    let server = Server::configured(&toml, &[("TOOLYARD_DETACH_SECONDS", "0")]).await;
    // Go's first run waits for its library to be compiled.
    let client = server.client.patient();
    let input = BASE64_STANDARD.encode(archive(&[("in.txt", tar::EntryType::Regular, 0o600, "hello, ")]));
    let run = async |stdin: &str| {
        let arguments = json!({ "language": name, "code": program, "stdin": stdin, "workdir_tar": input });
        let answer = client.call("execute_sandboxed_code", arguments).await;
        assert!(!answer.is_error, "{}", answer.summary());
        answer
    };

    let hello = run("hello\nworld\n").await;
    assert_has!(hello, { "success": true, "exit_code": 3, "stdout": "began\n", "stderr": "oops\n", "timed_out": false, "oom_killed": false });
    let files = files_of(&hello);
    assert_eq!((files.len(), files["out.txt"].2.as_str()), (2, "hello, world"), "{files:?}");
    assert!(hello.get("error").is_none());

    let uncompiled = client.run_code(name, broken).await.succeeded();
    assert!(
        uncompiled["exit_code"] == 1 && uncompiled.stderr().contains(complaint) && files_of(&uncompiled).is_empty(),
        "{}",
        uncompiled.text
    );

    let spin = run("spin\n").await;
    assert_has!(spin, { "success": true, "timed_out": true, "exit_code": 1, "stdout": "began\n", "stderr": "\nExecution timed out" });
    assert_has!(run("hog\n").await, { "success": true, "oom_killed": true, "exit_code": 137, "stdout": "began\n", "timed_out": false });
    assert_has!(run("fork\n").await, { "success": true, "exit_code": 0, "stdout": "began\nrefused\nend\n" });

    let flood = run("flood\n").await;
    assert_has!(flood, { "success": true, "exit_code": 0, "truncated": true });
    assert!(
        flood.stdout().len() <= 1 << 20
            && flood.stdout().starts_with("began\nqq")
            && flood.stdout().ends_with("qqend\n")
    );
    assert!(flood.summary().contains("of 200000010 characters of stdout are left out"), "{}", flood.summary());

    let large = run("large\n").await.failed("LIMIT_EXCEEDED", &[]);
    assert_has!(large, { "success": false, "exit_code": 0, "stdout": "began\nend\n" });
    let error = large["error"].as_str().unwrap();
    assert!(
        error.starts_with("execution failed: artifacts size exceeds limit: ")
            && error.ends_with(" bytes > 1048576 bytes")
    );
    assert!(large.get("artifacts_tar").is_none());
    until("every sandbox to be gone", async || Engine::get().containers(&server.folder.join("data")).is_empty()).await;
}

#[tokio::test]
async fn python() {
    every_ending(PYTHON).await;
}

#[tokio::test]
async fn nodejs() {
    every_ending(NODE).await;
}

#[tokio::test]
async fn go() {
    every_ending(GO).await;
}

#[tokio::test]
async fn cpp() {
    every_ending(CPP).await;
}

#[tokio::test]
async fn each_run_has_a_confined_sandbox_that_nobody_has_used() {
    let server = with_python("").await;
    let client = &server.client;
    client.sh("echo mine > f").await;
    let leave = "import os, subprocess\nfor folder in ['.', '/tmp', '/dev/shm']: open(folder + '/left', 'w')\n\
                 subprocess.Popen(['setsid', 'sleep', '600'], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)";
    let look = "import os\nos.system(\"\"\"find / -name left -o -name f -path '/w*' 2>/dev/null; pgrep sleep; id -u; touch /var/tmp/x 2>&1\n\
                grep -E '^Cap(Prm|Bnd)' /proc/self/status | cut -f2; ls /sys/class/net | grep -E '^(lo|eth)'; env | grep -ci -E 'toolyard_|docker|nats' \"\"\")";
    for code in [leave, look] {
        until("a warm sandbox", async || client.state().await["warmSandboxes"]["python"] == 1).await;
        let answer = client.run_code("Python3", code).await.succeeded();
        assert_has!(answer.data(), { "warm": true, "language": "python" });
        let none = "0000000000000000";
        let seen = format!("65534\ntouch: cannot touch '/var/tmp/x': Read-only file system\n{none}\n{none}\nlo\n0\n");
        assert_eq!(answer.stdout(), if code == look { &seen } else { "" });
    }
    let full = client.run_code("python", "open('big', 'wb').write(bytes(200 << 20))").await;
    assert!(full.stderr().contains("No space left"), "{}", full.stderr());
    let offline = client.run_code("python", "import urllib.request as r; r.urlopen('http://other.1.test/')").await;
    assert!(
        offline.stderr().contains("has no network") && offline.summary().contains("other.1.test"),
        "{}",
        offline.text
    );
    assert!(!server.process.log().contains("urllib"));
}

#[tokio::test]
async fn a_language_is_only_configuration() {
    let toml = format!(
        "[languages.cpp]\nenabled = false
         [languages.perl]\nimage = '{WORKSPACE_IMAGE}'\nfile = 'src/main.pl'\nbuild = 'perl -c src/main.pl 2> built'\nrun = 'perl src/main.pl'
         prefix_code = 'print \"before \"; # no newline'\npostfix_code = 'print \" after\";'\nenv.WHO = 'a $b'
         exclude = ['/src/', 'cmake-build*/', '*.o', '/lib/']"
    );
    let server = Server::configured(&toml, &[]).await;
    let code =
        "print $ENV{WHO}; `mkdir -p cmake-build-x lib a/lib; touch cmake-build-x/f a/b.o lib/f a/lib/f`; # nor here";
    let answer = server.client.run_code("perl", code).await.succeeded();
    assert_eq!(answer.stdout(), "before a $b after");
    assert_eq!(Vec::from_iter(files_of(&answer).into_keys()), ["a/", "a/lib/", "a/lib/f", "built"]);
    assert_has!(answer.data(), { "not_in_artifacts": ["a/b.o", "cmake-build-x", "lib", "src"] });

    let unknown = server.client.run_code("cpp", "").await.failed("UNKNOWN_LANGUAGE", &["go, nodejs, perl, python"]);
    assert!(
        unknown["error"].as_str().unwrap().starts_with("invalid language: cpp")
            && unknown["exit_code"] == 0
            && !unknown.is_error
    );
    let long = server.client.run_code("perl", &"#".repeat(1_000_001)).await;
    assert!(long.is_error && long["success"] == false && long.summary().contains("1000000"), "{}", long.summary());
}

#[tokio::test]
async fn a_run_may_last_longer_than_a_runner_stays_without_a_request() {
    let toml = "[code]\ntimeout = '2m'\n[languages.python]\nimage = 'toolyard-test/toolbox'\nwarm = 0";
    let server = Server::configured(toml, &[("TOOLYARD_DETACH_SECONDS", "0")]).await;
    let code = "import time; time.sleep(70); open('out', 'w').write('kept'); print('done')";
    let answer = server.client.patient().run_code("python", code).await.succeeded();
    assert_eq!((answer.stdout(), files_of(&answer)["out"].2.as_str()), ("done\n", "kept"));
}

#[tokio::test]
async fn a_call_that_is_dropped_takes_its_sandbox_with_it() {
    let server = with_python("[code]\ntimeout = '40s'").await;
    let (engine, data) = (Engine::get(), server.folder.join("data"));
    let running = eventually("the program", async || {
        let runs_it =
            |name: &String| String::from_utf8_lossy(&engine.attempt(&["top", name]).stdout).contains("main.py");
        engine.containers(&data).into_iter().find(runs_it).ok_or(())
    });
    let name = tokio::select! {
        answer = server.client.run_code("python", "import time; time.sleep(600)") => panic!("{}", answer.text),
        name = running => name,
    };
    let dropped = std::time::Instant::now();
    until("the sandbox to go", async || !engine.containers(&data).contains(&name)).await;
    assert!(dropped.elapsed().as_secs() < 30, "it was left to its time limit");
}
