//! Which of an attention's heads need their scores in `f32`.
//!
//! A softmax turns an error in a score into the same relative error in a weight, and a scaled product's error is in
//! proportion to |q| |k|. That is large in a head that attends sharply, and in one whose channels are uneven.

use std::sync::atomic::{AtomicU32, Ordering};

use super::attention::Attention;
use super::buffer::padded;
use super::engine::{Engine, dispatch_vector};
use super::layout::Encoding;
use super::pool::Pool;
use super::vector::Vector;

/// Tokens in one task.
const TOKENS: usize = 64;
/// Heads that are measured in one pass.
const HEADS: usize = 32;

impl Attention {
    /// The heads whose scores would be too rough in the engine's own encoding, in order.
    pub(super) fn sharp_heads(&self, engine: Engine, pool: &mut Pool, query: &[f32], key: &[f32]) -> Vec<usize> {
        // The largest `scale · |q| |k|` at which a weight is still right to about 1%.
        let limit = match engine.layout().encoding {
            Encoding::F32 => return Vec::new(),
            Encoding::F16 => 64.0,
            _ => 512.0,
        };
        let mut sharp = Vec::new();
        for first in (0..self.heads).step_by(HEADS) {
            let heads = first..self.heads.min(first + HEADS);
            let [queries, keys] = self.longest(engine, pool, [query, key], heads.clone());
            let bounds = queries.into_iter().zip(keys).map(|(query, key)| self.scale * query * key);
            sharp.extend(heads.zip(bounds).filter(|&(_, bound)| bound > limit).map(|(head, _)| head));
        }
        sharp
    }

    /// The greatest length of any token in each of these heads, for each map.
    fn longest(
        &self,
        engine: Engine,
        pool: &mut Pool,
        maps: [&[f32]; 2],
        heads: std::ops::Range<usize>,
    ) -> [[f32; HEADS]; 2] {
        let stride = padded(self.heads * self.head_size);
        // Positive floats are in the order of their bits.
        let squares = [(); 2].map(|()| [(); HEADS].map(|()| AtomicU32::new(0)));
        let tasks = self.queries.max(self.keys).div_ceil(TOKENS);
        // SAFETY: an engine's instructions exist, and each load stays within a head's slice.
        dispatch_vector!(engine, V => pool.run(tasks, &|task, _| unsafe {
            V::compile(#[inline(always)] || {
                for (map, squares) in maps.iter().zip(&squares) {
                    let mut largest = [0f32; HEADS];
                    for token in map.chunks_exact(stride).skip(task * TOKENS).take(TOKENS) {
                        for (head, largest) in heads.clone().zip(&mut largest) {
                            let values = &token[head * self.head_size..][..self.head_size];
                            let mut sums = V::splat(0.0);
                            for at in (0..values.len()).step_by(V::LANES) {
                                let value = V::load_first(values.as_ptr().add(at), values.len() - at);
                                sums = value.mul_add(value, sums);
                            }
                            *largest = largest.max(sums.sum());
                        }
                    }
                    for (shared, largest) in squares.iter().zip(&largest[..heads.len()]) {
                        shared.fetch_max(largest.to_bits(), Ordering::Relaxed);
                    }
                }
            })
        }));
        squares.map(|squares| squares.map(|square| f32::from_bits(square.into_inner()).sqrt()))
    }
}
