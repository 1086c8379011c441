//! Steps with the best reverse variance (Analytic-DPM, Bao et al. 2022).

use std::f64::consts::FRAC_PI_2;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::ddim::posterior_deviation;
use super::plan::Term::{Fresh, State};
use super::plan::{Spread, Step, Term, each_step};
use crate::process::Level;

/// DDIM's mean, and the spread of the noise that each step adds to it. `clean` is [`Term::Clean`] or [`Term::Clipped`].
pub fn steps(levels: &[Level], eta: f64, clean: fn(usize) -> Term) -> (Vec<Step>, Vec<Spread>) {
    let (count, mut spreads) = (levels.len() - 1, Vec::new());
    let steps = each_step(levels, |n, s, t| {
        let r = eta * posterior_deviation(s, t);
        let of_state = (t.sigma * t.sigma - r * r).max(0.0).sqrt() / s.sigma;
        let of_clean = t.alpha - of_state * s.alpha;
        // The last step removes only a grey level or two of noise, and adds none.
        let cap = if n + 2 == count { (1.0 + eta) * 2.0 / 255.0 * FRAC_PI_2.sqrt() } else { f64::INFINITY };
        spreads.push(Spread { floor: r * r, slope: of_clean * of_clean, cap });
        of_state * State(n) + of_clean * clean(n) + f64::from(n + 1 < count) * Fresh(n)
    });
    (steps, spreads)
}

/// The mean variance of the clean image given a noisy one, at several timesteps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CleanVariances {
    /// In rising order.
    pub times: Vec<f32>,
    pub variances: Vec<f32>,
}

impl CleanVariances {
    pub fn check(&self) -> Result<()> {
        ensure!(self.times.len() >= 2 && self.times.is_sorted_by(|a, b| a < b), "times must rise");
        ensure!(self.variances.len() == self.times.len(), "variances does not fit times");
        Ok(())
    }

    pub fn at(&self, time: f32) -> f32 {
        let above = self.times.partition_point(|&other| other < time).clamp(1, self.times.len() - 1);
        let share = ((time - self.times[above - 1]) / (self.times[above] - self.times[above - 1])).clamp(0.0, 1.0);
        self.variances[above - 1] + share * (self.variances[above] - self.variances[above - 1])
    }
}
