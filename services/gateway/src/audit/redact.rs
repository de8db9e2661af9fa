//! Keeps file contents and secrets out of the audit trail. Secrets are found by their shape and by the name that they
//! are given, so one with neither stays.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;
use toolyard_catalog::{JsonObject, excerpt};

const HIDDEN: &str = "[redacted]";

/// Arguments that carry data, not instructions. Only their size is kept.
const CONTENTS: &[&str] = &["content", "content_base64", "input", "state", "edits"];

/// About how many characters of a call's arguments are kept.
const BUDGET: usize = 8000;

const SECRET_WORD: &str =
    "(?:token|secret|password|passwd|passphrase|pwd|credentials?|api[_-]?key|access[_-]?key|private[_-]?key)";

/// A quoted word, or a bare one.
const VALUE: &str = r#"(?:"[^"]*"?|'[^']*'?|[^\s"'&;|]+)"#;

/// Each pattern's group, if it has one, is kept, and the rest of its match is hidden.
static SECRETS: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n|[A-Za-z-]+: .*|[A-Za-z0-9+/=]{20,})*(?:[A-Za-z0-9+/=]*(?:\s|\\n)*-----END)?".to_owned(),
        r#"((?i-u:authorization|cookie|cf-access-jwt-assertion|x-api-key)["']?\s*:\s*["']?)(?:[^"'\n;|&]|;\s*[\w-]+=)+"#.to_owned(),
        r"((?-u:\b)(?i-u:bearer)\s+)[A-Za-z0-9._~+/=-]{8,}".to_owned(),
        format!(r#"((?:(?i-u:{SECRET_WORD}|_key|_pass|_pat)|(?:SECRET|PASSWORD|TOKEN)_[A-Z0-9_]+|secret_key_base)["']?\s*[=:]\s*){VALUE}"#),
        format!(r"((?:(?:^|\s)--?[A-Za-z0-9-]*(?i-u:{SECRET_WORD})|aws_secret_access_key|_authToken)[ \t]+){VALUE}"),
        r#"((?:\s-u|--user)[\s=]+["']?[^\s:"']+:)[^\s"']*[^\s"'0-9][^\s"']*"#.to_owned(),
        format!(r"((?:sshpass|docker login[^\n;|&]*?)\s+-p\s*|mysql[a-z]*\s[^\n;|&]*?-p){VALUE}"),
        r"(?-u:\b)(?:ty[a-z]?_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abeprs]-|npm_|pypi-|hf_|AIza)[A-Za-z0-9_-]{16,}".to_owned(),
        r"(?-u:\b)(?:AKIA|ASIA)[A-Z0-9]{16}".to_owned(),
        r"eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_.-]+".to_owned(),
    ];
    pattern(&patterns.join("|"))
});

static USER_INFO: LazyLock<Regex> = LazyLock::new(|| pattern(r"://[^\s/]+@"));
static SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?i-u:{SECRET_WORD}|authorization)$")));

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// The arguments as JSON of a bounded size, without contents. One that is not among `declared` may be contents under a
/// wrong name.
pub fn outline(arguments: &JsonObject, declared: Option<&JsonObject>) -> String {
    // What a call does comes first, so that other arguments cannot crowd it out.
    let mut members: Vec<_> = arguments.iter().collect();
    members.sort_by_key(|(name, _)| !["path", "program", "working_dir", "command", "args"].contains(&name.as_str()));
    let (mut kept, mut room) = (JsonObject::new(), BUDGET);
    for (name, value) in &members {
        if room == 0 {
            kept.insert("…".to_owned(), format!("{} more", members.len() - kept.len()).into());
            break;
        }
        room = room.saturating_sub(name.len().min(100) + 20);
        let is_content =
            CONTENTS.contains(&name.as_str()) || declared.is_some_and(|declared| !declared.contains_key(*name));
        let value = match value {
            Value::String(text) if is_content => format!("[{} bytes]", text.len()).into(),
            Value::Array(items) if is_content => format!("[{} items]", items.len()).into(),
            _ if is_content => "[data]".into(),
            // Models send lists inside strings.
            Value::String(text)
                if *name == "args"
                    && let Ok(list @ Value::Array(_)) = serde_json::from_str(text) =>
            {
                bounded(&list, &mut room)
            }
            value => bounded(value, &mut room),
        };
        kept.insert(excerpt(name, 100), value);
    }
    Value::Object(kept).to_string()
}

fn bounded(value: &Value, room: &mut usize) -> Value {
    *room = room.saturating_sub(8);
    match value {
        Value::String(text) => {
            let mut kept = excerpt(text, (*room * 3 / 4).max(100));
            *room = room.saturating_sub(kept.len());
            if kept != *text {
                kept.push_str(&format!(" [of {} bytes]", text.len()));
            }
            kept.into()
        }
        Value::Array(items) => {
            let mut kept: Vec<_> = items.iter().map_while(|item| (*room > 0).then(|| bounded(item, room))).collect();
            kept.extend((kept.len() < items.len()).then(|| format!("… {} more", items.len() - kept.len()).into()));
            kept.into()
        }
        Value::Object(_) => "[data]".into(),
        plain => plain.clone(),
    }
}

/// An [`outline`] without its secrets.
pub fn arguments(outline: &str) -> String {
    let mut value = serde_json::from_str(outline).unwrap_or_default();
    hide_secrets(&mut value);
    value.to_string()
}

fn hide_secrets(value: &mut Value) {
    match value {
        Value::String(string) => *string = text(string),
        Value::Array(items) => {
            let mut before = String::new();
            for item in items {
                let word = item.as_str().unwrap_or_default();
                // `-u` is also how git names an upstream, so only a user with a password is hidden after it.
                let is_login = matches!(before.as_str(), "-u" | "--user") && word.contains(':');
                let is_secret = is_login || (before.starts_with('-') && SECRET_NAME.is_match(&before));
                before = word.to_owned();
                if is_secret { *item = HIDDEN.into() } else { hide_secrets(item) }
            }
        }
        Value::Object(members) => {
            for (name, member) in members {
                if SECRET_NAME.is_match(name) { *member = HIDDEN.into() } else { hide_secrets(member) }
            }
        }
        _ => {}
    }
}

pub fn text(text: &str) -> String {
    let hide = |found: &Captures| {
        format!("{}{HIDDEN}", found.iter().skip(1).flatten().next().map_or("", |kept| kept.as_str()))
    };
    SECRETS.replace_all(&USER_INFO.replace_all(text, format!("://{HIDDEN}@")), hide).into_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use toolyard_catalog::object;

    use super::*;

    #[test]
    fn secrets_are_hidden_and_the_rest_of_a_command_stays() {
        let shaped = format!("ghp_{}", "a1".repeat(18));
        let cases = [
            ("GITHUB_TOKEN=abc123 gh pr list", "GITHUB_TOKEN=[redacted] gh pr list"),
            ("export DB_PASSWORD='two words'; make", "export DB_PASSWORD=[redacted]; make"),
            ("curl -H 'Authorization: Basic dTpw' x.test", "curl -H 'Authorization: [redacted]' x.test"),
            ("curl -u me:hunter2 x.test", "curl -u me:[redacted] x.test"),
            ("git clone https://me:p@ss@x.test/a.git", "git clone https://[redacted]@x.test/a.git"),
            ("deploy --api-key k1 --region eu", "deploy --api-key [redacted] --region eu"),
            ("curl 'x.test/?access_token=t0k&page=2'", "curl 'x.test/?access_token=[redacted]&page=2'"),
            (r#"echo '{"password": "p w"}'"#, r#"echo '{"password": [redacted]}'"#),
            ("mysql -h db -phunter2 shop", "mysql -h db -p[redacted] shop"),
            (
                &format!("echo '-----BEGIN RSA PRIVATE KEY-----\n{}\nAB==\n-----END' > k", "M".repeat(64)),
                "echo '[redacted]' > k",
            ),
            ("echo -----BEGIN PRIVATE KEY-----; rm x", "echo [redacted]; rm x"),
            ("echo cookie: x; touch y", "echo cookie: [redacted]; touch y"),
            ("curl -H 'Cookie: a=1; b=2' x.test", "curl -H 'Cookie: [redacted]' x.test"),
            ("SECRET_KEY_BASE=x rails s", "SECRET_KEY_BASE=[redacted] rails s"),
            ("aws configure set aws_secret_access_key x", "aws configure set aws_secret_access_key [redacted]"),
            (&format!("echo {shaped} | gh auth login"), "echo [redacted] | gh auth login"),
        ];
        for (given, expected) in cases {
            assert_eq!(text(given), expected);
        }
        for plain in
            ["git push -u origin main", "grep -rn token src", "docker run -u 1000:1000 -p 80:80 img", "mkdir -p task-1"]
        {
            assert_eq!(text(plain), plain);
        }
    }

    #[test]
    fn arguments_lose_their_contents_and_have_a_bound() {
        let kept = |given: JsonObject| serde_json::from_str::<Value>(&arguments(&outline(&given, None))).unwrap();
        assert_eq!(
            kept(object! { "path": "a", "edits": [{ "old_text": "xy", "new_text": "" }], "api_key": 5 }),
            json!({ "path": "a", "edits": "[1 items]", "api_key": HIDDEN })
        );
        assert_eq!(
            kept(object! { "args": ["--token", "t", "-u", "origin", "-u", "me:pw"] }),
            json!({ "args": ["--token", HIDDEN, "-u", "origin", "-u", HIDDEN] })
        );
        assert_eq!(kept(object! { "args": r#"["--password", "p"]"# }), json!({ "args": ["--password", HIDDEN] }));
        let misnamed = outline(&object! { "path": "a", "contents": "text" }, Some(&object! { "path": {} }));
        assert_eq!(misnamed, r#"{"path":"a","contents":"[4 bytes]"}"#);
        let mut padded: JsonObject = (0..5000).map(|number| (format!("a{number}"), "é".repeat(500).into())).collect();
        padded.extend(object! { "command": "rm -r build", "args": vec![1; 100_000] });
        assert!(outline(&padded, None).len() < 3 * BUDGET);
        assert_eq!(kept(padded)["command"], "rm -r build");
    }
}
