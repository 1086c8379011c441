//! Finds the layers for which 16 bits are too few, however their channels are balanced. `half` runs them in `f32`, and
//! `bench` marks them.
//!
//! This looks only at the weights. They say nothing of a prompt's context, whose size the pipeline checks for itself.
//! Attention's own products are checked as they run, in `kernels/sharpness.rs`.

use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::operator::prologue::{Prologue, TermKind};
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::ops::attention::AttentionOp;
use crate::backend::cpu::ops::conv::ConvOp;
use crate::backend::cpu::program::Program;
use crate::tensor::TensorMap;

/// An attention is sharp when the standard deviation of its scores is above this. In the default model, ViT and DINOv2
/// it is from 0.2 to 3.7.
const SHARP_DEVIATION: f32 = 8.0;
/// A norm's bias counts as an offset when it is this many times the gain, which leaves the signal 10 of the 16 bits.
const OFFSET_OVER_GAIN: f32 = 64.0;

pub fn mark(program: &mut Program, stored: &TensorMap) {
    mark_before_sharp_attention(program, stored);
    mark_readers_of_offsets(program, stored);
}

/// A channel that carries a large constant takes up its row's range, though its weights are of the usual size.
fn mark_readers_of_offsets(program: &mut Program, stored: &TensorMap) {
    let mut has_offset = vec![false; program.maps.len()];
    for step in &mut program.steps {
        let has_own_offset = step.op.prologue().is_some_and(|prologue| adds_offset(prologue, stored));
        let inputs = step.op.prologue().map_or_else(|| step.op.inputs(), |prologue| prologue.sources.clone());
        let reads_offset = has_own_offset || inputs.iter().any(|&map| has_offset[map]);
        match &mut step.op {
            Op::Conv(op) => op.traits.reads_offset = reads_offset,
            _ => has_offset[step.output] = reads_offset,
        }
    }
    stored.release();
}

/// Whether a bias is far above both its own channel's gain and the typical one. The first rules out a channel that is
/// merely scaled, and the second one that is switched off.
fn adds_offset(prologue: &Prologue, stored: &TensorMap) -> bool {
    let last_constant = |kind: TermKind| {
        let mut terms = prologue.affine.iter().rev().filter(|term| term.kind == kind);
        terms.find_map(|term| Some(term.values.weight()?.constant.values(stored)))
    };
    let Some(gains) = last_constant(TermKind::Scale) else { return false };
    let Some(biases) = last_constant(TermKind::Shift) else { return false };
    let mut sizes: Vec<f32> = gains.iter().map(|gain| gain.abs()).collect();
    sizes.sort_by(f32::total_cmp);
    let Some(&typical) = sizes.get(sizes.len() / 2) else { return false };
    gains.iter().zip(biases.iter()).any(|(gain, bias)| bias.abs() > OFFSET_OVER_GAIN * gain.abs().max(typical))
}

/// A relative error in a query or a key becomes that error times the score in the softmax's exponent. So large scores
/// amplify the errors of every layer that comes before, and widening the scores alone gains nothing.
fn mark_before_sharp_attention(program: &mut Program, stored: &TensorMap) {
    let is_sharp = |index: &usize| {
        let Op::Attention(op) = &program.steps[*index].op else { return false };
        let deviation = score_deviation(program, op, stored);
        stored.release();
        deviation.is_some_and(|deviation| deviation > SHARP_DEVIATION)
    };
    let last = (0..program.steps.len()).rfind(is_sharp).unwrap_or(0);
    for step in &mut program.steps[..last] {
        if let Op::Conv(op) = &mut step.op {
            op.traits.feeds_sharp_attention = true;
        }
    }
}

/// That of the sharpest head, for normalised inputs whose channels are independent. It needs only the weights, and
/// uneven channels do not change it.
fn score_deviation(program: &Program, op: &AttentionOp, stored: &TensorMap) -> Option<f32> {
    let variances = |map: MapId| match &program.steps[program.writer(map)?].op {
        Op::Conv(layer) => output_variances(layer, stored),
        _ => None,
    };
    let query_variances = variances(op.inputs.query)?;
    let key_variances = variances(op.inputs.key)?;
    let products: Vec<f32> = query_variances.iter().zip(key_variances).map(|(query, key)| query * key).collect();
    let heads =
        products.chunks(op.attention.head_size).map(|head| op.attention.scale * head.iter().sum::<f32>().sqrt());
    heads.reduce(f32::max)
}

/// The variance of each output of a linear layer, if its inputs have 1 before their norm's gains.
fn output_variances(op: &ConvOp, stored: &TensorMap) -> Option<Vec<f32>> {
    let filters = &op.conv.filters;
    let inputs: usize = filters.inputs.iter().sum();
    if filters.kernel != [1, 1] {
        return None;
    }
    let weights = op.weights.constant.values(stored);
    if weights.len() != inputs * filters.outputs {
        return None;
    }
    let mut gains = vec![op.gain; inputs];
    for term in op.prologue.affine.iter().filter(|term| term.kind == TermKind::Scale) {
        let Some(weight) = term.values.weight() else { continue };
        let values = weight.constant.values(stored);
        let group = inputs.checked_div(values.len())?.max(1);
        for (gains, value) in gains.chunks_mut(group).zip(values.iter()) {
            gains.iter_mut().for_each(|gain| *gain *= value);
        }
    }
    let mut variances = vec![0.0; filters.outputs];
    if filters.transposed {
        for (row, gain) in weights.chunks_exact(filters.outputs).zip(&gains) {
            variances.iter_mut().zip(row).for_each(|(variance, weight)| *variance += (weight * gain).powi(2));
        }
    } else {
        for (row, variance) in weights.chunks_exact(inputs).zip(&mut variances) {
            *variance = row.iter().zip(&gains).map(|(weight, gain)| (weight * gain).powi(2)).sum();
        }
    }
    Some(variances)
}
