//! Self-attention with one head needs two projections, not four. The pairs are multiplied as they are packed.
//!
//! A score is (Q x + q) · (K y + k), whose second bias is the same for every key and so leaves the softmax as it is.
//! That makes it Kᵀ(Q x + q) · y. The weights of the values sum to one, so O Σ (V y + v) is O V Σ y + O v. The
//! normalised input is then both the keys and the values. A program that is differentiated keeps its four layers.

use crate::backend::cpu::operator::prologue::Prologue;
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::ops::conv::ConvOp;
use crate::backend::cpu::ops::resample::ResampleOp;
use crate::backend::cpu::program::Program;
use crate::backend::cpu::weight::{ByChannel, Projection, Weight};
use crate::kernels::{Conv, Qkv};

pub fn fuse(program: &mut Program) {
    for attention in (0..program.steps.len()).rev() {
        if let Some(rewrite) = Rewrite::find(program, attention) {
            rewrite.apply(program);
        }
    }
}

/// The indices of the steps to change, and their new contents.
struct Rewrite {
    attention_step: usize,
    input_steps: Qkv<usize>,
    output_step: usize,
    /// What all three input projections read.
    prologue: Prologue,
    /// The query's projection, and then the transpose of the key's.
    query: Product,
    key_gain: f32,
    /// The value's projection, and then the output's.
    output: Product,
}

/// A layer's weights and biases, multiplied by the weights of another.
struct Product {
    weights: Weight,
    transposed: bool,
    biases: Vec<ByChannel>,
}

impl Rewrite {
    fn find(program: &Program, attention_step: usize) -> Option<Self> {
        let Op::Attention(op) = &program.steps[attention_step].op else { return None };
        if op.attention.heads != 1 {
            return None;
        }
        let width = op.attention.head_size;
        let maps = op.inputs;
        let attended = program.steps[attention_step].output;
        let input_steps = Qkv {
            query: program.writer(maps.query)?,
            key: program.writer(maps.key)?,
            value: program.writer(maps.value)?,
        };
        let output_step = program.steps.iter().position(|step| step.op.inputs().contains(&attended))?;
        let input_layer = |index| square_layer(program, index, width).filter(|layer| layer.residual.is_none());
        let query = input_layer(input_steps.query)?;
        let key = input_layer(input_steps.key)?;
        let value = input_layer(input_steps.value)?;
        let output = square_layer(program, output_step, width)?;

        let are_distinct = maps.query != maps.key && maps.key != maps.value && maps.value != maps.query;
        let are_private = [maps.query, maps.key, maps.value, attended].into_iter().all(|map| program.is_read_once(map));
        let is_self_attention = query.prologue == key.prologue && key.prologue == value.prologue;
        let plain_prologue = Prologue { sources: vec![attended], size: output.prologue.size, ..Default::default() };
        let is_linear_in_values = value.gain == 1.0
            && output.prologue == plain_prologue
            && output.residual != Some(attended)
            && !output.biases.contains(&ByChannel::Map(attended));
        if !(are_distinct && are_private && is_self_attention && is_linear_in_values) {
            return None;
        }

        let key_transpose = Projection { transposed: !key.conv.filters.transposed, ..projection(key) };
        Some(Self {
            attention_step,
            input_steps,
            output_step,
            prologue: key.prologue.clone(),
            query: Product::new(query, key_transpose)?,
            key_gain: key.gain,
            output: Product::new(value, projection(output))?,
        })
    }

    fn apply(self, program: &mut Program) {
        program.steps[self.input_steps.key].op = ResampleOp { prologue: self.prologue, average: false }.into();
        if let Op::Conv(op) = &mut program.steps[self.input_steps.query].op {
            op.weights = self.query.weights;
            op.biases = self.query.biases;
            op.gain *= self.key_gain;
        }
        if let Op::Attention(op) = &mut program.steps[self.attention_step].op {
            op.inputs.value = op.inputs.key;
        }
        if let Op::Conv(op) = &mut program.steps[self.output_step].op {
            op.weights = self.output.weights;
            op.conv.filters.transposed = self.output.transposed;
            op.biases.extend(self.output.biases);
        }
        program.remove_step(self.input_steps.value);
    }
}

impl Product {
    /// `None` if one of the layer's biases is computed at run time.
    fn new(layer: &ConvOp, next: Projection) -> Option<Self> {
        let project = |bias: &ByChannel| Some(ByChannel::Weight(bias.weight()?.with_projection(next.clone())));
        Some(Self {
            biases: layer.biases.iter().map(project).collect::<Option<_>>()?,
            weights: layer.weights.with_projection(next),
            transposed: layer.conv.filters.transposed,
        })
    }
}

fn projection(layer: &ConvOp) -> Projection {
    Projection { constant: layer.weights.constant.clone(), transposed: layer.conv.filters.transposed }
}

/// The step's layer, if it is a plain linear one from `width` channels to as many.
fn square_layer(program: &Program, index: usize, width: usize) -> Option<&ConvOp> {
    let Op::Conv(op) = &program.steps[index].op else { return None };
    let Conv { filters, stride, padding, size } = &op.conv;
    let is_square = filters.inputs == [width] && filters.outputs == width;
    let is_linear = filters.kernel == [1, 1] && *stride == [1, 1] && *padding == [0, 0] && *size == op.prologue.size;
    (is_square && is_linear && op.weights.projection.is_none()).then_some(op)
}
