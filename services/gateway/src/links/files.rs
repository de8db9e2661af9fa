//! Downloads and uploads, a piece at a time.

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt};
use http::{HeaderMap, Method, StatusCode, header};
use maud::html;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use toolyard_catalog::{Code, Failure};
use toolyard_common::transfer::Output;
use toolyard_proto::v1::transfer::Kind;
use toolyard_proto::v1::{Download, Upload};

use super::{Visit, no_such_link};
use crate::oauth::pages;
use crate::store::Link;

/// An upload that sends nothing for this long is given up.
const SILENCE_LIMIT: std::time::Duration = std::time::Duration::from_mins(2);

pub const IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub fn file_name(link: &Link) -> &str {
    link.target.rsplit('/').next().unwrap_or_default()
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Of ranges it serves only the kind that resumes a download. For another, it sends the whole file.
pub async fn download(visit: Visit, request: Request) -> Result<Response, Failure> {
    let headers = request.into_parts().0.headers;
    let from =
        text(&headers, header::RANGE).and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok());
    let version = text(&headers, header::IF_RANGE).unwrap_or_default().trim_matches('"').to_owned();
    let wanted = Download { path: visit.link.target.clone(), offset: from.unwrap_or(0), version };
    let (input, output) = visit.open(Kind::Download(wanted)).await?;
    visit.record("link download");
    let (size, offset) = (output.report.bytes, output.report.offset.min(output.report.bytes));
    if from.is_some() && offset == size && size > 0 {
        return Ok(
            (StatusCode::RANGE_NOT_SATISFIABLE, [(header::CONTENT_RANGE, format!("bytes */{size}"))]).into_response()
        );
    }
    let range = (offset > 0).then(|| [(header::CONTENT_RANGE, format!("bytes {offset}-{}/{size}", size - 1))]);
    let varying = [
        (header::CONTENT_LENGTH, (size - offset).to_string()),
        (header::ETAG, format!("\"{}\"", utf8_percent_encode(&output.report.version, IN_A_NAME))),
        (
            header::CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(file_name(&visit.link), IN_A_NAME)),
        ),
    ];
    let never_run = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
        (header::ACCEPT_RANGES, "bytes"),
    ];
    let next = async |mut output: Output| {
        output.next().await.map(|data| Some((data?, output))).map_err(|failure| failure.message)
    };
    let ended = async move {
        let _kept_open = input;
        visit.ended().await;
    };
    // A body that stops short of its length breaks the connection, which is how a client knows.
    let body = Body::from_stream(futures::stream::try_unfold(output, next).take_until(ended));
    let status = if offset > 0 { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    Ok((status, range, varying, never_run, body).into_response())
}

pub fn upload_page(visit: &Visit) -> Response {
    let content = html! {
        h1 { "Send a file" }
        p { "It will be stored in the workspace as " bdi { (file_name(&visit.link)) } ", in place of any file of that name." }
        form {
            input type="file" name="file" aria-label="The file" required;
            button.primary { "Send" }
        }
        p #status role="status" {}
    };
    pages::page_with_script("Send a file", &content, include_str!("upload.js"))
}

pub async fn upload(visit: Visit, request: Request) -> Result<Response, Failure> {
    let ((parts, body), max_bytes) = (request.into_parts(), visit.service.settings.max_upload);
    if text(&parts.headers, header::CONTENT_TYPE).is_some_and(|kind| kind.starts_with("multipart/form-data")) {
        return Err(Failure::invalid(
            "Send the file itself as the body, as `curl -T FILE URL` does, and not in a form.",
        ));
    }
    if parts.headers.contains_key(header::CONTENT_RANGE) {
        return Err(Failure::invalid("An upload cannot be resumed. Send the whole file."));
    }
    if parts.method == Method::POST && body.is_end_stream() {
        return Err(Failure::invalid("The request has no file. Send one with `curl -T FILE URL`."));
    }
    let expected_bytes =
        text(&parts.headers, header::CONTENT_LENGTH).and_then(|length| length.parse().ok()).unwrap_or(0);
    if expected_bytes > max_bytes {
        return Err(Failure::new(
            Code::LimitExceeded,
            format!("The file is over the limit of {max_bytes} bytes (TOOLYARD_MAX_UPLOAD)."),
        ));
    }
    let (input, output) =
        visit.open(Kind::Upload(Upload { path: visit.link.target.clone(), max_bytes, expected_bytes })).await?;
    let feed = async {
        let mut body = body.into_data_stream();
        let cut = || Failure::invalid("The upload stopped before its end, and nothing was stored.");
        while let Some(data) =
            tokio::time::timeout(SILENCE_LIMIT, body.try_next()).await.map_err(|_| cut())?.map_err(|_| cut())?
        {
            input.send(data).await;
        }
        input.finish().await;
        Ok(())
    };
    let report = tokio::select! {
        report = output.result_of(feed) => report?,
        () = visit.ended() => return Err(no_such_link()),
    };
    visit.record("link upload");
    let _ = visit.service.store.delete_links(visit.link.owner, Some(&visit.link.id)).await;
    Ok((StatusCode::CREATED, Json(json!({ "bytes": report.bytes, "sha256": report.sha256 }))).into_response())
}
