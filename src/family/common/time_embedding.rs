//! A U-Net's embedding of the timestep, and of what else holds for the whole image.

use anyhow::{Context, Result, ensure};

use super::blocks::Time;
use super::conditional_config::{AddedEmbedding, ConditionalConfig, SIZE_IDS};
use super::unet_config::{TimeEmbedding, TimeShift, UNetConfig};
use crate::bundle::names::{GUIDANCE, TIMESTEP};
use crate::bundle::onnx::Attribute::Int;
use crate::bundle::onnx::INT64;
use crate::export::{Activation, Bias, Builder, Value};

// SDXL's further inputs, under the names that diffusers gives them.
pub const POOLED: &str = "text_embeds";
pub const SIZES: &str = "time_ids";

pub fn forward(root: &mut Builder, config: &UNetConfig) -> Result<Time> {
    let width = config.block_out_channels[0];
    let mut projection = root.at("time_proj");
    let time = projection.reshape(TIMESTEP, &[-1, 1]);
    let mut features = match config.time_embedding_type {
        TimeEmbedding::Positional => Activation::new(positional(&mut projection, config, &time, width)?, width),
        TimeEmbedding::Fourier => Activation::new(fourier(&mut projection, &time, width)?, 2 * width),
        TimeEmbedding::Learned => Activation::new(learned(&mut projection, config, &time, width)?, width),
    };
    let channels = config.time_embedding_dim.unwrap_or(4 * width);
    let mut builder = root.at("time_embedding");
    let conditional = config.conditional.as_ref();
    if let Some(guidance_width) = conditional.and_then(|conditional| conditional.time_cond_proj_dim) {
        let guidance = Activation::new(GUIDANCE, guidance_width);
        let projected = builder.at("cond_proj").token_linear(&guidance, features.channels, Bias::None)?;
        features = builder.add(&projected, &features);
    }
    let mut embedding = two_layers(builder, &features, channels)?;
    if let Some(added) = conditional.and_then(ConditionalConfig::added_embedding) {
        let features = added_features(root.at("add_time_proj"), config, added)?;
        let added = two_layers(root.at("add_embedding"), &features, channels)?;
        embedding = root.add(&added, &embedding);
    }
    let modulates = config.resnet_time_scale_shift == TimeShift::ScaleShift;
    Ok(Time { embedding: root.at("time_embedding").silu(&embedding), modulates })
}

fn two_layers(mut builder: Builder, features: &Activation, channels: usize) -> Result<Activation> {
    let hidden = builder.at("linear_1").linear(features, channels)?;
    let hidden = builder.silu(&hidden);
    builder.at("linear_2").linear(&hidden, channels)
}

/// The whole prompt's encoding, and then each size, embedded as a timestep is.
fn added_features(mut builder: Builder, config: &UNetConfig, added: AddedEmbedding) -> Result<Activation> {
    let sizes = builder.reshape(SIZES, &[-1, 1]);
    let each_size = positional(&mut builder, config, &sizes, added.size_width)?;
    let channels = SIZE_IDS * added.size_width;
    let all_sizes = Activation::new(builder.reshape(&each_size, &[-1, channels as i64]), channels);
    Ok(builder.concat(&Activation::new(POOLED, added.pooled_width), &all_sizes))
}

/// The input that tells a network the guidance scale that it is to imitate (Luo et al. 2023).
pub fn embed_guidance(cfg_scale: f64, width: usize) -> Vec<f32> {
    let half = width / 2;
    // In f32 and in PyTorch's order, since the angles run into thousands.
    let scaled = (cfg_scale - 1.0) as f32 * 1000.0;
    let decay = 10_000f32.ln() / (half as f32 - 1.0);
    let angles = (0..half).map(|index| scaled * (index as f32 * -decay).exp());
    let mut embedding: Vec<f32> = angles.clone().map(f32::sin).chain(angles.map(f32::cos)).collect();
    embedding.resize(width, 0.0);
    embedding
}

/// Two of ONNX's operators on the same angles, side by side.
fn waves(builder: &mut Builder, angles: &str, operators: [&str; 2]) -> Value {
    let [first, second] = operators.map(|wave| builder.op(wave, &[angles], &[]));
    builder.op("Concat", &[&first, &second], &[("axis", Int(1))])
}

fn positional(builder: &mut Builder, config: &UNetConfig, time: &str, width: usize) -> Result<Value> {
    let half = width / 2;
    let span = (half as f64 - config.freq_shift) as f32;
    ensure!(
        span > 0.0,
        "freq_shift is {}, but must be less than half of the first of block_out_channels",
        config.freq_shift
    );
    // In f32 and in PyTorch's order, since a timestep of 999 magnifies each rounding.
    let frequencies: Vec<f32> = (0..half).map(|index| (-(10_000f64.ln() as f32) * index as f32 / span).exp()).collect();
    let frequencies = builder.floats(&[1, half], &frequencies);
    let angles = builder.op("Mul", &[time, &frequencies], &[]);
    let features = waves(builder, &angles, if config.flip_sin_to_cos { ["Cos", "Sin"] } else { ["Sin", "Cos"] });
    if width.is_multiple_of(2) {
        return Ok(features);
    }
    let pads = builder.ints(&[0, 0, 0, 1]);
    Ok(builder.op("Pad", &[&features, &pads], &[]))
}

fn fourier(builder: &mut Builder, time: &str, width: usize) -> Result<Value> {
    let frequencies = builder.weight("weight", &[1, width])?;
    let log = builder.op("Log", &[time], &[]);
    let turns = builder.op("Mul", &[&log, &frequencies], &[]);
    let angles = builder.with_scalar("Mul", &turns, std::f32::consts::TAU);
    Ok(waves(builder, &angles, ["Sin", "Cos"]))
}

/// A fractional timestep lies between two rows of the table.
fn learned(builder: &mut Builder, config: &UNetConfig, time: &str, width: usize) -> Result<Value> {
    let rows =
        config.num_train_timesteps.context("time_embedding_type is learned, but num_train_timesteps is not set")?;
    let table = builder.weight("weight", &[rows, width])?;
    let mut row = |rounding: &str| {
        let index = builder.op(rounding, &[TIMESTEP], &[]);
        let index = builder.op("Cast", &[&index], &[("to", Int(INT64.into()))]);
        builder.op("Gather", &[&table, &index], &[])
    };
    let below = row("Floor");
    let above = row("Ceil");
    let whole = builder.op("Floor", &[time], &[]);
    let fraction = builder.op("Sub", &[time, &whole], &[]);
    let difference = builder.op("Sub", &[&above, &below], &[]);
    let offset = builder.op("Mul", &[&difference, &fraction], &[]);
    Ok(builder.op("Add", &[&below, &offset], &[]))
}
