//! Multistep sampling of a latent consistency model (Luo et al. 2023): each step goes to the clean image, and
//! noises it again for the next.

use super::plan::Term::{Fresh, State};
use super::plan::{Step, Term, each_step};
use crate::process::Level;

/// The deviation of the data, which the models were distilled with.
const SIGMA_DATA: f64 = 0.5;

/// `clean` is [`Term::Clean`] or [`Term::Clipped`].
pub fn steps(levels: &[Level], timestep_scaling: f64, clean: fn(usize) -> Term) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        // The boundary condition: at time 0 the consistency function returns its input.
        let time = s.index * timestep_scaling;
        let c_skip = (SIGMA_DATA / time.hypot(SIGMA_DATA)).powi(2);
        let c_out = time / time.hypot(SIGMA_DATA);
        t.alpha * (c_out * clean(n) + c_skip * State(n)) + t.sigma * Fresh(n)
    })
}
