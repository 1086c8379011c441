//! Finds the layers for which 16 bits are too few, however their channels are balanced.

use super::super::program::{ByChannel, ConvOp, MapId, Op, Program, Reading};
use crate::bundle::Weights;
use crate::kernels::Attention;

/// An attention is sharp when the standard deviation of its scores is above this. In the default model, ViT and DINOv2
/// it is from 0.2 to 3.7.
const SHARP_DEVIATION: f32 = 8.0;
/// A norm's bias counts as an offset when it is this many times the gain, which leaves the signal 10 of the 16 bits.
const OFFSET_OVER_GAIN: f32 = 64.0;

pub fn mark(program: &mut Program, stored: &Weights) {
    mark_before_sharp_attention(program, stored);
    mark_readers_of_offsets(program, stored);
}

/// A channel that carries a large constant takes up its row's range, though its weights are of the usual size.
fn mark_readers_of_offsets(program: &mut Program, stored: &Weights) {
    let mut has_offset = vec![false; program.maps.len()];
    for step in &mut program.steps {
        let has_own_offset = step.op.reading().is_some_and(|reading| adds_offset(reading, stored));
        let inputs = step.op.reading().map_or_else(|| step.op.inputs(), |reading| reading.sources.clone());
        let reads_offset = has_own_offset || inputs.iter().any(|&map| has_offset[map]);
        match &mut step.op {
            Op::Conv(op) => op.is_sensitive |= reads_offset,
            _ => has_offset[step.output] = reads_offset,
        }
    }
    stored.release();
}

/// Whether a bias is far above both its own channel's gain and the typical one. The first rules out a channel that is
/// merely scaled, and the second one that is switched off.
fn adds_offset(reading: &Reading, stored: &Weights) -> bool {
    let constants = |scales: bool| {
        reading.affine.iter().rev().find_map(|affine| match &affine.values {
            ByChannel::Weight(weight) if affine.scales == scales => Some(weight.constant.values(stored)),
            _ => None,
        })
    };
    let (Some(gains), Some(biases)) = (constants(true), constants(false)) else { return false };
    let mut sizes: Vec<f32> = gains.iter().map(|gain| gain.abs()).collect();
    sizes.sort_by(f32::total_cmp);
    let Some(&typical) = sizes.get(sizes.len() / 2) else { return false };
    gains.iter().zip(biases).any(|(gain, bias)| bias.abs() > OFFSET_OVER_GAIN * gain.abs().max(typical))
}

/// A relative error in a query or a key becomes that error times the score in the softmax's exponent. So large scores
/// amplify the errors of every layer that comes before, and widening the scores alone gains nothing.
fn mark_before_sharp_attention(program: &mut Program, stored: &Weights) {
    let is_sharp = |index: &usize| {
        let Op::Attention { attention, inputs: [query, key, _] } = &program.steps[*index].op else { return false };
        let deviation = score_deviation(program, attention, [*query, *key], stored);
        stored.release();
        deviation.is_some_and(|deviation| deviation > SHARP_DEVIATION)
    };
    let last = (0..program.steps.len()).rfind(is_sharp).unwrap_or(0);
    for step in &mut program.steps[..last] {
        if let Op::Conv(op) = &mut step.op {
            op.is_sensitive = true;
        }
    }
}

/// That of the sharpest head, for normalised inputs whose channels are independent. It needs only the weights, and
/// uneven channels do not change it.
fn score_deviation(program: &Program, attention: &Attention, maps: [MapId; 2], stored: &Weights) -> Option<f32> {
    let variances = |map: MapId| match &program.steps.iter().find(|step| step.output == map)?.op {
        Op::Conv(op) => output_variances(op, stored),
        _ => None,
    };
    let products: Vec<f32> =
        variances(maps[0])?.iter().zip(variances(maps[1])?).map(|(query, key)| query * key).collect();
    let heads = products.chunks(attention.head_size).map(|head| attention.scale * head.iter().sum::<f32>().sqrt());
    heads.reduce(f32::max)
}

/// The variance of each output of a linear layer, if its inputs have 1 before their norm's gains.
fn output_variances(op: &ConvOp, stored: &Weights) -> Option<Vec<f32>> {
    let filters = &op.conv.filters;
    let inputs: usize = filters.inputs.iter().sum();
    let weights = op.weights.constant.values(stored);
    if weights.len() != inputs * filters.outputs {
        return None;
    }
    let mut gains = vec![op.gain; inputs];
    for affine in op.reading.affine.iter().filter(|affine| affine.scales) {
        let ByChannel::Weight(weight) = &affine.values else { continue };
        let values = weight.constant.values(stored);
        let group = inputs.checked_div(values.len())?.max(1);
        gains.chunks_mut(group).zip(values).for_each(|(gains, value)| gains.iter_mut().for_each(|gain| *gain *= value));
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
