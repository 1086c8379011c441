//! A CLIP text encoder in a single file, under transformers' names or OpenCLIP's.

use anyhow::{Context, Result};
use serde_json::json;

use super::network::{Layers, Network};
use crate::checkpoint::{TensorFile, ldm_names};
use crate::family::common::clip::PROJECTION_WEIGHTS;
use crate::tensor::TensorMap;

/// All published encoders have heads of this size.
const HEAD_SIZE: usize = 64;
/// OpenAI's encoder, which has this width, approximates GELU. OpenCLIP's do not.
const OPENAI_WIDTH: usize = 768;
/// OpenCLIP multiplies by this matrix from the right.
const BARE_PROJECTION: &str = "text_projection";

/// The encoder under the first of `prefixes` that has one.
pub fn text_encoder(file: &TensorFile, prefixes: &[&str]) -> Result<Option<Network>> {
    const TOKEN_TABLE: &str = "embeddings.token_embedding";
    let table = format!("{TOKEN_TABLE}.weight");
    let has_table = |prefix: &&&str| file.keys().any(|key| rename(key, prefix).is_some_and(|name| name == table));
    let Some(prefix) = prefixes.iter().find(has_table) else { return Ok(None) };
    let mut tensors = split_attention(&file.tensors(|key| rename(key, prefix))?)?;
    let bare_projection = tensors.remove(BARE_PROJECTION).filter(|_| tensors.get(PROJECTION_WEIGHTS).is_none());
    let is_transposed = bare_projection.is_some();
    if let Some(projection) = bare_projection {
        tensors.insert(PROJECTION_WEIGHTS.into(), projection);
    }

    let layers = Layers(&tensors);
    let width = layers.inputs(TOKEN_TABLE)?;
    let projected = if is_transposed { layers.inputs(BARE_PROJECTION) } else { layers.outputs(BARE_PROJECTION) };
    let config = json!({
        "vocab_size": layers.outputs(TOKEN_TABLE)?,
        "hidden_size": width,
        "intermediate_size": layers.outputs("encoder.layers.0.mlp.fc1")?,
        "num_hidden_layers": layers.count(|number| format!("encoder.layers.{number}.layer_norm1")),
        "num_attention_heads": width / HEAD_SIZE,
        "max_position_embeddings": layers.outputs("embeddings.position_embedding")?,
        "hidden_act": if width == OPENAI_WIDTH { "quick_gelu" } else { "gelu" },
        "projection_dim": projected.unwrap_or(width),
    });
    let mut network = Network::new(file, config, tensors);
    if is_transposed {
        network.tensors.transposed.push(PROJECTION_WEIGHTS);
    }
    Ok(Some(network))
}

/// `None` for a key that is another network's, or is no weight of the encoder.
fn rename(key: &str, prefix: &str) -> Option<String> {
    const WEIGHTS: [&str; 5] = [
        "embeddings.token_embedding.",
        "embeddings.position_embedding.",
        "encoder.",
        "final_layer_norm.",
        BARE_PROJECTION,
    ];
    let key = key.strip_prefix(prefix)?;
    let name = match key.strip_prefix("model.") {
        Some(key) => ldm_names::open_clip_key(key),
        None => key.strip_prefix("transformer.")?.trim_start_matches("text_model.").into(),
    };
    WEIGHTS.iter().any(|start| name.starts_with(start)).then_some(name)
}

/// OpenCLIP stacks the projections of the queries, the keys and the values.
fn split_attention(stacked: &TensorMap) -> Result<TensorMap> {
    let mut tensors = TensorMap::default();
    for (name, tensor) in stacked.iter() {
        if !name.contains(".in_proj.") {
            tensors.insert(name.into(), tensor.clone());
            continue;
        }
        let rows = tensor.shape().first().map_or(0, |rows| rows / 3);
        for (number, layer) in [".q_proj.", ".k_proj.", ".v_proj."].into_iter().enumerate() {
            let part = tensor.rows(number * rows..(number + 1) * rows);
            tensors.insert(
                name.replace(".in_proj.", layer),
                part.with_context(|| format!("cannot split `{name}` in three"))?,
            );
        }
    }
    Ok(tensors)
}
