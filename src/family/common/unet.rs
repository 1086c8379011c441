//! diffusers' `UNet2DModel` and `UNet2DConditionModel`.

use anyhow::{Context, Result};

use super::blocks::{self, Resize, Resnet, SelfAttention, Time};
use super::spatial_transformer::SpatialTransformer;
use super::time_embedding;
use super::unet_config::{Block, MidBlock, Resampler, TimeEmbedding, TimeShift, UNetConfig};
use crate::bundle::names::{CONTEXT, SAMPLE, TIMESTEP};
use crate::bundle::{Ports, WrittenComponent};
use crate::export::{Activation, Builder, Conv2d, Graph, GroupNorm, Value};

pub fn ports(config: &UNetConfig) -> Ports {
    let ports = Ports::denoiser(config.in_channels);
    match &config.cross_attention {
        Some(cross) => ports.with_context(cross.width),
        None => ports,
    }
}

pub fn build(mut graph: Graph, config: &UNetConfig) -> Result<WrittenComponent> {
    let mut root = graph.root();
    let unet = UNet {
        config,
        norm: GroupNorm { groups: config.norm_num_groups, epsilon: config.norm_eps },
        time: time_embedding::forward(&mut root, config)?,
    };
    let prediction = unet.forward(root)?;
    graph.finish(ports(config), &[&prediction])
}

struct UNet<'a> {
    config: &'a UNetConfig,
    norm: GroupNorm,
    time: Time,
}

/// A block of the down or the up path. Level 0 has the full size.
#[derive(Clone, Copy)]
struct BlockPlace {
    kind: Block,
    level: usize,
}

impl UNet<'_> {
    fn forward(&self, mut builder: Builder) -> Result<Value> {
        let config = self.config;
        let levels = config.block_out_channels.len();
        let mut x = Activation::new(SAMPLE, config.in_channels);
        if config.center_input_sample {
            let doubled = builder.with_scalar("Mul", &x.value, 2.0);
            x.value = builder.with_scalar("Sub", &doubled, 1.0);
        }
        x = builder.at("conv_in").conv(&x, Conv2d::same(config.block_out_channels[0], 3))?;
        let mut skips = vec![x.clone()];
        for (level, name) in config.down_block_types.iter().enumerate() {
            let place = BlockPlace { kind: name.0, level };
            x = self.down_block(builder.at(format!("down_blocks.{level}")), place, x, &mut skips)?;
        }
        if let Some(kind) = config.mid_block_type {
            x = self.mid_block(builder.at("mid_block"), kind, &x)?;
        }
        for (number, name) in config.up_block_types.iter().enumerate() {
            let place = BlockPlace { kind: name.0, level: levels - 1 - number };
            x = self.up_block(builder.at(format!("up_blocks.{number}")), place, x, &mut skips)?;
        }
        let output = blocks::output_layers(&mut builder, &x, self.norm, config.in_channels)?.value;
        if config.time_embedding_type != TimeEmbedding::Fourier {
            return Ok(output);
        }
        let time = builder.reshape(TIMESTEP, &[-1, 1, 1, 1]);
        Ok(builder.op("Div", &[&output, &time], &[]))
    }

    fn resnet(&self, channels: usize) -> Resnet<'_> {
        Resnet::new(channels, self.norm, Some(&self.time))
    }

    fn down_block(
        &self,
        mut builder: Builder,
        place: BlockPlace,
        mut x: Activation,
        skips: &mut Vec<Activation>,
    ) -> Result<Activation> {
        let config = self.config;
        for layer in 0..config.layers_per_block {
            x = self.layer(&mut builder, place, layer, &x)?;
            skips.push(x.clone());
        }
        if place.level + 1 < config.block_out_channels.len() {
            let downsampler = builder.at("downsamplers.0");
            x = if resizes_by_resnet(place.kind, config.downsample_type) {
                Resnet { resize: Resize::Halve, ..self.resnet(x.channels) }.forward(downsampler, &x)?
            } else {
                blocks::downsample(downsampler, &x, config.downsample_padding)?
            };
            skips.push(x.clone());
        }
        Ok(x)
    }

    fn mid_block(&self, mut builder: Builder, kind: MidBlock, x: &Activation) -> Result<Activation> {
        let config = self.config;
        let output_divisor = config.mid_block_scale_factor;
        let resnet = Resnet { output_divisor, ..self.resnet(x.channels) };
        let mut x = resnet.forward(builder.at("resnets.0"), x)?;
        if kind == MidBlock::UNetMidBlock2DCrossAttn {
            x = self.transformer(config.block_out_channels.len() - 1)?.forward(builder.at("attentions.0"), &x)?;
        } else if config.cross_attention.is_some() {
            // A UNet2DConditionModel gives this block no layers.
            return Ok(x);
        } else if config.add_attention {
            let usual_groups = (config.resnet_time_scale_shift == TimeShift::Default).then_some(config.norm_num_groups);
            let norm = config.attn_norm_num_groups.or(usual_groups).map(|groups| GroupNorm { groups, ..self.norm });
            let attention = SelfAttention { norm, head_size: config.attention_head_dim, output_divisor };
            x = attention.forward(builder.at("attentions.0"), &x)?;
        }
        resnet.forward(builder.at("resnets.1"), &x)
    }

    fn up_block(
        &self,
        mut builder: Builder,
        place: BlockPlace,
        mut x: Activation,
        skips: &mut Vec<Activation>,
    ) -> Result<Activation> {
        let config = self.config;
        let own_skips = skips.split_off(skips.len() - config.layers_per_block - 1);
        for (layer, skip) in own_skips.iter().rev().enumerate() {
            x = builder.concat(&x, skip);
            x = self.layer(&mut builder, place, layer, &x)?;
        }
        if place.level == 0 {
            return Ok(x);
        }
        let upsampler = builder.at("upsamplers.0");
        if resizes_by_resnet(place.kind, config.upsample_type) {
            Resnet { resize: Resize::Double, ..self.resnet(x.channels) }.forward(upsampler, &x)
        } else {
            blocks::upsample(upsampler, &x)
        }
    }

    /// A resnet, and the attention that follows it in some blocks.
    fn layer(&self, block: &mut Builder, place: BlockPlace, layer: usize, x: &Activation) -> Result<Activation> {
        let channels = self.config.block_out_channels[place.level];
        let x = self.resnet(channels).forward(block.at(format!("resnets.{layer}")), x)?;
        let builder = block.at(format!("attentions.{layer}"));
        match place.kind {
            Block::Attention => {
                let head_size = self.config.attention_head_dim;
                SelfAttention { norm: Some(self.norm), head_size, output_divisor: 1.0 }.forward(builder, &x)
            }
            Block::CrossAttention => self.transformer(place.level)?.forward(builder, &x),
            Block::Plain | Block::Resnet => Ok(x),
        }
    }

    fn transformer(&self, level: usize) -> Result<SpatialTransformer> {
        let cross = self.config.cross_attention.as_ref();
        let cross = cross.context("only a UNet2DConditionModel has blocks with cross-attention")?;
        let context = Activation::new(CONTEXT, cross.width);
        Ok(SpatialTransformer { groups: self.norm.groups, heads: cross.heads[level], context })
    }
}

fn resizes_by_resnet(kind: Block, resampler: Resampler) -> bool {
    kind == Block::Resnet || kind == Block::Attention && resampler == Resampler::Resnet
}
