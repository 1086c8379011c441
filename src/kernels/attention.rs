//! Multi-head attention with an online softmax (Dao et al. 2022), so that no score matrix is built.

use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::dispatch::dispatch;
use super::engine::Engine;
use super::heads::{CHUNK, Heads, PackedTokens, PanelPosition, TokenMaps, TokenPanel};
use super::pointer::SharedMut;
use super::pool::Pool;
use super::scratch::Scratch;
use super::sharpness::is_too_sharp;
use super::simd::Arithmetic;
use super::softmax::OnlineSoftmax;

/// `softmax(scale · Q Kᵀ) V` for each head, on feature maps with a pixel for each token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: usize,
    pub head_size: usize,
    pub queries: usize,
    pub keys: usize,
    pub scale: f32,
    /// Whether a query attends to no key with a higher index than its own.
    pub is_causal: bool,
}

/// One value for each of attention's three inputs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Qkv<T> {
    pub query: T,
    pub key: T,
    pub value: T,
}

impl<T> Qkv<T> {
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Qkv<U> {
        Qkv { query: convert(self.query), key: convert(self.key), value: convert(self.value) }
    }

    pub fn into_array(self) -> [T; 3] {
        [self.query, self.key, self.value]
    }
}

impl Attention {
    pub(super) fn heads_for(&self, engine: Engine) -> Heads {
        Heads::new(self.heads, self.head_size, engine.layout())
    }

    /// It is enough for the engine's own encoding, and for `f32`.
    pub fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let len = |engine: Engine| {
            let heads = self.heads_for(engine);
            Scratch::required_len(threads, heads.panel_scratch_len(), heads.packed_len(self.keys))
        };
        len(engine).max(len(engine.with_f32()))
    }

    pub fn operations(&self) -> usize {
        4 * self.heads * self.head_size * self.queries * self.keys
    }

    /// Queries whose scores the engine's encoding cannot hold well enough are left for a second pass in `f32`.
    pub fn run(&self, engine: Engine, pool: &mut Pool, inputs: Qkv<&[f32]>, out: &mut [f32], scratch: &mut [f32]) {
        let too_sharp = self.run_panels(engine, pool, None, inputs, out, scratch);
        if too_sharp.is_empty() {
            return;
        }
        // A panel in `f32` may be narrower, and then it takes several to cover the same queries.
        let f32_engine = engine.with_f32();
        let mut f32_panels = Vec::new();
        for PanelPosition { head, first_token } in too_sharp {
            let tokens = first_token..self.queries.min(first_token + engine.layout().panel);
            let first_tokens = tokens.step_by(f32_engine.layout().panel);
            f32_panels.extend(first_tokens.map(|first_token| PanelPosition { head, first_token }));
        }
        f32_panels.sort_unstable();
        self.run_panels(f32_engine, pool, Some(&f32_panels), inputs, out, scratch);
    }

    /// Computes the sorted panels of queries in `selection`, or else all. Returns those that were too sharp for the
    /// engine's encoding, and so were not written.
    pub(super) fn run_panels(
        &self,
        engine: Engine,
        pool: &mut Pool,
        selection: Option<&[PanelPosition]>,
        inputs: Qkv<&[f32]>,
        out: &mut [f32],
        scratch: &mut [f32],
    ) -> Vec<PanelPosition> {
        let heads = self.heads_for(engine);
        assert_eq!(inputs.query.len(), heads.map_len(self.queries));
        assert_eq!(inputs.key.len(), heads.map_len(self.keys));
        assert_eq!(out.len(), inputs.query.len());
        assert!(scratch.len() >= self.scratch_len(engine, pool.threads()));
        if let Some(selection) = selection {
            let is_panel = |at: &PanelPosition| {
                at.head < self.heads
                    && at.first_token < self.queries
                    && at.first_token.is_multiple_of(engine.layout().panel)
            };
            assert!(selection.iter().all(is_panel) && selection.is_sorted_by(|left, right| left < right));
        }

        let scratch = Scratch::new(scratch, pool.threads());
        let out = SharedMut::new(out);
        let is_head_needed =
            |head| selection.is_none_or(|selection| selection.binary_search_by_key(&head, |at| at.head).is_ok());
        let maps = TokenMaps { scored: inputs.key, summed: Some(inputs.value), is_head_needed: &is_head_needed };
        let tasks = selection.map_or(heads.panel_count(self.queries), <[_]>::len);
        let too_sharp = Mutex::new(Vec::new());
        // SAFETY: the CPU supports `A`, which has the layout of `heads`. The scratch has room for the packed keys and
        // for a panel on each thread. The positions are distinct panels of the queries, and `out` is as long as those.
        dispatch!(engine, A => unsafe {
            let keys = PackedTokens::pack::<A>(heads, pool, maps, scratch, 0);
            pool.run(tasks, &|task, thread| {
                let position = selection.map_or(heads.panel_position(self.queries, task), |selection| selection[task]);
                let is_written = A::with_features(#[inline(always)] || {
                    let queries = TokenPanel::encode::<A>(heads, inputs.query, position, scratch.private(thread));
                    self.attend::<A>(queries, keys, out)
                });
                if !is_written {
                    too_sharp.lock().unwrap_or_else(PoisonError::into_inner).push(position);
                }
            });
        });
        too_sharp.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Computes and writes the output of a panel of queries. If their scores need `f32`, it returns false instead.
    ///
    /// # Safety
    /// The CPU supports `A`. `queries` and `keys` are valid for `A` and have the same heads. `out` is as long as the
    /// map of queries, and no other thread writes the same position.
    #[inline(always)]
    unsafe fn attend<A: Arithmetic>(&self, queries: TokenPanel, keys: PackedTokens, out: SharedMut) -> bool {
        if A::ENCODING.is_scaled() {
            let key_scale = keys.max_scale::<A>(queries.position.head);
            if is_too_sharp(A::ENCODING, self.scale, queries.max_scale::<A>(), key_scale) {
                return false;
            }
        }
        let mut softmax = OnlineSoftmax::new(self.scale);
        let last_chunk = if self.is_causal { queries.position.first_token / CHUNK } else { usize::MAX };
        for chunk in (0..keys.chunk_count()).take_while(|&chunk| chunk <= last_chunk) {
            let key_count = keys.compute_scores::<A>(chunk, queries);
            if chunk == last_chunk {
                queries.mask_later_tokens::<A>(chunk * CHUNK, key_count);
            }
            softmax.update::<A>(queries, key_count, chunk, A::ENCODING);
            keys.add_by_weights::<A>(chunk, queries);
        }
        queries.write_sums::<A>(softmax.denominators.map(f32::recip), out);
        true
    }
}
