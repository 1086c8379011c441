//! A U-Net, its scheduler and perhaps an autoencoder, from a folder of diffusers or optimum or from a single file.

use anyhow::{Context, Result, ensure};

use super::autoencoder::AutoencoderFiles;
use super::conditional_config::ConditionalConfig;
use super::single_file::Network;
use super::unet;
use super::unet_config::UNetConfig;
use super::weights_file::{Size, Weights, WeightsPlace};
use crate::bundle::names::{CONFIG, DENOISER};
use crate::bundle::{Assumption, BundleWriter, Manifest};
use crate::checkpoint::scheduler::{self, Scheduler};
use crate::checkpoint::{Checkpoint, KeyNames, PipelineIndex};
use crate::export::import::ForeignGraph;
use crate::export::{Graph, WeightSource};
use crate::files;
use crate::progress::Progress;

/// What a pipeline is, if it has a part that neither a plain U-Net nor Stable Diffusion has.
pub fn other_kind(index: &PipelineIndex) -> Option<&'static str> {
    const KINDS: [(&str, &str); 6] = [
        ("transformer", "a diffusion transformer, as FLUX and Stable Diffusion 3 are"),
        ("controlnet", "a ControlNet pipeline"),
        ("image_encoder", "a model that is conditioned on images"),
        ("bert", "a latent model with a BERT text encoder"),
        ("prior", "a model with a prior"),
        ("movq", "a Kandinsky model"),
    ];
    if index.has("text_encoder_2") && !index.has("text_encoder") {
        return Some("a model with only a second text encoder, as SDXL's refiner is");
    }
    // Pipelines list an image encoder that only their adapters would use.
    let is_optional =
        |part: &str| part == "image_encoder" && index.has("text_encoder") && !index.has("image_normalizer");
    KINDS.into_iter().find(|(part, _)| index.has(part) && !is_optional(part)).map(|(_, kind)| kind)
}

fn autoencoder_part(index: &PipelineIndex) -> Option<&'static str> {
    ["vae_decoder", "vae", "vqvae"].into_iter().find(|part| index.has(part))
}

pub struct UNetPipeline {
    unet: UNetConfig,
    /// The same as its file has it, for the bundle to keep.
    unet_json: Vec<u8>,
    unet_weights: WeightsPlace,
    scheduler: Option<Scheduler>,
    /// Whether it is of a kind that is always published with a scheduler.
    needs_scheduler: bool,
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
            unet.conditional.is_some() == index.has("text_encoder"),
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
        let size = if autoencoder.is_some() { Size::Large } else { Size::Small };
        let pipeline = Self {
            unet,
            unet_json: files::map(&unet_config_path)?.to_vec(),
            unet_weights: WeightsPlace::in_folder(unet_folder, KeyNames::Diffusers, size),
            scheduler,
            needs_scheduler: autoencoder.is_some() || index.class_of("scheduler").is_some(),
            autoencoder,
        };
        pipeline.checked()
    }

    pub fn from_single_file(unet: Network, autoencoder: Option<Network>, scheduler: Scheduler) -> Result<Self> {
        let pipeline = Self {
            unet_json: serde_json::to_vec_pretty(&unet.config)?,
            unet: UNetConfig::from_fields(unet.config)?,
            unet_weights: WeightsPlace::SingleFile(unet.tensors),
            scheduler: Some(scheduler),
            needs_scheduler: true,
            autoencoder: autoencoder.map(AutoencoderFiles::from_single_file).transpose()?,
        };
        pipeline.checked()
    }

    fn checked(self) -> Result<Self> {
        if let Some(autoencoder) = &self.autoencoder {
            ensure!(
                autoencoder.latent_channels() == self.unet.out_channels,
                "the autoencoder's latents have {} channels, but the U-Net takes {}",
                autoencoder.latent_channels(),
                self.unet.out_channels
            );
        }
        Ok(self)
    }

    pub fn conditional(&self) -> Option<&ConditionalConfig> {
        self.unet.conditional.as_ref()
    }

    /// Asks for the weights of both networks.
    pub fn locate_weights(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.unet_weights.locate(checkpoint)?;
        self.autoencoder.as_ref().map_or(Ok(()), |autoencoder| autoencoder.locate_weights(checkpoint))
    }

    pub fn build(self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        // The scheduler's config replaces these.
        let mut assumed = vec![Assumption::Betas, Assumption::Prediction];
        if self.needs_scheduler {
            assumed.push(Assumption::MissingScheduler);
        }
        let mut size_multiple = self.unet.size_multiple();
        let component = writer.component(DENOISER)?;
        let denoiser = match self.unet_weights.open(checkpoint)? {
            Weights::Tensors(named) => {
                writer.add_file(CONFIG, &self.unet_json)?;
                unet::build(Graph::new(WeightSource::checkpoint(named), component, progress), &self.unet)?
            }
            Weights::Onnx(path) => {
                // Such a graph doubles each map, as it did at the size that it was traced at.
                size_multiple = 1 << (self.unet.block_out_channels.len() - 1);
                let graph = ForeignGraph::read(&path)?;
                let ports = unet::ports(&self.unet);
                assumed.extend(graph.rounding(&ports));
                graph.write(ports, component, progress)?
            }
        };
        let mut manifest = Manifest::new(self.unet.sample_shape(), Some(size_multiple), denoiser);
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
