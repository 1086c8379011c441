//! The blocks that diffusers' U-Nets and autoencoders share.

use anyhow::{Result, ensure};

use super::builder::{Builder, Value};
use super::layers::Map;

#[derive(Clone, Copy)]
pub enum Resize {
    Keep,
    Halve,
    Double,
}

/// The time embedding, activated.
pub struct Time {
    pub value: Value,
    pub channels: usize,
    /// Whether it scales and shifts a resnet's second norm, and is not added before it.
    pub modulates: bool,
}

pub struct Blocks<'a, 'b> {
    pub builder: &'a mut Builder<'b>,
    pub groups: usize,
    pub epsilon: f32,
    pub time: Option<Time>,
}

impl Blocks<'_, '_> {
    fn norm(&mut self, name: &str, x: &Map) -> Result<Map> {
        self.builder.group_norm(name, x, self.groups, self.epsilon)
    }

    /// The norm, activation and convolution that end a network.
    pub fn head(&mut self, prefix: &str, x: &Map, channels: usize) -> Result<Map> {
        let mut x = self.norm(&format!("{prefix}conv_norm_out"), x)?;
        x.value = self.builder.silu(&x.value);
        self.builder.conv(&format!("{prefix}conv_out"), &x, channels, 3)
    }

    pub fn downsample(&mut self, block: &str, x: &Map, padding: i64) -> Result<Map> {
        // Without padding, diffusers still pads below and to the right.
        self.builder.strided_conv(&format!("{block}.downsamplers.0.conv"), x, x.channels, 3, 2, [padding, 1])
    }

    pub fn upsample(&mut self, block: &str, x: &Map) -> Result<Map> {
        let doubled = self.builder.upsample(x);
        self.builder.conv(&format!("{block}.upsamplers.0.conv"), &doubled, x.channels, 3)
    }

    pub fn resnet(&mut self, name: &str, x: &Map, channels: usize, resize: Resize, divisor: f32) -> Result<Map> {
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
        let norm = format!("{name}.norm2");
        let Some(Time { value, channels, modulates }) = &self.time else { return self.norm(&norm, h) };
        let outputs = if *modulates { 2 * h.channels } else { h.channels };
        let time = self.builder.linear(&format!("{name}.time_emb_proj"), value, *channels, outputs)?;
        let time = self.builder.reshape(&time, &[0, -1, 1, 1]);
        if !modulates {
            let shifted = self.builder.op("Add", &[&h.value, &time], &[]);
            return self.norm(&norm, &h.with(shifted));
        }
        let [scale, shift] = self.builder.split(&time, 1);
        let scale = self.builder.with_scalar("Add", &scale, 1.0);
        let h = self.norm(&norm, h)?;
        let scaled = self.builder.op("Mul", &[&h.value, &scale], &[]);
        Ok(h.with(self.builder.op("Add", &[&scaled, &shift], &[])))
    }

    /// The linear projections are 1x1 convolutions, which is the same thing without transposes.
    pub fn attention(
        &mut self,
        name: &str,
        x: &Map,
        (groups, head_size): (Option<usize>, Option<usize>),
        divisor: f32,
    ) -> Result<Map> {
        let head_size = head_size.unwrap_or(x.channels);
        ensure!(
            (1..=x.channels).contains(&head_size),
            "attention_head_dim is {head_size}, but {name} has {} channels",
            x.channels
        );
        let inner = x.channels / head_size * head_size;
        let normal = match groups {
            Some(groups) => self.builder.group_norm(&format!("{name}.group_norm"), x, groups, self.epsilon)?,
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
