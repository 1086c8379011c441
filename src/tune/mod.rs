//! Fitting a solver, and reverse variances, to one model. 

mod fit;
mod refine;
mod regression;
mod search;
mod solver;
mod teacher;
mod variance;

use anyhow::Result;

use crate::error::require;
use crate::pipeline::Guide;
use crate::sampler::Denoiser;
use crate::{Model, Progress, Stage};

pub use solver::{Effort, fit_solver};
pub use variance::estimate_variances;

/// The most evaluations that a solver is fitted for.
pub const MOST_STEPS: usize = teacher::STEPS / 2;

/// Images that are evaluated and cached together.
const GROUP: usize = 16;

/// A network that takes any number of images, and shows how far the work has come.
struct Metered<'a> {
    network: Guide<'a>,
    image_len: usize,
    progress: Progress,
    stage: Stage,
    done: usize,
    total: usize,
}

impl<'a> Metered<'a> {
    /// `total` is the evaluations of one image that the stage will take at most.
    fn new(model: &'a mut Model, stage: Stage, total: usize) -> Result<Self> {
        require!(
            model.schedule().config().blur.is_none(),
            "this model is of blurring diffusion, which has one sampler and nothing to tune"
        );
        let (image_len, progress) = (model.shape().iter().product::<usize>(), model.progress().clone());
        let network = Guide::new(model.network(GROUP, None)?, image_len, None, None);
        Ok(Self { network, image_len, progress, stage, done: 0, total })
    }
}

impl Denoiser for Metered<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        for (samples, predictions) in
            samples.chunks(GROUP * self.image_len).zip(predictions.chunks_mut(GROUP * self.image_len))
        {
            self.network.predict(samples, timestep, predictions)?;
            anyhow::ensure!(
                predictions.iter().all(|value| value.is_finite()),
                "the network returned NaN or infinity at timestep {timestep:.1}; try --precision f32"
            );
            self.done += samples.len() / self.image_len;
            self.progress.advance(self.stage, self.done, self.total);
        }
        Ok(())
    }
}

impl Drop for Metered<'_> {
    fn drop(&mut self) {
        self.progress.advance(self.stage, self.total, self.total);
    }
}
