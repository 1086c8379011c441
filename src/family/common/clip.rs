//! transformers' `CLIPTextModel`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::weights_file::WeightsFile;
use crate::bundle::names::TOKENS;
use crate::bundle::{ComponentWriter, Ports, WrittenComponent};
use crate::checkpoint::KeyNames;
use crate::checkpoint::config::set_fields;
use crate::export::import::ForeignGraph;
use crate::export::{Activation, Bias, Builder, Graph, Qkv, WeightSource};
use crate::files;
use crate::progress::Progress;

const MOST_TOKENS: usize = 1024;

#[derive(Deserialize)]
#[serde(default)]
pub struct ClipConfig {
    model_type: String,
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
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
            num_attention_heads: 8,
            max_position_embeddings: 77,
            hidden_act: Nonlinearity::QuickGelu,
            layer_norm_eps: 1e-5,
        }
    }
}

impl ClipConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let fields = set_fields(path, &[])?;
        let checked = || {
            let config: Self = files::parse(fields)?;
            ensure!(
                config.model_type == "clip_text_model",
                "its model_type is {}, and only clip_text_model is supported",
                config.model_type
            );
            ensure!(
                (2..=MOST_TOKENS).contains(&config.max_position_embeddings),
                "max_position_embeddings must be from 2 to {MOST_TOKENS}"
            );
            Ok(config)
        };
        checked().with_context(|| format!("cannot export the text encoder in {}", path.display()))
    }
}

/// Writes the network for prompts that are padded to `tokens`.
pub fn write(
    config: &ClipConfig,
    weights: &WeightsFile,
    tokens: usize,
    writer: ComponentWriter,
    progress: &Progress,
) -> Result<WrittenComponent> {
    let ports = Ports::text_encoder(tokens, config.hidden_size);
    match weights {
        WeightsFile::Onnx(path) => ForeignGraph::read(path)?.write(ports, writer, progress),
        WeightsFile::Safetensors(path) => {
            let belongs = |name: &str| !name.ends_with("position_ids") && !name.starts_with("text_projection");
            let weights = WeightSource::safetensors(path, KeyNames::Transformers, belongs)?;
            let mut graph = Graph::new(weights, writer, progress);
            let context = config.forward(graph.root(), tokens)?;
            graph.finish(ports, &[&context.value])
        }
    }
}

impl ClipConfig {
    fn forward(&self, mut builder: Builder, tokens: usize) -> Result<Activation> {
        let mut x = self.embeddings(builder.at("embeddings"), tokens)?;
        // No token attends to a later one.
        let mask: Vec<f32> =
            (0..tokens * tokens).map(|at| if at % tokens > at / tokens { -1e30 } else { 0.0 }).collect();
        let mask = builder.floats(&[tokens, tokens], &mask);
        for number in 0..self.num_hidden_layers {
            let mut layer = builder.at(format!("encoder.layers.{number}"));
            let normal = layer.at("layer_norm1").layer_norm(&x, self.layer_norm_eps)?;
            let attended = self.attention(layer.at("self_attn"), &normal, &mask)?;
            x = layer.add(&attended, &x);
            let normal = layer.at("layer_norm2").layer_norm(&x, self.layer_norm_eps)?;
            let fed_forward = self.feed_forward(layer.at("mlp"), &normal)?;
            x = layer.add(&fed_forward, &x);
        }
        builder.at("final_layer_norm").layer_norm(&x, self.layer_norm_eps)
    }

    fn embeddings(&self, mut builder: Builder, tokens: usize) -> Result<Activation> {
        let width = self.hidden_size;
        let token_table = builder.weight("token_embedding.weight", &[self.vocab_size, width])?;
        let position_table = builder.weight("position_embedding.weight", &[self.max_position_embeddings, width])?;
        let positions = builder.ints(&(0..tokens as i64).collect::<Vec<_>>());
        let of_tokens = builder.op("Gather", &[&token_table, TOKENS], &[]);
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
