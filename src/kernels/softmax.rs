//! The online softmax, which takes its scores a chunk at a time.

use std::f32::consts::LOG2_E;

use super::encode::store_row_pair;
use super::heads::{CHUNK, MAX_PANEL, TokenPanel, gemm_depth};
use super::layout::{Encoding, Layout};
use super::simd::{Accuracy, Arithmetic, Vector};

/// The softmax of each column of a [`TokenPanel`], over the keys seen so far. It works in powers of 2.
pub struct OnlineSoftmax {
    /// The positive factor that turns a score into an exponent.
    score_factor: f32,
    /// The largest exponent of each column.
    pub maxima: [f32; MAX_PANEL],
    /// The sum of each column's weights, relative to its maximum.
    pub denominators: [f32; MAX_PANEL],
}

impl OnlineSoftmax {
    #[inline(always)]
    pub fn new(scale: f32) -> Self {
        Self { score_factor: scale * LOG2_E, maxima: [f32::MIN; MAX_PANEL], denominators: [0.0; MAX_PANEL] }
    }

    /// 2 to a small or negative exponent, as exactly as the arithmetic can use it. Weights below 2^-40 would change no sum,
    /// and would make slow subnormal products.
    #[inline(always)]
    pub fn weight<A: Arithmetic>(exponent: A::Vector) -> A::Vector {
        exponent.constant(-40.0).max(exponent).exp2_unclamped(Accuracy::for_encoding(A::ENCODING))
    }

    /// Turns the scores of `key_count` keys into weights relative to the new maximum, in the encoding `to`. In `f32` they
    /// replace the scores, and otherwise they are the panel's encoded weights. After the first chunk, it also rescales the
    /// panel's sums to that maximum.
    ///
    /// # Safety
    /// The CPU supports `A`, `panel` is valid for `A`, `key_count` is from 1 to a chunk, and `to` is `A`'s encoding or `f32`.
    #[inline(always)]
    pub unsafe fn update<A: Arithmetic>(&mut self, panel: TokenPanel, key_count: usize, chunk: usize, to: Encoding) {
        let layout = Layout { encoding: to, ..A::LAYOUT };
        let destination = if to.is_scaled() { panel.weights::<A>() } else { panel.scores };
        let depth = gemm_depth(key_count);
        for padding in key_count * A::LAYOUT.panel..depth * A::LAYOUT.panel {
            *panel.scores.add(padding) = f32::NEG_INFINITY;
        }
        for column in (0..A::LAYOUT.panel).step_by(A::Vector::LANES) {
            let maxima = self.maxima.as_mut_ptr().add(column);
            let denominators = self.denominators.as_mut_ptr().add(column);
            let score = |key: usize| panel.scores.add(key * A::LAYOUT.panel + column);

            // Four accumulators hide the latency of the comparison.
            let mut largest = [A::Vector::load(score(0)); 4];
            for key in (0..depth).step_by(4) {
                for index in 0..4 {
                    largest[index] = largest[index].max(A::Vector::load(score(key + index)));
                }
            }
            let chunk_maximum =
                largest[0].max(largest[1]).max(largest[2].max(largest[3])) * A::Vector::splat(self.score_factor);
            let old_maximum = A::Vector::load(maxima);
            let maximum = old_maximum.max(chunk_maximum);

            // The exponent that is stored as 1. A scaled chunk has its own, so that its weights fill their range.
            let unit = match to {
                Encoding::F32 => maximum,
                _ => chunk_maximum - A::Vector::splat(largest_weight_exponent(to)),
            };
            let minus_unit = A::Vector::splat(0.0) - unit;
            let mut sums = [A::Vector::splat(0.0); 2];
            for key in (0..depth).step_by(2) {
                let mut weights = sums;
                for index in 0..2 {
                    let exponent = A::Vector::load(score(key + index)).scaled_add(self.score_factor, minus_unit);
                    weights[index] = Self::weight::<A>(exponent);
                    sums[index] = sums[index] + weights[index];
                }
                store_row_pair(layout, weights, destination, key, column);
            }

            let mut sum = sums[0] + sums[1];
            if to.is_scaled() {
                let scale = A::Vector::splat(-60.0).max(unit - maximum).exp2_unclamped(Accuracy::Full);
                scale.store(destination.add(layout.values_len(depth) + column));
                sum = sum * scale;
            }
            let correction = (old_maximum - maximum).exp2(Accuracy::Full);
            A::Vector::load(denominators).mul_add(correction, sum).store(denominators);
            maximum.store(maxima);
            if chunk > 0 {
                panel.scale_sums::<A>(column, correction);
            }
        }
    }
}

/// The power of 2 that a chunk's largest weight is stored as. No sum overflows even if all its weights are that large, so
/// they need no pass to find their norm.
#[inline(always)]
fn largest_weight_exponent(encoding: Encoding) -> f32 {
    // Integer sums have room for a column with twice a row's norm.
    let largest_norm = if encoding == Encoding::I16 { 2.0 } else { 1.0 } / encoding.scale(1.0);
    (largest_norm / (CHUNK as f32).sqrt()).log2()
}
