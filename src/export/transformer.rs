//! Layers on `[batch, tokens, channels]` values, and diffusers' `Transformer2DModel`.

use anyhow::{Result, ensure};

use super::builder::{Builder, Value};
use super::layers::Map;
use crate::bundle::onnx::Attribute::{Float, Int};

impl Builder<'_> {
    /// A linear layer, whose weights keep the checkpoint's order.
    pub fn dense(&mut self, name: &str, input: &Map, channels: usize) -> Result<Map> {
        self.enter(name);
        let weight = self.weight(&format!("{name}.weight"), &[channels, input.channels])?;
        let weight = self.transpose(&weight, &[1, 0]);
        let product = self.op("MatMul", &[&input.value, &weight], &[]);
        let value = self.bias(name, channels)?.map_or(product.clone(), |bias| self.op("Add", &[&product, &bias], &[]));
        Ok(Map { value, channels })
    }

    pub fn layer_norm(&mut self, name: &str, input: &Map, epsilon: f32) -> Result<Map> {
        self.enter(name);
        let [weight, bias] = ["weight", "bias"].map(|part| self.weight(&format!("{name}.{part}"), &[input.channels]));
        Ok(input.with(self.op("LayerNormalization", &[&input.value, &weight?, &bias?], &[("epsilon", Float(epsilon))])))
    }

    /// Opset 17 has no GELU; this is the form that runtimes recognise as one.
    pub fn gelu(&mut self, input: &str) -> Value {
        let scaled = self.with_scalar("Div", input, std::f32::consts::SQRT_2);
        let erf = self.op("Erf", &[&scaled], &[]);
        let gate = self.with_scalar("Add", &erf, 1.0);
        let product = self.op("Mul", &[input, &gate], &[]);
        self.with_scalar("Mul", &product, 0.5)
    }

    /// Scaled dot-product attention between tokens. `mask` is added to the scores.
    pub fn attend_tokens(&mut self, [query, key, value]: [&Map; 3], heads: usize, mask: Option<&str>) -> Result<Map> {
        let channels = query.channels;
        ensure!(
            heads > 0 && channels.is_multiple_of(heads),
            "{heads} attention heads do not divide {channels} channels"
        );
        let scaled = self.with_scalar("Mul", &query.value, (heads as f32 / channels as f32).sqrt());
        let [queries, keys, values] =
            [(&scaled, [0, 2, 1, 3]), (&key.value, [0, 2, 3, 1]), (&value.value, [0, 2, 1, 3])].map(|(map, order)| {
                let by_head = self.reshape(map, &[0, 0, heads as i64, (channels / heads) as i64]);
                self.transpose(&by_head, &order)
            });
        let scores = self.op("MatMul", &[&queries, &keys], &[]);
        let scores = mask.map_or(scores.clone(), |mask| self.op("Add", &[&scores, mask], &[]));
        let weights = self.op("Softmax", &[&scores], &[("axis", Int(-1))]);
        let mixed = self.op("MatMul", &[&weights, &values], &[]);
        let mixed = self.transpose(&mixed, &[0, 2, 1, 3]);
        Ok(query.with(self.reshape(&mixed, &[0, 0, channels as i64])))
    }

    /// The pixels of `x` attend to each other and then to `context`. Its two projections are 1x1
    /// convolutions whether the checkpoint calls them that or linear.
    pub fn spatial_transformer(
        &mut self,
        name: &str,
        x: &Map,
        context: &Map,
        [groups, heads]: [usize; 2],
    ) -> Result<Map> {
        let (channels, block) = (x.channels, format!("{name}.transformer_blocks.0"));
        let normal = self.group_norm(&format!("{name}.norm"), x, groups, 1e-6)?;
        let projected = self.conv(&format!("{name}.proj_in"), &normal, channels, 1)?;
        let flat = self.reshape(&projected.value, &[0, 0, -1]);
        let mut tokens = x.with(self.transpose(&flat, &[0, 2, 1]));
        for (number, context) in [(1, None), (2, Some(context))] {
            let (name, normal) =
                (format!("{block}.attn{number}"), self.layer_norm(&format!("{block}.norm{number}"), &tokens, 1e-5)?);
            let sources = [("q", &normal), ("k", context.unwrap_or(&normal)), ("v", context.unwrap_or(&normal))];
            let [query, key, value] =
                sources.map(|(part, source)| self.unbiased().dense(&format!("{name}.to_{part}"), source, channels));
            self.enter(&name);
            let mixed = self.attend_tokens([&query?, &key?, &value?], heads, None)?;
            let mixed = self.dense(&format!("{name}.to_out.0"), &mixed, channels)?;
            tokens = self.residual(&mixed, &tokens, 1.0);
        }
        let normal = self.layer_norm(&format!("{block}.norm3"), &tokens, 1e-5)?;
        let wide = self.dense(&format!("{block}.ff.net.0.proj"), &normal, 8 * channels)?;
        let [value, gate] = self.split(&wide.value, 2);
        let gate = self.gelu(&gate);
        let gated = Map { value: self.op("Mul", &[&value, &gate], &[]), channels: 4 * channels };
        let narrow = self.dense(&format!("{block}.ff.net.2"), &gated, channels)?;
        let tokens = self.residual(&narrow, &tokens, 1.0);
        let flat = self.transpose(&tokens.value, &[0, 2, 1]);
        let map = x.with(self.reshape_like(&flat, &x.value));
        let projected = self.conv(&format!("{name}.proj_out"), &map, channels, 1)?;
        Ok(self.residual(&projected, x, 1.0))
    }
}
