//! What a sampler needs of a network.

use anyhow::{Result, bail};

/// A network that estimates the noise in images, or whatever its schedule says it predicts.
pub trait Denoiser {
    /// Evaluates the images that lie one after another in `samples`, each `[channels, height, width]`,
    /// all at one timestep, which may lie between two training steps.
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()>;

    /// The variance of each pixel of the clean images, given the samples that it last evaluated.
    fn clean_variances(&mut self, _variances: &mut [f32]) -> Result<()> {
        bail!("this model has no estimate of its variance")
    }
}
