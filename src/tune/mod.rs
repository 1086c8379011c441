//! Fitting a solver, and reverse variances, to one model.

mod adam;
mod fit;
mod grain;
mod refine;
mod regression;
mod search;
mod solver;
mod teacher;
mod variance;

use anyhow::Result;

use crate::backend::Network;
use crate::error::require;
use crate::pipeline::{Guidance, Guide, Pipeline};
use crate::sampler::Denoiser;
use crate::{NotFinite, Progress, Sampler, Stage};

pub use solver::{Effort, Outcome, fit_solver};
pub use variance::estimate_variances;

/// The most evaluations that a solver is fitted for.
pub const MOST_STEPS: usize = teacher::STEPS / 2;

/// Images that are evaluated and cached together.
const GROUP: usize = 16;

/// The prompts that a model's trajectories take in turn, unless others are given.
const PROMPTS: [&str; 8] = [
    "a photograph of a woman's face, in window light",
    "a harbour town at dawn, oil on canvas",
    "a fox in deep snow",
    "a bowl of fruit on a wooden table",
    "a crowded street at night, neon signs",
    "a pencil drawing of a castle",
    "a blue sky over a flat desert",
    "a cartoon robot, flat colours",
];

/// A model, and the guidance that it is tuned under.
pub struct Subject<'a> {
    model: &'a mut Pipeline,
    cfg_scale: Option<f64>,
    /// Image `i` of each group takes number `i` of these, and so on around.
    guidance: Vec<Guidance>,
    /// What tells its trajectories from those of other prompts.
    prompts: Vec<String>,
}

impl<'a> Subject<'a> {
    pub fn new(model: &'a mut Pipeline, mut prompts: Vec<String>, cfg_scale: Option<f64>) -> Result<Self> {
        require!(
            model.schedule().config().blur.is_none(),
            "this model is of blurring diffusion, which has one sampler and nothing to tune"
        );
        require!(
            model.defaults(Sampler::Auto).is_none_or(|defaults| !defaults.sampler.is_for_distilled()),
            "this is a consistency model, which follows no trajectory that a solver could be fitted to; it needs no tuning"
        );
        require!(prompts.len() <= GROUP, "--prompt is given {} times, but at most {GROUP} are used", prompts.len());
        let cfg_scale = model.cfg_scale(cfg_scale, Sampler::Auto)?;
        if prompts.is_empty() && cfg_scale.is_some() {
            prompts = PROMPTS.map(String::from).into();
        }
        let guidance = prompts
            .iter()
            .filter_map(|prompt| model.guidance([Some(prompt), None], cfg_scale).transpose())
            .collect::<Result<_>>()?;
        model.networks().stop_encoders();
        Ok(Self { model, cfg_scale, guidance, prompts })
    }
}

/// A network that takes any number of images, and shows how far the work has come.
struct Metered<'a> {
    network: &'a mut dyn Network,
    guidance: &'a [Guidance],
    image_len: usize,
    progress: Progress,
    stage: Stage,
    done: usize,
    total: usize,
}

impl<'a> Metered<'a> {
    /// `total` is the evaluations of one image that the stage will take at most.
    fn new(subject: &'a mut Subject, stage: Stage, total: usize) -> Result<Self> {
        let (image_len, progress) = (subject.model.sample_len(), subject.model.progress().clone());
        let network = subject.model.network(if subject.guidance.is_empty() { GROUP } else { 1 }, None)?;
        Ok(Self { network, guidance: &subject.guidance, image_len, progress, stage, done: 0, total })
    }
}

impl Denoiser for Metered<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        let len = self.image_len * if self.guidance.is_empty() { GROUP } else { 1 };
        for (number, (samples, predictions)) in samples.chunks(len).zip(predictions.chunks_mut(len)).enumerate() {
            let guidance = self.guidance.get(number % GROUP % self.guidance.len().max(1));
            Guide::new(self.network, self.image_len, guidance, None).predict(samples, timestep, predictions)?;
            if !predictions.iter().all(|value| value.is_finite()) {
                return Err(NotFinite(format!(
                    "the network returned NaN or infinity at timestep {timestep:.1}; try --precision f32"
                ))
                .into());
            }
            self.done += samples.len() / self.image_len;
            self.progress.go_on(self.stage, self.done, self.total)?;
        }
        Ok(())
    }
}

impl Drop for Metered<'_> {
    fn drop(&mut self) {
        self.progress.advance(self.stage, self.total, self.total);
    }
}
