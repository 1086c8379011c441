//! Attention's gradients, with the scores computed again (Dao et al. 2022).
//!
//! With the weights P and dP = dO Vᵀ, the scores' gradient is dS = P ∘ (dP − δ), where δ is each query's output dotted
//! with its gradient. The tasks of a first pass are panels of queries, and give dQ. Those of a second pass are panels
//! of keys, and give dK and dV. That repeats two products, but no two tasks add to one gradient.

use std::f32::consts::LOG2_E;

use crate::kernels::attention::{Attention, Qkv};
use crate::kernels::buffer::padded;
use crate::kernels::dispatch::dispatch;
use crate::kernels::engine::Engine;
use crate::kernels::heads::{CHUNK, Heads, MAX_PANEL, PackedTokens, PanelPosition, TokenMaps, TokenPanel};
use crate::kernels::layout::Encoding;
use crate::kernels::pointer::SharedMut;
use crate::kernels::pool::Pool;
use crate::kernels::scratch::Scratch;
use crate::kernels::sharpness::is_too_sharp;
use crate::kernels::simd::{Arithmetic, Vector};
use crate::kernels::softmax::OnlineSoftmax;

/// What attention's backward pass reads.
pub struct AttentionMaps<'a> {
    pub inputs: Qkv<&'a [f32]>,
    pub output: &'a [f32],
    pub output_gradient: &'a [f32],
}

impl Attention {
    /// Each thread has two panels. The threads share two packed maps, and then two statistics for each query.
    pub fn gradient_scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let len = |engine: Engine| {
            let heads = self.heads_for(engine);
            let shared_len = 2 * (self.max_packed_len(heads) + self.heads * padded(self.queries));
            Scratch::required_len(threads, 2 * heads.panel_scratch_len(), shared_len)
        };
        len(engine).max(len(engine.with_f32()))
    }

    fn max_packed_len(&self, heads: Heads) -> usize {
        heads.packed_len(self.queries.max(self.keys))
    }

    /// Computes the gradients of the query, the key and the value. If any head is too sharp, all are done in `f32`.
    pub fn gradients(
        &self,
        engine: Engine,
        pool: &mut Pool,
        maps: AttentionMaps,
        gradients: Qkv<&mut [f32]>,
        scratch: &mut [f32],
    ) {
        let AttentionMaps { inputs, output, output_gradient } = maps;
        let heads = self.heads_for(engine);
        for map in [inputs.query, output, output_gradient, gradients.query] {
            assert_eq!(map.len(), heads.map_len(self.queries));
        }
        for map in [inputs.key, inputs.value, gradients.key, gradients.value] {
            assert_eq!(map.len(), heads.map_len(self.keys));
        }
        assert!(scratch.len() >= self.gradient_scratch_len(engine, pool.threads()));
        let args = BackwardArgs {
            attention: self,
            heads,
            inputs,
            output,
            output_gradient,
            gradients: gradients.map(SharedMut::new),
            scratch: Scratch::new(scratch, pool.threads()),
        };
        let needs_f32 = engine.layout().encoding.is_scaled() && {
            // SAFETY: the CPU supports `A`, `heads` has its layout, and the lengths are asserted above.
            dispatch!(engine, A => unsafe { args.has_sharp_head::<A>(pool) })
        };
        let engine = if needs_f32 { engine.with_f32() } else { engine };
        let args = BackwardArgs { heads: self.heads_for(engine), ..args };
        // SAFETY: the CPU supports `A`, and `heads` has its layout. The maps' lengths do not depend on the layout, and
        // the scratch's length covers both.
        dispatch!(engine, A => unsafe { args.run::<A>(pool) });
    }
}

/// The arguments of one backward pass.
///
/// They are *valid for `A`* if `heads` has `A`'s layout, every map has the attention's number of queries or keys, and
/// `scratch` was made for the pool from at least [`Attention::gradient_scratch_len`] floats.
struct BackwardArgs<'a> {
    attention: &'a Attention,
    heads: Heads,
    inputs: Qkv<&'a [f32]>,
    output: &'a [f32],
    output_gradient: &'a [f32],
    gradients: Qkv<SharedMut>,
    scratch: Scratch,
}

/// What the first pass leaves for the second, with a value for each query of one head.
struct QueryStatistics {
    /// The base-2 logarithm of the softmax's denominator.
    log_denominators: *mut f32,
    /// δ, the output dotted with its gradient.
    deltas: *mut f32,
}

impl BackwardArgs<'_> {
    /// Packs two sets of maps, one after the other in the shared scratch.
    ///
    /// # Safety
    /// The CPU supports `A`, `self` is valid for it, and the maps are among its own.
    unsafe fn pack_pair<A: Arithmetic>(
        &self,
        pool: &mut Pool,
        first: TokenMaps,
        second: TokenMaps,
    ) -> (PackedTokens, PackedTokens) {
        let first = PackedTokens::pack::<A>(self.heads, pool, first, self.scratch, 0);
        let second_offset = self.attention.max_packed_len(self.heads);
        (first, PackedTokens::pack::<A>(self.heads, pool, second, self.scratch, second_offset))
    }

    /// Packs the queries and the keys, only to learn their scales.
    ///
    /// # Safety
    /// The CPU supports `A`, and `self` is valid for it.
    unsafe fn has_sharp_head<A: Arithmetic>(&self, pool: &mut Pool) -> bool {
        let Qkv { query, key, .. } = self.inputs;
        let (queries, keys) =
            self.pack_pair::<A>(pool, TokenMaps::all_heads(query, None), TokenMaps::all_heads(key, None));
        (0..self.heads.count).any(|head| {
            is_too_sharp(A::ENCODING, self.attention.scale, queries.max_scale::<A>(head), keys.max_scale::<A>(head))
        })
    }

    /// # Safety
    /// The CPU supports `A`, and `self` is valid for it.
    unsafe fn run<A: Arithmetic>(&self, pool: &mut Pool) {
        let Qkv { query, key, value } = self.inputs;
        let (keys, values) =
            self.pack_pair::<A>(pool, TokenMaps::all_heads(key, Some(key)), TokenMaps::all_heads(value, None));
        pool.run(self.heads.panel_count(self.attention.queries), &|task, thread| {
            let position = self.heads.panel_position(self.attention.queries, task);
            A::with_features(
                #[inline(always)]
                || self.query_gradient::<A>(keys, values, position, thread),
            );
        });

        let (queries, output_gradients) = self.pack_pair::<A>(
            pool,
            TokenMaps::all_heads(query, Some(query)),
            TokenMaps::all_heads(self.output_gradient, Some(self.output_gradient)),
        );
        pool.run(self.heads.panel_count(self.attention.keys), &|task, thread| {
            let position = self.heads.panel_position(self.attention.keys, task);
            A::with_features(
                #[inline(always)]
                || self.key_and_value_gradients::<A>(queries, output_gradients, position, thread),
            );
        });
    }

    /// # Safety
    /// `self` is valid, and `head` is below the head count.
    #[inline(always)]
    unsafe fn statistics(&self, head: usize) -> QueryStatistics {
        let len = padded(self.attention.queries);
        let statistics = self.scratch.shared(2 * self.attention.max_packed_len(self.heads) + 2 * head * len);
        QueryStatistics { log_denominators: statistics.at(0), deltas: statistics.at(len) }
    }

    /// The first pass, for one panel of queries.
    ///
    /// # Safety
    /// The CPU supports `A`, and `self`, `keys` and `values` are valid for it. `position` is a panel of the queries
    /// that no other thread has, and `thread` is the running thread's index.
    #[inline(always)]
    unsafe fn query_gradient<A: Arithmetic>(
        &self,
        keys: PackedTokens,
        values: PackedTokens,
        position: PanelPosition,
        thread: usize,
    ) {
        let scale = self.attention.scale;
        let first_scratch = self.scratch.private(thread);
        let second_scratch = first_scratch.add(self.heads.panel_scratch_len());
        let queries = TokenPanel::encode::<A>(self.heads, self.inputs.query, position, first_scratch);
        let output_gradients = TokenPanel::encode::<A>(self.heads, self.output_gradient, position, second_scratch);
        let mut deltas = [0.0; MAX_PANEL];
        for column in 0..queries.token_count {
            deltas[column] = self.delta::<A::Vector>(position.first_token + column, position.head);
        }

        let mut softmax = OnlineSoftmax::new(scale);
        for chunk in 0..keys.chunk_count() {
            let key_count = keys.compute_scores::<A>(chunk, queries);
            softmax.update::<A>(queries, key_count, chunk, Encoding::F32);
            values.compute_scores::<A>(chunk, output_gradients);
            // The queries' scores go from P to dS. Both still lack the division by the denominator.
            for at in (0..key_count * A::LAYOUT.panel).step_by(A::Vector::LANES) {
                let weight = A::Vector::load(queries.scores.add(at));
                let weight_gradient = A::Vector::load(output_gradients.scores.add(at));
                let delta = A::Vector::load(deltas.as_ptr().add(at % A::LAYOUT.panel));
                (weight * (weight_gradient - delta)).store(queries.scores.add(at));
            }
            keys.add_weighted::<A>(chunk, queries);
        }
        queries.write_sums::<A>(softmax.denominators.map(|denominator| scale / denominator), self.gradients.query);

        let statistics = self.statistics(position.head);
        for column in 0..queries.token_count {
            let query = position.first_token + column;
            *statistics.log_denominators.add(query) = softmax.maxima[column] + softmax.denominators[column].log2();
            *statistics.deltas.add(query) = deltas[column];
        }
    }

    /// One head of a query's output, dotted with its gradient.
    ///
    /// # Safety
    /// The CPU supports `V`.
    #[inline(always)]
    unsafe fn delta<V: Vector>(&self, query: usize, head: usize) -> f32 {
        let output = self.heads.channels(self.output, query, head).as_ptr();
        let gradient = self.heads.channels(self.output_gradient, query, head).as_ptr();
        let mut sum = V::splat(0.0);
        for at in (0..self.heads.size).step_by(V::LANES) {
            let lanes = self.heads.size - at;
            sum = V::load_partial(output.add(at), lanes).mul_add(V::load_partial(gradient.add(at), lanes), sum);
        }
        sum.reduce_sum()
    }

    /// The second pass, for one panel of keys.
    ///
    /// # Safety
    /// The CPU supports `A`, and `self`, `queries` and `output_gradients` are valid for it. The first pass has ended.
    /// `position` is a panel of the keys that no other thread has, and `thread` is the running thread's index.
    #[inline(always)]
    unsafe fn key_and_value_gradients<A: Arithmetic>(
        &self,
        queries: PackedTokens,
        output_gradients: PackedTokens,
        position: PanelPosition,
        thread: usize,
    ) {
        let scale = self.attention.scale;
        let first_scratch = self.scratch.private(thread);
        let second_scratch = first_scratch.add(self.heads.panel_scratch_len());
        let keys = TokenPanel::encode::<A>(self.heads, self.inputs.key, position, first_scratch);
        let values = TokenPanel::encode::<A>(self.heads, self.inputs.value, position, second_scratch);
        let statistics = self.statistics(position.head);
        for chunk in 0..queries.chunk_count() {
            let query_count = queries.compute_scores::<A>(chunk, keys);
            output_gradients.compute_scores::<A>(chunk, values);
            // The keys' scores go from S to dS, and the values' scores from dP to P.
            for query in 0..query_count {
                let minus_log = A::Vector::splat(-*statistics.log_denominators.add(chunk * CHUNK + query));
                let delta = A::Vector::splat(*statistics.deltas.add(chunk * CHUNK + query));
                for at in (query * A::LAYOUT.panel..(query + 1) * A::LAYOUT.panel).step_by(A::Vector::LANES) {
                    let exponent = A::Vector::load(keys.scores.add(at)).scaled_add(scale * LOG2_E, minus_log);
                    let weight = OnlineSoftmax::weight::<A>(A::Vector::splat(0.0).min(exponent));
                    let weight_gradient = A::Vector::load(values.scores.add(at));
                    (weight * (weight_gradient - delta)).store(keys.scores.add(at));
                    weight.store(values.scores.add(at));
                }
            }
            queries.add_weighted::<A>(chunk, keys);
            output_gradients.add_weighted::<A>(chunk, values);
        }
        keys.write_sums::<A>([scale; MAX_PANEL], self.gradients.key);
        values.write_sums::<A>([1.0; MAX_PANEL], self.gradients.value);
    }
}
