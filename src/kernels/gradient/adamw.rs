//! The optimiser's step and the moving average, in one pass over memory.

use std::slice::from_raw_parts_mut;

use crate::kernels::buffer::{Disjoint, LINE};
use crate::kernels::engine::dispatch_vector;
use crate::kernels::vector::Vector;
use crate::kernels::{Engine, Pool};

const TASK_LEN: usize = 1 << 14;
const TASKS: usize = 16;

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
    pub average_share: f32,
}

/// What a step changes, for one tensor: its weights, Adam's two moments, and the moving average.
pub type Moving<'a> = [&'a mut [f32]; 4];

impl AdamW {
    pub fn run(self, (engine, pool): (Engine, &mut Pool), gradient: &[f32], moving: Moving) {
        const DECAYS: [f64; 2] = [0.9, 0.999];
        const EPSILON: f32 = 1e-8;
        assert!(moving.iter().all(|values| values.len() == gradient.len()));
        let moving = moving.map(Disjoint::new);
        let [first_share, second_share] = DECAYS.map(|decay| (1.0 - decay) as f32);
        let [first_bias, second_bias] = DECAYS.map(|decay| (1.0 - decay.powf(self.step as f64)) as f32);
        let (rate, root_scale) = (self.learning_rate / first_bias, 1.0 / second_bias.sqrt());
        let kept = 1.0 - self.learning_rate * self.weight_decay;
        // SAFETY: the lengths are checked, an engine's instructions exist, and tasks do not overlap.
        dispatch_vector!(engine, V => pool.run(gradient.len().div_ceil(TASK_LEN), &|task, _| unsafe {
            let gradient = &gradient[task * TASK_LEN..gradient.len().min((task + 1) * TASK_LEN)];
            let [weights, first, second, average] =
                moving.map(|values| from_raw_parts_mut(values.at(task * TASK_LEN), gradient.len()));
            V::compile(#[inline(always)] move || {
                let state = weights.iter_mut().zip(first).zip(second).zip(average);
                for ((((weight, first), second), average), gradient) in state.zip(gradient) {
                    let gradient = gradient * self.gradient_scale;
                    *first += first_share * (gradient - *first);
                    *second += second_share * (gradient * gradient - *second);
                    *weight = kept * *weight - rate * *first / (second.sqrt() * root_scale + EPSILON);
                    *average += self.average_share * (*weight - *average);
                }
            })
        }));
    }
}

pub fn sum_of_squares((engine, pool): (Engine, &mut Pool), values: &[f32]) -> f64 {
    let (len, mut sums) = (values.len().div_ceil(TASKS).max(TASK_LEN), [0.0; TASKS]);
    let out = Disjoint::new(&mut sums);
    // SAFETY: an engine's instructions exist, and each task writes its own sum.
    dispatch_vector!(engine, V => pool.run(values.len().div_ceil(len), &|task, _| unsafe {
        *out.at(task) = V::compile(#[inline(always)] || {
            let (lines, rest) = values[task * len..values.len().min((task + 1) * len)].as_chunks::<{ 2 * LINE }>();
            let mut squares = [0.0; 2 * LINE];
            for line in lines {
                for lane in 0..2 * LINE {
                    squares[lane] += line[lane] * line[lane];
                }
            }
            squares.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>()
        });
    }));
    sums.into_iter().map(f64::from).sum()
}
