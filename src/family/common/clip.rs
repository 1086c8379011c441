//! transformers' `CLIPTextModel` and `CLIPTextModelWithProjection`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::bundle::names::TOKENS;
use crate::bundle::{ComponentWriter, Dim, Port, Ports, Scope, WrittenComponent};
use crate::checkpoint::config::set_fields;
use crate::export::{Activation, Bias, Builder, Graph, NamedTensors, Qkv, WeightSource};
use crate::files;
use crate::progress::Progress;

// The inputs besides the tokens. They let one graph and one pack serve every request.
/// The number of layers that the context has passed through.
pub const LAYER_COUNT: &str = "layer_count";
/// For each token, 1 if a textual inversion's vector takes its place, and that vector.
pub const IS_CUSTOM: &str = "is_custom";
pub const CUSTOM_VECTORS: &str = "custom_vectors";
/// The output whose row at the end mark stands for the whole prompt.
pub const PROJECTIONS: &str = "projections";

pub const PROJECTION_WEIGHTS: &str = "text_projection.weight";
const MOST_LAYERS: usize = 256;
const MOST_TOKENS: usize = 1024;

#[derive(Deserialize)]
#[serde(default)]
pub struct ClipConfig {
    model_type: String,
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub projection_dim: usize,
    num_attention_heads: usize,
    pub max_position_embeddings: usize,
    hidden_act: Nonlinearity,
    layer_norm_eps: f32,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Nonlinearity {
    QuickGelu,
    Gelu,
}

impl Default for ClipConfig {
    fn default() -> Self {
        Self {
            model_type: "clip_text_model".into(),
            vocab_size: 49408,
            hidden_size: 512,
            intermediate_size: 2048,
            num_hidden_layers: 12,
            projection_dim: 512,
            num_attention_heads: 8,
            max_position_embeddings: 77,
            hidden_act: Nonlinearity::QuickGelu,
            layer_norm_eps: 1e-5,
        }
    }
}

/// What a model reads of its text encoder.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// A layer's output after the final norm.
    Normalised,
    /// A layer's output as it is.
    Hidden,
    /// That, and the last layer's after the final norm and the projection.
    HiddenAndProjected,
}

/// How much of a text encoder is written.
#[derive(Clone, Copy)]
pub struct Extent {
    pub tokens: usize,
    pub layers: usize,
    pub reading: Reading,
}

impl ClipConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let fields = set_fields(path, &[])?;
        Self::from_fields(fields).with_context(|| format!("cannot export the text encoder in {}", path.display()))
    }

    pub fn from_fields(fields: Map<String, Value>) -> Result<Self> {
        let config: Self = files::parse(fields)?;
        ensure!(
            config.model_type == "clip_text_model",
            "its model_type is {}, and only clip_text_model is supported",
            config.model_type
        );
        ensure!(
            (3..=MOST_TOKENS).contains(&config.max_position_embeddings),
            "max_position_embeddings must be from 3 to {MOST_TOKENS}"
        );
        ensure!(
            (1..=MOST_LAYERS).contains(&config.num_hidden_layers),
            "num_hidden_layers must be from 1 to {MOST_LAYERS}"
        );
        Ok(config)
    }

    /// Whether the last layer is there and sound. A model that does not read it is often saved without it, or with NaN.
    pub fn has_last_layer(&self, named: &NamedTensors) -> bool {
        const TENSORS_IN_A_LAYER: usize = 16;
        let prefix = layer_prefix(self.num_hidden_layers - 1);
        let tensors = named.tensors.iter().filter(|(name, _)| name.starts_with(&prefix));
        tensors.filter(|(_, tensor)| tensor.summary().is_finite).count() == TENSORS_IN_A_LAYER
    }

    pub fn write(
        &self,
        named: &NamedTensors,
        extent: Extent,
        writer: ComponentWriter,
        progress: &Progress,
    ) -> Result<WrittenComponent> {
        let mut unread: Vec<String> = (extent.layers..self.num_hidden_layers).map(layer_prefix).collect();
        match extent.reading {
            Reading::Normalised => unread.push("text_projection".into()),
            Reading::Hidden => unread.extend(["text_projection".into(), "final_layer_norm".into()]),
            Reading::HiddenAndProjected => {}
        }
        let read = named.only(|name| !unread.iter().any(|prefix| name.starts_with(prefix)));
        let mut graph = Graph::new(WeightSource::checkpoint(read), writer, progress);
        let outputs = self.forward(graph.root(), extent)?;
        let outputs: Vec<&str> = outputs.iter().map(|output| output.value.as_str()).collect();
        graph.finish(self.ports(extent), &outputs)
    }

    fn ports(&self, extent: Extent) -> Ports {
        let by_token =
            |name: &str, width: usize| Port::floats(name, vec![Dim::Fixed(extent.tokens), Dim::Fixed(width)]);
        let mut ports = Ports::text_encoder(extent.tokens, self.hidden_size);
        let inputs =
            [Port::floats(LAYER_COUNT, Vec::new()), by_token(IS_CUSTOM, 1), by_token(CUSTOM_VECTORS, self.hidden_size)];
        ports.inputs.extend(inputs.map(|port| port.of(Scope::Request)));
        if extent.reading == Reading::HiddenAndProjected {
            ports.outputs.push(by_token(PROJECTIONS, self.projection_dim));
        }
        ports
    }

    /// The context, and then any [`PROJECTIONS`].
    fn forward(&self, mut builder: Builder, extent: Extent) -> Result<Vec<Activation>> {
        let tokens = extent.tokens;
        let mut x = self.embeddings(builder.at("embeddings"), tokens)?;
        let mut chosen = x.clone();
        let layer_count = builder.reshape(LAYER_COUNT, &[-1, 1, 1]);
        // No token attends to a later one.
        let mask: Vec<f32> =
            (0..tokens * tokens).map(|at| if at % tokens > at / tokens { -1e30 } else { 0.0 }).collect();
        let mask = builder.floats(&[tokens, tokens], &mask);
        for number in 0..extent.layers {
            let mut layer = builder.at(format!("encoder.layers.{number}"));
            let normal = layer.at("layer_norm1").layer_norm(&x, self.layer_norm_eps)?;
            let attended = self.attention(layer.at("self_attn"), &normal, &mask)?;
            x = layer.add(&attended, &x);
            let normal = layer.at("layer_norm2").layer_norm(&x, self.layer_norm_eps)?;
            let fed_forward = self.feed_forward(layer.at("mlp"), &normal)?;
            x = layer.add(&fed_forward, &x);
            let is_reached = layer.with_scalar("Greater", &layer_count, number as f32);
            chosen.value = layer.op("Where", &[&is_reached, &x.value, &chosen.value], &[]);
        }
        Ok(match extent.reading {
            Reading::Normalised => vec![builder.at("final_layer_norm").layer_norm(&chosen, self.layer_norm_eps)?],
            Reading::Hidden => vec![chosen],
            Reading::HiddenAndProjected => {
                let normal = builder.at("final_layer_norm").layer_norm(&x, self.layer_norm_eps)?;
                vec![chosen, builder.at("text_projection").token_linear(&normal, self.projection_dim, Bias::None)?]
            }
        })
    }

    fn embeddings(&self, mut builder: Builder, tokens: usize) -> Result<Activation> {
        let width = self.hidden_size;
        let token_table = builder.weight("token_embedding.weight", &[self.vocab_size, width])?;
        let position_table = builder.weight("position_embedding.weight", &[self.max_position_embeddings, width])?;
        let positions = builder.ints(&(0..tokens as i64).collect::<Vec<_>>());
        let of_table = builder.op("Gather", &[&token_table, TOKENS], &[]);
        let is_custom = builder.with_scalar("Greater", IS_CUSTOM, 0.0);
        let of_tokens = builder.op("Where", &[&is_custom, CUSTOM_VECTORS, &of_table], &[]);
        let of_positions = builder.op("Gather", &[&position_table, &positions], &[]);
        Ok(Activation::new(builder.op("Add", &[&of_tokens, &of_positions], &[]), width))
    }

    fn attention(&self, mut builder: Builder, x: &Activation, mask: &str) -> Result<Activation> {
        let qkv = Qkv {
            query: builder.at("q_proj").token_linear(x, x.channels, Bias::Learned)?,
            key: builder.at("k_proj").token_linear(x, x.channels, Bias::Learned)?,
            value: builder.at("v_proj").token_linear(x, x.channels, Bias::Learned)?,
        };
        let mixed = builder.attend_tokens(&qkv, self.num_attention_heads, Some(mask))?;
        builder.at("out_proj").token_linear(&mixed, x.channels, Bias::Learned)
    }

    fn feed_forward(&self, mut builder: Builder, x: &Activation) -> Result<Activation> {
        let hidden = builder.at("fc1").token_linear(x, self.intermediate_size, Bias::Learned)?;
        let activated = match self.hidden_act {
            Nonlinearity::Gelu => builder.gelu(&hidden),
            Nonlinearity::QuickGelu => {
                let scaled = builder.with_scalar("Mul", &hidden.value, 1.702);
                let gate = builder.op("Sigmoid", &[&scaled], &[]);
                hidden.with(builder.op("Mul", &[&hidden.value, &gate], &[]))
            }
        };
        builder.at("fc2").token_linear(&activated, x.channels, Bias::Learned)
    }
}

fn layer_prefix(number: usize) -> String {
    format!("encoder.layers.{number}.")
}
