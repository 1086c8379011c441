//! Self-attention with one head needs two projections, not four.
//!
//! A score is (Q x + q) · (K y + k), whose second bias is the same for every key and so leaves the softmax
//! as it is. That makes it Kᵀ(Q x + q) · y. The weights of the values sum to one, so O Σ (V y + v) is
//! O V Σ y + O v. The input itself is then the keys and the values. A program that is differentiated
//! keeps its four layers.

use super::super::program::{ByChannel, ConvOp, MapId, Op, Program, Reading, Square, Weight};
use crate::kernels::{Attention, Conv};

pub fn fuse(program: &mut Program) {
    for index in (0..program.steps.len()).rev() {
        if let Some(unused) = fold(program, index) {
            program.remove_step(unused);
        }
    }
}

/// The step's layer, if it is a plain projection from `width` channels to as many.
fn projection(program: &Program, index: usize, width: usize) -> Option<&ConvOp> {
    let Op::Conv(op) = &program.steps[index].op else { return None };
    let Conv { filters, stride, padding, size } = &op.conv;
    let is_square = filters.inputs == [width] && filters.outputs == width && !filters.gated;
    let is_pointwise = [filters.kernel, *stride, *padding, *size] == [[1, 1], [1, 1], [0, 0], op.reading.size];
    (is_square && is_pointwise && op.weights.then.is_none()).then_some(op)
}

/// A layer's filters and its biases, passed through `next` or through its transpose.
fn through(layer: &ConvOp, next: &ConvOp, transposes: bool) -> Option<(Weight, Vec<ByChannel>)> {
    let square =
        Square { constant: next.weights.constant.clone(), transposed: next.conv.filters.transposed != transposes };
    let pass = |weight: &Weight| weight.through(square.clone());
    let biases = layer.biases.iter().map(|bias| match bias {
        ByChannel::Weight(weight) => Some(ByChannel::Weight(pass(weight))),
        ByChannel::Map(_) => None,
    });
    Some((pass(&layer.weights), biases.collect::<Option<_>>()?))
}

/// Rewrites the attention at `index`, and returns the step of its values, which nothing reads any more.
fn fold(program: &mut Program, index: usize) -> Option<usize> {
    let Op::Attention { attention: Attention { heads: 1, head_size: width, .. }, inputs } = program.steps[index].op
    else {
        return None;
    };
    let (steps, mixed) = (&program.steps, program.steps[index].output);
    let writer = |map: MapId| steps.iter().position(|step| step.output == map);
    let places = [writer(inputs[0])?, writer(inputs[1])?, writer(inputs[2])?];
    let last = steps.iter().position(|step| step.op.inputs().contains(&mixed))?;
    let [query, key, value] = places.map(|place| projection(program, place, width).filter(|op| op.residual.is_none()));
    let (query, key, value, out) = (query?, key?, value?, projection(program, last, width)?);
    let fits = (0..3).all(|part| inputs[part] != inputs[(part + 1) % 3] && program.is_read_once(inputs[part]))
        && program.is_read_once(mixed)
        && query.reading == key.reading
        && key.reading == value.reading
        && value.gain == 1.0
        && out.reading == Reading { sources: vec![mixed], size: out.reading.size, ..Default::default() }
        && out.residual != Some(mixed)
        && out.biases.iter().all(|bias| *bias != ByChannel::Map(mixed));
    fits.then_some(())?;

    let (queries, outputs) = (through(query, key, true)?, through(value, out, false)?);
    let (gain, reading, transposed) = (key.gain, key.reading.clone(), value.conv.filters.transposed);
    program.steps[places[1]].op = Op::Resample { reading, average: false };
    if let Op::Conv(op) = &mut program.steps[places[0]].op {
        (op.weights, op.biases) = queries;
        op.gain *= gain;
    }
    if let Op::Attention { inputs, .. } = &mut program.steps[index].op {
        inputs[2] = inputs[1];
    }
    if let Op::Conv(op) = &mut program.steps[last].op {
        (op.weights, op.conv.filters.transposed) = (outputs.0, transposed);
        op.biases.extend(outputs.1);
    }
    Some(places[2])
}
