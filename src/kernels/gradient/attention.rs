//! Attention's gradients, with the scores computed again (Dao et al. 2022).
//!
//! One sweep takes queries as rows, and another keys. That repeats two products, but no two tasks
//! add to one gradient.

use std::f32::consts::LOG2_E;
use std::slice::from_raw_parts_mut;

use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::attention::RunningSoftmax;
use crate::kernels::buffer::{Disjoint, padded};
use crate::kernels::engine::dispatch;
use crate::kernels::heads::{CHUNK, Heads, Packed, ROWS, SCORE_STRIDE};
use crate::kernels::vector::Vector;
use crate::kernels::{Attention, Engine, Pool};

impl Attention {
    pub fn gradient_scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        2 * (heads.packed_len(self.queries.max(self.keys))
            + self.heads * padded(self.queries)
            + threads * heads.rows_len())
    }

    /// From the query, the key, the value, the output and its gradient, to the first three's gradients.
    pub fn gradients(
        &self,
        (engine, pool): (Engine, &mut Pool),
        maps @ [query, key, value, output, gradient]: [&[f32]; 5],
        gradients: [&mut [f32]; 3],
        scratch: &mut [f32],
    ) {
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        assert!([query, output, gradient, gradients[0]].iter().all(|map| map.len() == self.queries * heads.stride));
        assert!([key, value, gradients[1], gradients[2]].iter().all(|map| map.len() == self.keys * heads.stride));
        assert!(scratch.len() >= self.gradient_scratch_len(engine, pool.threads()));
        let (first, rest) = scratch.split_at_mut(heads.packed_len(self.queries.max(self.keys)));
        let (second, rest) = rest.split_at_mut(first.len());
        let (statistics, private) = rest.split_at_mut(2 * self.heads * padded(self.queries));
        statistics.fill(0.0);
        let (statistics, private) = (Disjoint::new(statistics), Disjoint::new(private));
        let job = Job { attention: self, heads, maps, gradients: gradients.map(Disjoint::new), statistics };
        // SAFETY: the lengths are checked, an engine's instructions exist, and each task writes its
        // own tokens of one head.
        dispatch!(engine, A => unsafe {
            let own = |thread: usize| [0, 1].map(|half| private.at((2 * thread + half) * heads.rows_len()));
            let packed = [heads.pack::<A>(pool, (key, Some(key)), first, private), heads.pack::<A>(pool, (value, None), second, private)];
            let blocks = self.queries.div_ceil(ROWS);
            pool.run(self.heads * blocks, &|task, thread| {
                A::compile(#[inline(always)] || job.queries::<A>(packed, task / blocks, task % blocks * ROWS, own(thread)));
            });
            let packed = [(query, first), (gradient, second)].map(|(map, words)| heads.pack::<A>(pool, (map, Some(map)), words, private));
            let blocks = self.keys.div_ceil(ROWS);
            pool.run(self.heads * blocks, &|task, thread| {
                A::compile(#[inline(always)] || job.keys::<A>(packed, task / blocks, task % blocks * ROWS, own(thread)));
            });
        });
    }
}

struct Job<'a> {
    attention: &'a Attention,
    heads: Heads,
    maps: [&'a [f32]; 5],
    gradients: [Disjoint; 3],
    statistics: Disjoint,
}

impl Job<'_> {
    /// From `query` on: the log₂ of each query's softmax denominator, and its output dotted with its gradient.
    #[inline(always)]
    unsafe fn statistics(&self, head: usize, query: usize) -> [*mut f32; 2] {
        [0, 1].map(|part| self.statistics.at((2 * head + part) * padded(self.attention.queries) + query))
    }

    #[inline(always)]
    unsafe fn queries<A: Arithmetic>(
        &self,
        [keys, values]: [Packed; 2],
        head: usize,
        first: usize,
        own: [*mut f32; 2],
    ) {
        let (heads, scale, [query, .., output, gradient]) = (self.heads, self.attention.scale, self.maps);
        let (queries, gradients) =
            (heads.rows::<A>(query, head, first, own[0]), heads.rows::<A>(gradient, head, first, own[1]));
        let [logs, means] = self.statistics(head, first);
        for row in 0..queries.count {
            let (output, gradient) = (heads.of(output, first + row, head), heads.of(gradient, first + row, head));
            let mut sums = A::Vector::splat(0.0);
            for at in (0..heads.size).step_by(A::Vector::LANES) {
                let (lanes, output, gradient) = (heads.size - at, output.as_ptr().add(at), gradient.as_ptr().add(at));
                sums = A::Vector::load_first(output, lanes).mul_add(A::Vector::load_first(gradient, lanes), sums);
            }
            *means.add(row) = sums.sum();
        }
        let mut softmax = [RunningSoftmax::EMPTY; ROWS];
        for chunk in 0..self.attention.keys.div_ceil(CHUNK) {
            let count = keys.score::<A>([head, chunk], queries);
            values.score::<A>([head, chunk], gradients);
            for row in 0..queries.count {
                let (weights, slopes) =
                    (queries.scores.add(row * SCORE_STRIDE), gradients.scores.add(row * SCORE_STRIDE));
                let fade = softmax[row].absorb::<A::Vector>(weights, count, scale * LOG2_E);
                for at in (0..count).step_by(A::Vector::LANES) {
                    let slope = A::Vector::load(slopes.add(at)) - A::Vector::splat(*means.add(row));
                    (A::Vector::load(weights.add(at)) * slope).store(weights.add(at));
                }
                if chunk > 0 {
                    heads.scale_sums::<A::Vector>(queries, row, fade);
                }
            }
            keys.mix::<A>([head, chunk], queries);
        }
        for row in 0..queries.count {
            heads.write((queries, row), scale / softmax[row].total, self.gradients[0], [first + row, head]);
            *logs.add(row) = softmax[row].peak * scale * LOG2_E + softmax[row].total.log2();
        }
    }

    #[inline(always)]
    unsafe fn keys<A: Arithmetic>(
        &self,
        [queries, gradients]: [Packed; 2],
        head: usize,
        first: usize,
        own: [*mut f32; 2],
    ) {
        let (heads, scale, [_, key, value, ..]) = (self.heads, self.attention.scale, self.maps);
        let (keys, values) = (heads.rows::<A>(key, head, first, own[0]), heads.rows::<A>(value, head, first, own[1]));
        for chunk in 0..self.attention.queries.div_ceil(CHUNK) {
            let count = queries.score::<A>([head, chunk], keys);
            gradients.score::<A>([head, chunk], values);
            let [logs, means] = self.statistics(head, chunk * CHUNK);
            for row in 0..keys.count {
                let (scores, slopes) = (keys.scores.add(row * SCORE_STRIDE), values.scores.add(row * SCORE_STRIDE));
                for at in (0..count).step_by(A::Vector::LANES) {
                    let power = A::Vector::load(scores.add(at)) * A::Vector::splat(scale * LOG2_E)
                        - A::Vector::load(logs.add(at));
                    let weight = RunningSoftmax::weight(power);
                    (weight * (A::Vector::load(slopes.add(at)) - A::Vector::load(means.add(at)))).store(scores.add(at));
                    weight.store(slopes.add(at));
                }
                from_raw_parts_mut(scores, padded(count))[count..].fill(0.0);
                from_raw_parts_mut(slopes, padded(count))[count..].fill(0.0);
            }
            queries.mix::<A>([head, chunk], keys);
            gradients.mix::<A>([head, chunk], values);
        }
        for row in 0..keys.count {
            heads.write((keys, row), scale, self.gradients[1], [first + row, head]);
            heads.write((values, row), 1.0, self.gradients[2], [first + row, head]);
        }
    }
}
