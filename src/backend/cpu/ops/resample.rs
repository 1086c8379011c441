//! A prologue that no convolution takes in (a norm, an activation or an upsampling), or a 2x2 average.

use serde::{Deserialize, Serialize};
use tract_onnx::pb::NodeProto;

use super::prologue_pattern::match_prologue;
use crate::backend::cpu::graph::{Graph, is, sizes, text};
use crate::backend::cpu::operand::{MapId, Operand, Order};
use crate::backend::cpu::operator::backward::{Backward, BackwardSizing};
use crate::backend::cpu::operator::forward::Forward;
use crate::backend::cpu::operator::interface::{Operator, Pattern};
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::operator::prologue::Prologue;
use crate::backend::cpu::operator::workers::BackwardScratch;
use crate::backend::cpu::weight::Weight;
use crate::kernels::{self, padded};

#[derive(Debug, Serialize, Deserialize)]
pub struct ResampleOp {
    pub prologue: Prologue,
    /// Whether each 2x2 square of the prologue's result becomes its mean.
    pub average: bool,
}

/// The nodes that it can end in. A reshape after one is left to tract, so that the value is computed only once.
const LAST_NODES: [&str; 6] = ["AveragePool", "Resize", "Mul", "Add", "InstanceNormalization", "GroupNormalization"];

impl Pattern for ResampleOp {
    fn value_order(matcher: &Matcher, node: &NodeProto, value: &str) -> Option<Order> {
        if is(node, "AveragePool") || is(node, "Resize") { matcher.graph.image_order(value) } else { None }
    }

    fn match_value(matcher: &mut Matcher, node: &NodeProto, value: &str) -> Option<Match<Self>> {
        if !LAST_NODES.iter().any(|op| is(node, op)) {
            return None;
        }
        let graph = matcher.graph;
        let (channels, size) = match *graph.shape(value)? {
            [1, channels, height, width] => (channels, [height, width]),
            [1, channels, pixels] if !is(node, "InstanceNormalization") => (channels, [1, pixels]),
            _ => return None,
        };
        let average = is(node, "AveragePool");
        let input = if average { &node.input[0] } else { value };
        let input_size = if average { size_before_halving(graph, node, size)? } else { size };
        let input_order = Order::planar(channels, input_size[0] * input_size[1]);
        let prologue = match_prologue(matcher, input, input_order, input_size);

        let does_something = average || prologue.norm.is_some() || prologue.silu || prologue.upsample;
        // The kernel keeps each source's padding, but a stored map has padding only at its end.
        let (_, leading_sources) = prologue.sources.split_last()?;
        let is_gapless = leading_sources.iter().all(|&map| matcher.channels(map) == padded(matcher.channels(map)));
        (does_something && is_gapless).then(|| Match {
            name: node.name.clone(),
            op: Self { prologue, average },
            output: Operand::new(value, Order::planar(channels, size[0] * size[1])),
        })
    }
}

/// The height and width of the input, if `node` averages its 2x2 squares.
fn size_before_halving(graph: &Graph, node: &NodeProto, size: [usize; 2]) -> Option<[usize; 2]> {
    let [_, height, width] = graph.image_shape(&node.input[0])?;
    let is_halving = sizes(node, "kernel_shape", 0)? == [2, 2]
        && sizes(node, "strides", 1)? == [2, 2]
        && sizes(node, "pads", 0)? == [0; 4]
        && sizes(node, "dilations", 1)? == [1, 1]
        && text(node, "auto_pad", "NOTSET") == "NOTSET";
    (is_halving && size == [height / 2, width / 2]).then_some([height, width])
}

impl Operator for ResampleOp {
    fn describe(&self) -> String {
        "resample".into()
    }

    fn inputs(&self) -> Vec<MapId> {
        self.prologue.maps()
    }

    fn weights(&self) -> Vec<&Weight> {
        self.prologue.weights().collect()
    }

    fn prologue(&self) -> Option<&Prologue> {
        Some(&self.prologue)
    }

    fn forward(&self, step: &mut Forward) {
        let sources = self.prologue.input_maps(step.memory);
        let input = self.prologue.prepare(step.memory, &sources, &mut step.vectors.scale, &mut step.vectors.shift);
        kernels::resample(step.engine, step.pool, &input, self.average, step.values);
    }

    fn backward_scratch(&self, sizing: &BackwardSizing) -> BackwardScratch {
        self.prologue.backward_scratch(sizing.maps)
    }

    fn backward(&self, step: &mut Backward) {
        let affine_gradients: Vec<_> =
            step.memory.with_images(step.output, &self.prologue.sources, None, |images, _| {
                let mut images = self.prologue.recompute(step.workers, images);
                step.workers.for_each(&mut images, |worker, image| {
                    let gradient = image.image.output_gradient;
                    worker.input_gradient[..gradient.len()].copy_from_slice(gradient);
                    image.backward(worker, self.average);
                });
                images.into_iter().map(|image| image.affine_gradients).collect()
            });
        self.prologue.add_affine_gradients(step.memory, &affine_gradients);
    }
}
