//! The operands and the two products of attention, which its forward and backward passes share.
//!
//! A task takes a panel of one side's tokens in one head as the columns of its products: the queries, in the forward
//! pass. It goes through the other side's tokens, which are packed as rows, a chunk at a time. So a softmax runs down
//! the lanes of a vector with no horizontal reduction, and a head of any size wastes no columns.

use super::buffer::{CACHE_LINE, map_len, padded};
use super::encode::{encode_columns, encode_row};
use super::gemm::Gemm;
use super::layout::{Layout, Word};
use super::pointer::{SharedMut, Strided};
use super::pool::Pool;
use super::scratch::Scratch;
use super::simd::{Arithmetic, LHS_WORDS, Vector};
use super::transpose::{gather_rows, scatter_rows};

/// The tokens whose scores are held at once, which is few enough for the level-1 cache.
pub const CHUNK: usize = 128;
/// The widest panel of any arithmetic.
pub const MAX_PANEL: usize = 32;

/// `len` rounded up to a depth that the matrix kernel takes in both 32 and 16 bits.
#[inline(always)]
pub const fn gemm_depth(len: usize) -> usize {
    len.next_multiple_of(2 * LHS_WORDS)
}

/// How a map's channels are split into heads, and the buffer lengths that follow in a layout.
#[derive(Clone, Copy)]
pub struct Heads {
    pub count: usize,
    /// The channels of one head.
    pub size: usize,
    /// The padded channels of a token.
    pub stride: usize,
    layout: Layout,
}

/// The tokens of one task: a panel's width of them from `first_token` on, in one head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PanelPosition {
    pub head: usize,
    pub first_token: usize,
}

impl Heads {
    pub fn new(count: usize, size: usize, layout: Layout) -> Self {
        let channels = count.checked_mul(size).expect("the heads' channel count overflows");
        Self { count, size, stride: padded(channels), layout }
    }

    /// The length of a feature map of this many tokens.
    pub fn map_len(self, tokens: usize) -> usize {
        map_len([1, tokens], self.stride)
    }

    /// The number of tasks that cover all the heads of this many tokens.
    pub fn panel_count(self, tokens: usize) -> usize {
        self.count * tokens.div_ceil(self.layout.panel)
    }

    /// The position of task number `index` of [`Self::panel_count`].
    #[inline(always)]
    pub fn panel_position(self, tokens: usize, index: usize) -> PanelPosition {
        let panels_per_head = tokens.div_ceil(self.layout.panel);
        PanelPosition { head: index / panels_per_head, first_token: index % panels_per_head * self.layout.panel }
    }

    /// The channels of one head of one token.
    #[inline(always)]
    pub fn channels(self, map: &[f32], token: usize, head: usize) -> &[f32] {
        &map[token * self.stride + head * self.size..][..self.size]
    }

    /// The words of a packed row of `len` values, with its scale. Rows are not padded to cache lines, so that a head's
    /// rows stay in the cache.
    #[inline(always)]
    fn row_len(self, len: usize) -> usize {
        self.layout.encoding.words(gemm_depth(len)) + LHS_WORDS
    }

    /// The words of one chunk's token rows.
    #[inline(always)]
    fn token_rows_len(self) -> usize {
        CHUNK * self.row_len(self.size)
    }

    /// The words of one chunk's token rows and channel rows.
    #[inline(always)]
    fn chunk_len(self) -> usize {
        padded(self.token_rows_len() + self.size * self.row_len(CHUNK))
    }

    /// The words of one [`PackedTokens`].
    pub fn packed_len(self, tokens: usize) -> usize {
        self.count * tokens.div_ceil(CHUNK) * self.chunk_len()
    }

    /// The scratch for one [`TokenPanel`], which is also enough for a thread to pack with.
    pub fn panel_scratch_len(self) -> usize {
        3 * (CHUNK + padded(self.size) + 1) * MAX_PANEL
    }
}

/// What goes into a [`PackedTokens`]. In the forward pass the keys are scored and the values are summed.
#[derive(Clone, Copy)]
pub struct TokenMaps<'a> {
    pub scored: &'a [f32],
    pub summed: Option<&'a [f32]>,
    /// Whether each head is needed. The others are not packed.
    pub is_head_needed: &'a (dyn Fn(usize) -> bool + Sync),
}

impl<'a> TokenMaps<'a> {
    pub fn all_heads(scored: &'a [f32], summed: Option<&'a [f32]>) -> Self {
        Self { scored, summed, is_head_needed: &|_| true }
    }
}

/// The left operands of both products, as `[head][chunk]`. A chunk has a row for each token, which gives the scores,
/// and then a row for each channel, which gives the weighted sums.
///
/// It is *valid for `A`* if [`Self::pack`] made it with `A`, and its part of the scratch is alive and has not been
/// written since.
#[derive(Clone, Copy)]
pub struct PackedTokens {
    heads: Heads,
    tokens: usize,
    words: SharedMut,
}

struct PackedChunk {
    token_rows: Strided,
    channel_rows: Strided,
    token_count: usize,
}

impl PackedTokens {
    /// Packs `maps` into the shared scratch at `offset`.
    ///
    /// # Safety
    /// The CPU supports `A`, and `heads` has its layout. `scratch` was made for the pool. It has
    /// [`Heads::panel_scratch_len`] for each thread, and [`Heads::packed_len`] of the maps' tokens from `offset` on.
    pub unsafe fn pack<A: Arithmetic>(
        heads: Heads,
        pool: &mut Pool,
        maps: TokenMaps,
        scratch: Scratch,
        offset: usize,
    ) -> Self {
        assert!(maps.summed.is_none_or(|summed| summed.len() == maps.scored.len()));
        let packed = Self { heads, tokens: maps.scored.len() / heads.stride, words: scratch.shared(offset) };
        let chunks = packed.chunk_count();
        let tasks_per_chunk = if maps.summed.is_some() { 2 } else { 1 };
        pool.run(heads.count * chunks * tasks_per_chunk, &|task, thread| {
            let head = task / tasks_per_chunk / chunks;
            let chunk = task / tasks_per_chunk % chunks;
            if !(maps.is_head_needed)(head) {
                return;
            }
            let temporary = scratch.private(thread);
            A::with_features(
                #[inline(always)]
                || match maps.summed {
                    Some(summed) if task % 2 == 1 => packed.pack_channel_rows::<A>(summed, head, chunk, temporary),
                    _ => packed.pack_token_rows::<A>(maps.scored, head, chunk, temporary),
                },
            );
        });
        packed
    }

    #[inline(always)]
    pub fn chunk_count(self) -> usize {
        self.tokens.div_ceil(CHUNK)
    }

    /// # Safety
    /// The scratch is alive, and `head` and `chunk` are below their counts.
    #[inline(always)]
    unsafe fn chunk(self, head: usize, chunk: usize) -> PackedChunk {
        let heads = self.heads;
        let start = self.words.at((head * self.chunk_count() + chunk) * heads.chunk_len());
        PackedChunk {
            token_rows: Strided { start, stride: heads.row_len(heads.size) },
            channel_rows: Strided { start: start.add(heads.token_rows_len()), stride: heads.row_len(CHUNK) },
            token_count: CHUNK.min(self.tokens - chunk * CHUNK),
        }
    }

    /// The index of the scale in a token row. The spare word after the first row's holds the chunk's largest scale.
    #[inline(always)]
    fn scale_index<A: Arithmetic>(self) -> usize {
        A::ENCODING.words(gemm_depth(self.heads.size))
    }

    /// # Safety
    /// The CPU supports `A`, which has the heads' layout. `head` and `chunk` are below their counts, and no other
    /// thread accesses that chunk's token rows. `temporary` is writable for [`Heads::panel_scratch_len`].
    #[inline(always)]
    unsafe fn pack_token_rows<A: Arithmetic>(self, map: &[f32], head: usize, chunk: usize, temporary: *mut f32) {
        let size = self.heads.size;
        let PackedChunk { token_rows, token_count, .. } = self.chunk(head, chunk);
        let mut max_scale = 0f32;
        for token in 0..token_count {
            let from = self.heads.channels(map, chunk * CHUNK + token, head).as_ptr();
            for at in (0..padded(size)).step_by(A::Vector::LANES) {
                A::Vector::load_partial(from.wrapping_add(at), size.saturating_sub(at)).store(temporary.add(at));
            }
            let row = token_rows.row(token);
            pack_row::<A>(temporary, size, temporary.add(padded(size)), row);
            max_scale = max_scale.max(*row.add(self.scale_index::<A>()));
        }
        *token_rows.start.add(self.scale_index::<A>() + 1) = max_scale;
    }

    /// # Safety
    /// The CPU supports `A`, which has the heads' layout, and `map` has all the tokens. `head` and `chunk` are below
    /// their counts, and no other thread accesses that chunk's channel rows. `temporary` is writable for
    /// [`Heads::panel_scratch_len`].
    #[inline(always)]
    unsafe fn pack_channel_rows<A: Arithmetic>(self, map: &[f32], head: usize, chunk: usize, temporary: *mut f32) {
        let heads = self.heads;
        let lanes = A::Vector::LANES;
        let PackedChunk { channel_rows, token_count, .. } = self.chunk(head, chunk);
        let by_token = temporary;
        let by_channel = Strided { start: temporary.add(CHUNK * CACHE_LINE), stride: CHUNK };
        let encoded = temporary.add(2 * CHUNK * CACHE_LINE);
        for first_channel in (0..heads.size).step_by(lanes) {
            for token in 0..padded(token_count) {
                let at = (chunk * CHUNK + token) * heads.stride + head * heads.size + first_channel;
                let count = if token < token_count { heads.size - first_channel } else { 0 };
                A::Vector::load_partial(map.as_ptr().wrapping_add(at), count).store(by_token.add(token * lanes));
            }
            scatter_rows::<A::Vector>(by_token, by_channel, lanes, padded(token_count), false);
            for lane in 0..lanes.min(heads.size - first_channel) {
                pack_row::<A>(by_channel.row(lane), token_count, encoded, channel_rows.row(first_channel + lane));
            }
        }
    }

    /// The largest scale of any token's row in this head.
    ///
    /// # Safety
    /// `self` is valid for `A`, and `head` is below the head count.
    #[inline(always)]
    pub unsafe fn max_scale<A: Arithmetic>(self, head: usize) -> f32 {
        let chunk_max = |chunk| *self.chunk(head, chunk).token_rows.start.add(self.scale_index::<A>() + 1);
        (0..self.chunk_count()).map(chunk_max).fold(0.0, f32::max)
    }

    /// Sets the panel's scores to its tokens' products with those of a chunk, and returns how many tokens that has.
    ///
    /// # Safety
    /// The CPU supports `A`. `self` and `panel` are valid for `A` and have the same heads, and `chunk` is below the
    /// chunk count.
    #[inline(always)]
    pub unsafe fn compute_scores<A: Arithmetic>(self, chunk: usize, panel: TokenPanel) -> usize {
        let PackedChunk { token_rows, token_count, .. } = self.chunk(panel.position.head, chunk);
        let gemm = Gemm {
            rows: token_count,
            depth: gemm_depth(self.heads.size),
            panel: panel.encoded_tokens,
            out: Strided { start: panel.scores, stride: A::LAYOUT.panel },
            accumulate: false,
            prefetch_next_panel: false,
        };
        gemm.run::<A>(
            #[inline(always)]
            |token| token_rows.row(token),
        );
        token_count
    }

    /// Adds a chunk's tokens, weighted by the panel's scores, to the panel's sums. The first chunk overwrites the sums.
    ///
    /// # Safety
    /// As for [`Self::compute_scores`].
    #[inline(always)]
    pub unsafe fn add_weighted<A: Arithmetic>(self, chunk: usize, panel: TokenPanel) {
        let token_count = self.chunk(panel.position.head, chunk).token_count;
        let width = A::LAYOUT.panel;
        let depth = gemm_depth(token_count);
        panel.scores.add(token_count * width).write_bytes(0, (depth - token_count) * width);
        if A::ENCODING.is_scaled() {
            for column in (0..width).step_by(A::Vector::LANES) {
                let scores = Strided { start: panel.scores.add(column), stride: width };
                encode_columns::<A::Vector>(A::LAYOUT, scores, depth, panel.weights::<A>(), column);
            }
        }
        self.add_by_weights::<A>(chunk, panel);
    }

    /// [`Self::add_weighted`] for a panel whose [`TokenPanel::weights`] are already encoded.
    ///
    /// # Safety
    /// As for [`Self::compute_scores`].
    #[inline(always)]
    pub unsafe fn add_by_weights<A: Arithmetic>(self, chunk: usize, panel: TokenPanel) {
        let PackedChunk { channel_rows, token_count, .. } = self.chunk(panel.position.head, chunk);
        let gemm = Gemm {
            rows: self.heads.size,
            depth: gemm_depth(token_count),
            panel: panel.weights::<A>(),
            out: Strided { start: panel.sums, stride: A::LAYOUT.panel },
            accumulate: chunk > 0,
            prefetch_next_panel: false,
        };
        gemm.run::<A>(
            #[inline(always)]
            |channel| channel_rows.row(channel),
        );
    }
}

/// Encodes `len` values as a row that is not padded to a cache line.
///
/// # Safety
/// The CPU supports `A`. `values` is readable for `padded(len)` floats, of which those past `len` should be zero.
/// `temporary` is writable for `padded(len) + 1` words, and `row` for [`Heads::row_len`].
#[inline(always)]
unsafe fn pack_row<A: Arithmetic>(values: *const f32, len: usize, temporary: *mut Word, row: *mut Word) {
    let words = A::ENCODING.words(gemm_depth(len));
    encode_row::<A>(values, padded(len), temporary);
    temporary.copy_to_nonoverlapping(row, words);
    *row.add(words) = *temporary.add(A::ENCODING.words(padded(len)));
}

/// One task's tokens as the right operand of the products, and the buffers that the task keeps for them.
///
/// It is *valid for `A`* if [`Self::encode`] made it with `A`, and its scratch is alive and used for nothing else.
#[derive(Clone, Copy)]
pub struct TokenPanel {
    heads: Heads,
    pub position: PanelPosition,
    /// The columns that hold a token. The others are zero.
    pub token_count: usize,
    /// `[token of a chunk][column]`.
    pub scores: *mut f32,
    /// `[channel][column]`.
    sums: *mut f32,
    encoded_scores: *mut Word,
    encoded_tokens: *mut Word,
    /// `[channel][lane]`, for transposing one vector of columns.
    temporary: *mut f32,
}

impl TokenPanel {
    /// Encodes the tokens of `map` at `position`.
    ///
    /// # Safety
    /// The CPU supports `A`, and `heads` has its layout. `position` is a head and a token of `map`, and `scratch` is
    /// writable for [`Heads::panel_scratch_len`].
    #[inline(always)]
    pub unsafe fn encode<A: Arithmetic>(heads: Heads, map: &[f32], position: PanelPosition, scratch: *mut f32) -> Self {
        let lanes = A::Vector::LANES;
        let width = A::LAYOUT.panel;
        let token_count = width.min(map.len() / heads.stride - position.first_token);
        let scores = scratch;
        let sums = scores.add(CHUNK * width);
        let encoded_scores = sums.add(padded(heads.size) * width);
        let encoded_tokens = encoded_scores.add((CHUNK + 1) * width);
        let temporary = encoded_tokens.add((padded(heads.size) + 1) * width);
        for column in (0..width).step_by(lanes) {
            let filled = if column < token_count { heads.size } else { 0 };
            temporary.add(filled * lanes).write_bytes(0, (padded(heads.size) - filled) * lanes);
            if column < token_count {
                let from = &map[(position.first_token + column) * heads.stride + position.head * heads.size..];
                gather_rows::<A::Vector>(from, heads.stride, lanes.min(token_count - column), heads.size, temporary);
            }
            let from = Strided { start: temporary, stride: lanes };
            encode_columns::<A::Vector>(A::LAYOUT, from, gemm_depth(heads.size), encoded_tokens, column);
        }
        Self { heads, position, token_count, scores, sums, encoded_scores, encoded_tokens, temporary }
    }

    /// The right operand of the weighted sums. Scores in `f32` already have the layout of a panel.
    #[inline(always)]
    pub fn weights<A: Arithmetic>(self) -> *mut Word {
        if A::ENCODING.is_scaled() { self.encoded_scores } else { self.scores }
    }

    /// The largest scale of any of the tokens.
    ///
    /// # Safety
    /// `self` is valid for `A`, whose encoding is scaled.
    #[inline(always)]
    pub unsafe fn max_scale<A: Arithmetic>(self) -> f32 {
        let scales = self.encoded_tokens.add(A::LAYOUT.values_len(gemm_depth(self.heads.size)));
        (0..self.token_count).map(|column| *scales.add(column)).fold(0.0, f32::max)
    }

    /// Gives no weight to the pairs in which the chunk's token comes after the panel's. The chunk has `count` tokens from
    /// `first` on.
    ///
    /// # Safety
    /// `self` is valid for `A`, and `count` is at most a chunk.
    #[inline(always)]
    pub unsafe fn mask_later_tokens<A: Arithmetic>(self, first: usize, count: usize) {
        let width = A::LAYOUT.panel;
        for token in 0..count {
            for column in 0..(first + token).saturating_sub(self.position.first_token).min(width) {
                *self.scores.add(token * width + column) = f32::NEG_INFINITY;
            }
        }
    }

    /// Multiplies the sums of a vector of columns by `factors`.
    ///
    /// # Safety
    /// `self` is valid for `A`, and `column` starts a vector within the panel's width.
    #[inline(always)]
    pub unsafe fn scale_sums<A: Arithmetic>(self, column: usize, factors: A::Vector) {
        for channel in 0..self.heads.size {
            let sums = self.sums.add(channel * A::LAYOUT.panel + column);
            (A::Vector::load(sums) * factors).store(sums);
        }
    }

    /// Multiplies each column's sums by its factor, and writes them at the panel's position in `out`. The last head
    /// also clears the tokens' padding.
    ///
    /// # Safety
    /// The CPU supports `A`, and `self` is valid for it. `out` is as long as the map that the panel was encoded from,
    /// and no other thread writes the same position.
    #[inline(always)]
    pub unsafe fn write_sums<A: Arithmetic>(self, factors: [f32; MAX_PANEL], out: SharedMut) {
        let heads = self.heads;
        let lanes = A::Vector::LANES;
        let start = self.position.first_token * heads.stride + self.position.head * heads.size;
        for column in (0..self.token_count).step_by(lanes) {
            let factors = A::Vector::load(factors.as_ptr().add(column));
            for channel in 0..heads.size {
                let sums = A::Vector::load(self.sums.add(channel * A::LAYOUT.panel + column));
                (sums * factors).store(self.temporary.add(channel * lanes));
            }
            let to = Strided { start: out.at(start + column * heads.stride), stride: heads.stride };
            scatter_rows::<A::Vector>(self.temporary, to, lanes.min(self.token_count - column), heads.size, false);
        }
        if self.position.head + 1 == heads.count {
            let padding = heads.stride - heads.count * heads.size;
            for token in 0..self.token_count {
                out.at(start + token * heads.stride + heads.size).write_bytes(0, padding);
            }
        }
    }
}
