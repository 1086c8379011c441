//! Improved PNDM (Zhang and Chen 2023): DDIM's step on an Adams–Bashforth mix of recent ε.

use crate::process::{Rounding, Spacing};
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, constant_noise_step, each_step};
use crate::sampler::sum::Sum;
use crate::sampler::sum::Term::Noise;

pub const METHOD: Method =
    Method { degree: Some(MIXES.len() - 1), ..Method::new(Spacing::Uniform, Rounding::Ode, steps) };

/// For each degree, the relative weights of the latest predictions, newest first.
const MIXES: [&[f64]; 4] = [&[1.0], &[3.0, -1.0], &[23.0, -16.0, 5.0], &[55.0, -59.0, 37.0, -9.0]];

fn steps(trajectory: &Trajectory) -> Vec<Step> {
    each_step(trajectory.levels, |n, s, t| {
        let mix = MIXES[trajectory.degree.min(n)];
        let noise: Sum = mix.iter().enumerate().map(|(back, &weight)| weight * Noise(n - back)).sum();
        constant_noise_step(n, s, t, 1.0 / mix.iter().sum::<f64>() * noise)
    })
}
