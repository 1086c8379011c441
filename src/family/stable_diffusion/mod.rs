//! Stable Diffusion 1 and 2, SDXL and their distillations: a U-Net on latents that attends to CLIP's text encoders.

mod encoding;
mod parts;
mod probe;
mod single_file;
mod text_encoder;
mod tokenising;
mod version;

use anyhow::{Context, Result};
use parts::Parts;
use tokenising::END_MARKS;
use version::Version;

use super::common::time_embedding::{self, SIZES};
use super::common::unet_pipeline;
use super::definition::{Condition, Conditioning, Encoders, Fact, Family, Prepared};
use crate::bundle::names::{CONTEXT, GUIDANCE};
use crate::bundle::{BundleWriter, Defaults, Dim, Input, Manifest, Text};
use crate::checkpoint::{Checkpoint, PipelineIndex};
use crate::process::ScheduleConfig;
use crate::progress::Progress;

pub struct StableDiffusion(Version);

impl StableDiffusion {
    pub const CLASSIC: Self = Self(Version::Classic);
    pub const XL: Self = Self(Version::Xl);
}

fn text_of(encoders: &dyn Encoders) -> Result<Text> {
    encoders.manifest().text.clone().context("the model's manifest has no `text`; export it again")
}

impl Family for StableDiffusion {
    fn name(&self) -> &'static str {
        match self.0 {
            Version::Classic => "stable-diffusion",
            Version::Xl => "stable-diffusion-xl",
        }
    }

    fn recognises(&self, checkpoint: &Checkpoint) -> Result<bool> {
        if let Some(file) = checkpoint.tensor_file()? {
            return Ok(single_file::version(file) == Some(self.0));
        }
        let index = PipelineIndex::of(checkpoint)?;
        let version = if index.has("text_encoder_2") { Version::Xl } else { Version::Classic };
        Ok(index.has("text_encoder") && unet_pipeline::other_kind(&index).is_none() && version == self.0)
    }

    fn locate(&self, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.single_file().is_none() {
            Parts::in_folder(checkpoint, self.0)?;
        }
        Ok(())
    }

    fn build(&self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        match checkpoint.tensor_file()? {
            Some(file) => single_file::build(checkpoint, file, self.0, writer, progress),
            None => Parts::in_folder(checkpoint, self.0)?.build(checkpoint, writer, progress),
        }
    }

    fn takes_prompt(&self) -> bool {
        true
    }

    fn prepare(&self, condition: &Condition, encoders: &mut dyn Encoders) -> Result<Prepared> {
        let text = text_of(encoders)?;
        let mut prepared = if condition.is_negative && condition.prompt.is_none() && text.zeros_without_negative {
            Prepared { chunks: 1, ..Default::default() }
        } else {
            tokenising::tokenise(condition, &text, encoders)?
        };
        let manifest = encoders.manifest();
        if let Some(&[Dim::Fixed(width)]) = manifest.denoiser_input(GUIDANCE).map(|port| &port.shape[..]) {
            let embedded = time_embedding::embed_guidance(condition.cfg_scale.unwrap_or(1.0), width);
            prepared.inputs.push(Input::floats(GUIDANCE, embedded));
        }
        if manifest.denoiser_input(SIZES).is_some() {
            // It asks for the look of a training picture that had this size from the start, and was not cropped.
            let [height, width] = condition.image_size.map(|side| side as f32);
            prepared.inputs.push(Input::floats(SIZES, vec![height, width, 0.0, 0.0, height, width]));
        }
        Ok(prepared)
    }

    fn encode(&self, prepared: &Prepared, encoders: &mut dyn Encoders) -> Result<Conditioning> {
        encoding::encode(prepared, &text_of(encoders)?, encoders)
    }

    /// A context that comes from a norm has values of the order of 1, with a few at some tens. SDXL's has no norm, and
    /// its start mark has values of several hundred. The denoiser's layers are chosen for those, and far larger ones
    /// can make cross-attention too sharp for 16 bits.
    fn needs_f32(&self, conditioning: &Conditioning) -> bool {
        let largest_usual = if self.0 == Version::Xl { 4096.0 } else { 128.0 };
        let is_unusual = |input: &Input| input.values.to_floats().iter().any(|value| value.abs() > largest_usual);
        conditioning.iter().filter(|input| input.name == CONTEXT).any(is_unusual)
    }

    fn example_prompts(&self) -> &'static [&'static str] {
        &[
            "a photograph of a woman's face, in window light",
            "a harbour town at dawn, oil on canvas",
            "a fox in deep snow",
            "a bowl of fruit on a wooden table",
            "a crowded street at night, neon signs",
            "a pencil drawing of a castle",
            "a blue sky over a flat desert",
            "a cartoon robot, flat colours",
        ]
    }

    fn defaults(&self) -> Option<Defaults> {
        let usual = Defaults::default();
        // Each is that of diffusers' pipeline.
        Some(if self.0 == Version::Xl { Defaults { cfg_scale: 5.0, ..usual } } else { usual })
    }

    fn adjust_schedule(&self, schedule: &mut ScheduleConfig) {
        schedule.steps_offset = 1;
        // Latents have no range to be clipped to.
        schedule.clip_sample = false;
    }

    fn follow_prediction(&self, manifest: &mut Manifest) {
        single_file::set_side_of_version_2(manifest);
    }

    fn latent_scale(&self) -> f32 {
        self.0.latent_scale()
    }

    fn lora_rank(&self) -> Option<usize> {
        Some(8)
    }

    /// Attention's projections, as in diffusers' training scripts.
    fn is_trained(&self, tensor: &str) -> bool {
        tensor.contains(".to_")
    }

    fn facts(&self, manifest: &Manifest) -> Vec<Fact> {
        let (Some(text), Some(defaults)) = (&manifest.text, &manifest.defaults) else { return Vec::new() };
        let Defaults { steps, sampler, cfg_scale, .. } = defaults;
        let room = text.tokens - END_MARKS;
        let text =
            format!("in chunks of {room} tokens; by default {steps} steps of {sampler} at a guidance of {cfg_scale}");
        vec![Fact { label: "prompt", text }]
    }
}
