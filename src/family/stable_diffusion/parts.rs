//! A checkpoint's networks, wherever they lie, and the bundle that they become.

use anyhow::{Result, ensure};

use super::text_encoder::TextEncoderFiles;
use super::version::Version;
use crate::bundle::names::GUIDANCE;
use crate::bundle::{BundleWriter, Defaults, Manifest, Text};
use crate::checkpoint::{Checkpoint, PipelineIndex};
use crate::family::common::unet_pipeline::UNetPipeline;
use crate::progress::Progress;
use crate::sampler::Sampler;

/// The guidance scale that the authors of latent consistency models name.
const EMBEDDED_CFG_SCALE: f64 = 8.0;

pub struct Parts {
    pub pipeline: UNetPipeline,
    pub encoders: Vec<TextEncoderFiles>,
    pub zeros_without_negative: bool,
}

impl Parts {
    /// Asks for the weights once all the configs have passed.
    pub fn in_folder(checkpoint: &Checkpoint, version: Version) -> Result<Self> {
        let pipeline = UNetPipeline::read_configs(checkpoint)?;
        let encoders = version.roles().iter().map(|&role| TextEncoderFiles::in_folder(checkpoint, version, role));
        let index = PipelineIndex::of(checkpoint)?;
        let forces_zeros = index.setting("force_zeros_for_empty_prompt").is_none_or(|setting| setting == true);
        let parts = Self {
            pipeline,
            encoders: encoders.collect::<Result<_>>()?,
            zeros_without_negative: version == Version::Xl && forces_zeros,
        };
        parts.check()?;
        parts.pipeline.locate_weights(checkpoint)?;
        parts.encoders.iter().try_for_each(|encoder| encoder.locate_weights(checkpoint))?;
        Ok(parts)
    }

    pub fn check(&self) -> Result<()> {
        const REMEDY: &str = "check that they belong together";
        let conditional = self.pipeline.conditional();
        let width: usize = self.encoders.iter().map(|encoder| encoder.config.hidden_size).sum();
        ensure!(
            conditional.is_some_and(|conditional| conditional.cross_attention_dim == width),
            "the text encoders' hidden_size comes to {width}, which is not the U-Net's cross_attention_dim; {REMEDY}"
        );
        let pooled_width = self.encoders.get(1).map(|encoder| encoder.config.projection_dim);
        ensure!(
            conditional.and_then(|conditional| Some(conditional.added_embedding()?.pooled_width)) == pooled_width,
            "the U-Net's addition_embed_type and its widths do not fit the projection_dim of a second text encoder; {REMEDY}"
        );
        Ok(())
    }

    pub fn build(self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        let encoders = self.encoders.iter().map(|encoder| encoder.build(checkpoint, writer, progress));
        let encoders: Vec<_> = encoders.collect::<Result<_>>()?;
        let mut manifest = self.pipeline.build(checkpoint, writer, progress)?;
        let mut text = Text {
            tokens: encoders[0].tokens,
            width: encoders.iter().map(|encoder| encoder.description.width).sum(),
            pad_id: encoders[0].description.pad_id,
            encoders: Vec::new(),
            zeros_without_negative: self.zeros_without_negative,
        };
        for encoder in encoders {
            ensure!(encoder.tokens == text.tokens, "its text encoders read different numbers of tokens");
            manifest.set_component(encoder.component);
            if !encoder.is_foreign {
                text.encoders.push(encoder.description);
            }
        }
        manifest.text = Some(text);
        if manifest.denoiser_input(GUIDANCE).is_some() {
            let distilled = manifest.defaults.take().unwrap_or(Defaults::distilled(Sampler::Lcm));
            manifest.defaults = Some(Defaults { cfg_scale: EMBEDDED_CFG_SCALE, ..distilled });
        }
        Ok(manifest)
    }
}
