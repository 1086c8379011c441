//! diffusers' `UNet2DModel`.

use anyhow::{Context, Result, ensure};

use super::builder::{Builder, Value, image_dims};
use super::config::{DownBlock, Resampler, TimeEmbedding, TimeShift, UNetConfig, UpBlock};
use super::layers::Map;
use crate::bundle::onnx::Attribute::Int;
use crate::bundle::onnx::INT64;
use crate::bundle::{PREDICTION, SAMPLE, TIMESTEP, Written};

pub fn build(mut builder: Builder, config: &UNetConfig) -> Result<Written> {
    let time_channels = config.time_embedding_dim.unwrap_or(4 * config.block_out_channels[0]);
    let (features, count) = time_features(&mut builder, config)?;
    let time = builder.linear("time_embedding.linear_1", &features, count, time_channels)?;
    let time = builder.silu(&time);
    let time = builder.linear("time_embedding.linear_2", &time, time_channels, time_channels)?;
    let time = builder.silu(&time);
    let output = UNet { builder: &mut builder, config, time, time_channels }.forward()?;
    builder.input(SAMPLE, &image_dims(config.in_channels, ""));
    builder.input(TIMESTEP, &[]);
    builder.output(PREDICTION, &output, &image_dims(config.in_channels, ""));
    builder.finish()
}

/// The timestep as a `[batch, count]` value, and that count.
fn time_features(builder: &mut Builder, config: &UNetConfig) -> Result<(Value, usize)> {
    let width = config.block_out_channels[0];
    builder.enter("time_proj");
    let time = builder.reshape(TIMESTEP, &[-1, 1]);
    let waves = |builder: &mut Builder, angles: &str, cosine_first: bool| {
        let order = if cosine_first { ["Cos", "Sin"] } else { ["Sin", "Cos"] };
        let [first, second] = order.map(|wave| builder.op(wave, &[angles], &[]));
        builder.op("Concat", &[&first, &second], &[("axis", Int(1))])
    };
    match config.time_embedding_type {
        TimeEmbedding::Positional => {
            let half = width / 2;
            let span = (half as f64 - config.freq_shift) as f32;
            ensure!(
                span > 0.0,
                "freq_shift is {}, but must be less than half of the first of block_out_channels",
                config.freq_shift
            );
            // In f32 and in PyTorch's order, since a timestep of 999 magnifies each rounding.
            let frequencies: Vec<f32> =
                (0..half).map(|index| (-(10_000f64.ln() as f32) * index as f32 / span).exp()).collect();
            let frequencies = builder.floats(&[1, half], &frequencies);
            let angles = builder.op("Mul", &[&time, &frequencies], &[]);
            let mut features = waves(builder, &angles, config.flip_sin_to_cos);
            if width % 2 == 1 {
                let pads = builder.ints(&[0, 0, 0, 1]);
                features = builder.op("Pad", &[&features, &pads], &[]);
            }
            Ok((features, width))
        }
        TimeEmbedding::Fourier => {
            let frequencies = builder.weight("time_proj.weight", &[1, width])?;
            let log = builder.op("Log", &[&time], &[]);
            let turns = builder.op("Mul", &[&log, &frequencies], &[]);
            let angles = builder.with_scalar("Mul", &turns, std::f32::consts::TAU);
            Ok((waves(builder, &angles, false), 2 * width))
        }
        TimeEmbedding::Learned => {
            // A fractional timestep lies between two rows of the table.
            let rows = config
                .num_train_timesteps
                .context("time_embedding_type is learned, but num_train_timesteps is not set")?;
            let table = builder.weight("time_proj.weight", &[rows, width])?;
            let [below, above] = ["Floor", "Ceil"].map(|rounding| {
                let row = builder.op(rounding, &[TIMESTEP], &[]);
                let row = builder.op("Cast", &[&row], &[("to", Int(INT64.into()))]);
                builder.op("Gather", &[&table, &row], &[])
            });
            let whole = builder.op("Floor", &[&time], &[]);
            let fraction = builder.op("Sub", &[&time, &whole], &[]);
            let difference = builder.op("Sub", &[&above, &below], &[]);
            let offset = builder.op("Mul", &[&difference, &fraction], &[]);
            Ok((builder.op("Add", &[&below, &offset], &[]), width))
        }
    }
}

#[derive(Clone, Copy)]
enum Resize {
    Keep,
    Halve,
    Double,
}

struct UNet<'a, 'b> {
    builder: &'a mut Builder<'b>,
    config: &'a UNetConfig,
    /// The time embedding, activated.
    time: Value,
    time_channels: usize,
}

impl UNet<'_, '_> {
    fn forward(&mut self) -> Result<Value> {
        let config = self.config;
        let mut x = Map { value: SAMPLE.into(), channels: config.in_channels };
        if config.center_input_sample {
            let doubled = self.builder.with_scalar("Mul", &x.value, 2.0);
            x.value = self.builder.with_scalar("Sub", &doubled, 1.0);
        }
        x = self.builder.conv("conv_in", &x, config.block_out_channels[0], 3)?;
        let mut skips = vec![x.clone()];
        for level in 0..config.block_out_channels.len() {
            x = self.down_block(level, x, &mut skips)?;
        }
        if config.mid_block_type.is_some() {
            x = self.mid_block(&x)?;
        }
        for level in 0..config.block_out_channels.len() {
            x = self.up_block(level, x, &mut skips)?;
        }
        x = self.norm("conv_norm_out", &x)?;
        x.value = self.builder.silu(&x.value);
        let output = self.builder.conv("conv_out", &x, config.in_channels, 3)?.value;
        if config.time_embedding_type != TimeEmbedding::Fourier {
            return Ok(output);
        }
        let time = self.builder.reshape(TIMESTEP, &[-1, 1, 1, 1]);
        Ok(self.builder.op("Div", &[&output, &time], &[]))
    }

    fn down_block(&mut self, level: usize, mut x: Map, skips: &mut Vec<Map>) -> Result<Map> {
        let config = self.config;
        let (name, kind, channels) =
            (format!("down_blocks.{level}"), config.down_block_types[level], config.block_out_channels[level]);
        for layer in 0..config.layers_per_block {
            x = self.layer(&name, layer, &x, channels, kind == DownBlock::Attention)?;
            skips.push(x.clone());
        }
        if level + 1 < config.block_out_channels.len() {
            let name = format!("{name}.downsamplers.0");
            x = match (kind, config.downsample_type) {
                (DownBlock::Resnet, _) | (DownBlock::Attention, Resampler::Resnet) => {
                    self.resnet(&name, &x, channels, Resize::Halve, 1.0)?
                }
                // Without padding, diffusers still pads below and to the right.
                _ => self.builder.strided_conv(
                    &format!("{name}.conv"),
                    &x,
                    channels,
                    3,
                    2,
                    [config.downsample_padding, 1],
                )?,
            };
            skips.push(x.clone());
        }
        Ok(x)
    }

    fn mid_block(&mut self, x: &Map) -> Result<Map> {
        let config = self.config;
        let divisor = config.mid_block_scale_factor;
        let mut x = self.resnet("mid_block.resnets.0", x, x.channels, Resize::Keep, divisor)?;
        if config.add_attention {
            let usual_groups = (config.resnet_time_scale_shift == TimeShift::Default).then_some(config.norm_num_groups);
            x = self.attention("mid_block.attentions.0", &x, config.attn_norm_num_groups.or(usual_groups), divisor)?;
        }
        self.resnet("mid_block.resnets.1", &x, x.channels, Resize::Keep, divisor)
    }

    fn up_block(&mut self, level: usize, mut x: Map, skips: &mut Vec<Map>) -> Result<Map> {
        let config = self.config;
        let remaining = config.block_out_channels.len() - 1 - level;
        let (name, kind, channels) =
            (format!("up_blocks.{level}"), config.up_block_types[level], config.block_out_channels[remaining]);
        for (layer, skip) in skips.split_off(skips.len() - config.layers_per_block - 1).iter().rev().enumerate() {
            x = self.builder.concat(&x, skip);
            x = self.layer(&name, layer, &x, channels, kind == UpBlock::Attention)?;
        }
        let name = format!("{name}.upsamplers.0");
        match (kind, config.upsample_type) {
            _ if remaining == 0 => Ok(x),
            (UpBlock::Resnet, _) | (UpBlock::Attention, Resampler::Resnet) => {
                self.resnet(&name, &x, channels, Resize::Double, 1.0)
            }
            _ => {
                let doubled = self.builder.upsample(&x);
                self.builder.conv(&format!("{name}.conv"), &doubled, channels, 3)
            }
        }
    }

    fn layer(&mut self, block: &str, layer: usize, x: &Map, channels: usize, attends: bool) -> Result<Map> {
        let x = self.resnet(&format!("{block}.resnets.{layer}"), x, channels, Resize::Keep, 1.0)?;
        if attends {
            self.attention(&format!("{block}.attentions.{layer}"), &x, Some(self.config.norm_num_groups), 1.0)
        } else {
            Ok(x)
        }
    }

    fn norm(&mut self, name: &str, x: &Map) -> Result<Map> {
        self.builder.group_norm(name, x, self.config.norm_num_groups, self.config.norm_eps)
    }

    fn resnet(&mut self, name: &str, x: &Map, channels: usize, resize: Resize, divisor: f32) -> Result<Map> {
        let mut h = self.norm(&format!("{name}.norm1"), x)?;
        h.value = self.builder.silu(&h.value);
        let [h, mut skip] = [&h, x].map(|map| match resize {
            Resize::Keep => map.clone(),
            Resize::Halve => self.builder.average_pool(map),
            Resize::Double => self.builder.upsample(map),
        });
        let h = self.builder.conv(&format!("{name}.conv1"), &h, channels, 3)?;
        let mut h = self.norm_with_time(name, &h)?;
        h.value = self.builder.silu(&h.value);
        if skip.channels != channels {
            skip = self.builder.conv(&format!("{name}.conv_shortcut"), &skip, channels, 1)?;
        }
        let h = self.builder.conv(&format!("{name}.conv2"), &h, channels, 3)?;
        Ok(self.builder.residual(&h, &skip, divisor))
    }

    /// A resnet's second norm, with the time added before it or modulating it.
    fn norm_with_time(&mut self, name: &str, h: &Map) -> Result<Map> {
        let (norm, scales) = (format!("{name}.norm2"), self.config.resnet_time_scale_shift == TimeShift::ScaleShift);
        let outputs = if scales { 2 * h.channels } else { h.channels };
        let time = self.builder.linear(&format!("{name}.time_emb_proj"), &self.time, self.time_channels, outputs)?;
        let time = self.builder.reshape(&time, &[0, -1, 1, 1]);
        if !scales {
            let shifted = self.builder.op("Add", &[&h.value, &time], &[]);
            return self.norm(&norm, &h.with(shifted));
        }
        let [scale, shift] = self.builder.split_channels(&time);
        let scale = self.builder.with_scalar("Add", &scale, 1.0);
        let h = self.norm(&norm, h)?;
        let scaled = self.builder.op("Mul", &[&h.value, &scale], &[]);
        Ok(h.with(self.builder.op("Add", &[&scaled, &shift], &[])))
    }

    /// The linear projections are 1x1 convolutions, which is the same thing without transposes.
    fn attention(&mut self, name: &str, x: &Map, groups: Option<usize>, divisor: f32) -> Result<Map> {
        let head_size = self.config.attention_head_dim.unwrap_or(x.channels);
        ensure!(
            (1..=x.channels).contains(&head_size),
            "attention_head_dim is {head_size}, but {name} has {} channels",
            x.channels
        );
        let inner = x.channels / head_size * head_size;
        let normal = match groups {
            Some(groups) => self.builder.group_norm(&format!("{name}.group_norm"), x, groups, self.config.norm_eps)?,
            None => x.clone(),
        };
        let [query, key, value] =
            ["q", "k", "v"].map(|part| self.builder.conv(&format!("{name}.to_{part}"), &normal, inner, 1));
        self.builder.enter(name);
        let mixed = self.builder.attend([&query?, &key?, &value?], head_size);
        let projected = self.builder.conv(&format!("{name}.to_out.0"), &mixed, x.channels, 1)?;
        Ok(self.builder.residual(&projected, x, divisor))
    }
}
