//! Multistep sampling of a latent consistency model (Luo et al. 2023): each step goes to the clean image, and
//! noises it again for the next.

use crate::process::{Rounding, Spacing};
use crate::sampler::method::{End, Method, Trajectory};
use crate::sampler::step::{Step, each_step};
use crate::sampler::sum::Term::{Fresh, State};

pub const METHOD: Method = Method { end: End::Clean, ..Method::new(Spacing::Distilled, Rounding::Ode, steps) };

/// The deviation of the data, which the models were distilled with.
const SIGMA_DATA: f64 = 0.5;

fn steps(trajectory: &Trajectory) -> Vec<Step> {
    each_step(trajectory.levels, |n, s, t| {
        // The boundary condition: at time 0 the consistency function returns its input.
        let time = s.index * trajectory.schedule.config().timestep_scaling;
        let c_skip = (SIGMA_DATA / time.hypot(SIGMA_DATA)).powi(2);
        let c_out = time / time.hypot(SIGMA_DATA);
        t.alpha * (c_out * trajectory.clipped_clean(n) + c_skip * State(n)) + t.sigma * Fresh(n)
    })
}
