//! diffusers' `UNet2DModel`, on pixels as in DDPM or on an autoencoder's latents as in LDM.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::common::unet;
use super::common::unet_config::UNetConfig;
use super::common::unet_pipeline::{self, UNetPipeline};
use super::definition::Family;
use crate::bundle::names::{CONFIG, DENOISER};
use crate::bundle::{BundleWriter, Manifest};
use crate::checkpoint::{Checkpoint, PipelineIndex};
use crate::error::{Field, message};
use crate::export::{Graph, WeightSource};
use crate::progress::Progress;

pub struct Unconditional;

impl Family for Unconditional {
    fn name(&self) -> &'static str {
        "unconditional"
    }

    fn recognises(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let index = PipelineIndex::of(checkpoint)?;
        Ok(checkpoint.single_file().is_none()
            && !index.has("text_encoder")
            && unet_pipeline::other_kind(&index).is_none())
    }

    fn locate(&self, checkpoint: &Checkpoint) -> Result<()> {
        UNetPipeline::read_configs(checkpoint)?.locate_weights(checkpoint)
    }

    fn build(&self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        UNetPipeline::read_configs(checkpoint)?.build(checkpoint, writer, progress)
    }
}

/// The networks in `models/presets/`.
const PRESETS: [(&str, &str); 2] = [
    ("tiny", include_str!("../../../models/presets/tiny.json")),
    ("small", include_str!("../../../models/presets/small.json")),
];

/// A new network of this family, as PyTorch initialises one.
#[derive(Clone)]
pub struct Untrained {
    /// A preset's name, or a `config.json`.
    pub config: PathBuf,
    pub seed: u64,
}

impl Untrained {
    pub fn name(&self) -> String {
        self.config.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub fn config_text(&self) -> Result<Vec<u8>> {
        let preset = PRESETS.iter().find(|(name, _)| self.config == Path::new(name) && !self.config.is_file());
        if let Some((_, text)) = preset {
            return Ok(text.as_bytes().into());
        }
        let path = self.config.display();
        std::fs::read(&self.config).with_context(|| {
            message!("cannot read ", Field::FromScratch, " {path}; name tiny, small or a UNet2DModel's config.json")
        })
    }

    pub fn build(&self, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        writer.add_file(CONFIG, &self.config_text()?)?;
        let path = if self.config.is_file() { self.config.clone() } else { writer.folder().join(CONFIG) };
        let config = UNetConfig::read(&path)
            .with_context(|| message!("cannot use ", Field::FromScratch, " ", self.config.display()))?;
        ensure!(
            config.conditional.is_none(),
            message!(Field::FromScratch, " takes a UNet2DModel, not a UNet2DConditionModel")
        );
        let graph = Graph::new(WeightSource::random(self.seed), writer.component(DENOISER)?, progress);
        let manifest = Manifest::new(config.sample_shape(), Some(config.size_multiple()), unet::build(graph, &config)?);
        Ok(Manifest { name: self.name(), family: Unconditional.name().into(), ..manifest })
    }
}
