//! transformers' `CLIPTextModel`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::builder::Builder;
use super::config::set_fields;
use super::layers::Map;
use crate::bundle::onnx::Attribute::Int;
use crate::bundle::onnx::{self, INT64};
use crate::bundle::{CONTEXT, TOKENS, Written, files};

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
    hidden_act: Activation,
    layer_norm_eps: f32,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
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
            hidden_act: Activation::QuickGelu,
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

/// The network for prompts that are padded to `tokens`.
pub fn build(mut builder: Builder, config: &ClipConfig, tokens: usize) -> Result<Written> {
    let (width, epsilon) = (config.hidden_size, config.layer_norm_eps);
    builder.enter("embeddings");
    let table = builder.weight("embeddings.token_embedding.weight", &[config.vocab_size, width])?;
    let positions = builder.weight("embeddings.position_embedding.weight", &[config.max_position_embeddings, width])?;
    let (ids, places) = (
        builder.op("Cast", &[TOKENS], &[("to", Int(INT64.into()))]),
        builder.ints(&(0..tokens as i64).collect::<Vec<_>>()),
    );
    let [words, places] =
        [(table, ids), (positions, places)].map(|(table, rows)| builder.op("Gather", &[&table, &rows], &[]));
    let mut x = Map { value: builder.op("Add", &[&words, &places], &[]), channels: width };
    let later: Vec<f32> = (0..tokens * tokens).map(|at| if at % tokens > at / tokens { -1e30 } else { 0.0 }).collect();
    let mask = builder.floats(&[tokens, tokens], &later);
    for layer in 0..config.num_hidden_layers {
        let name = format!("encoder.layers.{layer}");
        let normal = builder.layer_norm(&format!("{name}.layer_norm1"), &x, epsilon)?;
        let [query, key, value] =
            ["q", "k", "v"].map(|part| builder.dense(&format!("{name}.self_attn.{part}_proj"), &normal, width));
        let mixed = builder.attend_tokens([&query?, &key?, &value?], config.num_attention_heads, Some(&mask))?;
        let mixed = builder.dense(&format!("{name}.self_attn.out_proj"), &mixed, width)?;
        x = builder.residual(&mixed, &x, 1.0);
        let normal = builder.layer_norm(&format!("{name}.layer_norm2"), &x, epsilon)?;
        let mut wide = builder.dense(&format!("{name}.mlp.fc1"), &normal, config.intermediate_size)?;
        wide.value = match config.hidden_act {
            Activation::Gelu => builder.gelu(&wide.value),
            Activation::QuickGelu => {
                let scaled = builder.with_scalar("Mul", &wide.value, 1.702);
                let gate = builder.op("Sigmoid", &[&scaled], &[]);
                builder.op("Mul", &[&wide.value, &gate], &[])
            }
        };
        let narrow = builder.dense(&format!("{name}.mlp.fc2"), &wide, width)?;
        x = builder.residual(&narrow, &x, 1.0);
    }
    let output = builder.layer_norm("final_layer_norm", &x, epsilon)?;
    builder.input(TOKENS, &[onnx::fixed(tokens)]);
    builder.output(CONTEXT, &output.value, &[tokens, width].map(onnx::fixed));
    builder.finish()
}
