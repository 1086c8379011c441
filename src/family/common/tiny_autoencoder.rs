//! The two halves of diffusers' `AutoencoderTiny`, whose own images run from 0 to 1.

use anyhow::Result;

use super::autoencoder_config::AutoencoderConfig;
use crate::export::{Activation, Bias, Builder, Conv2d};

/// PyTorch's `Sequential`, whose layers are numbered whether or not they have weights.
struct Sequential<'a> {
    builder: Builder<'a>,
    count: usize,
}

impl Sequential<'_> {
    fn next_layer(&mut self) -> Builder<'_> {
        self.count += 1;
        self.builder.at(format!("layers.{}", self.count - 1))
    }
}

pub fn encoder(mut builder: Builder, config: &AutoencoderConfig, image: &Activation) -> Result<Activation> {
    let shifted = builder.with_scalar("Add", &image.value, 1.0);
    let mut x = image.with(builder.with_scalar("Mul", &shifted, 0.5));
    let mut layers = Sequential { builder, count: 0 };
    for (level, &channels) in config.encoder_block_out_channels.iter().enumerate() {
        let same = Conv2d::same(channels, 3);
        let conv = if level == 0 { same } else { Conv2d { stride: 2, bias: Bias::None, ..same } };
        x = layers.next_layer().conv(&x, conv)?;
        for _ in 0..config.num_encoder_blocks[level] {
            x = block(layers.next_layer(), &x)?;
        }
    }
    layers.next_layer().conv(&x, Conv2d::same(config.latent_channels, 3))
}

pub fn decoder(mut builder: Builder, config: &AutoencoderConfig, latent: &Activation) -> Result<Activation> {
    // A soft clamp to ±3.
    let third = builder.with_scalar("Div", &latent.value, 3.0);
    let bounded = builder.op("Tanh", &[&third], &[]);
    let mut x = latent.with(builder.with_scalar("Mul", &bounded, 3.0));
    let mut layers = Sequential { builder, count: 0 };
    x = layers.next_layer().conv(&x, Conv2d::same(config.block_out_channels[0], 3))?;
    x = layers.next_layer().relu(&x);
    for (level, &count) in config.num_decoder_blocks.iter().enumerate() {
        for _ in 0..count {
            x = block(layers.next_layer(), &x)?;
        }
        if level + 1 < config.num_decoder_blocks.len() {
            x = layers.next_layer().upsample(&x);
            x = layers.next_layer().conv(&x, Conv2d { bias: Bias::None, ..Conv2d::same(x.channels, 3) })?;
        }
    }
    x = layers.next_layer().conv(&x, Conv2d::same(config.in_channels, 3))?;
    let doubled = layers.builder.with_scalar("Mul", &x.value, 2.0);
    Ok(x.with(layers.builder.with_scalar("Sub", &doubled, 1.0)))
}

fn block(mut builder: Builder, x: &Activation) -> Result<Activation> {
    let conv = Conv2d::same(x.channels, 3);
    let h = builder.at("conv.0").conv(x, conv)?;
    let h = builder.relu(&h);
    let h = builder.at("conv.2").conv(&h, conv)?;
    let h = builder.relu(&h);
    let h = builder.at("conv.4").conv(&h, conv)?;
    let sum = builder.add(&h, x);
    Ok(builder.relu(&sum))
}
