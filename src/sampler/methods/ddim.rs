//! DDIM (Song et al. 2021).

use crate::process::{Rounding, Spacing};
use crate::sampler::method::{End, EtaRange, Method, Trajectory};
use crate::sampler::step::{Step, each_step};
use crate::sampler::sum::Term::{Fresh, Noise};

pub const METHOD: Method = Method {
    eta: Some(EtaRange { default: 0.0, largest: 1.0 }),
    takes_variance: true,
    end: End::AsCheckpoint,
    ..Method::new(Spacing::Trailing, Rounding::Ancestral, steps)
};

fn steps(trajectory: &Trajectory) -> Vec<Step> {
    each_step(trajectory.levels, |n, s, t| {
        let deviation = trajectory.eta * t.posterior_deviation(s);
        let remaining = (t.sigma * t.sigma - deviation * deviation).max(0.0).sqrt();
        t.alpha * trajectory.clipped_clean(n) + remaining * Noise(n) + deviation * Fresh(n)
    })
}
