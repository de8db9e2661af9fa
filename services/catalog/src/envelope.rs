//! Results: how handlers build them, and the envelope that clients get.

use std::fmt::Write;

use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json};
use toolyard_proto::InvalidId;
use toolyard_proto::v1::{Ending, Fault, Keep, Outcome, OutputShape, ShapedOutput, ToolResult};

use crate::{Code, Ignored, JsonObject};

/// A result in the making.
#[derive(Debug, Default)]
pub struct Reply {
    pub ok: bool,
    pub summary: String,
    pub data: JsonObject,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub exit_code: Option<i32>,
    pub truncated: bool,
    /// A PNG or a JPEG, or empty.
    pub image: Bytes,
}

impl Reply {
    pub fn new(summary: impl Into<String>, data: JsonObject) -> Self {
        Self { ok: true, summary: summary.into(), data, ..Self::default() }
    }

    /// Adds a sentence to the summary.
    pub fn note(&mut self, sentence: &str) {
        self.summary.push(' ');
        self.summary.push_str(sentence);
    }

    pub fn note_ignored(&mut self, Ignored { names, meant }: Ignored) {
        if !names.is_empty() {
            self.note(&format!("Ignored, as not arguments of this tool: {}.", names.join(", ")));
            for (stray, meant) in meant {
                self.note(&format!("Use `{meant}` for `{stray}`."));
            }
            self.data.insert("ignored_arguments".to_owned(), names.into());
        }
    }

    /// Empty unless it failed.
    pub fn code(&self) -> &str {
        self.data.get("code").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn fail(&mut self, code: &str) {
        self.ok = false;
        self.data.shift_insert(0, "code".to_owned(), code.into());
    }
}

impl From<Reply> for ToolResult {
    fn from(reply: Reply) -> Self {
        let Reply { ok, summary, data, stdout, stderr, exit_code, truncated, image } = reply;
        let data = serde_json::to_vec(&data).unwrap_or_default().into();
        Self { ok, summary, data, stdout, stderr, exit_code, truncated, image }
    }
}

impl From<ToolResult> for Reply {
    fn from(result: ToolResult) -> Self {
        let ToolResult { ok, summary, data, stdout, stderr, exit_code, truncated, image } = result;
        let Ok(data) = serde_json::from_slice(if data.is_empty() { b"{}" } else { &data }) else {
            return Failure::new(
                Code::Internal,
                format!("The result's data cannot be read. Its summary was: {summary}"),
            )
            .into();
        };
        Self { ok, summary, data, stdout, stderr, exit_code, truncated, image }
    }
}

/// An error for a model to read: a stable code, and a message that says what to do next.
#[derive(Debug)]
pub struct Failure {
    /// Text, because a newer service may send a code that this one does not know.
    code: String,
    pub message: String,
    data: Box<JsonObject>,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code.name().to_owned(), message: message.into(), data: Box::default() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn cancelled_call() -> Self {
        Self::new(Code::Cancelled, "The call was cancelled.")
    }

    pub fn expired_call() -> Self {
        let message = "The call arrived after its deadline, so nothing was done. If this persists, check the clocks.";
        Self::new(Code::Unavailable, message)
    }

    pub fn unsupported_tool(name: &str) -> Self {
        Self::new(Code::Unsupported, format!("This part of the installation is too old for {name}. Upgrade it."))
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.data.insert(key.to_owned(), value.into());
        self
    }

    pub fn code(&self) -> &str {
        &self.code
    }

    pub fn is(&self, code: Code) -> bool {
        self.code == code.name()
    }

    /// This failure as the end of a command.
    pub fn outcome(self, ending: Ending) -> Outcome {
        Outcome { ending: ending.into(), error_code: self.code, error: self.message, ..Outcome::default() }
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let mut reply = Reply::new(format!("{}: {}", failure.code, failure.message), *failure.data);
        reply.fail(&failure.code);
        reply
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self { code: failure.code, message: failure.message }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { code: fault.code, message: fault.message, data: Box::default() }
    }
}

impl From<InvalidId> for Failure {
    fn from(error: InvalidId) -> Self {
        Self::invalid(format!("An id is {error}."))
    }
}

/// The two forms of a result. Some clients show a model only one, so each is complete.
pub struct Envelope {
    pub text: String,
    pub structured: Value,
    pub is_error: bool,
}

/// The most that models' providers take of one image, once it is base64.
pub const MAX_IMAGE_BYTES: usize = 3_750_000;

/// The media type of what begins like a PNG or a JPEG.
pub fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1A, b'\n', ..] => Some("image/png"),
        [0xFF, 0xD8, 0xFF, ..] => Some("image/jpeg"),
        _ => None,
    }
}

impl Reply {
    pub fn into_envelope(self, compact: bool) -> Envelope {
        let mut text = self.summary.clone();
        if !self.data.is_empty() {
            text.push_str("\n\n");
            text.push_str(&to_json(&self.data, compact));
        }
        for (label, stream) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if let Some(stream) = stream.as_ref().filter(|stream| !stream.is_empty()) {
                let _ = write!(text, "\n\n{label}:\n{stream}");
            }
        }
        Envelope { text, is_error: !self.ok, structured: self.into_members().into() }
    }

    pub fn into_members(self) -> JsonObject {
        let members = [
            ("ok", Some(self.ok.into())),
            ("summary", Some(self.summary.into())),
            ("data", Some(self.data.into())),
            ("stdout", self.stdout.map(Value::from)),
            ("stderr", self.stderr.map(Value::from)),
            ("exitCode", Some(self.exit_code.into())),
            ("truncated", Some(self.truncated.into())),
        ];
        members.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
    }
}

fn to_json(value: &impl Serialize, compact: bool) -> String {
    if compact { serde_json::to_string(value) } else { serde_json::to_string_pretty(value) }.unwrap_or_default()
}

/// A time as results give it: RFC 3339 in UTC, to the millisecond.
pub fn timestamp(time: impl Into<chrono::DateTime<chrono::Utc>>) -> String {
    time.into().to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}

/// `data.output`: how the streams were shaped.
pub fn output_report(shape: &OutputShape, stdout: &ShapedOutput, stderr: &ShapedOutput) -> Value {
    json!({
        "mode": match shape.keep() { Keep::Tail => "tail", Keep::Head => "head", Keep::BothEnds => "summary" },
        "max_chars": shape.max_chars,
        "max_lines": shape.max_lines,
        "stdout_original_chars": stdout.total_chars,
        "stderr_original_chars": stderr.total_chars,
        "stdout_capture_truncated": stdout.dropped_chars > 0,
        "stderr_capture_truncated": stderr.dropped_chars > 0,
        "untrusted": true,
    })
}
