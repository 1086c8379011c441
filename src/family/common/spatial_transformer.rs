//! diffusers' `Transformer2DModel`: an image's pixels attend to each other, and then to a context.

use anyhow::Result;

use crate::export::{Activation, Bias, Builder, Conv2d, GroupNorm, Qkv};

const LAYER_NORM_EPSILON: f32 = 1e-5;

pub struct SpatialTransformer {
    pub groups: usize,
    pub heads: usize,
    /// The number of its blocks.
    pub depth: usize,
    pub only_cross_attention: bool,
    pub context: Activation,
}

impl SpatialTransformer {
    /// Its two projections are 1x1 convolutions, whether the checkpoint calls them that or linear.
    pub fn forward(&self, mut builder: Builder, x: &Activation) -> Result<Activation> {
        let projection = Conv2d::same(x.channels, 1);
        let normal = builder.at("norm").group_norm(x, GroupNorm { groups: self.groups, epsilon: 1e-6 })?;
        let projected = builder.at("proj_in").conv(&normal, projection)?;
        let flat = builder.reshape(&projected.value, &[0, 0, -1]);
        let mut tokens = x.with(builder.transpose(&flat, &[0, 2, 1]));
        for number in 0..self.depth {
            tokens = self.block(builder.at(format!("transformer_blocks.{number}")), &tokens)?;
        }
        let flat = builder.transpose(&tokens.value, &[0, 2, 1]);
        let image = x.with(builder.reshape_like(&flat, &x.value));
        let projected = builder.at("proj_out").conv(&image, projection)?;
        Ok(builder.add(&projected, x))
    }

    fn block(&self, mut builder: Builder, x: &Activation) -> Result<Activation> {
        let normal = builder.at("norm1").layer_norm(x, LAYER_NORM_EPSILON)?;
        let first_source = if self.only_cross_attention { &self.context } else { &normal };
        let attended = self.attention(builder.at("attn1"), &normal, first_source)?;
        let x = builder.add(&attended, x);
        let normal = builder.at("norm2").layer_norm(&x, LAYER_NORM_EPSILON)?;
        let attended = self.attention(builder.at("attn2"), &normal, &self.context)?;
        let x = builder.add(&attended, &x);
        let normal = builder.at("norm3").layer_norm(&x, LAYER_NORM_EPSILON)?;
        let fed_forward = feed_forward(builder.at("ff.net"), &normal)?;
        Ok(builder.add(&fed_forward, &x))
    }

    fn attention(&self, mut builder: Builder, x: &Activation, attended: &Activation) -> Result<Activation> {
        let qkv = Qkv {
            query: builder.at("to_q").token_linear(x, x.channels, Bias::None)?,
            key: builder.at("to_k").token_linear(attended, x.channels, Bias::None)?,
            value: builder.at("to_v").token_linear(attended, x.channels, Bias::None)?,
        };
        let mixed = builder.attend_tokens(&qkv, self.heads, None)?;
        builder.at("to_out.0").token_linear(&mixed, x.channels, Bias::Learned)
    }
}

/// GEGLU (Shazeer 2020).
fn feed_forward(mut builder: Builder, x: &Activation) -> Result<Activation> {
    let hidden_channels = 4 * x.channels;
    let both = builder.at("0.proj").token_linear(x, 2 * hidden_channels, Bias::Learned)?;
    let [value, gate] = builder.split(&both.value, 2);
    let gate = builder.gelu(&Activation::new(gate, hidden_channels));
    let gated = gate.with(builder.op("Mul", &[&value, &gate.value], &[]));
    builder.at("2").token_linear(&gated, x.channels, Bias::Learned)
}
