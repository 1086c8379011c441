//! An autoencoder's files, and the two components that they become.

use anyhow::{Result, bail};

use super::autoencoder_config::{AutoencoderConfig, Kind};
use super::single_file::{self, Network};
use super::weights_file::{self, Size, Weights, WeightsPlace};
use super::{autoencoder_graph, tiny_autoencoder};
use crate::bundle::names::{CODEBOOK, DECODER, ENCODER, IMAGE, LATENT};
use crate::bundle::{BundleWriter, Latent, Manifest, Ports, WrittenComponent};
use crate::checkpoint::{Checkpoint, KeyNames};
use crate::export::import::ForeignGraph;
use crate::export::{Activation, Graph, WeightSource};
use crate::progress::Progress;

/// optimum keeps the encoder in a graph of its own.
const ONNX_ENCODER_FOLDER: &str = "vae_encoder/";

pub struct AutoencoderFiles {
    config: AutoencoderConfig,
    weights: WeightsPlace,
}

impl AutoencoderFiles {
    /// A checkpoint that is nothing but an autoencoder, or the one in a single file. Such a file does not say what its
    /// latents are multiplied by, so that is `usual_scale`.
    pub fn alone(checkpoint: &Checkpoint, usual_scale: f32) -> Result<Self> {
        let Some(file) = checkpoint.tensor_file()? else { return Self::read(checkpoint, String::new()) };
        match single_file::autoencoder(file, usual_scale)? {
            Some(network) => Self::from_single_file(network),
            None => bail!(single_file::misplaced(file, "an autoencoder")),
        }
    }

    pub(super) fn from_single_file(network: Network) -> Result<Self> {
        let config = AutoencoderConfig::from_fields(network.config)?;
        Ok(Self { config, weights: WeightsPlace::SingleFile(network.tensors) })
    }

    /// The `part` of a pipeline, which optimum renames.
    pub(super) fn in_pipeline(checkpoint: &Checkpoint, part: &str) -> Result<Self> {
        let has = |folder: &str| checkpoint.find(&format!("{folder}/config.json")).map(|found| found.is_some());
        let folder = if !has(part)? && has("vae_decoder")? { "vae_decoder" } else { part };
        Self::read(checkpoint, format!("{folder}/"))
    }

    fn read(checkpoint: &Checkpoint, folder: String) -> Result<Self> {
        let config = AutoencoderConfig::read(&checkpoint.require(&format!("{folder}config.json"))?)?;
        Ok(Self { config, weights: WeightsPlace::in_folder(folder, KeyNames::Diffusers, Size::Large) })
    }

    pub fn latent_channels(&self) -> usize {
        self.config.channels()
    }

    /// Pixels along the side of one latent pixel.
    pub fn factor(&self) -> usize {
        self.config.factor()
    }

    pub fn locate_weights(&self, checkpoint: &Checkpoint) -> Result<()> {
        let is_onnx = self.weights.locate(checkpoint)?;
        if is_onnx {
            weights_file::locate_graph(checkpoint, ONNX_ENCODER_FOLDER)?;
        }
        Ok(())
    }

    /// Writes the decoder and the encoder, in place of any that `manifest` has.
    pub fn build(
        &self,
        checkpoint: &Checkpoint,
        manifest: &mut Manifest,
        writer: &BundleWriter,
        progress: &Progress,
    ) -> Result<()> {
        let config = &self.config;
        let mut latent = Latent {
            image_channels: config.in_channels,
            factor: config.factor(),
            scale: config.scaling_factor,
            has_variance: config.kind == Kind::Kl,
            is_quantised: config.kind == Kind::Vq,
        };
        manifest.components.remove(ENCODER);
        match self.weights.open(checkpoint)? {
            Weights::Tensors(named) => {
                let graph = |component: &str| -> Result<Graph> {
                    let own = named.only(|name| is_of_encoder(name) == (component == ENCODER));
                    Ok(Graph::new(WeightSource::checkpoint(own), writer.component(component)?, progress))
                };
                manifest.set_component(self.build_decoder(graph(DECODER)?)?);
                // The tiny autoencoder's halves are published as two files.
                if config.kind != Kind::Tiny || named.tensors.iter().any(|(name, _)| is_of_encoder(name)) {
                    manifest.set_component(self.build_encoder(graph(ENCODER)?)?);
                }
            }
            Weights::Onnx(path) => {
                // Such a graph finds the nearest codes itself.
                latent.is_quantised = false;
                let ports = Ports::decoder(config.channels(), config.in_channels);
                manifest.set_component(ForeignGraph::read(&path)?.write(
                    ports,
                    writer.component(DECODER)?,
                    progress,
                )?);
                if let Some(path) = weights_file::locate_graph(checkpoint, ONNX_ENCODER_FOLDER)? {
                    let mut graph = ForeignGraph::read(&path)?;
                    graph.remove_noise();
                    latent.has_variance &= graph.has_output("latent_parameters");
                    let moments = if latent.has_variance { 2 } else { 1 };
                    let ports = Ports::encoder(config.in_channels, moments * config.channels());
                    manifest.set_component(graph.write(ports, writer.component(ENCODER)?, progress)?);
                }
            }
        }
        manifest.latent = Some(latent);
        Ok(())
    }

    fn build_encoder(&self, mut graph: Graph) -> Result<WrittenComponent> {
        let config = &self.config;
        let image = Activation::new(IMAGE, config.in_channels);
        let latent = match config.kind {
            Kind::Tiny => tiny_autoencoder::encoder(graph.root().at("encoder"), config, &image)?,
            Kind::Kl | Kind::Vq => autoencoder_graph::encoder(graph.root(), config, &image)?,
        };
        graph.finish(Ports::encoder(config.in_channels, latent.channels), &[&latent.value])
    }

    fn build_decoder(&self, mut graph: Graph) -> Result<WrittenComponent> {
        let config = &self.config;
        let latent = Activation::new(LATENT, config.channels());
        if config.kind == Kind::Vq {
            // No node reads it: the pipeline finds the nearest codes.
            graph.root().weight(CODEBOOK, &[config.num_vq_embeddings, config.channels()])?;
        }
        let image = match config.kind {
            Kind::Tiny => tiny_autoencoder::decoder(graph.root().at("decoder"), config, &latent)?,
            Kind::Kl | Kind::Vq => autoencoder_graph::decoder(graph.root(), config, latent)?,
        };
        graph.finish(Ports::decoder(config.channels(), config.in_channels), &[&image.value])
    }
}

fn is_of_encoder(tensor: &str) -> bool {
    tensor.starts_with("encoder.") || tensor.starts_with("quant_conv.")
}
