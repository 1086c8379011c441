//! Ancestral sampling of blurring diffusion: DDPM's posterior step, with an α for each frequency.

use super::step::{Step, each_step};
use super::sum::Term;
use super::sum::Term::{Fresh, Noise, State};
use crate::process::{Blur, Level};

/// Weights that differ for each DCT coefficient. A table of them would grow with steps times pixels,
/// so each step's are computed when it is reached.
#[derive(Clone, Debug)]
pub struct Blurring {
    pub blur: Blur,
    /// The ends of the steps, noisiest first.
    pub levels: Vec<Level>,
}

/// The weights of one step's terms at one frequency.
#[derive(Clone, Copy, Debug)]
pub struct FrequencyWeights {
    of_state: f32,
    of_noise: f32,
    of_fresh: f32,
}

impl FrequencyWeights {
    pub fn of(&self, term: Term) -> f32 {
        match term {
            Noise(_) => self.of_noise,
            Fresh(_) => self.of_fresh,
            _ => self.of_state,
        }
    }
}

impl Blurring {
    /// Which terms each step reads. No later step could remove noise, so the last one returns its mean.
    pub fn steps(&self) -> Vec<Step> {
        each_step(&self.levels, |n, _, _| {
            let mean = 1.0 * State(n) + Noise(n);
            if n + 2 == self.levels.len() { mean } else { mean + Fresh(n) }
        })
    }

    /// The weights of step `n`, for each coefficient of one channel.
    pub fn weights(&self, n: usize) -> impl Iterator<Item = FrequencyWeights> {
        let s = self.levels[n];
        let t = self.levels[n + 1];
        self.blur.damping(s.index).zip(self.blur.damping(t.index)).map(move |(damping_at_s, damping_at_t)| {
            let signal_ratio = s.alpha * damping_at_s / (t.alpha * damping_at_t);
            // The share of the noise's variance at `s` that the forward process has added since `t`.
            let added_share = 1.0 - (signal_ratio * t.sigma / s.sigma).powi(2);
            FrequencyWeights {
                of_state: (1.0 / signal_ratio) as f32,
                of_noise: (-added_share * s.sigma / signal_ratio) as f32,
                of_fresh: (t.sigma * added_share.sqrt()) as f32,
            }
        })
    }
}
