//! Cuts a prompt's tokens into the chunks that a text encoder reads one at a time.

use std::sync::Arc;

/// A phrase that would be cut moves to the next chunk whole, if its comma is at most this far from the end.
const LONGEST_MOVED_PHRASE: usize = 20;

#[derive(Clone)]
pub struct Token {
    pub id: u32,
    pub weight: f32,
    /// A textual inversion's vector, which takes the place of the token's own.
    pub vector: Option<Arc<[f32]>>,
}

/// Without its end marks and its padding.
pub type Chunk = Vec<Token>;

/// A textual inversion, as one encoder knows it.
pub struct CustomWord {
    /// The tokens of its name.
    pub ids: Vec<u32>,
    pub vectors: Vec<Arc<[f32]>>,
}

pub struct Chunker {
    /// The most tokens in a chunk.
    room: usize,
    comma: Option<u32>,
    finished: Vec<Chunk>,
    current: Chunk,
}

impl Chunker {
    pub fn new(room: usize, comma: Option<u32>) -> Self {
        Self { room, comma, finished: Vec::new(), current: Chunk::new() }
    }

    /// Adds a text's tokens, and returns the numbers of the `words` that it calls. None has more vectors than fit.
    pub fn add(&mut self, mut ids: &[u32], weight: f32, words: &[CustomWord]) -> Vec<usize> {
        let mut called = Vec::new();
        while let Some(&id) = ids.first() {
            if self.current.len() == self.room {
                self.wrap(id);
            }
            let matching =
                words.iter().enumerate().filter(|(_, word)| !word.ids.is_empty() && ids.starts_with(&word.ids));
            let Some((number, word)) = matching.max_by_key(|(_, word)| word.ids.len()) else {
                self.current.push(Token { id, weight, vector: None });
                ids = &ids[1..];
                continue;
            };
            if self.current.len() + word.vectors.len() > self.room {
                self.end_chunk();
            }
            self.current.extend(word.vectors.iter().map(|vector| Token {
                id: 0,
                weight,
                vector: Some(vector.clone()),
            }));
            ids = &ids[word.ids.len()..];
            called.push(number);
        }
        called
    }

    /// Ends a full chunk before the token `next`.
    fn wrap(&mut self, next: u32) {
        let is_comma = |token: &Token| Some(token.id) == self.comma && token.vector.is_none();
        let last_comma = self.current.iter().rposition(is_comma).filter(|_| Some(next) != self.comma);
        let moved = match last_comma.filter(|comma| self.room - comma <= LONGEST_MOVED_PHRASE) {
            Some(comma) => self.current.split_off(comma + 1),
            None => Chunk::new(),
        };
        self.end_chunk();
        self.current = moved;
    }

    pub fn end_chunk(&mut self) {
        self.finished.push(std::mem::take(&mut self.current));
    }

    /// There is always at least one.
    pub fn finish(mut self) -> Vec<Chunk> {
        if !self.current.is_empty() || self.finished.is_empty() {
            self.end_chunk();
        }
        self.finished
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const COMMA: u32 = 1;

    fn chunks(ids: &[u32], words: &[CustomWord]) -> Vec<Chunk> {
        let mut chunker = Chunker::new(75, Some(COMMA));
        chunker.add(ids, 1.0, words);
        chunker.finish()
    }

    #[test]
    fn a_phrase_or_a_custom_word_is_not_cut() {
        let lengths = |comma_at: usize, words: &[CustomWord]| {
            let mut ids = vec![2; 80];
            ids[comma_at] = COMMA;
            chunks(&ids, words).iter().map(Vec::len).collect::<Vec<_>>()
        };
        assert_eq!(lengths(55, &[]), [56, 24]);
        assert_eq!(lengths(54, &[]), [75, 5]);
        assert_eq!(lengths(75, &[]), [75, 5]);
        let word = CustomWord { ids: vec![COMMA, 2], vectors: vec![[0.0].into(); 30] };
        assert_eq!(lengths(50, &[word]), [50, 58]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_token_is_lost_and_no_chunk_overflows(ids in prop::collection::vec(0..20u32, 0..400)) {
            let chunks = chunks(&ids, &[]);
            prop_assert!(chunks.iter().all(|chunk| chunk.len() <= 75));
            prop_assert_eq!(chunks.concat().iter().map(|token| token.id).collect::<Vec<_>>(), ids);
        }
    }
}
