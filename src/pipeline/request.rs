//! What to generate.

use anyhow::Result;

use crate::error::require;
use crate::process::Spacing;
use crate::sampler::{Method, Sampler};

const MOST_IMAGES: usize = 1_000_000;

/// The images to make. Start from `Request::default()`, since fields may be added.
#[derive(Clone, Debug)]
pub struct Request {
    /// How many images.
    pub count: usize,
    /// Image `i` gets the noise of `torch.manual_seed(seed + i)`.
    pub seed: u64,
    /// The exact number of network evaluations for each image.
    pub steps: usize,
    /// The way from noise to image.
    pub sampler: Sampler,
    /// The time grid, if not the sampler's usual one.
    pub spacing: Option<Spacing>,
    /// The noise that `ddim` (0 by default) or `sde` (1 by default) adds.
    pub eta: Option<f64>,
    /// The degree of the polynomial in `deis`, `deis-rho-ab` or `ipndm` (3 by default).
    pub degree: Option<usize>,
}

impl Default for Request {
    fn default() -> Self {
        Self { count: 1, seed: 42, steps: 20, sampler: Sampler::Auto, spacing: None, eta: None, degree: None }
    }
}

impl Request {
    /// Checks all that does not depend on the model, and makes the choices that are left open.
    pub(crate) fn method(&self) -> Result<Method> {
        require!(
            (1..=MOST_IMAGES).contains(&self.count),
            "--batch-count is {}, but must be from 1 to {MOST_IMAGES}",
            self.count
        );
        require!(self.steps > 0, "--steps is 0, but must be at least 1");
        Method::new(self.sampler, self.steps, self.spacing, self.eta, self.degree)
    }
}
