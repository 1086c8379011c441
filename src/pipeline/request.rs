//! What to generate.

use anyhow::Result;
use ndarray::{Array2, Array3};

use crate::error::require;
use crate::process::Spacing;
use crate::sampler::{Choices, Sampler, Variance};

const MOST_IMAGES: usize = 1_000_000;

/// The images to make. Start from `Request::default()`, since fields may be added.
#[derive(Clone, Debug)]
pub struct Request {
    /// How many images.
    pub count: usize,
    /// Image `i` gets the noise of `torch.manual_seed(seed + i)`.
    pub seed: u64,
    /// The exact number of network evaluations for each image. By default it is that of a solver that the
    /// user has tuned, the model's own, 10 for a shipped solver, or the nearest to 20 that the sampler can make.
    pub steps: Option<usize>,
    /// The way from noise to image.
    pub sampler: Sampler,
    /// The time grid, if not the sampler's usual one.
    pub spacing: Option<Spacing>,
    /// The noise that `ddim` and `tcd` (0 by default), or `euler-a` and `sde` (1 by default), add.
    pub eta: Option<f64>,
    /// The degree of the polynomial in `deis`, `deis-rho-ab` or `ipndm` (3 by default).
    pub degree: Option<usize>,
    /// The variance of `ddpm` or `ddim`, if not their usual one.
    pub variance: Option<Variance>,
    /// An image to start from: `[channels, height, width]`, from −1 to 1.
    pub image: Option<Array3<f32>>,
    /// How far into noise that image is taken, above 0 and up to 1. By default 0.75, or 1 with a mask.
    pub strength: Option<f64>,
    /// The pixels of that image to repaint. The others come back unchanged.
    pub mask: Option<Array2<bool>>,
    /// What to show, for a model that takes a prompt.
    pub prompt: Option<String>,
    /// What guidance steers away from.
    pub negative_prompt: Option<String>,
    /// How closely the prompt is followed, if not as is usual for the model. Up to 1 there is no guidance.
    pub cfg_scale: Option<f64>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            count: 1,
            seed: 42,
            steps: None,
            sampler: Sampler::Auto,
            spacing: None,
            eta: None,
            degree: None,
            variance: None,
            image: None,
            strength: None,
            mask: None,
            prompt: None,
            negative_prompt: None,
            cfg_scale: None,
        }
    }
}

impl Request {
    /// The sampler's options, checked as far as they can be without the model.
    pub(crate) fn choices(&self) -> Result<Choices> {
        require!(
            (1..=MOST_IMAGES).contains(&self.count),
            "--batch-count is {}, but must be from 1 to {MOST_IMAGES}",
            self.count
        );
        require!(
            self.image.is_some() || self.strength.is_none() && self.mask.is_none(),
            "--strength and --mask need --init-image"
        );
        let strength =
            self.image.as_ref().map(|_| self.strength.unwrap_or(if self.mask.is_some() { 1.0 } else { 0.75 }));
        let Self { sampler, steps, spacing, eta, degree, variance, .. } = *self;
        Choices { sampler, steps, spacing, eta, degree, variance, strength, usual_steps: None }.checked()
    }
}
