//! Multi-head attention with a running softmax (Dao et al. 2022), so no score matrix is built.

use std::slice::from_raw_parts_mut;

use serde::{Deserialize, Serialize};

use super::arithmetic::{Arithmetic, encode_row};
use super::buffer::{Disjoint, padded};
use super::engine::{Engine, dispatch};
use super::gemm::Product;
use super::layout::Layout;
use super::pool::Pool;
use super::vector::Vector;

/// Queries in one task.
const QUERIES: usize = 32;
/// Keys whose scores are held at once; a multiple of every panel width.
const KEYS: usize = 256;
const SCORE_STRIDE: usize = KEYS + padded(1);

/// `softmax(scale · Q Kᵀ) V` for each head, on feature maps with a pixel for each token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub head_size: usize,
    pub queries: usize,
    pub keys: usize,
    pub scale: f32,
}

/// The lengths that follow from an [`Attention`] and a layout.
#[derive(Clone, Copy)]
struct Sizes {
    stride: usize,
    /// The head size, padded as a depth.
    depth: usize,
    /// The head size, padded to whole panels.
    width: usize,
    chunks: usize,
    /// Panels of keys, and of values, in a chunk of `KEYS` keys.
    key_panels: usize,
    value_panels: usize,
    /// Words of one chunk's packed keys, and of its keys and values together.
    keys_len: usize,
    chunk_len: usize,
    /// Words of scratch for each thread.
    thread_len: usize,
}

impl Attention {
    fn sizes(&self, layout: Layout) -> Sizes {
        let (depth, keys) = (padded(self.head_size), KEYS.min(padded(self.keys)));
        let (key_panels, value_panels) = (keys.div_ceil(layout.panel), self.head_size.div_ceil(layout.panel));
        let width = padded(value_panels * layout.panel);
        let keys_len = key_panels * layout.panel_len(depth);
        let rows = layout.encoding.row_stride(depth) + layout.encoding.row_stride(KEYS);
        Sizes {
            stride: padded(self.heads * self.head_size),
            depth,
            width,
            chunks: self.keys.div_ceil(KEYS),
            key_panels,
            value_panels,
            keys_len,
            chunk_len: padded(keys_len + value_panels * layout.panel_len(keys)),
            thread_len: QUERIES * (rows + SCORE_STRIDE + width),
        }
    }

    pub fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let sizes = self.sizes(engine.layout());
        self.heads * sizes.chunks * sizes.chunk_len + threads * sizes.thread_len
    }

    pub fn operations(&self) -> usize {
        4 * self.heads * self.head_size * self.queries * self.keys
    }

    pub fn run(
        &self,
        engine: Engine,
        pool: &mut Pool,
        [query, key, value]: [&[f32]; 3],
        out: &mut [f32],
        scratch: &mut [f32],
    ) {
        let sizes = self.sizes(engine.layout());
        assert!(query.len() == self.queries * sizes.stride && out.len() == query.len());
        assert!(key.len() == self.keys * sizes.stride && value.len() == key.len());
        assert!(scratch.len() >= self.scratch_len(engine, pool.threads()));
        let (packed, private) = scratch.split_at_mut(self.heads * sizes.chunks * sizes.chunk_len);
        let (packed, private, out) = (Disjoint::new(packed), Disjoint::new(private), Disjoint::new(out));
        let job = Job { attention: self, sizes, query, key, value, packed, out };
        let panels = sizes.key_panels.max(sizes.value_panels);
        let blocks = self.queries.div_ceil(QUERIES);
        // SAFETY: the lengths are checked, an engine's instructions exist, and each task writes its
        // own panels or its own queries of one head.
        dispatch!(engine, A => unsafe {
            pool.run(self.heads * sizes.chunks * panels, &|task, thread| {
                let (chunk, private) = (task / panels, private.at(thread * sizes.thread_len));
                A::compile(#[inline(always)] || job.pack::<A>(chunk / sizes.chunks, chunk % sizes.chunks, task % panels, private));
            });
            pool.run(self.heads * blocks, &|task, thread| {
                let private = private.at(thread * sizes.thread_len);
                A::compile(#[inline(always)] || job.attend::<A>(task / blocks, task % blocks * QUERIES, private));
            });
        });
    }
}

struct Job<'a> {
    attention: &'a Attention,
    sizes: Sizes,
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    packed: Disjoint,
    out: Disjoint,
}

impl Job<'_> {
    /// A chunk's packed keys, its packed values, and how many keys it holds.
    #[inline(always)]
    unsafe fn chunk(&self, head: usize, chunk: usize) -> (*mut f32, *mut f32, usize) {
        let keys = self.packed.at((head * self.sizes.chunks + chunk) * self.sizes.chunk_len);
        (keys, keys.add(self.sizes.keys_len), KEYS.min(self.attention.keys - chunk * KEYS))
    }

    /// Copies one head of one token to `to`, padded with zeros.
    #[inline(always)]
    fn copy_head(&self, map: &[f32], token: usize, head: usize, to: &mut [f32]) {
        let size = self.attention.head_size;
        to[..size].copy_from_slice(&map[token * self.sizes.stride + head * size..][..size]);
        to[size..].fill(0.0);
    }

    /// Packs panel number `panel` of a chunk's keys, and of its values.
    #[inline(always)]
    unsafe fn pack<A: Arithmetic>(&self, head: usize, chunk: usize, panel: usize, private: *mut f32) {
        let (keys, values, count) = self.chunk(head, chunk);
        let (size, first) = (self.attention.head_size, panel * A::LAYOUT.panel);
        if first < count {
            pack_panel::<A>(
                keys,
                panel,
                self.sizes.depth,
                count - first,
                private,
                #[inline(always)]
                |column, to| {
                    self.copy_head(self.key, chunk * KEYS + first + column, head, to);
                },
            );
        }
        if first < size {
            let corner = self.value.as_ptr().add(chunk * KEYS * self.sizes.stride + head * size + first);
            pack_panel::<A>(
                values,
                panel,
                padded(count),
                size - first,
                private,
                #[inline(always)]
                |column, to| {
                    for (key, value) in to[..count].iter_mut().enumerate() {
                        *value = *corner.add(key * self.sizes.stride + column);
                    }
                    to[count..].fill(0.0);
                },
            );
        }
    }

    /// Attends from the queries that start at `first`, in one head.
    #[inline(always)]
    unsafe fn attend<A: Arithmetic>(&self, head: usize, first: usize, private: *mut f32) {
        let Sizes { stride, depth, width, chunks, value_panels, .. } = self.sizes;
        let Attention { heads, head_size, queries, scale, .. } = *self.attention;
        let (rows, panel_width) = (QUERIES.min(queries - first), A::LAYOUT.panel);
        let (query_stride, weight_stride) = (A::ENCODING.row_stride(depth), A::ENCODING.row_stride(KEYS));
        let (scores, sums) = (private, private.add(QUERIES * SCORE_STRIDE));
        let encoded_queries = sums.add(QUERIES * width);
        let weights = encoded_queries.add(QUERIES * query_stride);
        for row in 0..rows {
            self.copy_head(self.query, first + row, head, from_raw_parts_mut(sums, depth));
            encode_row::<A>(sums, depth, encoded_queries.add(row * query_stride));
        }

        let mut softmax = [RunningSoftmax { peak: f32::MIN, total: 0.0 }; QUERIES];
        for chunk in 0..chunks {
            let (keys, values, count) = self.chunk(head, chunk);
            for panel in 0..count.div_ceil(panel_width) {
                let (out, panel) = (scores.add(panel * panel_width), keys.add(panel * A::LAYOUT.panel_len(depth)));
                Product { rows, depth, panel, out, out_stride: SCORE_STRIDE, accumulate: false }.run::<A>(
                    #[inline(always)]
                    |row| encoded_queries.add(row * query_stride),
                );
            }
            for row in 0..rows {
                let scores = scores.add(row * SCORE_STRIDE);
                let fade = softmax[row].absorb::<A::Vector>(scores, count, scale * std::f32::consts::LOG2_E);
                encode_row::<A>(scores, padded(count), weights.add(row * weight_stride));
                if chunk > 0 {
                    from_raw_parts_mut(sums.add(row * width), head_size).iter_mut().for_each(|sum| *sum *= fade);
                }
            }
            for panel in 0..value_panels {
                let depth = padded(count);
                let (out, panel) = (sums.add(panel * panel_width), values.add(panel * A::LAYOUT.panel_len(depth)));
                Product { rows, depth, panel, out, out_stride: width, accumulate: chunk > 0 }.run::<A>(
                    #[inline(always)]
                    |row| weights.add(row * weight_stride),
                );
            }
        }

        for row in 0..rows {
            let len = if head + 1 == heads { stride - head * head_size } else { head_size };
            let to = from_raw_parts_mut(self.out.at((first + row) * stride + head * head_size), len);
            let factor = 1.0 / softmax[row].total;
            for (to, sum) in to.iter_mut().zip(from_raw_parts_mut(sums.add(row * width), head_size)) {
                *to = *sum * factor;
            }
            to[head_size..].fill(0.0);
        }
    }
}

/// Packs panel number `panel` of `matrix` from up to `columns` columns that `gather` supplies.
#[inline(always)]
unsafe fn pack_panel<A: Arithmetic>(
    matrix: *mut f32,
    panel: usize,
    depth: usize,
    columns: usize,
    private: *mut f32,
    gather: impl Fn(usize, &mut [f32]),
) {
    let len = A::LAYOUT.panel_len(depth);
    let panel = from_raw_parts_mut(matrix.add(panel * len), len);
    if columns < A::LAYOUT.panel {
        panel.fill(0.0);
    }
    for column in 0..columns.min(A::LAYOUT.panel) {
        gather(column, from_raw_parts_mut(private, depth));
        encode_row::<A>(private, depth, private.add(depth));
        A::LAYOUT.set_column(
            panel,
            column,
            from_raw_parts_mut(private.add(depth), A::ENCODING.row_stride(depth)),
            depth,
        );
    }
}

/// One query's softmax over the keys seen so far.
#[derive(Clone, Copy)]
struct RunningSoftmax {
    peak: f32,
    total: f32,
}

impl RunningSoftmax {
    /// Turns `count` scores into weights `2^(scale · (score - peak))`, padded with zeros, and
    /// returns the factor by which earlier weights shrink. `scale` is positive.
    #[inline(always)]
    unsafe fn absorb<V: Vector>(&mut self, scores: *mut f32, count: usize, scale: f32) -> f32 {
        let len = padded(count);
        from_raw_parts_mut(scores, len)[count..].fill(f32::MIN);
        let mut peaks = V::splat(self.peak);
        for at in (0..len).step_by(V::LANES) {
            peaks = peaks.max(V::load(scores.add(at)));
        }
        let peak = peaks.largest();
        let mut totals = V::splat(0.0);
        for at in (0..len).step_by(V::LANES) {
            let weights = ((V::load(scores.add(at)) - V::splat(peak)) * V::splat(scale)).exp2();
            // Weights below 2^-40 are lost in the sum anyway, and would make slow subnormal products.
            let weights = V::splat(0.0).max(weights - V::splat(1e-12));
            weights.store(scores.add(at));
            totals = totals + weights;
        }
        let fade = V::splat((self.peak - peak) * scale).exp2().largest();
        *self = Self { peak, total: self.total * fade + totals.sum() };
        fade
    }
}
