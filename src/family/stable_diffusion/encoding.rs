//! From chunks of tokens to the context that the U-Net attends to.

use anyhow::{Context, Result, ensure};

use crate::bundle::names::{CONTEXT, TOKENS};
use crate::bundle::{Dim, Input, Text};
use crate::family::common::clip::{CUSTOM_VECTORS, IS_CUSTOM, LAYER_COUNT, PROJECTIONS};
use crate::family::common::time_embedding::POOLED;
use crate::family::definition::{Conditioning, Encoders, Prepared, TokenisedPrompt};
use crate::family::prompt::Chunk;

/// The chunks follow each other, and within a token the encoders stand side by side. The first chunk alone gives the
/// encoding of the whole prompt.
pub fn encode(prepared: &Prepared, text: &Text, encoders: &mut dyn Encoders) -> Result<Conditioning> {
    let mut context = vec![0.0; prepared.chunks * text.tokens * text.width];
    let pooled_port = encoders.manifest().denoiser_input(POOLED);
    let mut pooled = match pooled_port.map(|port| &port.shape[..]) {
        Some(&[Dim::Fixed(width)]) => Some(vec![0.0; width]),
        _ => None,
    };
    let mut first_channel = 0;
    for prompt in &prepared.prompts {
        let width = prompt.encoder.width;
        ensure!(
            first_channel + width <= text.width,
            "the text encoders are wider than the context; export the model again"
        );
        for (number, chunk_context) in context.chunks_exact_mut(text.tokens * text.width).enumerate() {
            let chunk = prompt.chunks.get(number).cloned().unwrap_or_default();
            let encoded = encode_chunk(prompt, &chunk, text, encoders)?;
            for (row, own) in chunk_context.chunks_exact_mut(text.width).zip(encoded.hidden.chunks_exact(width)) {
                row[first_channel..][..width].copy_from_slice(own);
            }
            if number == 0 && encoded.pooled.is_some() {
                pooled = encoded.pooled;
            }
        }
        first_channel += width;
    }
    let mut inputs = prepared.inputs.clone();
    inputs.push(Input::floats(CONTEXT, context));
    inputs.extend(pooled.map(|pooled| Input::floats(POOLED, pooled)));
    Ok(inputs)
}

struct EncodedChunk {
    /// `[tokens][width]`.
    hidden: Vec<f32>,
    pooled: Option<Vec<f32>>,
}

fn encode_chunk(
    prompt: &TokenisedPrompt,
    chunk: &Chunk,
    text: &Text,
    encoders: &mut dyn Encoders,
) -> Result<EncodedChunk> {
    let ids = prompt.ids(chunk, text.tokens);
    let mut inputs = vec![Input::integers(TOKENS, ids.iter().copied().map(i64::from).collect::<Vec<_>>())];
    if !text.encoders.is_empty() {
        inputs.extend(further_inputs(prompt, chunk, text.tokens));
    }
    let outputs = encoders.run(&prompt.encoder.component, &inputs)?;
    let output = |name: &str| outputs.iter().find(|output| output.name == name).map(|output| output.values.to_floats());
    let mut hidden = output(CONTEXT).context("the text encoder gives no context; export the model again")?.into_owned();
    emphasise(&mut hidden, prompt.encoder.width, chunk);
    let end = ids.iter().position(|&id| id == prompt.end_id).unwrap_or(0);
    let pooled =
        output(PROJECTIONS).and_then(|rows| Some(rows.chunks(rows.len().div_ceil(text.tokens)).nth(end)?.into()));
    Ok(EncodedChunk { hidden, pooled })
}

fn further_inputs(prompt: &TokenisedPrompt, chunk: &Chunk, tokens: usize) -> [Input<'static>; 3] {
    let width = prompt.encoder.width;
    let mut is_custom = vec![0.0; tokens];
    let mut vectors = vec![0.0; tokens * width];
    // The start mark comes first.
    for (place, token) in (1..).zip(chunk) {
        if let Some(vector) = &token.vector {
            is_custom[place] = 1.0;
            vectors[place * width..][..width].copy_from_slice(vector);
        }
    }
    let layer_count = prompt.encoder.layers + 1 - prompt.clip_skip;
    [
        Input::floats(LAYER_COUNT, vec![layer_count as f32]),
        Input::floats(IS_CUSTOM, is_custom),
        Input::floats(CUSTOM_VECTORS, vectors),
    ]
}

/// The web UI's rule: each token's encoding is multiplied by its weight, and then all are scaled to their former mean.
fn emphasise(hidden: &mut [f32], width: usize, chunk: &Chunk) {
    if chunk.iter().all(|token| token.weight == 1.0) {
        return;
    }
    let sum = |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>();
    let former = sum(hidden);
    for (row, token) in hidden.chunks_exact_mut(width).skip(1).zip(chunk) {
        row.iter_mut().for_each(|value| *value *= token.weight);
    }
    let factor = (former / sum(hidden)) as f32;
    // A mean of zero cannot be restored.
    if factor.is_normal() {
        hidden.iter_mut().for_each(|value| *value *= factor);
    }
}
