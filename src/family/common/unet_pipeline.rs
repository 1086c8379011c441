//! A diffusers or optimum folder with a U-Net, a scheduler and perhaps an autoencoder.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::autoencoder::AutoencoderFiles;
use super::unet;
use super::unet_config::UNetConfig;
use super::weights_file::{DIFFUSERS_STEM, Size, WeightsFile};
use crate::bundle::names::{CONFIG, DENOISER};
use crate::bundle::{Assumption, BundleWriter, Manifest};
use crate::checkpoint::scheduler::{self, Scheduler};
use crate::checkpoint::{Checkpoint, KeyNames, PipelineIndex};
use crate::export::import::ForeignGraph;
use crate::export::{Graph, WeightSource};
use crate::files;
use crate::progress::Progress;

/// What a pipeline is, if it has a part that neither a plain U-Net nor Stable Diffusion 1 and 2 have.
pub fn other_kind(index: &PipelineIndex) -> Option<&'static str> {
    const KINDS: [(&str, &str); 7] = [
        ("transformer", "a diffusion transformer, as FLUX and Stable Diffusion 3 are"),
        ("text_encoder_2", "a model with two text encoders, as SDXL is"),
        ("controlnet", "a ControlNet pipeline"),
        ("image_encoder", "a model that is conditioned on images"),
        ("bert", "a latent model with a BERT text encoder"),
        ("prior", "a model with a prior"),
        ("movq", "a Kandinsky model"),
    ];
    KINDS.into_iter().find(|(part, _)| index.has(part)).map(|(_, kind)| kind)
}

fn autoencoder_part(index: &PipelineIndex) -> Option<&'static str> {
    ["vae_decoder", "vae", "vqvae"].into_iter().find(|part| index.has(part))
}

pub struct UNetPipeline {
    index: PipelineIndex,
    /// `unet/`, or nothing where the files lie flat.
    unet_folder: &'static str,
    unet_config_path: PathBuf,
    unet: UNetConfig,
    scheduler: Option<Scheduler>,
    autoencoder: Option<AutoencoderFiles>,
}

impl UNetPipeline {
    /// Asks for no weights.
    pub fn read_configs(checkpoint: &Checkpoint) -> Result<Self> {
        let name = checkpoint.name();
        let mut index = PipelineIndex::of(checkpoint)?;
        let unet_folder = if checkpoint.find("unet/config.json")?.is_some() { "unet/" } else { "" };
        let unet_config_path = checkpoint.find(&format!("{unet_folder}config.json"))?.with_context(|| {
            format!("{name} has no fewstep.json, config.json or unet/config.json, so it is not a bundle or a diffusers model; check the name")
        })?;
        let unet = UNetConfig::read(&unet_config_path)?;
        ensure!(
            unet.cross_attention.is_some() == index.has("text_encoder"),
            "{name} must have both a UNet2DConditionModel and a text_encoder, or neither; pass the folder of the whole pipeline"
        );

        let mut scheduler_path =
            checkpoint.find_usual(&["scheduler/scheduler_config.json", "scheduler_config.json"])?;
        // Someone who names a pipeline's `unet` folder still means that pipeline's schedule.
        if scheduler_path.is_none() && index.path.is_none() && !checkpoint.is_on_hub() {
            index = PipelineIndex::read(checkpoint.find("../model_index.json")?)?;
            let is_whole = autoencoder_part(&index).is_none() && other_kind(&index).is_none();
            ensure!(is_whole, "{name} needs its pipeline's autoencoder and other parts; pass the folder above it");
            if index.path.is_some() {
                scheduler_path = checkpoint.find("../scheduler/scheduler_config.json")?;
            }
        }
        let scheduler = scheduler_path.map(|path| scheduler::read(&path, &index)).transpose()?;

        let autoencoder =
            autoencoder_part(&index).map(|part| AutoencoderFiles::in_pipeline(checkpoint, part)).transpose()?;
        if let Some(autoencoder) = &autoencoder {
            ensure!(
                autoencoder.latent_channels() == unet.in_channels,
                "the autoencoder's latents have {} channels, but the U-Net takes {}",
                autoencoder.latent_channels(),
                unet.in_channels
            );
        }
        Ok(Self { index, unet_folder, unet_config_path, unet, scheduler, autoencoder })
    }

    /// The width of what the U-Net attends to.
    pub fn context_width(&self) -> Option<usize> {
        self.unet.cross_attention.as_ref().map(|cross| cross.width)
    }

    /// Asks for the weights of both networks, and returns the U-Net's.
    pub fn locate_weights(&self, checkpoint: &Checkpoint) -> Result<WeightsFile> {
        let size = if self.autoencoder.is_some() { Size::Large } else { Size::Small };
        let weights = WeightsFile::locate(checkpoint, self.unet_folder, DIFFUSERS_STEM, size)?;
        if let Some(autoencoder) = &self.autoencoder {
            autoencoder.locate_weights(checkpoint)?;
        }
        Ok(weights)
    }

    pub fn build(self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        // The scheduler's config replaces these.
        let mut assumed = vec![Assumption::Betas, Assumption::Prediction];
        if self.autoencoder.is_some() || self.index.class_of("scheduler").is_some() {
            assumed.push(Assumption::MissingScheduler);
        }
        let component = writer.component(DENOISER)?;
        let denoiser = match self.locate_weights(checkpoint)? {
            WeightsFile::Safetensors(path) => {
                writer.add_file(CONFIG, &files::map(&self.unet_config_path)?)?;
                let weights = WeightSource::safetensors(&path, KeyNames::Diffusers, |_| true)?;
                unet::build(Graph::new(weights, component, progress), &self.unet)?
            }
            WeightsFile::Onnx(path) => {
                let graph = ForeignGraph::read(&path)?;
                let ports = unet::ports(&self.unet);
                assumed.extend(graph.rounding(&ports));
                graph.write(ports, component, progress)?
            }
        };
        let mut manifest = Manifest::new(self.unet.sample_shape(), Some(self.unet.size_multiple()), denoiser);
        manifest.assumed = assumed;
        if let Some(autoencoder) = &self.autoencoder {
            autoencoder.build(checkpoint, &mut manifest, writer, progress)?;
        }
        if let Some(scheduler) = self.scheduler {
            scheduler.apply_to(&mut manifest);
        }
        Ok(manifest)
    }
}
