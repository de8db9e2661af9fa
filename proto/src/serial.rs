//! Sessions on a virtio-serial port, which does not tell its guest where one connection ends and the next begins.
//!
//! The host begins a session with [`BEGIN`] and a nonce, and escapes that byte from then on. The guest answers with the
//! nonce, and the host skips all that comes before it.

/// As many processes can be linked to one VM: executors, and the operator's command.
pub const PORTS: usize = 4;

pub const NONCE_BYTES: usize = 32;
pub const BEGIN: u8 = 0xFF;
/// The byte after it, 0 or 1, is added to it.
const ESCAPE: u8 = 0xFE;

pub fn escape(data: &[u8], escaped: &mut Vec<u8>) {
    for run in data.split_inclusive(|byte| *byte >= ESCAPE) {
        match run {
            [plain @ .., last @ (ESCAPE | BEGIN)] => {
                escaped.extend_from_slice(plain);
                escaped.extend([ESCAPE, last - ESCAPE]);
            }
            plain => escaped.extend_from_slice(plain),
        }
    }
}

/// The guest's side.
#[derive(Default)]
pub struct Decoder {
    is_escaped: bool,
    /// While it is being read.
    nonce: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Decoded {
    /// A new session has begun, and `data` is of that one.
    pub nonce: Option<Vec<u8>>,
    pub data: Vec<u8>,
}

impl Decoder {
    pub fn decode(&mut self, bytes: &[u8]) -> Decoded {
        let mut decoded = Decoded { nonce: None, data: Vec::with_capacity(bytes.len()) };
        for &byte in bytes {
            if byte == BEGIN {
                (*self, decoded) = (Self { is_escaped: false, nonce: Some(Vec::new()) }, Decoded::default());
            } else if let Some(nonce) = &mut self.nonce {
                nonce.push(byte);
                decoded.nonce = self.nonce.take_if(|nonce| nonce.len() == NONCE_BYTES);
            } else if std::mem::take(&mut self.is_escaped) {
                decoded.data.push(ESCAPE | byte & 1);
            } else if byte == ESCAPE {
                self.is_escaped = true;
            } else {
                decoded.data.push(byte);
            }
        }
        decoded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_arrives_whole_wherever_the_last_one_was_cut() {
        let data: Vec<u8> = (0..=255).chain([0xFE, 0xFE, 0xFF, 0xFF, 0, 1, 0xFE]).collect();
        let session = |letter| {
            let mut bytes = [&[BEGIN][..], &[letter; NONCE_BYTES]].concat();
            escape(&data, &mut bytes);
            bytes
        };
        let (old, new) = (session(b'a'), session(b'b'));
        for (cut, piece) in (0..=old.len()).flat_map(|cut| [1, 7, 1000].map(|piece| (cut, piece))) {
            let (mut decoder, mut seen) = (Decoder::default(), Decoded::default());
            for bytes in [&old[..cut], &new].concat().chunks(piece) {
                match decoder.decode(bytes) {
                    begun @ Decoded { nonce: Some(_), .. } => seen = begun,
                    Decoded { data, .. } => seen.data.extend(data),
                }
            }
            assert_eq!((seen.nonce, &seen.data), (Some(vec![b'b'; NONCE_BYTES]), &data), "{cut}, {piece}");
        }
    }
}
