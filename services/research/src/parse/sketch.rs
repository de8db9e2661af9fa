//! Near-duplicates, by MinHash: texts that share most of their runs of words share most of those runs' lowest hashes.

use std::hash::Hasher;

use fnv::FnvHasher;

use crate::rank::words;

const RUN_OF_WORDS: usize = 4;
const SIZE: usize = 128;
const NEARLY_THE_SAME: f64 = 0.85;

/// Sketches are stored, so the hash must not change.
pub fn of(text: &str) -> Vec<u32> {
    let words: Vec<_> = words(text).map(|(_, word)| word.to_lowercase()).collect();
    let hash = |run: &[String]| {
        let mut hasher = FnvHasher::default();
        run.iter().for_each(|word| [word.as_bytes(), b" "].into_iter().for_each(|bytes| hasher.write(bytes)));
        // FNV's last bytes reach its high bits only through a multiplication.
        (hasher.finish().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
    };
    let mut hashes: Vec<_> = words.windows(RUN_OF_WORDS).map(hash).collect();
    hashes.sort_unstable();
    hashes.dedup();
    hashes.truncate(SIZE);
    hashes
}

pub fn are_near(one: &[u32], other: &[u32]) -> bool {
    let mut both = [one, other].concat();
    both.sort_unstable();
    both.dedup();
    both.truncate(SIZE);
    let shared = both.iter().filter(|hash| one.binary_search(hash).is_ok() && other.binary_search(hash).is_ok());
    !both.is_empty() && shared.count() as f64 >= NEARLY_THE_SAME * both.len() as f64
}
