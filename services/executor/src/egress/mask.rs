//! Takes a secret back out of an answer that repeats it, as some error messages do. Its length stays the same.

use bytes::Bytes;

pub struct Mask {
    secrets: Vec<String>,
    held: Vec<u8>,
}

impl Mask {
    pub fn new(mut secrets: Vec<String>) -> Self {
        secrets.retain(|secret| !secret.is_empty());
        secrets.dedup();
        Self { secrets, held: Vec::new() }
    }

    pub fn apply(&self, bytes: &mut [u8]) {
        for secret in &self.secrets {
            let found: Vec<_> = memchr::memmem::find_iter(bytes, secret).collect();
            found.into_iter().for_each(|start| bytes[start..start + secret.len()].fill(b'*'));
        }
    }

    /// Holds back an end that the next piece could make a secret of. What is held depends only on the kind of its
    /// characters: were it on a match, the delay would spell the secret out.
    pub fn push(&mut self, piece: &[u8]) -> Bytes {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(piece);
        self.apply(&mut bytes);
        let longest = self.secrets.iter().map(String::len).max().unwrap_or_default();
        let doubtful = bytes.iter().rev().take(longest).take_while(|byte| byte.is_ascii_graphic()).count();
        self.held = bytes.split_off(bytes.len() - doubtful);
        bytes.into()
    }

    pub fn finish(self) -> Bytes {
        self.held.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_pieces_break_and_a_finished_line_is_not_held() {
        let text = b"bad token s3cr3t-value, s3cr3t-values3cr3t-value s3cr3t";
        for size in 1..text.len() {
            let mut mask = Mask::new(vec!["s3cr3t-value".to_owned()]);
            let mut out: Vec<u8> = text.chunks(size).flat_map(|piece| mask.push(piece)).collect();
            out.extend(mask.finish());
            assert_eq!(out, b"bad token ************, ************************ s3cr3t");
        }
        assert_eq!(Mask::new(vec!["s3cr3t".to_owned()]).push(b"data: s3\n\n"), &b"data: s3\n\n"[..]);
    }
}
