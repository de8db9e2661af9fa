//! Bounds the JSON that a sandbox sends, before a service parses it.

/// The longest listing and the longest conversation have fewer.
pub const MAX_JSON_VALUES: usize = 500_000;

/// About how many values some JSON has. Each costs its reader tens of bytes, however short it is.
pub fn count_values(json: &[u8]) -> usize {
    let (mut count, mut rest) = (0, json);
    loop {
        let outside = memchr::memchr(b'"', rest).unwrap_or(rest.len());
        count += rest[..outside].iter().filter(|byte| b",[{".contains(byte)).count();
        rest = rest.get(outside + 1..).unwrap_or_default();
        loop {
            let Some(end) = memchr::memchr2(b'"', b'\\', rest) else { return count };
            let is_escape = rest[end] == b'\\';
            rest = rest.get(end + 1 + usize::from(is_escape)..).unwrap_or_default();
            if !is_escape {
                break;
            }
        }
    }
}
