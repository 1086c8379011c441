//! Watching images take shape.

use std::ops::ControlFlow;

use anyhow::Result;
use ndarray::{Array3, ArrayView3};

use crate::error::Interrupted;
use crate::sampler::{Denoiser, Plan};

/// One image, after one evaluation of the network.
#[derive(Debug)]
#[non_exhaustive]
pub struct Preview {
    /// The image's number within the request.
    pub image: usize,
    /// The evaluations that have been made for it.
    pub step: usize,
    /// The evaluations that it takes.
    pub steps: usize,
    /// The network's estimate of the finished image. For a model with an autoencoder this is a
    /// latent, which [`Model::decode`](crate::Model::decode) turns into an image.
    pub estimate: Array3<f32>,
}

/// Sees each [`Preview`] of a request, and stops it by breaking.
pub type Watcher<'a> = dyn FnMut(Preview) -> ControlFlow<()> + 'a;

/// A denoiser that shows each of its estimates to the watcher, if there is one.
pub struct WatchedDenoiser<'a, 'b> {
    pub denoiser: &'a mut dyn Denoiser,
    pub watcher: Option<&'a mut Watcher<'b>>,
    pub plan: &'a Plan,
    pub shape: [usize; 3],
    pub first_image: usize,
    /// Those that it has made so far.
    pub evaluations: usize,
}

impl Denoiser for WatchedDenoiser<'_, '_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.denoiser.predict(samples, timestep, predictions)?;
        let Some(watcher) = &mut self.watcher else { return Ok(()) };
        let levels = self.plan.levels();
        let clean = self.plan.prediction().clean_weights(levels[self.evaluations]);
        self.evaluations += 1;
        let len = self.shape.iter().product();
        for (offset, (sample, prediction)) in samples.chunks_exact(len).zip(predictions.chunks_exact(len)).enumerate() {
            let sample = ArrayView3::from_shape(self.shape, sample)?;
            let prediction = ArrayView3::from_shape(self.shape, prediction)?;
            let preview = Preview {
                image: self.first_image + offset,
                step: self.evaluations,
                steps: levels.len(),
                estimate: clean.of_state as f32 * &sample + clean.of_output as f32 * &prediction,
            };
            if watcher(preview).is_break() {
                return Err(Interrupted.into());
            }
        }
        Ok(())
    }

    fn clean_variances(&mut self, variances: &mut [f32]) -> Result<()> {
        self.denoiser.clean_variances(variances)
    }
}
