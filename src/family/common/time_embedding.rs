//! A U-Net's embedding of the timestep.

use anyhow::{Context, Result, ensure};

use super::blocks::Time;
use super::unet_config::{TimeEmbedding, TimeShift, UNetConfig};
use crate::bundle::names::TIMESTEP;
use crate::bundle::onnx::Attribute::Int;
use crate::bundle::onnx::INT64;
use crate::export::{Activation, Builder, Value};

pub fn forward(root: &mut Builder, config: &UNetConfig) -> Result<Time> {
    let width = config.block_out_channels[0];
    let mut projection = root.at("time_proj");
    let time = projection.reshape(TIMESTEP, &[-1, 1]);
    let features = match config.time_embedding_type {
        TimeEmbedding::Positional => Activation::new(positional(&mut projection, config, &time, width)?, width),
        TimeEmbedding::Fourier => Activation::new(fourier(&mut projection, &time, width)?, 2 * width),
        TimeEmbedding::Learned => Activation::new(learned(&mut projection, config, &time, width)?, width),
    };
    let channels = config.time_embedding_dim.unwrap_or(4 * width);
    let mut builder = root.at("time_embedding");
    let hidden = builder.at("linear_1").linear(&features, channels)?;
    let hidden = builder.silu(&hidden);
    let embedding = builder.at("linear_2").linear(&hidden, channels)?;
    let modulates = config.resnet_time_scale_shift == TimeShift::ScaleShift;
    Ok(Time { embedding: builder.silu(&embedding), modulates })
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
