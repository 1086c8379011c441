//! The blocks that diffusers' U-Nets and autoencoders share.
//!
//! A new network draws its weights in the order that they are asked for, so that order decides what a seed gives.

use anyhow::{Result, ensure};

use crate::export::{Activation, Builder, Conv2d, GroupNorm, Qkv};

#[derive(Clone, Copy)]
pub enum Resize {
    Keep,
    Halve,
    Double,
}

/// The time embedding, after its activation.
pub struct Time {
    pub embedding: Activation,
    /// Whether it scales and shifts a resnet's second norm, and is not added before it.
    pub modulates: bool,
}

/// diffusers' `ResnetBlock2D`.
#[derive(Clone, Copy)]
pub struct Resnet<'a> {
    pub channels: usize,
    pub norm: GroupNorm,
    pub time: Option<&'a Time>,
    pub resize: Resize,
    pub output_divisor: f32,
}

impl<'a> Resnet<'a> {
    pub fn new(channels: usize, norm: GroupNorm, time: Option<&'a Time>) -> Self {
        Self { channels, norm, time, resize: Resize::Keep, output_divisor: 1.0 }
    }

    pub fn forward(self, mut builder: Builder, x: &Activation) -> Result<Activation> {
        let h = builder.at("norm1").group_norm(x, self.norm)?;
        let h = builder.silu(&h);
        let h = self.resized(&mut builder, &h);
        let mut skip = self.resized(&mut builder, x);
        let h = builder.at("conv1").conv(&h, Conv2d::same(self.channels, 3))?;
        let h = self.norm_with_time(&mut builder, &h)?;
        let h = builder.silu(&h);
        if skip.channels != self.channels {
            skip = builder.at("conv_shortcut").conv(&skip, Conv2d::same(self.channels, 1))?;
        }
        let h = builder.at("conv2").conv(&h, Conv2d::same(self.channels, 3))?;
        let sum = builder.add(&h, &skip);
        Ok(builder.divide(sum, self.output_divisor))
    }

    fn resized(self, builder: &mut Builder, x: &Activation) -> Activation {
        match self.resize {
            Resize::Keep => x.clone(),
            Resize::Halve => builder.average_pool(x),
            Resize::Double => builder.upsample(x),
        }
    }

    /// The second norm, with the time added before it or modulating it.
    fn norm_with_time(self, builder: &mut Builder, h: &Activation) -> Result<Activation> {
        let Some(time) = self.time else { return builder.at("norm2").group_norm(h, self.norm) };
        let outputs = if time.modulates { 2 * h.channels } else { h.channels };
        let projected = builder.at("time_emb_proj").linear(&time.embedding, outputs)?;
        let projected = projected.with(builder.reshape(&projected.value, &[0, -1, 1, 1]));
        if !time.modulates {
            let shifted = builder.add(h, &projected);
            return builder.at("norm2").group_norm(&shifted, self.norm);
        }
        let [scale, shift] = builder.split(&projected.value, 1);
        let scale = builder.with_scalar("Add", &scale, 1.0);
        let normal = builder.at("norm2").group_norm(h, self.norm)?;
        let scaled = builder.op("Mul", &[&normal.value, &scale], &[]);
        Ok(h.with(builder.op("Add", &[&scaled, &shift], &[])))
    }
}

/// diffusers' `Attention` between an image's pixels, with a residual connection.
#[derive(Clone, Copy)]
pub struct SelfAttention {
    pub norm: Option<GroupNorm>,
    /// `None` is one head.
    pub head_size: Option<usize>,
    pub output_divisor: f32,
}

impl SelfAttention {
    /// The linear projections are 1x1 convolutions, which is the same thing without transposes.
    pub fn forward(self, mut builder: Builder, x: &Activation) -> Result<Activation> {
        let head_size = self.head_size.unwrap_or(x.channels);
        ensure!(
            (1..=x.channels).contains(&head_size),
            "attention_head_dim is {head_size}, but {} has {} channels",
            builder.prefix(),
            x.channels
        );
        let normal = match self.norm {
            Some(norm) => builder.at("group_norm").group_norm(x, norm)?,
            None => x.clone(),
        };
        let projection = Conv2d::same(x.channels / head_size * head_size, 1);
        let qkv = Qkv {
            query: builder.at("to_q").conv(&normal, projection)?,
            key: builder.at("to_k").conv(&normal, projection)?,
            value: builder.at("to_v").conv(&normal, projection)?,
        };
        let mixed = builder.attend_pixels(&qkv, head_size);
        let projected = builder.at("to_out.0").conv(&mixed, Conv2d::same(x.channels, 1))?;
        let sum = builder.add(&projected, x);
        Ok(builder.divide(sum, self.output_divisor))
    }
}

/// Without padding, diffusers still pads below and to the right.
pub fn downsample(mut builder: Builder, x: &Activation, padding: i64) -> Result<Activation> {
    builder.at("conv").conv(x, Conv2d { stride: 2, pad_before: padding, ..Conv2d::same(x.channels, 3) })
}

/// To the size of `like`, or without that to twice the size.
pub fn upsample(mut builder: Builder, x: &Activation, like: Option<&Activation>) -> Result<Activation> {
    let doubled = match like {
        Some(like) => builder.upsample_like(x, like),
        None => builder.upsample(x),
    };
    builder.at("conv").conv(&doubled, Conv2d::same(x.channels, 3))
}

/// The norm, activation and convolution that end a network.
pub fn output_layers(builder: &mut Builder, x: &Activation, norm: GroupNorm, channels: usize) -> Result<Activation> {
    let normal = builder.at("conv_norm_out").group_norm(x, norm)?;
    let activated = builder.silu(&normal);
    builder.at("conv_out").conv(&activated, Conv2d::same(channels, 3))
}
