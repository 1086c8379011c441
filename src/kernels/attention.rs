//! Multi-head attention with a running softmax (Dao et al. 2022), so no score matrix is built.

use std::slice::from_raw_parts_mut;

use serde::{Deserialize, Serialize};

use super::arithmetic::Arithmetic;
use super::buffer::{Disjoint, padded};
use super::engine::{Engine, dispatch};
use super::heads::{CHUNK, Heads, ROWS, SCORE_STRIDE};
use super::pool::Pool;
use super::vector::Vector;

/// `softmax(scale · Q Kᵀ) V` for each head, on feature maps with a pixel for each token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub head_size: usize,
    pub queries: usize,
    pub keys: usize,
    pub scale: f32,
}

impl Attention {
    pub fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        heads.packed_len(self.keys) + threads * heads.rows_len()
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
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        assert!(query.len() == self.queries * heads.stride && out.len() == query.len());
        assert!(key.len() == self.keys * heads.stride && scratch.len() >= self.scratch_len(engine, pool.threads()));
        let (words, private) = scratch.split_at_mut(heads.packed_len(self.keys));
        let (private, out, blocks) = (Disjoint::new(private), Disjoint::new(out), self.queries.div_ceil(ROWS));
        // SAFETY: the lengths are checked, an engine's instructions exist, and each task writes its
        // own queries of one head.
        dispatch!(engine, A => unsafe {
            type V = <A as Arithmetic>::Vector;
            let packed = heads.pack::<A>(pool, (key, Some(value)), words, private);
            pool.run(self.heads * blocks, &|task, thread| A::compile(#[inline(always)] || {
                let (head, first) = (task / blocks, task % blocks * ROWS);
                let rows = heads.rows::<A>(query, head, first, private.at(thread * heads.rows_len()));
                let mut softmax = [RunningSoftmax::EMPTY; ROWS];
                for chunk in 0..self.keys.div_ceil(CHUNK) {
                    let count = packed.score::<A>([head, chunk], rows);
                    for row in 0..rows.count {
                        let scores = rows.scores.add(row * SCORE_STRIDE);
                        let fade = softmax[row].absorb::<V>(scores, count, self.scale * std::f32::consts::LOG2_E);
                        if chunk > 0 {
                            heads.scale_sums::<V>(rows, row, fade);
                        }
                    }
                    packed.mix::<A>([head, chunk], rows);
                }
                for row in 0..rows.count {
                    heads.write((rows, row), 1.0 / softmax[row].total, out, [first + row, head]);
                }
            }));
        });
    }
}

/// One query's softmax over the keys seen so far.
#[derive(Clone, Copy)]
pub(super) struct RunningSoftmax {
    pub peak: f32,
    pub total: f32,
}

impl RunningSoftmax {
    pub const EMPTY: Self = Self { peak: f32::MIN, total: 0.0 };

    /// 2 to this power. Weights below 2^-40 are lost in the sum anyway, and would make slow subnormal products.
    #[inline(always)]
    pub fn weight<V: Vector>(power: V) -> V {
        power.constant(0.0).max(power.exp2() - power.constant(1e-12))
    }

    /// Turns `count` scores into weights `2^(scale · (score - peak))`, padded with zeros, and
    /// returns the factor by which earlier weights shrink. `scale` is positive.
    #[inline(always)]
    pub unsafe fn absorb<V: Vector>(&mut self, scores: *mut f32, count: usize, scale: f32) -> f32 {
        let len = padded(count);
        from_raw_parts_mut(scores, len)[count..].fill(f32::MIN);
        let mut peaks = V::splat(self.peak);
        for at in (0..len).step_by(V::LANES) {
            peaks = peaks.max(V::load(scores.add(at)));
        }
        let peak = peaks.largest();
        let mut totals = V::splat(0.0);
        for at in (0..len).step_by(V::LANES) {
            let weights = Self::weight((V::load(scores.add(at)) - V::splat(peak)) * V::splat(scale));
            weights.store(scores.add(at));
            totals = totals + weights;
        }
        let fade = V::splat((self.peak - peak) * scale).exp2().largest();
        *self = Self { peak, total: self.total * fade + totals.sum() };
        fade
    }
}
