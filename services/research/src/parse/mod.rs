//! Everything that reads a stranger's bytes. It runs in processes of its own, so a parser that hangs, panics, overflows
//! its stack or eats memory costs one document.

mod charset;
mod document;
mod html;
mod pdf;
mod pool;
mod protect;
mod render;
pub mod sketch;

use std::io::{Read, Write};

use prost::Message;
use texting_robots::Robot;
use toolyard_common::http::PRODUCT;
use toolyard_proto::millis;
use toolyard_proto::v1::{ParseReply, ParseRequest};

pub use self::document::{Format, MAX_TEXT_BYTES};
pub use self::pool::Parsers;
pub use self::render::one_line;
use crate::status::{self, Miss};
use crate::sys;

const MEMORY_BYTES: u64 = 512 << 20;

/// `toolyard parser`: answers requests until its parent hangs up. Each message follows its length, in four bytes.
pub fn run_parser(seconds: u32) -> anyhow::Result<()> {
    let mut channel = sys::channel_to_parent()?;
    sys::confine(MEMORY_BYTES)?;
    let mut length = [0; 4];
    while channel.read_exact(&mut length).is_ok() {
        let mut request = vec![0; u32::from_be_bytes(length) as usize];
        channel.read_exact(&mut request)?;
        let request = ParseRequest::decode(bytes::Bytes::from(request))?;
        let parse = || if request.is_robots { robots(&request) } else { document::parse(&request, seconds) };
        let reply = sys::within(seconds + 1, parse).unwrap_or_else(|Miss { status, error }| ParseReply {
            status,
            error,
            ..ParseReply::default()
        });
        channel.write_all(&framed(&reply))?;
    }
    Ok(())
}

fn framed(message: &impl Message) -> Vec<u8> {
    [&u32::try_from(message.encoded_len()).unwrap_or(u32::MAX).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

fn robots(request: &ParseRequest) -> Result<ParseReply, Miss> {
    let unreadable = |_| Miss::new(status::ROBOTS_UNAVAILABLE, "robots.txt cannot be understood");
    let robot = Robot::new(PRODUCT, &request.body).map_err(unreadable)?;
    if !robot.allowed(&request.url) {
        return Err(Miss::new(status::ROBOTS_DISALLOWED, "robots.txt forbids it"));
    }
    let delay = robot.delay.and_then(|seconds| std::time::Duration::try_from_secs_f32(seconds).ok());
    Ok(ParseReply { status: status::OK.to_owned(), crawl_delay_ms: delay.map_or(0, millis), ..ParseReply::default() })
}
