//! The two halves of diffusers' `AutoencoderKL` and `VQModel`.

use anyhow::Result;

use super::autoencoder_config::{AutoencoderConfig, Kind};
use super::blocks::{self, Resnet, SelfAttention};
use crate::export::{Activation, Builder, Conv2d, GroupNorm};

fn norm(config: &AutoencoderConfig) -> GroupNorm {
    GroupNorm { groups: config.norm_num_groups, epsilon: 1e-6 }
}

fn mid_block(mut builder: Builder, config: &AutoencoderConfig, x: &Activation) -> Result<Activation> {
    let resnet = Resnet::new(x.channels, norm(config), None);
    let mut x = resnet.forward(builder.at("resnets.0"), x)?;
    if config.mid_block_add_attention {
        let attention = SelfAttention { norm: Some(norm(config)), head_size: None, output_divisor: 1.0 };
        x = attention.forward(builder.at("attentions.0"), &x)?;
    }
    resnet.forward(builder.at("resnets.1"), &x)
}

pub fn encoder(mut root: Builder, config: &AutoencoderConfig, image: &Activation) -> Result<Activation> {
    let widths = &config.block_out_channels;
    // A KL encoder gives a mean and a log-variance for each channel.
    let moments = if config.kind == Kind::Kl { 2 } else { 1 };
    let mut builder = root.at("encoder");
    let mut x = builder.at("conv_in").conv(image, Conv2d::same(widths[0], 3))?;
    for (level, &channels) in widths.iter().enumerate() {
        let mut block = builder.at(format!("down_blocks.{level}"));
        for layer in 0..config.layers_per_block {
            x = Resnet::new(channels, norm(config), None).forward(block.at(format!("resnets.{layer}")), &x)?;
        }
        if level + 1 < widths.len() {
            x = blocks::downsample(block.at("downsamplers.0"), &x, 0)?;
        }
    }
    x = mid_block(builder.at("mid_block"), config, &x)?;
    x = blocks::output_layers(&mut builder, &x, norm(config), moments * config.latent_channels)?;
    if config.use_quant_conv {
        x = root.at("quant_conv").conv(&x, Conv2d::same(moments * config.channels(), 1))?;
    }
    Ok(x)
}

pub fn decoder(mut root: Builder, config: &AutoencoderConfig, latent: Activation) -> Result<Activation> {
    let widths = &config.block_out_channels;
    let mut x = latent;
    if config.use_post_quant_conv {
        x = root.at("post_quant_conv").conv(&x, Conv2d::same(config.latent_channels, 1))?;
    }
    let mut builder = root.at("decoder");
    x = builder.at("conv_in").conv(&x, Conv2d::same(widths[widths.len() - 1], 3))?;
    x = mid_block(builder.at("mid_block"), config, &x)?;
    for (level, &channels) in widths.iter().rev().enumerate() {
        let mut block = builder.at(format!("up_blocks.{level}"));
        for layer in 0..=config.layers_per_block {
            x = Resnet::new(channels, norm(config), None).forward(block.at(format!("resnets.{layer}")), &x)?;
        }
        if level + 1 < widths.len() {
            x = blocks::upsample(block.at("upsamplers.0"), &x, None)?;
        }
    }
    blocks::output_layers(&mut builder, &x, norm(config), config.in_channels)
}
