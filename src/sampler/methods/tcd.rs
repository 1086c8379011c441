//! Sampling of a model made by trajectory consistency distillation (Zheng et al. 2024): DDIM's step to a time
//! below the next one, and then the forward process back up to it.

use crate::process::{Level, Rounding, Spacing};
use crate::sampler::method::{End, EtaRange, Method, Trajectory};
use crate::sampler::step::{Step, constant_noise_step, each_step};
use crate::sampler::sum::Term::{Fresh, Noise};

pub const METHOD: Method = Method {
    eta: Some(EtaRange { default: 0.0, largest: 1.0 }),
    end: End::Clean,
    ..Method::new(Spacing::Distilled, Rounding::Ode, steps)
};

/// `eta` is the paper's γ: how far below the next time a step goes, as a share of that time.
fn steps(trajectory: &Trajectory) -> Vec<Step> {
    let &Trajectory { schedule, eta, .. } = trajectory;
    each_step(trajectory.levels, |n, s, t| {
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
        signal * constant_noise_step(n, s, below, Noise(n)) + below.transition_variance(t).sqrt() * Fresh(n)
    })
}
