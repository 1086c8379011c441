//! diffusers' `AutoencoderKL`, `VQModel` and `AutoencoderTiny`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::blocks::{Blocks, Resize};
use super::builder::{Builder, image_dims};
use super::config::{check_widths, class_name, require_usual, set_fields};
use super::layers::Map;
use crate::bundle::{CODEBOOK, IMAGE, LATENT, Written, files};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Kl,
    Vq,
    Tiny,
}

#[derive(Deserialize)]
pub struct AutoencoderConfig {
    #[serde(skip)]
    pub kind: Kind,
    pub in_channels: usize,
    latent_channels: usize,
    block_out_channels: Vec<usize>,
    layers_per_block: usize,
    norm_num_groups: usize,
    pub scaling_factor: f32,
    mid_block_add_attention: bool,
    use_quant_conv: bool,
    use_post_quant_conv: bool,
    num_vq_embeddings: usize,
    vq_embed_dim: Option<usize>,
    encoder_block_out_channels: Vec<usize>,
    decoder_block_out_channels: Vec<usize>,
    num_encoder_blocks: Vec<usize>,
    num_decoder_blocks: Vec<usize>,
}

impl AutoencoderConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let mut fields = set_fields(path, &[])?;
        let mut checked = || {
            let kind = match class_name(&fields).unwrap_or("AutoencoderKL") {
                "AutoencoderKL" => Kind::Kl,
                "VQModel" => Kind::Vq,
                "AutoencoderTiny" => Kind::Tiny,
                class => bail!(
                    "its _class_name is {class}, and only AutoencoderKL, VQModel and AutoencoderTiny are supported"
                ),
            };
            let usual = json!({
                "act_fn": if kind == Kind::Tiny { "relu" } else { "silu" }, "down_block_types": "DownEncoderBlock2D",
                "up_block_types": "UpDecoderBlock2D", "norm_type": "group", "shift_factor": 0, "latents_mean": null, "latents_std": null,
                "upsample_fn": "nearest", "upsampling_scaling_factor": 2, "out_channels": fields.get("in_channels").unwrap_or(&json!(3)),
            });
            require_usual(&fields, &usual)?;
            // diffusers' VQModel would default to Stable Diffusion's scale, which no VQ checkpoint was trained with.
            let defaults = json!({
                "in_channels": 3, "latent_channels": if kind == Kind::Vq { 3 } else { 4 }, "block_out_channels": [64],
                "scaling_factor": if kind == Kind::Kl { 0.18215 } else { 1.0 }, "layers_per_block": 1, "norm_num_groups": 32,
                "mid_block_add_attention": true, "use_quant_conv": true, "use_post_quant_conv": true, "num_vq_embeddings": 256,
                "encoder_block_out_channels": [64, 64, 64, 64], "decoder_block_out_channels": [64, 64, 64, 64],
                "num_encoder_blocks": [1, 3, 3, 3], "num_decoder_blocks": [3, 3, 3, 1],
            });
            let Value::Object(mut all) = defaults else { unreachable!() };
            all.append(&mut fields);
            let mut config = Self { kind, ..files::parse(all)? };
            if kind == Kind::Tiny {
                config.block_out_channels = config.decoder_block_out_channels.clone();
                let counts =
                    [&config.encoder_block_out_channels, &config.num_encoder_blocks, &config.num_decoder_blocks]
                        .map(Vec::len);
                ensure!(
                    counts == [config.block_out_channels.len(); 3],
                    "its lists of widths and of blocks must be equally long"
                );
            }
            check_widths("block_out_channels", &config.block_out_channels).map(|()| config)
        };
        checked().with_context(|| format!("cannot export the autoencoder in {}", path.display()))
    }

    /// Pixels along the side of one latent pixel.
    pub fn factor(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    /// The channels of what the denoiser works on.
    pub fn channels(&self) -> usize {
        self.vq_embed_dim.filter(|_| self.kind == Kind::Vq).unwrap_or(self.latent_channels)
    }

    /// A KL encoder gives a mean and a log-variance for each channel.
    pub fn moments(&self) -> usize {
        if self.kind == Kind::Kl { 2 } else { 1 }
    }

    pub fn encoder(&self, mut builder: Builder) -> Result<Written> {
        let (image, channels) =
            (Map { value: IMAGE.into(), channels: self.in_channels }, self.moments() * self.channels());
        let output = if self.kind == Kind::Tiny {
            self.tiny_encoder(&mut builder, &image)?
        } else {
            self.large_encoder(&mut builder, &image)?
        };
        builder.input(IMAGE, &image_dims(self.in_channels, ""));
        builder.output(LATENT, &output.value, &image_dims(channels, "latent_"));
        builder.finish()
    }

    pub fn decoder(&self, mut builder: Builder) -> Result<Written> {
        let latent = Map { value: LATENT.into(), channels: self.channels() };
        if self.kind == Kind::Vq {
            builder.weight(CODEBOOK, &[self.num_vq_embeddings, self.channels()])?;
        }
        let output = if self.kind == Kind::Tiny {
            self.tiny_decoder(&mut builder, &latent)?
        } else {
            self.large_decoder(&mut builder, latent)?
        };
        builder.input(LATENT, &image_dims(self.channels(), "latent_"));
        builder.output(IMAGE, &output.value, &image_dims(self.in_channels, ""));
        builder.finish()
    }

    fn blocks<'a, 'b>(&self, builder: &'a mut Builder<'b>) -> Blocks<'a, 'b> {
        Blocks { builder, groups: self.norm_num_groups, epsilon: 1e-6, time: None }
    }

    fn middle(&self, blocks: &mut Blocks, side: &str, x: &Map) -> Result<Map> {
        let mut x = blocks.resnet(&format!("{side}.mid_block.resnets.0"), x, x.channels, Resize::Keep, 1.0)?;
        if self.mid_block_add_attention {
            x = blocks.attention(
                &format!("{side}.mid_block.attentions.0"),
                &x,
                (Some(self.norm_num_groups), None),
                1.0,
            )?;
        }
        blocks.resnet(&format!("{side}.mid_block.resnets.1"), &x, x.channels, Resize::Keep, 1.0)
    }

    fn large_encoder(&self, builder: &mut Builder, image: &Map) -> Result<Map> {
        let mut x = builder.conv("encoder.conv_in", image, self.block_out_channels[0], 3)?;
        let mut blocks = self.blocks(builder);
        for (level, &channels) in self.block_out_channels.iter().enumerate() {
            let name = format!("encoder.down_blocks.{level}");
            for layer in 0..self.layers_per_block {
                x = blocks.resnet(&format!("{name}.resnets.{layer}"), &x, channels, Resize::Keep, 1.0)?;
            }
            if level + 1 < self.block_out_channels.len() {
                x = blocks.downsample(&name, &x, 0)?;
            }
        }
        x = self.middle(&mut blocks, "encoder", &x)?;
        x = blocks.head("encoder.", &x, self.moments() * self.latent_channels)?;
        if self.use_quant_conv { builder.conv("quant_conv", &x, self.moments() * self.channels(), 1) } else { Ok(x) }
    }

    fn large_decoder(&self, builder: &mut Builder, mut x: Map) -> Result<Map> {
        if self.use_post_quant_conv {
            x = builder.conv("post_quant_conv", &x, self.latent_channels, 1)?;
        }
        x = builder.conv("decoder.conv_in", &x, self.block_out_channels[self.block_out_channels.len() - 1], 3)?;
        let mut blocks = self.blocks(builder);
        x = self.middle(&mut blocks, "decoder", &x)?;
        for (level, &channels) in self.block_out_channels.iter().rev().enumerate() {
            let name = format!("decoder.up_blocks.{level}");
            for layer in 0..=self.layers_per_block {
                x = blocks.resnet(&format!("{name}.resnets.{layer}"), &x, channels, Resize::Keep, 1.0)?;
            }
            if level + 1 < self.block_out_channels.len() {
                x = blocks.upsample(&name, &x)?;
            }
        }
        blocks.head("decoder.", &x, self.in_channels)
    }

    fn tiny_encoder(&self, builder: &mut Builder, image: &Map) -> Result<Map> {
        let mut name = numbered("encoder");
        let shifted = builder.with_scalar("Add", &image.value, 1.0);
        let mut x = image.with(builder.with_scalar("Mul", &shifted, 0.5));
        for (level, (&channels, &count)) in
            self.encoder_block_out_channels.iter().zip(&self.num_encoder_blocks).enumerate()
        {
            x = if level == 0 {
                builder.conv(&name(), &x, channels, 3)?
            } else {
                builder.unbiased().strided_conv(&name(), &x, channels, 3, 2, [1, 1])?
            };
            x = (0..count).try_fold(x, |x, _| tiny_block(builder, &name(), &x))?;
        }
        builder.conv(&name(), &x, self.latent_channels, 3)
    }

    fn tiny_decoder(&self, builder: &mut Builder, latent: &Map) -> Result<Map> {
        let mut name = numbered("decoder");
        let third = builder.with_scalar("Div", &latent.value, 3.0);
        let bounded = builder.op("Tanh", &[&third], &[]);
        let mut x = latent.with(builder.with_scalar("Mul", &bounded, 3.0));
        x = builder.conv(&name(), &x, self.block_out_channels[0], 3)?;
        builder.enter(&name());
        x.value = builder.op("Relu", &[&x.value], &[]);
        for (level, &count) in self.num_decoder_blocks.iter().enumerate() {
            x = (0..count).try_fold(x, |x, _| tiny_block(builder, &name(), &x))?;
            if level + 1 < self.num_decoder_blocks.len() {
                builder.enter(&name());
                x = builder.upsample(&x);
                x = builder.unbiased().conv(&name(), &x, x.channels, 3)?;
            }
        }
        x = builder.conv(&name(), &x, self.in_channels, 3)?;
        let doubled = builder.with_scalar("Mul", &x.value, 2.0);
        Ok(x.with(builder.with_scalar("Sub", &doubled, 1.0)))
    }
}

/// The names of a `Sequential`'s layers, one after another.
fn numbered(side: &str) -> impl FnMut() -> String {
    let mut numbers = 0..;
    move || format!("{side}.layers.{}", numbers.next().unwrap_or_default())
}

fn tiny_block(builder: &mut Builder, name: &str, x: &Map) -> Result<Map> {
    let mut h = x.clone();
    for layer in [0, 2, 4] {
        h = builder.conv(&format!("{name}.conv.{layer}"), &h, x.channels, 3)?;
        if layer == 4 {
            h = builder.residual(&h, x, 1.0);
        }
        h.value = builder.op("Relu", &[&h.value], &[]);
    }
    Ok(h)
}
