//! Improved PNDM (Zhang and Chen 2023): DDIM's step on an Adams–Bashforth mix of recent ε.

use super::plan::Term::Noise;
use super::plan::{Step, Sum, constant_noise_step, each_step};
use crate::process::Level;

const MIXES: [&[f64]; 4] = [&[1.0], &[3.0, -1.0], &[23.0, -16.0, 5.0], &[55.0, -59.0, 37.0, -9.0]];

pub fn steps(levels: &[Level], degree: usize) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        let mix = MIXES[degree.min(n)];
        let noise: Sum = mix.iter().enumerate().map(|(back, &weight)| weight * Noise(n - back)).sum();
        constant_noise_step(n, s, t, 1.0 / mix.iter().sum::<f64>() * noise)
    })
}
