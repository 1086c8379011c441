//! Ancestral sampling of blurring diffusion: DDPM's posterior step, with an α for each frequency.

use super::plan::Term::{Fresh, Noise, State};
use super::plan::{Step, Term, each_step};
use crate::process::{Blur, Level};

/// Weights that differ for each DCT coefficient. A table of them would grow with steps times pixels,
/// so each step's are computed when it is reached.
#[derive(Clone, Debug)]
pub struct Blurring {
    pub blur: Blur,
    pub levels: Vec<Level>,
}

impl Blurring {
    /// Which terms each step reads. No later step could remove noise, so the last one returns its mean.
    pub fn steps(&self) -> Vec<Step> {
        each_step(&self.levels, |n, _, _| 1.0 * State(n) + Noise(n) + f64::from(n + 2 < self.levels.len()) * Fresh(n))
    }

    /// Sets the weights of step `n`'s terms, for each coefficient of one channel.
    pub fn weigh(&self, n: usize, weights: &mut Vec<[f32; 3]>) {
        let (s, t) = (self.levels[n], self.levels[n + 1]);
        weights.clear();
        weights.extend(self.blur.damping(s.index).zip(self.blur.damping(t.index)).map(|(from, to)| {
            let kept = s.alpha * from / (t.alpha * to);
            let added_share = 1.0 - (kept * t.sigma / s.sigma).powi(2);
            [1.0 / kept, -added_share * s.sigma / kept, t.sigma * added_share.sqrt()].map(|weight| weight as f32)
        }));
    }

    /// A term's place among the weights.
    pub fn column(term: Term) -> usize {
        match term {
            Noise(_) => 1,
            Fresh(_) => 2,
            _ => 0,
        }
    }
}
