//! Attention's gradients, with the scores computed again (Dao et al. 2022).
//!
//! One sweep takes queries as rows, and another keys. That repeats two products, but no two tasks
//! add to one gradient.

use std::f32::consts::LOG2_E;

use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::attention::RunningSoftmax;
use crate::kernels::buffer::{Disjoint, Scratch, padded};
use crate::kernels::engine::dispatch;
use crate::kernels::heads::{CHUNK, Heads, Packed, WIDEST};
use crate::kernels::vector::Vector;
use crate::kernels::{Attention, Engine, Pool};

impl Attention {
    pub fn gradient_scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let len = |engine: Engine| {
            let heads = Heads::new(self.heads, self.head_size, engine.layout());
            let shared = 2 * (heads.packed_len(self.queries.max(self.keys)) + self.heads * padded(self.queries));
            Scratch::len(threads, 2 * heads.columns_len(), shared)
        };
        len(engine).max(len(engine.widened()))
    }

    /// Packs the queries and the keys, only to learn their scales. `scratch` has the gradient's length.
    fn has_sharp_head(&self, engine: Engine, pool: &mut Pool, maps: [&[f32]; 2], scratch: &mut [f32]) -> bool {
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        assert!(maps[0].len() == self.queries * heads.stride && maps[1].len() == self.keys * heads.stride);
        let scratch = Scratch::new(scratch, pool.threads());
        // SAFETY: the lengths are checked, the scratch has room for two packed maps, and an engine's instructions exist.
        engine.layout().encoding.is_scaled()
            && dispatch!(engine, A => unsafe {
                let queries = heads.pack::<A>(pool, (maps[0], None), &|_| true, scratch, 0);
                let keys = heads.pack::<A>(pool, (maps[1], None), &|_| true, scratch, heads.packed_len(self.queries));
                (0..self.heads).any(|head| {
                    self.is_too_sharp(A::ENCODING, queries.largest_scale::<A>(head), keys.largest_scale::<A>(head))
                })
            })
    }

    /// From the query, the key, the value, the output and its gradient, to the first three's gradients.
    pub fn gradients(
        &self,
        (engine, pool): (Engine, &mut Pool),
        maps @ [query, key, value, output, gradient]: [&[f32]; 5],
        gradients: [&mut [f32]; 3],
        scratch: &mut [f32],
    ) {
        assert!(scratch.len() >= self.gradient_scratch_len(engine, pool.threads()));
        let engine = if self.has_sharp_head(engine, pool, [query, key], scratch) { engine.widened() } else { engine };
        let heads = Heads::new(self.heads, self.head_size, engine.layout());
        assert!([query, output, gradient, gradients[0]].iter().all(|map| map.len() == self.queries * heads.stride));
        assert!([key, value, gradients[1], gradients[2]].iter().all(|map| map.len() == self.keys * heads.stride));
        let (scratch, second) = (Scratch::new(scratch, pool.threads()), heads.packed_len(self.queries.max(self.keys)));
        // SAFETY: the scratch's length is checked.
        let statistics = unsafe { scratch.shared(2 * second) };
        let job = Job { attention: self, heads, maps, gradients: gradients.map(Disjoint::new), statistics };
        // SAFETY: the lengths are checked, an engine's instructions exist, and each task writes its
        // own tokens of one head.
        dispatch!(engine, A => unsafe {
            let own = |thread: usize| [0, 1].map(|half| scratch.own(thread).add(half * heads.columns_len()));
            let packed = [heads.pack::<A>(pool, (key, Some(key)), &|_| true, scratch, 0), heads.pack::<A>(pool, (value, None), &|_| true, scratch, second)];
            let blocks = self.queries.div_ceil(A::LAYOUT.panel);
            pool.run(self.heads * blocks, &|task, thread| {
                A::compile(#[inline(always)] || job.queries::<A>(packed, [task % blocks * A::LAYOUT.panel, task / blocks], own(thread)));
            });
            let packed = [(query, 0), (gradient, second)].map(|(map, offset)| heads.pack::<A>(pool, (map, Some(map)), &|_| true, scratch, offset));
            let blocks = self.keys.div_ceil(A::LAYOUT.panel);
            pool.run(self.heads * blocks, &|task, thread| {
                A::compile(#[inline(always)] || job.keys::<A>(packed, [task % blocks * A::LAYOUT.panel, task / blocks], own(thread)));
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
        place @ [first, head]: [usize; 2],
        own: [*mut f32; 2],
    ) {
        let (heads, scale, [query, .., output, gradient]) = (self.heads, self.attention.scale, self.maps);
        let (queries, gradients) =
            (heads.columns::<A>(query, place, own[0]), heads.columns::<A>(gradient, place, own[1]));
        let (mut softmax, mut means) = (RunningSoftmax::new(heads, scale), [0.0; WIDEST]);
        for column in 0..queries.count {
            let (output, gradient) = (heads.of(output, first + column, head), heads.of(gradient, first + column, head));
            let mut sums = A::Vector::splat(0.0);
            for at in (0..heads.size).step_by(A::Vector::LANES) {
                let (lanes, output, gradient) = (heads.size - at, output.as_ptr().add(at), gradient.as_ptr().add(at));
                sums = A::Vector::load_first(output, lanes).mul_add(A::Vector::load_first(gradient, lanes), sums);
            }
            means[column] = sums.sum();
        }
        for chunk in 0..self.attention.keys.div_ceil(CHUNK) {
            softmax.absorb::<A>(queries, keys.score::<A>([head, chunk], queries), chunk);
            for at in (0..values.score::<A>([head, chunk], gradients) * A::LAYOUT.panel).step_by(A::Vector::LANES) {
                let slope = A::Vector::load(gradients.scores.add(at))
                    - A::Vector::load(means.as_ptr().add(at % A::LAYOUT.panel));
                (A::Vector::load(queries.scores.add(at)) * slope).store(queries.scores.add(at));
            }
            keys.mix::<A>([head, chunk], queries);
        }
        heads.write::<A>(queries, softmax.totals.map(|total| scale / total), self.gradients[0], place);
        for column in 0..queries.count {
            let [log, mean] = self.statistics(head, first + column);
            (*log, *mean) = (softmax.peaks[column] + softmax.totals[column].log2(), means[column]);
        }
    }

    #[inline(always)]
    unsafe fn keys<A: Arithmetic>(
        &self,
        [queries, gradients]: [Packed; 2],
        place @ [_, head]: [usize; 2],
        own: [*mut f32; 2],
    ) {
        let (heads, scale, [_, key, value, ..]) = (self.heads, self.attention.scale, self.maps);
        let (keys, values) = (heads.columns::<A>(key, place, own[0]), heads.columns::<A>(value, place, own[1]));
        for chunk in 0..self.attention.queries.div_ceil(CHUNK) {
            queries.score::<A>([head, chunk], keys);
            for query in 0..gradients.score::<A>([head, chunk], values) {
                let [log, mean] = self.statistics(head, chunk * CHUNK + query);
                for at in (query * A::LAYOUT.panel..(query + 1) * A::LAYOUT.panel).step_by(A::Vector::LANES) {
                    let (score, slope) = (keys.scores.add(at), values.scores.add(at));
                    let power = A::Vector::load(score).scaled_add(scale * LOG2_E, A::Vector::splat(-*log));
                    let weight = RunningSoftmax::weight::<A>(A::Vector::splat(0.0).min(power));
                    (weight * (A::Vector::load(slope) - A::Vector::splat(*mean))).store(score);
                    weight.store(slope);
                }
            }
            queries.mix::<A>([head, chunk], keys);
            gradients.mix::<A>([head, chunk], values);
        }
        heads.write::<A>(keys, [scale; WIDEST], self.gradients[1], place);
        heads.write::<A>(values, [1.0; WIDEST], self.gradients[2], place);
    }
}
