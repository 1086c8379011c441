//! A model under the prompts and the guidance scale that it is tuned for.

use anyhow::Result;

use crate::backend::{Network, Precision};
use crate::bundle::cache;
use crate::error::{Field, NotFinite, message, require};
use crate::pipeline::{Guidance, GuidedDenoiser, Request, Session};
use crate::process::Schedule;
use crate::progress::{Progress, Stage};
use crate::sampler::{Denoiser, Sampler};

/// The number of images that are evaluated and cached together.
pub const GROUP_SIZE: usize = 16;

pub struct GuidedModel<'a> {
    pub session: &'a mut Session,
    /// The scale in use, if the model takes a prompt.
    pub cfg_scale: Option<f64>,
    /// Empty if the model takes none.
    pub prompts: Vec<String>,
    /// One for each prompt, or else a single empty one. The images of each group take them in turn.
    guidances: Vec<Guidance>,
}

impl<'a> GuidedModel<'a> {
    /// Encodes the prompts, or the family's examples if there are none.
    pub fn new(session: &'a mut Session, prompts: &[String], request: &Request) -> Result<Self> {
        let count = prompts.len();
        require!(count <= GROUP_SIZE, Field::Prompt, " is given {count} times, but at most {GROUP_SIZE} are used");
        let cfg_scale = session.model().cfg_scale(request.cfg_scale, Sampler::Auto)?;
        let prompts: Vec<String> = if prompts.is_empty() {
            session.model().family.example_prompts().iter().map(|&prompt| prompt.into()).collect()
        } else {
            prompts.to_vec()
        };
        let mut texts: Vec<Option<&str>> = prompts.iter().map(|prompt| Some(prompt.as_str())).collect();
        if texts.is_empty() {
            texts.push(None);
        }
        session.check_pictures(request)?;
        let prepared = session.prepare_prompts(&texts, request, cfg_scale)?;
        let pictures = session.picture_inputs(request)?;
        let guidances = session.guidances(prepared, &pictures.conditioning)?;
        session.release_encoders();
        Ok(Self { session, cfg_scale, prompts, guidances })
    }

    pub fn schedule(&self) -> &Schedule {
        &self.session.model().schedule
    }

    pub fn takes_prompt(&self) -> bool {
        !self.prompts.is_empty()
    }

    /// What changes when any of the denoiser's conditioning does.
    pub fn conditioning_key(&self) -> String {
        let negatives = self.guidances.iter().filter_map(|guidance| Some(&guidance.negative.as_ref()?.conditioning));
        let all = self.guidances.iter().map(|guidance| &guidance.conditioning).chain(negatives);
        let values: Vec<_> = all.flatten().map(|input| input.values.to_floats()).collect();
        cache::key(&values.iter().map(|values| bytemuck::cast_slice(values)).collect::<Vec<_>>())
    }

    /// A batch shares its conditioning, so images under different prompts run one by one.
    fn batch_size(&self) -> usize {
        if self.takes_prompt() { 1 } else { GROUP_SIZE }
    }

    /// The precision that the denoiser runs in. Finding it out starts the network.
    pub fn precision(&mut self) -> Result<Precision> {
        let batch_size = self.batch_size();
        Ok(self.session.denoiser(batch_size, None)?.precision())
    }

    /// The denoiser for a stage that takes at most `total` evaluations of one image.
    pub fn denoiser(&mut self, stage: Stage, total: usize) -> Result<MeteredDenoiser<'_>> {
        let batch_size = self.batch_size();
        let image_len = self.session.sample_len();
        let progress = self.session.progress().clone();
        let network = self.session.denoiser(batch_size, None)?;
        let guidances = &self.guidances;
        Ok(MeteredDenoiser { network, guidances, batch_size, image_len, progress, stage, done: 0, total })
    }
}

/// Evaluates any number of images, each under its own prompt, and reports the progress of a stage.
pub struct MeteredDenoiser<'a> {
    network: &'a mut dyn Network,
    guidances: &'a [Guidance],
    batch_size: usize,
    image_len: usize,
    progress: Progress,
    stage: Stage,
    done: usize,
    total: usize,
}

impl Denoiser for MeteredDenoiser<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        let batch_len = self.batch_size * self.image_len;
        let batches = samples.chunks(batch_len).zip(predictions.chunks_mut(batch_len));
        for (batch, (samples, predictions)) in batches.enumerate() {
            let place_in_group = batch * self.batch_size % GROUP_SIZE;
            let guidance = &self.guidances[place_in_group % self.guidances.len()];
            GuidedDenoiser::new(self.network, self.image_len, guidance, None).predict(
                samples,
                timestep,
                predictions,
            )?;
            if !predictions.iter().all(|value| value.is_finite()) {
                let fault = format!("the network returned NaN or infinity at timestep {timestep:.1}");
                return Err(NotFinite(message!(fault, "; try ", Field::Precision, " f32")).into());
            }
            self.done += samples.len() / self.image_len;
            self.progress.go_on(self.stage, self.done, self.total)?;
        }
        Ok(())
    }
}

impl Drop for MeteredDenoiser<'_> {
    /// Ends the stage, which may have needed fewer evaluations than its total.
    fn drop(&mut self) {
        self.progress.advance(self.stage, self.total, self.total);
    }
}
