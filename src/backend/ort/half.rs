//! Rewrites a graph to compute in fp16 where that is safe.
//!
//! Layers with weights that read the image or the prompt become fp16, and operators that only move or combine
//! values follow their inputs. All else stays f32: norms, attention's scores and softmax, and what depends
//! only on a step's inputs. That is the time embedding, whose angles of up to a thousand radians fp16 cannot hold.

use std::collections::HashSet;

use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, TensorProto};

use crate::bundle::onnx::{self, Attribute, FLOAT, FLOAT16};
use crate::bundle::{Ports, Scope};

const HALF_SUFFIX: &str = "/half";
/// Operators whose second input may be a layer's weights.
const LAYERS: [&str; 4] = ["Conv", "ConvTranspose", "Gemm", "MatMul"];
/// Operators whose inputs all have the type of their output.
const COMBINING: [&str; 8] = ["Add", "Sub", "Mul", "Div", "Concat", "Sigmoid", "Relu", "Tanh"];
/// Operators whose first input alone has it.
const MOVING: [&str; 10] =
    ["Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Split", "Resize", "AveragePool"];

/// Its weights stay external, and each is declared in the types that it is read in.
pub fn convert(model: &mut ModelProto, ports: &Ports) {
    let graph = model.graph.get_or_insert_default();
    let mut rewriter = Rewriter::new(graph, ports);
    for node in std::mem::take(&mut graph.node) {
        rewriter.rewrite(node);
    }
    for output in &graph.output {
        rewriter.provide_f32(&output.name);
    }
    graph.node = rewriter.nodes;
    // A node is named after its output, and a cast may now have taken that name.
    graph.node.iter_mut().for_each(|node| node.name.clear());
    declare_weights(graph);
}

/// The name of a value's fp16 form. Its f32 form keeps the original name.
fn half_name(value: &str) -> String {
    format!("{value}{HALF_SUFFIX}")
}

/// The name of the weight that an initialiser of a converted graph holds.
pub fn weight_name(tensor: &TensorProto) -> &str {
    tensor.name.strip_suffix(HALF_SUFFIX).filter(|_| tensor.data_type == FLOAT16).unwrap_or(&tensor.name)
}

#[derive(Default)]
struct Rewriter {
    nodes: Vec<NodeProto>,
    /// The weights. [`declare_weights`] provides each in whichever types are read, so they need no casts.
    weights: HashSet<String>,
    /// The values that depend on the image or the prompt.
    activations: HashSet<String>,
    /// The values that were computed in fp16.
    computed_in_half: HashSet<String>,
    /// The values that have been cast from the type that they were computed in to the other.
    cast: HashSet<String>,
}

impl Rewriter {
    fn new(graph: &GraphProto, ports: &Ports) -> Self {
        let weights = graph.initializer.iter().filter(|tensor| onnx::is_external(tensor));
        let activations = ports.inputs.iter().filter(|input| input.scope != Scope::Step);
        Self {
            weights: weights.map(|tensor| tensor.name.clone()).collect(),
            activations: activations.map(|input| input.port.name.clone()).collect(),
            ..Default::default()
        }
    }

    /// Appends a node, after the casts that its inputs need.
    fn rewrite(&mut self, mut node: NodeProto) {
        // A shape is made of integers, and does not depend on its tensor's values.
        let is_shape = node.op_type == "Shape";
        let reads_activation = !is_shape && onnx::reads(&node).iter().any(|&value| self.activations.contains(value));
        if reads_activation {
            self.activations.extend(node.output.iter().cloned());
        }

        let half_inputs = self.count_half_inputs(&node, reads_activation);
        for input in node.input[..half_inputs].iter_mut().filter(|input| !input.is_empty()) {
            self.provide_half(input);
            *input = half_name(input);
        }
        for value in onnx::reads(&node) {
            self.provide_f32(value);
        }
        if half_inputs > 0 && !is_shape {
            for output in &mut node.output {
                self.computed_in_half.insert(output.clone());
                *output = half_name(output);
            }
        }
        self.nodes.push(node);
    }

    /// How many of a node's inputs, from the first, are to be fp16.
    fn count_half_inputs(&self, node: &NodeProto, reads_activation: bool) -> usize {
        let op = node.op_type.as_str();
        // Weights that are transposed for a product would otherwise stay f32.
        let is_half = |value: &String| {
            self.computed_in_half.contains(value) || (op == "Transpose" && self.weights.contains(value))
        };
        // A product of two activations is attention's, whether its keys come from the image or from the prompt.
        let has_weights = node.input.get(1).is_some_and(|operand| !self.activations.contains(operand));
        let is_layer = LAYERS.contains(&op) && reads_activation && has_weights;
        let combines_halves = COMBINING.contains(&op) && node.input.iter().any(is_half);
        let moves_halves = (MOVING.contains(&op) || op == "Shape") && node.input.first().is_some_and(is_half);
        if is_layer || combines_halves {
            node.input.len()
        } else if moves_halves {
            1
        } else {
            0
        }
    }

    /// Makes `value` exist in fp16, under its [`half_name`].
    fn provide_half(&mut self, value: &str) {
        let exists = self.weights.contains(value) || self.computed_in_half.contains(value);
        if !exists && self.cast.insert(value.into()) {
            self.push_cast(value, &half_name(value), FLOAT16);
        }
    }

    /// Makes `value` exist in f32, under its own name.
    fn provide_f32(&mut self, value: &str) {
        if self.computed_in_half.contains(value) && self.cast.insert(value.into()) {
            self.push_cast(&half_name(value), value, FLOAT);
        }
    }

    fn push_cast(&mut self, from: &str, to: &str, data_type: i32) {
        self.nodes.push(onnx::node("Cast", &[from], to, &[("to", Attribute::Int(data_type.into()))]));
    }
}

fn declare_weights(graph: &mut GraphProto) {
    let read: HashSet<&str> = graph.node.iter().flat_map(onnx::reads).collect();
    let external: Vec<_> = graph.initializer.extract_if(.., |tensor| onnx::is_external(tensor)).collect();
    for tensor in external {
        let in_half = TensorProto { name: half_name(&tensor.name), data_type: FLOAT16, ..tensor.clone() };
        graph.initializer.extend([in_half, tensor].into_iter().filter(|tensor| read.contains(tensor.name.as_str())));
    }
}
