//! The pieces of attention that its forward and backward passes share.
//!
//! A task takes a panel of one side's tokens, in one head, as columns, and goes through the other
//! side's tokens, which are packed as rows, a chunk at a time. So a softmax runs down the lanes of a
//! vector, and a head of any size wastes no columns.

use super::arithmetic::{Arithmetic, LHS_WORDS, encode_row};
use super::buffer::{Disjoint, LINE, Scratch, padded};
use super::columns::{encode_columns, gather_rows, scatter_rows};
use super::gemm::Product;
use super::layout::Layout;
use super::pool::Pool;
use super::vector::Vector;

/// Tokens whose scores are held at once, in the first-level cache.
pub const CHUNK: usize = 128;
/// The widest panel.
pub const WIDEST: usize = 32;

/// How a map's channels fall into heads, and the lengths that follow in a layout.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    pub size: usize,
    pub stride: usize,
    layout: Layout,
}

/// Maps packed for both of attention's products: a row for each token, to score it, and a row for
/// each channel, to mix them.
#[derive(Clone, Copy)]
pub struct Packed {
    heads: Heads,
    tokens: usize,
    words: Disjoint,
}

/// A panel of tokens and what a task keeps for them.
#[derive(Clone, Copy)]
pub struct Columns {
    pub count: usize,
    /// `[token of a chunk][column]`.
    pub scores: *mut f32,
    /// `[channel][column]`.
    sums: *mut f32,
    encoded: *mut f32,
    weights: *mut f32,
    temporary: *mut f32,
}

/// `len` as the depth of a product.
#[inline(always)]
const fn depth(len: usize) -> usize {
    len.next_multiple_of(2 * LHS_WORDS)
}

impl Heads {
    pub fn new(count: usize, size: usize, layout: Layout) -> Self {
        Self { count, size, stride: padded(count * size), layout }
    }

    /// Words of a packed row of `len` values. Rows lie close, so that a head's stay in the cache.
    #[inline(always)]
    fn row_len(self, len: usize) -> usize {
        self.layout.encoding.words(depth(len)) + LHS_WORDS
    }

    /// Words of one chunk's scoring rows, and of all its rows.
    #[inline(always)]
    fn chunk_lens(self) -> [usize; 2] {
        let scoring = CHUNK * self.row_len(self.size);
        [scoring, padded(scoring + self.size * self.row_len(CHUNK))]
    }

    pub fn packed_len(self, tokens: usize) -> usize {
        self.count * tokens.div_ceil(CHUNK) * self.chunk_lens()[1]
    }

    /// Words of scratch for one [`Columns`], which is also enough to pack with.
    pub fn columns_len(self) -> usize {
        3 * (CHUNK + padded(self.size) + 1) * WIDEST
    }

    /// Packs the `wanted` heads of `scored` and `mixed`, which have equally many tokens, into the shared scratch at `offset`.
    ///
    /// # Safety
    /// That has `packed_len` words, each thread has `columns_len`, and the CPU has `A`'s instructions.
    pub unsafe fn pack<A: Arithmetic>(
        self,
        pool: &mut Pool,
        (scored, mixed): (&[f32], Option<&[f32]>),
        wanted: &(dyn Fn(usize) -> bool + Sync),
        scratch: Scratch,
        offset: usize,
    ) -> Packed {
        let tokens = scored.len() / self.stride;
        assert!(mixed.is_none_or(|mixed| mixed.len() == scored.len()));
        let (packed, chunks) = (Packed { heads: self, tokens, words: scratch.shared(offset) }, tokens.div_ceil(CHUNK));
        let sides = 1 + usize::from(mixed.is_some());
        pool.run(self.count * chunks * sides, &|task, thread| {
            let (place, private) = ([task / sides / chunks, task / sides % chunks], scratch.own(thread));
            if !wanted(place[0]) {
                return;
            }
            A::compile(
                #[inline(always)]
                || match mixed.filter(|_| task % sides == 1) {
                    Some(mixed) => packed.fill_mixing::<A>(mixed, place, private),
                    None => packed.fill_scoring::<A>(scored, place, private),
                },
            );
        });
        packed
    }

    /// Encodes one head of the panel of tokens that starts at `first`.
    #[inline(always)]
    pub unsafe fn columns<A: Arithmetic>(self, map: &[f32], [first, head]: [usize; 2], private: *mut f32) -> Columns {
        let (lanes, width) = (A::Vector::LANES, A::LAYOUT.panel);
        let (count, sums) = (width.min(map.len() / self.stride - first), private.add(CHUNK * width));
        let weights = sums.add(padded(self.size) * width);
        let encoded = weights.add((CHUNK + 1) * width);
        let temporary = encoded.add((padded(self.size) + 1) * width);
        for column in (0..width).step_by(lanes) {
            let filled = if column < count { self.size } else { 0 };
            temporary.add(filled * lanes).write_bytes(0, (padded(self.size) - filled) * lanes);
            if column < count {
                let from = &map[(first + column) * self.stride + head * self.size..];
                gather_rows::<A::Vector>(from, self.stride, lanes.min(count - column), self.size, temporary);
            }
            encode_columns::<A::Vector>(A::LAYOUT, (temporary, lanes), depth(self.size), encoded, column);
        }
        Columns { count, scores: private, sums, encoded, weights, temporary }
    }

    /// The largest scale of any of the columns, in a scaled encoding.
    #[inline(always)]
    pub unsafe fn largest_scale<A: Arithmetic>(self, columns: Columns) -> f32 {
        let scales = columns.encoded.add(A::LAYOUT.values_len(depth(self.size)));
        (0..columns.count).map(|column| *scales.add(column)).fold(0.0, f32::max)
    }

    /// One head of one token.
    #[inline(always)]
    pub fn of(self, map: &[f32], token: usize, head: usize) -> &[f32] {
        &map[token * self.stride + head * self.size..][..self.size]
    }

    /// Multiplies the sums of a vector of columns.
    #[inline(always)]
    pub unsafe fn scale_sums<A: Arithmetic>(self, columns: Columns, column: usize, factors: A::Vector) {
        for sums in (0..self.size).map(|channel| columns.sums.add(channel * A::LAYOUT.panel + column)) {
            (A::Vector::load(sums) * factors).store(sums);
        }
    }

    /// Writes the sums, each column's times its factor, as a head of the tokens from `first` on.
    /// The last head also clears the padding.
    #[inline(always)]
    pub unsafe fn write<A: Arithmetic>(
        self,
        columns: Columns,
        factors: [f32; WIDEST],
        out: Disjoint,
        [first, head]: [usize; 2],
    ) {
        let (lanes, start) = (A::Vector::LANES, first * self.stride + head * self.size);
        for column in (0..columns.count).step_by(lanes) {
            let factors = A::Vector::load(factors.as_ptr().add(column));
            for channel in 0..self.size {
                (A::Vector::load(columns.sums.add(channel * A::LAYOUT.panel + column)) * factors)
                    .store(columns.temporary.add(channel * lanes));
            }
            let to = (out.at(start + column * self.stride), self.stride);
            scatter_rows::<A::Vector>(columns.temporary, to, [lanes.min(columns.count - column), self.size], false);
        }
        for token in (0..columns.count).filter(|_| head + 1 == self.count) {
            out.at(start + token * self.stride + self.size).write_bytes(0, self.stride - self.count * self.size);
        }
    }
}

/// Encodes `len` values, after which there are zeros to the end of a line, as a packed row.
#[inline(always)]
unsafe fn pack_row<A: Arithmetic>(values: *const f32, len: usize, temporary: *mut f32, row: *mut f32) {
    let words = A::ENCODING.words(depth(len));
    encode_row::<A>(values, padded(len), temporary);
    temporary.copy_to_nonoverlapping(row, words);
    *row.add(words) = *temporary.add(A::ENCODING.words(padded(len)));
}

impl Packed {
    /// A chunk's scoring rows, its mixing rows, and how many tokens it holds.
    #[inline(always)]
    unsafe fn chunk(self, [head, chunk]: [usize; 2]) -> (*mut f32, *mut f32, usize) {
        let [scoring_len, len] = self.heads.chunk_lens();
        let scoring = self.words.at((head * self.tokens.div_ceil(CHUNK) + chunk) * len);
        (scoring, scoring.add(scoring_len), CHUNK.min(self.tokens - chunk * CHUNK))
    }

    #[inline(always)]
    unsafe fn fill_scoring<A: Arithmetic>(self, map: &[f32], place @ [head, chunk]: [usize; 2], private: *mut f32) {
        let (heads, (rows, _, count)) = (self.heads, self.chunk(place));
        let scale_word = A::ENCODING.words(depth(heads.size));
        let mut largest_scale = 0f32;
        for token in 0..count {
            let from = heads.of(map, chunk * CHUNK + token, head).as_ptr();
            for at in (0..padded(heads.size)).step_by(A::Vector::LANES) {
                A::Vector::load_first(from.wrapping_add(at), heads.size.saturating_sub(at)).store(private.add(at));
            }
            let row = rows.add(token * heads.row_len(heads.size));
            pack_row::<A>(private, heads.size, private.add(padded(heads.size)), row);
            largest_scale = largest_scale.max(*row.add(scale_word));
        }
        // A row has spare words after its scale.
        *rows.add(scale_word + 1) = largest_scale;
    }

    /// The largest scale of any token's scoring row in this head.
    #[inline(always)]
    pub unsafe fn largest_scale<A: Arithmetic>(self, head: usize) -> f32 {
        let word = A::ENCODING.words(depth(self.heads.size)) + 1;
        let chunks = 0..self.tokens.div_ceil(CHUNK);
        chunks.map(|chunk| *self.chunk([head, chunk]).0.add(word)).fold(0.0, f32::max)
    }

    #[inline(always)]
    unsafe fn fill_mixing<A: Arithmetic>(self, map: &[f32], place @ [head, chunk]: [usize; 2], private: *mut f32) {
        let (heads, lanes, (_, rows, count)) = (self.heads, A::Vector::LANES, self.chunk(place));
        let [by_token, by_channel, temporary] = [0, 1, 2].map(|part| private.add(part * CHUNK * LINE));
        for first in (0..heads.size).step_by(lanes) {
            for token in 0..padded(count) {
                let from =
                    map.as_ptr().wrapping_add((chunk * CHUNK + token) * heads.stride + head * heads.size + first);
                A::Vector::load_first(from, if token < count { heads.size - first } else { 0 })
                    .store(by_token.add(token * lanes));
            }
            scatter_rows::<A::Vector>(by_token, (by_channel, CHUNK), [lanes, padded(count)], false);
            for channel in 0..lanes.min(heads.size - first) {
                pack_row::<A>(
                    by_channel.add(channel * CHUNK),
                    count,
                    temporary,
                    rows.add((first + channel) * heads.row_len(CHUNK)),
                );
            }
        }
    }

    /// Sets the scores to the columns' products with a chunk's tokens, and returns how many those are.
    #[inline(always)]
    pub unsafe fn score<A: Arithmetic>(self, place: [usize; 2], columns: Columns) -> usize {
        let ((scoring, _, rows), size) = (self.chunk(place), self.heads.size);
        let (out, out_stride, row_len) = (columns.scores, A::LAYOUT.panel, self.heads.row_len(size));
        Product {
            rows,
            depth: depth(size),
            panel: columns.encoded,
            out,
            out_stride,
            accumulate: false,
            prefetches: false,
        }
        .run::<A>(
            #[inline(always)]
            |row| scoring.add(row * row_len),
        );
        rows
    }

    /// Adds a chunk's tokens, weighted by the scores, to the columns' sums. The first chunk sets them.
    #[inline(always)]
    pub unsafe fn mix<A: Arithmetic>(self, place: [usize; 2], columns: Columns) {
        let ((_, mixing, count), width) = (self.chunk(place), A::LAYOUT.panel);
        columns.scores.add(count * width).write_bytes(0, (depth(count) - count) * width);
        // Scores in f32 are already a panel.
        let panel = if A::ENCODING.is_scaled() { columns.weights } else { columns.scores };
        for column in (0..width).step_by(A::Vector::LANES).filter(|_| A::ENCODING.is_scaled()) {
            encode_columns::<A::Vector>(A::LAYOUT, (columns.scores.add(column), width), depth(count), panel, column);
        }
        let (rows, row_len, accumulate) = (self.heads.size, self.heads.row_len(CHUNK), place[1] > 0);
        Product {
            rows,
            depth: depth(count),
            panel,
            out: columns.sums,
            out_stride: width,
            accumulate,
            prefetches: false,
        }
        .run::<A>(
            #[inline(always)]
            |row| mixing.add(row * row_len),
        );
    }
}
