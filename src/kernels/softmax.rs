//! The online softmax, which takes its scores a chunk at a time.

use std::f32::consts::LOG2_E;

use super::heads::{MAX_PANEL, TokenPanel};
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

    /// 2 to an exponent of at most 0, as exactly as the arithmetic can use it. Weights below 2^-40 would change no sum,
    /// and would make slow subnormal products.
    #[inline(always)]
    pub fn weight<A: Arithmetic>(exponent: A::Vector) -> A::Vector {
        exponent.constant(-40.0).max(exponent).exp2_unclamped(Accuracy::for_encoding(A::ENCODING))
    }

    /// Replaces the scores of `key_count` keys by weights relative to the new maximum. After the first chunk, it also
    /// rescales the panel's sums to that maximum.
    ///
    /// # Safety
    /// The CPU supports `A`, `panel` is valid for `A`, and `key_count` is at most a chunk.
    #[inline(always)]
    pub unsafe fn update<A: Arithmetic>(&mut self, panel: TokenPanel, key_count: usize, chunk: usize) {
        for column in (0..A::LAYOUT.panel).step_by(A::Vector::LANES) {
            let maxima = self.maxima.as_mut_ptr().add(column);
            let denominators = self.denominators.as_mut_ptr().add(column);
            let score = |key: usize| panel.scores.add(key * A::LAYOUT.panel + column);

            // Four accumulators take turns, which hides the latency of the comparison.
            let mut largest = [A::Vector::load(score(0)); 4];
            for key in 1..key_count {
                largest = [largest[1], largest[2], largest[3], largest[0].max(A::Vector::load(score(key)))];
            }
            let largest = largest[0].max(largest[1]).max(largest[2].max(largest[3]));
            let old_maximum = A::Vector::load(maxima);
            let maximum = old_maximum.max(largest * A::Vector::splat(self.score_factor));
            let correction = (old_maximum - maximum).exp2(Accuracy::Full);

            let minus_maximum = A::Vector::splat(0.0) - maximum;
            let mut denominator = A::Vector::load(denominators) * correction;
            for key in 0..key_count {
                let weight =
                    Self::weight::<A>(A::Vector::load(score(key)).scaled_add(self.score_factor, minus_maximum));
                weight.store(score(key));
                denominator = denominator + weight;
            }
            maximum.store(maxima);
            denominator.store(denominators);
            if chunk > 0 {
                panel.scale_sums::<A>(column, correction);
            }
        }
    }
}
