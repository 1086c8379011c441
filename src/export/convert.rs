//! Writes each of a checkpoint's networks into a bundle, from safetensors or from optimum's ONNX.

use std::path::Path;

use anyhow::{Result, ensure};

use super::autoencoder::{AutoencoderConfig, Kind};
use super::builder::{Builder, image_dims};
use super::checkpoint::{Checkpoint, Files};
use super::clip::{self, ClipConfig};
use super::tensors::Tensors;
use super::tokenizer::{self, TokenizerFiles};
use super::unet_config::UNetConfig;
use super::{import, schedule, unet};
use crate::Progress;
use crate::bundle::{
    Assumption, BundleWriter, CONFIG, CONTEXT, IMAGE, LATENT, Latent, Manifest, PREDICTION, Role, SAMPLE, TIMESTEP,
    TOKENIZER, TOKENS, Text, Written, files, onnx,
};

/// Builds a network from those of a file's tensors that it `has`.
fn build(
    (weights, has): (&Path, &dyn Fn(&str) -> bool),
    role: Role,
    (writer, progress): (&BundleWriter, &Progress),
    network: impl FnOnce(Builder) -> Result<Written>,
) -> Result<Written> {
    let file = files::map(weights)?;
    network(Builder::new(Tensors::new(weights, &file)?.only(has), writer.network(role)?, progress))
}

pub fn checkpoint(checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
    let (config, weights) = (UNetConfig::read(&checkpoint.unet.config)?, &checkpoint.unet.weights);
    let scheduler = checkpoint.scheduler()?;
    let latent = checkpoint.autoencoder.as_ref().map(|files| {
        let (latent, channels) = autoencoder(files, checkpoint.encoder.as_deref(), writer, progress)?;
        ensure!(
            channels == config.in_channels,
            "the autoencoder's latents have {channels} channels, but the U-Net takes {}",
            config.in_channels
        );
        Ok(latent)
    });
    let latent = latent.transpose()?;
    let text =
        checkpoint.text.as_ref().map(|(files, tokenizer)| text(files, tokenizer, writer, progress)).transpose()?;
    let (width, wanted) =
        (text.as_ref().map(|text| text.width), config.cross_attention.as_ref().map(|cross| cross.width));
    ensure!(
        width == wanted,
        "the text encoder's hidden_size is not the U-Net's cross_attention_dim; check that the two belong together"
    );

    // The scheduler's config replaces these.
    let mut assumed = vec![Assumption::Betas, Assumption::Prediction];
    if latent.is_some() || checkpoint.classes.scheduler.is_some() {
        assumed.push(Assumption::MissingScheduler);
    }
    let written = if checkpoint.unet.is_onnx() {
        let model = import::read(weights)?;
        assumed.extend(import::rounding(&model));
        let dims = image_dims(config.in_channels, "").to_vec();
        let context = width.map(|width| (CONTEXT, vec![onnx::free("tokens"), onnx::fixed(width)]));
        let inputs: Vec<_> = [(SAMPLE, dims.clone()), (TIMESTEP, Vec::new())].into_iter().chain(context).collect();
        import::write((model, weights), &inputs, (PREDICTION, dims), writer.network(Role::Denoiser)?, progress)?
    } else {
        writer.copy_file(&checkpoint.unet.config, CONFIG)?;
        build((weights, &|_| true), Role::Denoiser, (writer, progress), |builder| unet::build(builder, &config))?
    };
    let plain = Manifest::new("", config.sample_shape(), Some(config.size_multiple()), written, Default::default());
    let mut manifest = Manifest { latent, text, assumed, ..plain };
    match scheduler {
        Some(scheduler) => schedule::adopt(&mut manifest, scheduler),
        None => schedule::follow_pipeline(&mut manifest),
    }
    Ok(manifest)
}

/// Also returns the latents' channels. `encoder` is optimum's graph, if it has one.
pub fn autoencoder(
    files: &Files,
    encoder: Option<&Path>,
    writer: &BundleWriter,
    progress: &Progress,
) -> Result<(Latent, usize)> {
    let (config, weights) = (AutoencoderConfig::read(&files.config)?, &files.weights);
    let (channels, mut moments) = (config.channels(), config.moments());
    let (decoder, encoder) = if files.is_onnx() {
        let image = || (IMAGE, image_dims(config.in_channels, "").to_vec());
        let latent = |channels| (LATENT, image_dims(channels, "latent_").to_vec());
        let decoder = import::write(
            (import::read(weights)?, weights),
            &[latent(channels)],
            image(),
            writer.network(Role::Decoder)?,
            progress,
        )?;
        let encoder = encoder.map(|path| {
            let model = import::read(path)?;
            let mut outputs = model.graph.iter().flat_map(|graph| &graph.output);
            moments = if outputs.next().is_some_and(|output| output.name == "latent_parameters") { moments } else { 1 };
            import::write(
                (model, path),
                &[image()],
                latent(moments * channels),
                writer.network(Role::Encoder)?,
                progress,
            )
        });
        (decoder, encoder.transpose()?)
    } else {
        let encodes = |name: &str| name.starts_with("encoder.") || name.starts_with("quant_conv.");
        let decoder = build((weights, &|name| !encodes(name)), Role::Decoder, (writer, progress), |builder| {
            config.decoder(builder)
        })?;
        (
            decoder,
            Some(build((weights, &encodes), Role::Encoder, (writer, progress), |builder| config.encoder(builder))?),
        )
    };
    let latent = Latent {
        image_channels: config.in_channels,
        factor: config.factor(),
        scale: config.scaling_factor,
        has_variance: moments == 2,
        is_quantised: config.kind == Kind::Vq && !files.is_onnx(),
        decoder_hash: decoder.hash,
        encoder_hash: encoder.map(|encoder| encoder.hash),
    };
    Ok((latent, channels))
}

fn text(files: &Files, tokenizer: &TokenizerFiles, writer: &BundleWriter, progress: &Progress) -> Result<Text> {
    let (config, tokenizer, weights) = (ClipConfig::read(&files.config)?, tokenizer::read(tokenizer)?, &files.weights);
    let (tokens, width) =
        (tokenizer.length.unwrap_or(usize::MAX).clamp(2, config.max_position_embeddings), config.hidden_size);
    files::write_whole(&writer.folder().join(TOKENIZER), |file| Ok(serde_json::to_writer(file, &tokenizer.json)?))?;
    let written = if files.is_onnx() {
        let (input, output) = ((TOKENS, vec![onnx::fixed(tokens)]), (CONTEXT, [tokens, width].map(onnx::fixed).into()));
        import::write((import::read(weights)?, weights), &[input], output, writer.network(Role::Text)?, progress)?
    } else {
        let is_used = |name: &str| !name.ends_with("position_ids") && !name.starts_with("text_projection");
        build((weights, &is_used), Role::Text, (writer, progress), |builder| clip::build(builder, &config, tokens))?
    };
    Ok(Text { tokens, width, pad_id: tokenizer.pad_id, hash: written.hash })
}
