//! diffusers' `UNet2DModel` and `UNet2DConditionModel`.

use anyhow::{Context, Result};

use super::blocks::{self, Resize, Resnet, SelfAttention, Time};
use super::conditional_config::{ConditionalConfig, SIZE_IDS};
use super::spatial_transformer::SpatialTransformer;
use super::time_embedding::{self, POOLED, SIZES};
use super::unet_config::{Block, MidBlock, Resampler, TimeEmbedding, TimeShift, UNetConfig};
use crate::bundle::names::{CONTEXT, GUIDANCE, MASK, MASKED_LATENT, SAMPLE, TIMESTEP};
use crate::bundle::onnx::Attribute;
use crate::bundle::{Dim, Port, Ports, Scope, WrittenComponent};
use crate::export::{Activation, Builder, Conv2d, Graph, GroupNorm, Value};

pub fn ports(config: &UNetConfig) -> Ports {
    let ports = Ports::denoiser(config.out_channels);
    let Some(conditional) = &config.conditional else { return ports };
    let mut ports = ports.with_context(conditional.cross_attention_dim);
    let vector = |name: &str, width: usize| Port::floats(name, vec![Dim::Fixed(width)]).of(Scope::Request);
    ports.inputs.extend(conditional.time_cond_proj_dim.map(|width| vector(GUIDANCE, width)));
    if let Some(added) = conditional.added_embedding() {
        ports.inputs.extend([vector(POOLED, added.pooled_width), vector(SIZES, SIZE_IDS)]);
    }
    if config.is_for_inpainting() {
        ports.inputs.push(Port::like_sample(MASK, 1).of(Scope::Request));
        ports.inputs.push(Port::like_sample(MASKED_LATENT, config.out_channels).of(Scope::Image));
    }
    ports
}

pub fn build(mut graph: Graph, config: &UNetConfig) -> Result<WrittenComponent> {
    let mut root = graph.root();
    let unet = UNet::new(&mut root, config)?;
    let first = unet.first_layer(&mut root)?;
    let features = unet.encode(&mut root, first)?;
    let prediction = unet.decode(&mut root, features)?;
    graph.finish(ports(config), &[&prediction])
}

/// The network in three parts, between which a ControlNet has its effect.
pub struct UNet<'a> {
    config: &'a UNetConfig,
    norm: GroupNorm,
    time: Time,
}

/// What the up path reads.
pub struct Features {
    /// The output of each layer of the down path.
    pub skips: Vec<Activation>,
    pub middle: Activation,
}

/// A block of the down or the up path. Level 0 has the full size.
#[derive(Clone, Copy)]
struct BlockPlace {
    kind: Block,
    level: usize,
    is_up: bool,
}

impl<'a> UNet<'a> {
    /// Embeds the time.
    pub fn new(builder: &mut Builder, config: &'a UNetConfig) -> Result<Self> {
        let norm = GroupNorm { groups: config.norm_num_groups, epsilon: config.norm_eps };
        Ok(Self { config, norm, time: time_embedding::forward(builder, config)? })
    }

    pub fn first_layer(&self, builder: &mut Builder) -> Result<Activation> {
        let config = self.config;
        let mut x = Activation::new(SAMPLE, config.out_channels);
        if config.is_for_inpainting() {
            let parts = [SAMPLE, MASK, MASKED_LATENT];
            x = Activation::new(builder.op("Concat", &parts, &[("axis", Attribute::Int(1))]), config.in_channels);
        }
        if config.center_input_sample {
            let doubled = builder.with_scalar("Mul", &x.value, 2.0);
            x.value = builder.with_scalar("Sub", &doubled, 1.0);
        }
        builder.at("conv_in").conv(&x, Conv2d::same(config.block_out_channels[0], 3))
    }

    /// The down path and the middle block.
    pub fn encode(&self, builder: &mut Builder, mut x: Activation) -> Result<Features> {
        let config = self.config;
        let mut skips = vec![x.clone()];
        for (level, name) in config.down_block_types.iter().enumerate() {
            let place = BlockPlace { kind: name.0, level, is_up: false };
            x = self.down_block(builder.at(format!("down_blocks.{level}")), place, x, &mut skips)?;
        }
        if let Some(kind) = config.mid_block_type {
            x = self.mid_block(builder.at("mid_block"), kind, &x)?;
        }
        Ok(Features { skips, middle: x })
    }

    /// The up path and the last layers.
    pub fn decode(&self, builder: &mut Builder, features: Features) -> Result<Value> {
        let config = self.config;
        let levels = config.block_out_channels.len();
        let Features { mut skips, middle: mut x } = features;
        for (number, name) in config.up_block_types.iter().enumerate() {
            let place = BlockPlace { kind: name.0, level: levels - 1 - number, is_up: true };
            x = self.up_block(builder.at(format!("up_blocks.{number}")), place, x, &mut skips)?;
        }
        let output = blocks::output_layers(builder, &x, self.norm, config.out_channels)?.value;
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
        for layer in 0..*config.layers_per_block.at(place.level) {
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
            let level = config.block_out_channels.len() - 1;
            let transformer = self.transformer(BlockPlace { kind: Block::CrossAttention, level, is_up: false }, 0)?;
            x = SpatialTransformer { only_cross_attention: false, ..transformer }
                .forward(builder.at("attentions.0"), &x)?;
        } else if config.conditional.is_some() {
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
        let own_skips = skips.split_off(skips.len() - config.layers_per_block.at(place.level) - 1);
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
            blocks::upsample(upsampler, &x, skips.last().filter(|_| config.takes_any_size()))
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
            Block::CrossAttention => self.transformer(place, layer)?.forward(builder, &x),
            Block::Plain | Block::Resnet => Ok(x),
        }
    }

    fn transformer(&self, place: BlockPlace, layer: usize) -> Result<SpatialTransformer> {
        let BlockPlace { level, is_up, .. } = place;
        let conditional: &ConditionalConfig =
            self.config.conditional.as_ref().context("only a UNet2DConditionModel has blocks with cross-attention")?;
        let levels = self.config.block_out_channels.len();
        let depths = if is_up { conditional.up_depths(level, levels) } else { conditional.down_depths(level) };
        Ok(SpatialTransformer {
            groups: self.norm.groups,
            heads: *conditional.heads.at(level),
            depth: *depths.at(layer),
            only_cross_attention: *conditional.only_cross_attention.at(level),
            context: Activation::new(CONTEXT, conditional.cross_attention_dim),
        })
    }
}

fn resizes_by_resnet(kind: Block, resampler: Resampler) -> bool {
    kind == Block::Resnet || kind == Block::Attention && resampler == Resampler::Resnet
}
