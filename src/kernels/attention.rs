//! Multi-head attention with a running softmax (Dao et al. 2022), so no score matrix is built.

use std::f32::consts::LOG2_E;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::arithmetic::Arithmetic;
use super::buffer::{Disjoint, Scratch};
use super::engine::{Engine, dispatch};
use super::heads::{CHUNK, Columns, Heads, WIDEST};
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
        let len = |engine: Engine| {
            let heads = Heads::new(self.heads, self.head_size, engine.layout());
            Scratch::len(threads, heads.columns_len(), heads.packed_len(self.keys))
        };
        len(engine).max(len(engine.widened()))
    }

    pub fn operations(&self) -> usize {
        4 * self.heads * self.head_size * self.queries * self.keys
    }

    /// Queries whose scores the engine's encoding cannot hold well enough are left for a second pass, in `f32`.
    pub fn run(&self, engine: Engine, pool: &mut Pool, maps: [&[f32]; 3], out: &mut [f32], scratch: &mut [f32]) {
        let sharp = self.pass(engine, pool, None, maps, out, scratch);
        if !sharp.is_empty() {
            let wide = engine.widened();
            let mut panels: Vec<QueryPanel> = Vec::new();
            for QueryPanel { head, first } in sharp {
                let firsts = (first..self.queries.min(first + engine.layout().panel)).step_by(wide.layout().panel);
                panels.extend(firsts.map(|first| QueryPanel { head, first }));
            }
            panels.sort_unstable();
            self.pass(wide, pool, Some(&panels), maps, out, scratch);
        }
    }

    /// Computes the sorted `panels`, or else all. Returns those that were too sharp, and so not written.
    pub(super) fn pass(
        &self,
        engine: Engine,
        pool: &mut Pool,
        panels: Option<&[QueryPanel]>,
        [query, key, value]: [&[f32]; 3],
        out: &mut [f32],
        scratch: &mut [f32],
    ) -> Vec<QueryPanel> {
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        assert!(query.len() == self.queries * heads.stride && out.len() == query.len());
        assert!(key.len() == self.keys * heads.stride && scratch.len() >= self.scratch_len(engine, pool.threads()));
        let scratch = Scratch::new(scratch, pool.threads());
        let out = Disjoint::new(out);
        let blocks = self.queries.div_ceil(engine.layout().panel);
        let is_wanted =
            |head| panels.is_none_or(|panels| panels.binary_search_by_key(&head, |panel| panel.head).is_ok());
        let sharp = Mutex::new(Vec::new());
        // SAFETY: the lengths are checked, an engine's instructions exist, and each task writes its
        // own queries of one head.
        dispatch!(engine, A => unsafe {
            let packed = heads.pack::<A>(pool, (key, Some(value)), &is_wanted, scratch, 0);
            pool.run(panels.map_or(self.heads * blocks, <[_]>::len), &|task, thread| A::compile(#[inline(always)] || {
                let in_turn = QueryPanel { head: task / blocks, first: task % blocks * A::LAYOUT.panel };
                let panel @ QueryPanel { head, first } = panels.map_or(in_turn, |panels| panels[task]);
                let queries = heads.columns::<A>(query, [first, head], scratch.own(thread));
                if A::ENCODING.is_scaled()
                    && self.is_too_sharp(A::ENCODING, heads.largest_scale::<A>(queries), packed.largest_scale::<A>(head))
                {
                    return sharp.lock().unwrap_or_else(PoisonError::into_inner).push(panel);
                }
                let mut softmax = RunningSoftmax::new(heads, self.scale);
                for chunk in 0..self.keys.div_ceil(CHUNK) {
                    softmax.absorb::<A>(queries, packed.score::<A>([head, chunk], queries), chunk);
                    packed.mix::<A>([head, chunk], queries);
                }
                heads.write::<A>(queries, softmax.totals.map(f32::recip), out, [first, head]);
            }));
        });
        sharp.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One task's queries: a panel of tokens from `first` on, in one head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueryPanel {
    pub head: usize,
    pub first: usize,
}

/// Each column's softmax over the keys seen so far.
pub(super) struct RunningSoftmax {
    heads: Heads,
    /// What turns a score into a power of 2. It is positive.
    pub factor: f32,
    /// The largest powers.
    pub peaks: [f32; WIDEST],
    pub totals: [f32; WIDEST],
}

impl RunningSoftmax {
    #[inline(always)]
    pub fn new(heads: Heads, scale: f32) -> Self {
        Self { heads, factor: scale * LOG2_E, peaks: [f32::MIN; WIDEST], totals: [0.0; WIDEST] }
    }

    /// 2 to a power of at most 0, as exactly as the arithmetic can use it. Smaller weights than 2^-40
    /// would change no sum, and would make slow subnormal products.
    #[inline(always)]
    pub fn weight<A: Arithmetic>(power: A::Vector) -> A::Vector {
        power.constant(-40.0).max(power).exp2_within_range(A::ENCODING.is_scaled())
    }

    /// Turns the `count` scores of a chunk into weights below the peak, and shrinks the sums as the peak rises.
    #[inline(always)]
    pub unsafe fn absorb<A: Arithmetic>(&mut self, columns: Columns, count: usize, chunk: usize) {
        let (lanes, width) = (A::Vector::LANES, A::LAYOUT.panel);
        for column in (0..width).step_by(lanes) {
            let (peaks, totals) = (self.peaks.as_mut_ptr().add(column), self.totals.as_mut_ptr().add(column));
            let score = |token: usize| columns.scores.add(token * width + column);
            let mut largest = [A::Vector::load(score(0)); 4];
            for token in 1..count {
                largest = [largest[1], largest[2], largest[3], largest[0].max(A::Vector::load(score(token)))];
            }
            let (largest, before) =
                (largest[0].max(largest[1]).max(largest[2].max(largest[3])), A::Vector::load(peaks));
            let peak = before.max(largest * A::Vector::splat(self.factor));
            let (fade, below) = ((before - peak).exp2(false), A::Vector::splat(0.0) - peak);
            let mut total = A::Vector::load(totals) * fade;
            for token in 0..count {
                let weight = Self::weight::<A>(A::Vector::load(score(token)).scaled_add(self.factor, below));
                weight.store(score(token));
                total = total + weight;
            }
            peak.store(peaks);
            total.store(totals);
            if chunk > 0 {
                self.heads.scale_sums::<A>(columns, column, fade);
            }
        }
    }
}
