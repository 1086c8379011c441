//! Heun's method in the noise-to-signal ratio ρ (Karras et al. 2022): an Euler step, which a second evaluation at its
//! end corrects.
//!
//! The network cannot be evaluated at the clean image, so the last segment is a plain Euler step, and n segments take
//! 2n − 1 evaluations. An even count ends with two Euler steps, where the noise is lowest.

use super::euler;
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, constant_noise_step};
use crate::sampler::sum::Term::Noise;

pub const METHOD: Method = Method { segments: |evaluations| Some(evaluations / 2 + 1), steps, ..euler::PLAIN };

fn steps(trajectory: &Trajectory) -> Vec<Step> {
    let segments = trajectory.levels.len() - 1;
    let corrected_segments = trajectory.evaluations - segments;
    let mut steps = Vec::new();
    for (segment, &[s, t]) in trajectory.levels.array_windows().enumerate() {
        let n = steps.len();
        steps.push(Step { level: s, next: constant_noise_step(n, s, t, Noise(n)) });
        if segment < corrected_segments {
            steps.push(Step { level: t, next: constant_noise_step(n, s, t, 0.5 * (Noise(n) + Noise(n + 1))) });
        }
    }
    steps
}
