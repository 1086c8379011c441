//! diffusers' `UNet2DModel` and `UNet2DConditionModel`.

use anyhow::{Context, Result, ensure};

use super::blocks::{Blocks, Resize, Time};
use super::builder::{Builder, Value, image_dims};
use super::layers::Map;
use super::unet_config::{Block, MidBlock, Resampler, TimeEmbedding, TimeShift, UNetConfig};
use crate::bundle::onnx::Attribute::Int;
use crate::bundle::onnx::{self, INT64};
use crate::bundle::{CONTEXT, PREDICTION, SAMPLE, TIMESTEP, Written};

pub fn build(mut builder: Builder, config: &UNetConfig) -> Result<Written> {
    let time_channels = config.time_embedding_dim.unwrap_or(4 * config.block_out_channels[0]);
    let (features, count) = time_features(&mut builder, config)?;
    let time = builder.linear("time_embedding.linear_1", &features, count, time_channels)?;
    let time = builder.silu(&time);
    let time = builder.linear("time_embedding.linear_2", &time, time_channels, time_channels)?;
    let time = builder.silu(&time);
    let time = Time {
        value: time,
        channels: time_channels,
        modulates: config.resnet_time_scale_shift == TimeShift::ScaleShift,
    };
    let blocks =
        Blocks { builder: &mut builder, groups: config.norm_num_groups, epsilon: config.norm_eps, time: Some(time) };
    let output = UNet { blocks, config }.forward()?;
    builder.input(SAMPLE, &image_dims(config.in_channels, ""));
    builder.input(TIMESTEP, &[]);
    if let Some(cross) = &config.cross_attention {
        builder.input(CONTEXT, &[onnx::free("tokens"), onnx::fixed(cross.width)]);
    }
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

struct UNet<'a, 'b> {
    blocks: Blocks<'a, 'b>,
    config: &'a UNetConfig,
}

impl UNet<'_, '_> {
    fn forward(&mut self) -> Result<Value> {
        let (config, builder) = (self.config, &mut *self.blocks.builder);
        let mut x = Map { value: SAMPLE.into(), channels: config.in_channels };
        if config.center_input_sample {
            let doubled = builder.with_scalar("Mul", &x.value, 2.0);
            x.value = builder.with_scalar("Sub", &doubled, 1.0);
        }
        x = builder.conv("conv_in", &x, config.block_out_channels[0], 3)?;
        let mut skips = vec![x.clone()];
        for level in 0..config.block_out_channels.len() {
            x = self.down_block(level, x, &mut skips)?;
        }
        if let Some(kind) = config.mid_block_type {
            x = self.mid_block(kind, &x)?;
        }
        for level in (0..config.block_out_channels.len()).rev() {
            x = self.up_block(level, x, &mut skips)?;
        }
        let output = self.blocks.head("", &x, config.in_channels)?.value;
        if config.time_embedding_type != TimeEmbedding::Fourier {
            return Ok(output);
        }
        let time = self.blocks.builder.reshape(TIMESTEP, &[-1, 1, 1, 1]);
        Ok(self.blocks.builder.op("Div", &[&output, &time], &[]))
    }

    fn down_block(&mut self, level: usize, mut x: Map, skips: &mut Vec<Map>) -> Result<Map> {
        let config = self.config;
        let (name, kind) = (format!("down_blocks.{level}"), config.down_block_types[level].0);
        for layer in 0..config.layers_per_block {
            x = self.layer((&name, kind, level), layer, &x)?;
            skips.push(x.clone());
        }
        if level + 1 < config.block_out_channels.len() {
            x = match (kind, config.downsample_type) {
                (Block::Resnet, _) | (Block::Attention, Resampler::Resnet) => {
                    self.blocks.resnet(&format!("{name}.downsamplers.0"), &x, x.channels, Resize::Halve, 1.0)?
                }
                _ => self.blocks.downsample(&name, &x, config.downsample_padding)?,
            };
            skips.push(x.clone());
        }
        Ok(x)
    }

    fn mid_block(&mut self, kind: MidBlock, x: &Map) -> Result<Map> {
        let (config, name) = (self.config, "mid_block.attentions.0");
        let divisor = config.mid_block_scale_factor;
        let mut x = self.blocks.resnet("mid_block.resnets.0", x, x.channels, Resize::Keep, divisor)?;
        if kind == MidBlock::UNetMidBlock2DCrossAttn {
            x = self.transformer(name, config.block_out_channels.len() - 1, &x)?;
        } else if config.cross_attention.is_some() {
            return Ok(x);
        } else if config.add_attention {
            let usual_groups = (config.resnet_time_scale_shift == TimeShift::Default).then_some(config.norm_num_groups);
            x = self.blocks.attention(
                name,
                &x,
                (config.attn_norm_num_groups.or(usual_groups), config.attention_head_dim),
                divisor,
            )?;
        }
        self.blocks.resnet("mid_block.resnets.1", &x, x.channels, Resize::Keep, divisor)
    }

    fn up_block(&mut self, level: usize, mut x: Map, skips: &mut Vec<Map>) -> Result<Map> {
        let config = self.config;
        let number = config.block_out_channels.len() - 1 - level;
        let (name, kind) = (format!("up_blocks.{number}"), config.up_block_types[number].0);
        for (layer, skip) in skips.split_off(skips.len() - config.layers_per_block - 1).iter().rev().enumerate() {
            x = self.blocks.builder.concat(&x, skip);
            x = self.layer((&name, kind, level), layer, &x)?;
        }
        match (kind, config.upsample_type) {
            _ if level == 0 => Ok(x),
            (Block::Resnet, _) | (Block::Attention, Resampler::Resnet) => {
                self.blocks.resnet(&format!("{name}.upsamplers.0"), &x, x.channels, Resize::Double, 1.0)
            }
            _ => self.blocks.upsample(&name, &x),
        }
    }

    fn layer(&mut self, (block, kind, level): (&str, Block, usize), layer: usize, x: &Map) -> Result<Map> {
        let (config, name) = (self.config, format!("{block}.attentions.{layer}"));
        let x = self.blocks.resnet(
            &format!("{block}.resnets.{layer}"),
            x,
            config.block_out_channels[level],
            Resize::Keep,
            1.0,
        )?;
        match kind {
            Block::Attention => {
                self.blocks.attention(&name, &x, (Some(config.norm_num_groups), config.attention_head_dim), 1.0)
            }
            Block::CrossAttention => self.transformer(&name, level, &x),
            Block::Plain | Block::Resnet => Ok(x),
        }
    }

    fn transformer(&mut self, name: &str, level: usize, x: &Map) -> Result<Map> {
        let cross = self
            .config
            .cross_attention
            .as_ref()
            .context("only a UNet2DConditionModel has blocks with cross-attention")?;
        let context = Map { value: CONTEXT.into(), channels: cross.width };
        self.blocks.builder.spatial_transformer(name, x, &context, [self.config.norm_num_groups, cross.heads[level]])
    }
}
