//! Watching images take shape.

use std::ops::ControlFlow;

use anyhow::Result;
use ndarray::{Array3, ArrayView3};

use crate::Interrupted;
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

pub type Watcher<'a> = dyn FnMut(Preview) -> ControlFlow<()> + 'a;

/// A denoiser that shows each of its estimates.
pub struct Watched<'a, 'b> {
    pub denoiser: &'a mut dyn Denoiser,
    pub watcher: &'a mut Watcher<'b>,
    pub plan: &'a Plan,
    pub shape: [usize; 3],
    /// The number of the first image, and the evaluations so far.
    pub first: usize,
    pub step: usize,
}

impl Denoiser for Watched<'_, '_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.denoiser.predict(samples, timestep, predictions)?;
        let (of_state, of_output) = self.plan.prediction.clean_weights(self.plan.levels[self.step]);
        let len = self.shape.iter().product();
        self.step += 1;
        for (image, (sample, prediction)) in
            (self.first..).zip(samples.chunks_exact(len).zip(predictions.chunks_exact(len)))
        {
            let [sample, prediction] = [sample, prediction].map(|values| ArrayView3::from_shape(self.shape, values));
            let estimate = of_state as f32 * &sample? + of_output as f32 * &prediction?;
            if (self.watcher)(Preview { image, step: self.step, steps: self.plan.levels.len(), estimate }).is_break() {
                return Err(Interrupted.into());
            }
        }
        Ok(())
    }

    fn clean_variances(&mut self, variances: &mut [f32]) -> Result<()> {
        self.denoiser.clean_variances(variances)
    }
}
