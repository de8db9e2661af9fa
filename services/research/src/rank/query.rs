//! A query's terms, and where a text has them. Words match by their English stems.

use std::collections::{HashMap, HashSet};

use rust_stemmers::{Algorithm, Stemmer};

const MAX_TERMS: usize = 128;

const STOP_WORDS: &str = "a about an and any are as at be been but by can could did do does for from had has have how i if \
    in into is it its many me much my of on or our s should so than that the their them then there these they this those to \
    was we were what when where which who whom why will with would you your";

pub struct Query {
    stems: Vec<String>,
    /// Terms that follow one another in it.
    pairs: HashSet<(usize, usize)>,
}

pub struct Hit {
    pub at: usize,
    /// How many words come before it.
    pub word: usize,
    pub term: usize,
}

/// Each with its offset. In scripts that have no spaces, each character is one.
pub fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let stands_alone =
        |c: char| matches!(c, '\u{0E00}'..='\u{0EFF}' | '\u{3040}'..='\u{9FFF}' | '\u{AC00}'..='\u{D7AF}');
    let mut at = 0;
    std::iter::from_fn(move || {
        let (skipped, first) = text[at..].char_indices().find(|(_, c)| c.is_alphanumeric())?;
        let (start, rest) = (at + skipped, &text[at + skipped..]);
        let length = if stands_alone(first) {
            first.len_utf8()
        } else {
            rest.find(|c: char| !c.is_alphanumeric() || stands_alone(c)).unwrap_or(rest.len())
        };
        at = start + length;
        Some((start, &rest[..length]))
    })
}

impl Query {
    pub fn new(text: &str) -> Self {
        let all: Vec<_> = words(text).map(|(_, word)| word.to_lowercase()).collect();
        let is_telling = |word: &&String| !STOP_WORDS.split(' ').any(|stop| stop == *word);
        let has_telling = all.iter().any(|word| is_telling(&word));
        let (stemmer, mut stems, mut terms) = (Stemmer::create(Algorithm::English), Vec::new(), Vec::new());
        for word in all.iter().filter(|word| !has_telling || is_telling(word)) {
            let stem = stemmer.stem(word).into_owned();
            if !stems.contains(&stem) && stems.len() < MAX_TERMS {
                stems.push(stem.clone());
            }
            terms.extend(stems.iter().position(|known| *known == stem));
        }
        Self { stems, pairs: terms.windows(2).map(|pair| (pair[0], pair[1])).collect() }
    }

    pub fn len(&self) -> usize {
        self.stems.len()
    }

    pub fn has_pair(&self, pair: (usize, usize)) -> bool {
        self.pairs.contains(&pair)
    }

    pub fn hits(&self, text: &str) -> Vec<Hit> {
        let (stemmer, mut known) = (Stemmer::create(Algorithm::English), HashMap::new());
        let term_of = |word: &str| {
            let word = word.to_lowercase();
            let stem = stemmer.stem(&word);
            self.stems.iter().position(|known| *known == stem)
        };
        let hit = |(word, (at, letters))| {
            Some(Hit { at, word, term: (*known.entry(letters).or_insert_with(|| term_of(letters)))? })
        };
        words(text).enumerate().filter_map(hit).collect()
    }

    /// How many of its terms the text has.
    pub fn matches(&self, text: &str) -> usize {
        self.hits(text).iter().map(|hit| hit.term).collect::<HashSet<_>>().len()
    }
}
