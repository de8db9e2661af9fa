//! Ranking: BM25 over windows of a text, each of which starts at a line or a sentence.

mod query;
mod spans;

use std::ops::Range;

use toolyard_proto::v1::Content;

use self::query::Hit;
pub use self::query::{Query, words};
pub use self::spans::{around, page_at, span_from};

/// The most that a passage's core holds. The rest may be half as long.
pub const PASSAGE_CHARS: usize = 500;

/// How quickly repeats of a term stop counting. Windows have about one length, so BM25's other parameter is 0.
const K1: f64 = 0.9;
/// What a term counts for if it is only in the title or the heading above, and what two count for side by side.
const IN_CONTEXT: f64 = 0.4;
const SIDE_BY_SIDE: f64 = 0.4;

/// A text, and what its parser found.
pub type Source<'a> = (&'a str, &'a Content);

#[derive(Clone, Debug)]
pub struct Passage {
    /// An index into the sources.
    pub source: usize,
    /// Where the terms are.
    pub core: Range<usize>,
    /// The same, with the rest of its last paragraph if that is short: a fact often follows the words that name it.
    pub span: Range<usize>,
    pub score: f64,
}

/// Passages with a core of at most `chars` that have a term of the query, the best first. None overlaps another.
pub fn rank(query: &Query, sources: &[Source], chars: usize) -> Vec<Passage> {
    let hits: Vec<_> = sources.iter().map(|(text, _)| query.hits(text)).collect();
    let weights = weights(query, sources, &hits);
    let of_source = |(index, (source, hits)): (usize, (&Source, &Vec<Hit>))| {
        without_overlaps(windows(query, &weights, index, *source, hits, chars))
    };
    let mut passages: Vec<_> = sources.iter().zip(&hits).enumerate().flat_map(of_source).collect();
    passages.sort_by(|a, b| b.score.total_cmp(&a.score));
    passages
}

/// Each term's inverse frequency among stretches of a passage's length.
fn weights(query: &Query, sources: &[Source], hits: &[Vec<Hit>]) -> Vec<f64> {
    let stretches = sources.iter().map(|(text, _)| text.len().div_ceil(PASSAGE_CHARS)).sum::<usize>() as f64;
    let mut having = vec![(0.0, None); query.len()];
    for (source, hit) in hits.iter().enumerate().flat_map(|(source, hits)| hits.iter().map(move |hit| (source, hit))) {
        let ((count, last), stretch) = (&mut having[hit.term], Some((source, hit.at / PASSAGE_CHARS)));
        *count += f64::from(std::mem::replace(last, stretch) != stretch);
    }
    having.iter().map(|(count, _)| ((stretches - count + 0.5) / (count + 0.5)).ln_1p()).collect()
}

fn windows(
    query: &Query,
    weights: &[f64],
    source: usize,
    (text, content): Source,
    hits: &[Hit],
    chars: usize,
) -> Vec<Passage> {
    let within = |span: &Range<usize>| {
        let before = |at| hits.partition_point(|hit| hit.at < at);
        &hits[before(span.start)..before(span.end)]
    };
    let (title, mut passages) = (query.hits(&content.title), Vec::new());
    for (section, heading) in spans::sections(text, content) {
        let context: Vec<_> = title.iter().chain(within(&heading)).map(|hit| hit.term).collect();
        for span in spans::windows(text, section.clone(), chars) {
            let Some(first) = within(&span).first() else { continue };
            // Of windows with the same terms, the one where they come early also has what follows them.
            let lead = (first.at - span.start) as f64 / span.len() as f64;
            let score = score(query, weights, within(&span), &context) * (1.0 - 0.1 * lead);
            let end = spans::paragraph_end(&text[..section.end], span.end, chars / 2);
            passages.push(Passage { source, span: span.start..end, core: span, score });
        }
    }
    passages
}

fn score(query: &Query, weights: &[f64], hits: &[Hit], context: &[usize]) -> f64 {
    let mut counts = vec![0.0; weights.len()];
    context.iter().for_each(|term| counts[*term] = IN_CONTEXT);
    hits.iter().for_each(|hit| counts[hit.term] += 1.0);
    let neighbours = hits.windows(2).filter(|pair| pair[1].word - pair[0].word <= 2);
    let mut pairs: Vec<_> =
        neighbours.map(|pair| (pair[0].term, pair[1].term)).filter(|pair| query.has_pair(*pair)).collect();
    pairs.sort_unstable();
    pairs.dedup();
    let terms: f64 = counts.iter().zip(weights).map(|(count, weight)| weight * count * (K1 + 1.0) / (count + K1)).sum();
    terms + pairs.iter().map(|(a, b)| SIDE_BY_SIDE * weights[*a].midpoint(weights[*b])).sum::<f64>()
}

fn without_overlaps(mut passages: Vec<Passage>) -> Vec<Passage> {
    passages.sort_by(|a, b| b.score.total_cmp(&a.score));
    let mut ends_by_start = std::collections::BTreeMap::new();
    passages.retain(|Passage { span, .. }| {
        let is_clear = ends_by_start.range(..span.end).next_back().is_none_or(|(_, end)| *end <= span.start);
        ends_by_start.extend(is_clear.then_some((span.start, span.end)));
        is_clear
    });
    passages
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use toolyard_catalog::text::units;

    use super::*;

    #[test]
    fn a_passage_is_a_span_within_its_limit_and_page_that_has_a_term() {
        let pieces =
            ["zebra", "Zebras", " ", " ", ". ", "\n", "\n\n# ", "```\n", "é", "😀", "斑马", "。", "plain words here "];
        let (query, mut found) = (Query::new("the zebra 斑马"), 0);
        for seed in 0..200 {
            let mut random = StdRng::seed_from_u64(seed);
            let count = random.random_range(0..900);
            let text: String = (0..count).filter_map(|_| pieces.choose(&mut random).copied()).collect();
            let second_page = text.floor_char_boundary(text.len() / 2);
            let content = Content { page_starts: vec![0, second_page as u64], ..Content::default() };
            let mut passages = rank(&query, &[(&text, &content)], 200);
            passages.sort_by_key(|passage| passage.span.start);
            for Passage { core, span, .. } in &passages {
                assert!(units(&text[core.clone()]) <= 200 && units(&text[span.clone()]) <= 300, "seed {seed}");
                assert!(text[span.clone()].contains(['z', 'Z', '斑', '马']), "seed {seed}");
                assert_eq!(page_at(&content, span.start), page_at(&content, span.end - 1), "seed {seed}");
                let excerpt = around(&text, span, 700);
                assert!(excerpt.start <= span.start && span.end <= excerpt.end, "seed {seed}");
                assert!(units(&text[excerpt]) <= 700, "seed {seed}");
            }
            assert!(passages.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start), "seed {seed}");
            found += passages.len();
        }
        assert!(found > 1000);
    }

    #[test]
    fn a_rare_term_outranks_a_common_one_however_often_that_is_repeated() {
        let common = "The server keeps a server log for the server. ".repeat(60);
        let rare = "Checkpoints are written every five minutes.";
        let content = Content::default();
        let best = &rank(
            &Query::new("When does the server write a checkpoint?"),
            &[(&common, &content), (rare, &content)],
            500,
        )[0];
        assert_eq!((best.source, &best.span), (1, &(0..rare.len())));
    }
}
