//! The optimiser's step and the moving average of the weights, in one pass over memory.

use std::slice::from_raw_parts_mut;

use crate::kernels::buffer::CACHE_LINE;
use crate::kernels::dispatch::dispatch_vector;
use crate::kernels::engine::Engine;
use crate::kernels::pointer::SharedMut;
use crate::kernels::pool::Pool;
use crate::kernels::simd::Vector;
use crate::kernels::split::part_range;

const VALUES_PER_TASK: usize = 1 << 14;

const BETA1: f64 = 0.9;
const BETA2: f64 = 0.999;
const EPSILON: f32 = 1e-8;

/// One step of AdamW (Loshchilov and Hutter 2019), with PyTorch's constants.
#[derive(Clone, Copy)]
pub struct AdamW {
    /// Counted from 1.
    pub step: usize,
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// Multiplies the gradient first, to clip it.
    pub gradient_scale: f32,
    /// How far the moving average goes towards the new weights.
    pub ema_rate: f32,
}

/// A tensor, and what the optimiser keeps for each of its values.
pub struct AdamState<'a> {
    pub values: &'a mut [f32],
    pub first_moment: &'a mut [f32],
    pub second_moment: &'a mut [f32],
    /// The moving average of the values.
    pub average: &'a mut [f32],
}

impl AdamW {
    /// Updates one tensor's weights, Adam's two moments of it, and its moving average.
    pub fn run(self, engine: Engine, pool: &mut Pool, gradient: &[f32], state: AdamState) {
        let state = [state.values, state.first_moment, state.second_moment, state.average];
        assert!(state.iter().all(|values| values.len() == gradient.len()));
        let state = state.map(SharedMut::new);
        let bias_correction = |beta: f64| (1.0 - beta.powf(self.step as f64)) as f32;
        let step_size = self.learning_rate / bias_correction(BETA1);
        let root_correction = 1.0 / bias_correction(BETA2).sqrt();
        let decay_factor = 1.0 - self.learning_rate * self.weight_decay;
        // SAFETY: the CPU supports `V`. The four buffers are distinct and as long as the gradient, and each task makes
        // slices of its own range only.
        dispatch_vector!(engine, V => unsafe {
            pool.run(gradient.len().div_ceil(VALUES_PER_TASK), &|task, _| {
                let range = part_range(task, VALUES_PER_TASK, gradient.len());
                let [weights, first_moments, second_moments, averages] =
                    state.map(|values| from_raw_parts_mut(values.at(range.start), range.len()));
                let gradient = &gradient[range];
                // The compiler vectorises this loop for `V`'s instructions.
                V::with_features(#[inline(always)] move || {
                    let state = weights.iter_mut().zip(first_moments).zip(second_moments).zip(averages);
                    for ((((weight, first_moment), second_moment), average), gradient) in state.zip(gradient) {
                        let gradient = gradient * self.gradient_scale;
                        *first_moment += (1.0 - BETA1) as f32 * (gradient - *first_moment);
                        *second_moment += (1.0 - BETA2) as f32 * (gradient * gradient - *second_moment);
                        let denominator = second_moment.sqrt() * root_correction + EPSILON;
                        *weight = decay_factor * *weight - step_size * *first_moment / denominator;
                        *average += self.ema_rate * (*weight - *average);
                    }
                })
            });
        });
    }
}

/// The order of the additions is fixed, so the result is the same at any thread count and on any instruction set.
pub fn sum_of_squares(engine: Engine, pool: &mut Pool, values: &[f32]) -> f64 {
    const MAX_TASKS: usize = 16;
    let task_len = values.len().div_ceil(MAX_TASKS).max(VALUES_PER_TASK);
    let mut sums = [0.0; MAX_TASKS];
    let out = SharedMut::new(&mut sums);
    // SAFETY: the CPU supports `V`. `task_len` allows at most `MAX_TASKS` tasks, and each writes only its own sum.
    dispatch_vector!(engine, V => unsafe {
        pool.run(values.len().div_ceil(task_len), &|task, _| {
            let values = &values[part_range(task, task_len, values.len())];
            *out.at(task) = V::with_features(#[inline(always)] || partial_sum_of_squares(values));
        });
    });
    sums.into_iter().map(f64::from).sum()
}

#[inline(always)]
fn partial_sum_of_squares(values: &[f32]) -> f32 {
    const ACCUMULATORS: usize = 2 * CACHE_LINE;
    let (groups, rest) = values.as_chunks::<ACCUMULATORS>();
    let mut squares = [0.0; ACCUMULATORS];
    for group in groups {
        for lane in 0..ACCUMULATORS {
            squares[lane] += group[lane] * group[lane];
        }
    }
    squares.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>()
}
