//! The pieces of attention that its forward and backward passes share.
//!
//! The tokens on one side are packed in chunks. A task takes a block of the other side's tokens, in
//! one head, as rows, and goes through the chunks.

use std::slice::from_raw_parts_mut;

use super::arithmetic::{Arithmetic, encode_row};
use super::buffer::{Disjoint, LINE, padded};
use super::columns::{encode_columns, gather_rows};
use super::gemm::Product;
use super::layout::Layout;
use super::pool::Pool;
use super::vector::Vector;

/// Rows in one task.
pub const ROWS: usize = 32;
/// Tokens whose scores are held at once; a multiple of every panel width.
pub const CHUNK: usize = 256;
pub const SCORE_STRIDE: usize = CHUNK + LINE;

/// How a map's channels fall into heads, and the lengths that follow in a layout.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub size: usize,
    pub stride: usize,
    /// The head size, padded as a depth.
    depth: usize,
    /// The head size, padded to whole panels.
    pub width: usize,
    layout: Layout,
}

/// Maps packed for both of attention's products: the one that scores their tokens, and the one that mixes them.
#[derive(Clone, Copy)]
pub struct Packed {
    heads: Heads,
    tokens: usize,
    words: Disjoint,
}

/// A block of rows and what a task keeps for them.
#[derive(Clone, Copy)]
pub struct Rows {
    pub count: usize,
    /// `[row][SCORE_STRIDE]`.
    pub scores: *mut f32,
    /// `[row][width]`.
    pub sums: *mut f32,
    encoded: *mut f32,
    weights: *mut f32,
}

impl Heads {
    pub fn new(count: usize, size: usize, layout: Layout) -> Self {
        let width = padded(size.next_multiple_of(layout.panel));
        Self { count, size, stride: padded(count * size), depth: padded(size), width, layout }
    }

    /// Words of one chunk's scoring panels, and of all its panels.
    fn chunk_lens(self, tokens: usize) -> [usize; 2] {
        let (layout, tokens) = (self.layout, CHUNK.min(padded(tokens)));
        let scoring = tokens.div_ceil(layout.panel) * layout.panel_len(self.depth);
        [scoring, padded(scoring + self.size.div_ceil(layout.panel) * layout.panel_len(tokens))]
    }

    pub fn packed_len(self, tokens: usize) -> usize {
        self.count * tokens.div_ceil(CHUNK) * self.chunk_lens(tokens)[1]
    }

    /// Words of scratch for one [`Rows`], which is also enough to pack with.
    pub fn rows_len(self) -> usize {
        let encoding = self.layout.encoding;
        ROWS * (SCORE_STRIDE + self.width + encoding.row_stride(self.depth) + encoding.row_stride(CHUNK))
    }

    /// Packs `scored` and `mixed`, which have equally many tokens, into `words`.
    ///
    /// # Safety
    /// `private` has `rows_len` words for each thread, and the CPU has `A`'s instructions.
    pub unsafe fn pack<A: Arithmetic>(
        self,
        pool: &mut Pool,
        (scored, mixed): (&[f32], Option<&[f32]>),
        words: &mut [f32],
        private: Disjoint,
    ) -> Packed {
        let tokens = scored.len() / self.stride;
        assert!(words.len() >= self.packed_len(tokens) && mixed.is_none_or(|mixed| mixed.len() == scored.len()));
        let (packed, chunks) = (Packed { heads: self, tokens, words: Disjoint::new(words) }, tokens.div_ceil(CHUNK));
        let panels = CHUNK.min(tokens).max(self.size).div_ceil(A::LAYOUT.panel);
        pool.run(self.count * chunks * panels, &|task, thread| {
            let (place, private) =
                ([task / panels / chunks, task / panels % chunks], private.at(thread * self.rows_len()));
            A::compile(
                #[inline(always)]
                || packed.fill::<A::Vector>((scored, mixed), place, task % panels, private),
            );
        });
        packed
    }

    /// Encodes one head of the block of tokens that starts at `first`.
    #[inline(always)]
    pub unsafe fn rows<A: Arithmetic>(self, map: &[f32], head: usize, first: usize, private: *mut f32) -> Rows {
        let (count, stride) = (ROWS.min(map.len() / self.stride - first), A::ENCODING.row_stride(self.depth));
        let sums = private.add(ROWS * SCORE_STRIDE);
        let encoded = sums.add(ROWS * self.width);
        for row in 0..count {
            let values = from_raw_parts_mut(sums, self.depth);
            values[..self.size].copy_from_slice(self.of(map, first + row, head));
            values[self.size..].fill(0.0);
            encode_row::<A>(sums, self.depth, encoded.add(row * stride));
        }
        Rows { count, scores: private, sums, encoded, weights: encoded.add(ROWS * stride) }
    }

    /// One head of one token.
    #[inline(always)]
    pub fn of(self, map: &[f32], token: usize, head: usize) -> &[f32] {
        &map[token * self.stride + head * self.size..][..self.size]
    }

    /// Multiplies one row's sums.
    #[inline(always)]
    pub unsafe fn scale_sums<V: Vector>(self, rows: Rows, row: usize, factor: f32) {
        for at in (row * self.width..row * self.width + self.size).step_by(V::LANES) {
            (V::load(rows.sums.add(at)) * V::splat(factor)).store(rows.sums.add(at));
        }
    }

    /// Writes one row's sums, times `factor`, as a head of a token. The last head also clears the padding.
    #[inline(always)]
    pub unsafe fn write(self, (rows, row): (Rows, usize), factor: f32, out: Disjoint, [token, head]: [usize; 2]) {
        let len = if head + 1 == self.count { self.stride - head * self.size } else { self.size };
        let to = from_raw_parts_mut(out.at(token * self.stride + head * self.size), len);
        for (to, sum) in to.iter_mut().zip(from_raw_parts_mut(rows.sums.add(row * self.width), self.size)) {
            *to = *sum * factor;
        }
        to[self.size..].fill(0.0);
    }
}

impl Packed {
    /// A chunk's scoring panels, its mixing panels, and how many tokens it holds.
    #[inline(always)]
    unsafe fn chunk(self, [head, chunk]: [usize; 2]) -> (*mut f32, *mut f32, usize) {
        let [scoring_len, len] = self.heads.chunk_lens(self.tokens);
        let scoring = self.words.at((head * self.tokens.div_ceil(CHUNK) + chunk) * len);
        (scoring, scoring.add(scoring_len), CHUNK.min(self.tokens - chunk * CHUNK))
    }

    /// Packs a chunk's scoring panel of this number, and its mixing panel, where it has them.
    #[inline(always)]
    unsafe fn fill<V: Vector>(
        self,
        (scored, mixed): (&[f32], Option<&[f32]>),
        place @ [head, chunk]: [usize; 2],
        panel: usize,
        private: *mut f32,
    ) {
        let Heads { size, stride, depth, layout, .. } = self.heads;
        let (scoring, mixing, count) = self.chunk(place);
        let corner = chunk * CHUNK * stride + head * size;
        for column in (0..layout.panel).step_by(V::LANES) {
            let first = panel * layout.panel + column;
            if panel * layout.panel < count {
                let filled = if first < count { size } else { 0 };
                private.add(filled * V::LANES).write_bytes(0, (depth - filled) * V::LANES);
                if first < count {
                    gather_rows::<V>(
                        &scored[corner + first * stride..],
                        stride,
                        V::LANES.min(count - first),
                        size,
                        private,
                    );
                }
                encode_columns::<V>(
                    layout,
                    (private, V::LANES),
                    depth,
                    scoring.add(panel * layout.panel_len(depth)),
                    column,
                );
            }
            if let Some(mixed) = mixed.filter(|_| panel * layout.panel < size) {
                for token in 0..padded(count) {
                    let lanes = if token < count { size.saturating_sub(first) } else { 0 };
                    let from = mixed.as_ptr().wrapping_add(corner + token * stride + first);
                    V::load_first(from, lanes).store(private.add(token * V::LANES));
                }
                let to = mixing.add(panel * layout.panel_len(padded(count)));
                encode_columns::<V>(layout, (private, V::LANES), padded(count), to, column);
            }
        }
    }

    /// Sets the rows' scores to their products with a chunk's tokens, and returns how many those are.
    #[inline(always)]
    pub unsafe fn score<A: Arithmetic>(self, place: [usize; 2], rows: Rows) -> usize {
        let ((scoring, _, count), depth) = (self.chunk(place), self.heads.depth);
        for panel in 0..count.div_ceil(A::LAYOUT.panel) {
            let (out, panel) =
                (rows.scores.add(panel * A::LAYOUT.panel), scoring.add(panel * A::LAYOUT.panel_len(depth)));
            Product { rows: rows.count, depth, panel, out, out_stride: SCORE_STRIDE, accumulate: false }.run::<A>(
                #[inline(always)]
                |row| rows.encoded.add(row * A::ENCODING.row_stride(depth)),
            );
        }
        count
    }

    /// Adds a chunk's tokens, weighted by the rows' scores, to their sums. The first chunk sets them.
    /// The scores are finite up to a whole line.
    #[inline(always)]
    pub unsafe fn mix<A: Arithmetic>(self, place: [usize; 2], rows: Rows) {
        let (_, mixing, count) = self.chunk(place);
        let (depth, stride) = (padded(count), A::ENCODING.row_stride(CHUNK));
        for row in 0..rows.count {
            encode_row::<A>(rows.scores.add(row * SCORE_STRIDE), depth, rows.weights.add(row * stride));
        }
        for panel in 0..self.heads.size.div_ceil(A::LAYOUT.panel) {
            let (out, panel) = (rows.sums.add(panel * A::LAYOUT.panel), mixing.add(panel * A::LAYOUT.panel_len(depth)));
            Product { rows: rows.count, depth, panel, out, out_stride: self.heads.width, accumulate: place[1] > 0 }
                .run::<A>(
                    #[inline(always)]
                    |row| rows.weights.add(row * stride),
                );
        }
    }
}
