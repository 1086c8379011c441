//! Sampling of a model made by trajectory consistency distillation (Zheng et al. 2024): DDIM's step to a time
//! below the next one, and then the forward process back up to it.

use super::plan::Term::{Fresh, Noise};
use super::plan::{Step, constant_noise_step, each_step};
use crate::process::{Level, Schedule};

/// `eta` is the paper's γ: how far below the next time a step goes, as a share of that time.
pub fn steps(schedule: &Schedule, levels: &[Level], eta: f64) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        // The last step ends at training step 0, not at the clean image.
        if t == Level::CLEAN {
            return constant_noise_step(n, s, schedule.at(0.0), Noise(n));
        }
        if eta == 0.0 {
            return constant_noise_step(n, s, t, Noise(n));
        }
        // In `f32`, as diffusers rounds it.
        let below = schedule.at(((1.0 - eta) as f32 * t.index as f32).floor().into());
        let signal = t.alpha / below.alpha;
        signal * constant_noise_step(n, s, below, Noise(n)) + (1.0 - signal * signal).max(0.0).sqrt() * Fresh(n)
    })
}
