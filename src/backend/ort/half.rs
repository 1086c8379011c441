//! Rewrites a graph to compute in fp16 where that is safe.
//!
//! Layers with weights that read the image or the prompt become fp16, and operators that only move or combine
//! values follow their inputs. All else stays f32: norms, attention's scores and softmax, and the
//! time embedding, whose angles of up to a thousand radians fp16 cannot hold.

use std::collections::{HashMap, HashSet};

use half::f16;
use prost::Message;
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto};

use crate::bundle::onnx::{self, Attribute, FLOAT};
use crate::bundle::{TIMESTEP, Weights};

const HALF: i32 = DataType::Float16 as i32;

const LAYERS: [&str; 4] = ["Conv", "ConvTranspose", "Gemm", "MatMul"];
/// Operators whose inputs all have the type of their output.
const COMBINING: [&str; 8] = ["Add", "Sub", "Mul", "Div", "Concat", "Sigmoid", "Relu", "Tanh"];
/// Operators whose first input alone has it.
const MOVING: [&str; 10] =
    ["Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Slice", "Split", "Resize", "AveragePool"];

#[derive(Default)]
struct Rewriter {
    nodes: Vec<NodeProto>,
    /// The fp16 name of each value that has one.
    halves: HashMap<String, String>,
    /// The values that were computed in fp16, and whether they have been cast back.
    computed_in_half: HashMap<String, bool>,
}

impl Rewriter {
    fn cast(&mut self, from: &str, to: &str, data_type: i32) {
        self.nodes.push(onnx::node("Cast", &[from], to, &[("to", Attribute::Int(data_type.into()))]));
    }

    fn as_half(&mut self, value: &str) -> String {
        if !self.halves.contains_key(value) {
            let half = format!("{value}/half");
            self.cast(value, &half, HALF);
            self.halves.insert(value.into(), half);
        }
        self.halves[value].clone()
    }

    /// Makes `value` exist in f32 under its own name.
    fn restore(&mut self, value: &str) {
        if self.computed_in_half.get_mut(value).is_some_and(|restored| !std::mem::replace(restored, true)) {
            self.cast(&self.halves[value].clone(), value, FLOAT);
        }
    }
}

/// The converted model as a file's bytes, which hold its weights.
pub fn encode(mut model: ModelProto, weights: &Weights) -> Vec<u8> {
    convert(model.graph.get_or_insert_default(), weights);
    model.encode_to_vec()
}

fn convert(graph: &mut GraphProto, weights: &Weights) {
    let stored: HashSet<String> =
        graph.initializer.iter().filter(|tensor| onnx::is_external(tensor)).map(|tensor| tensor.name.clone()).collect();
    // A product of two varying values is attention's, whether its keys come from the image or from the prompt.
    let mut varying: HashSet<String> =
        graph.input.iter().map(|input| input.name.clone()).filter(|name| name != TIMESTEP).collect();
    let mut rewriter = Rewriter {
        halves: stored.iter().map(|name| (name.clone(), format!("{name}/half"))).collect(),
        ..Default::default()
    };
    for mut node in std::mem::take(&mut graph.node) {
        let op = node.op_type.as_str();
        let varies = op != "Shape" && onnx::reads(&node).iter().any(|&value| varying.contains(value));
        varying.extend(node.output.iter().filter(|_| varies).cloned());
        // Weights that are transposed for a product would otherwise stay f32, and be too large for a graph.
        let is_half = |value: &String| {
            rewriter.computed_in_half.contains_key(value) || op == "Transpose" && stored.contains(value)
        };
        let is_layer =
            LAYERS.contains(&op) && varies && node.input.get(1).is_some_and(|weights| !varying.contains(weights));
        let half_inputs = match op {
            _ if is_layer || COMBINING.contains(&op) && node.input.iter().any(is_half) => node.input.len(),
            _ if MOVING.contains(&op) || op == "Shape" => usize::from(node.input.first().is_some_and(is_half)),
            _ => 0,
        };
        let gives_half = half_inputs > 0 && op != "Shape";
        for input in node.input[..half_inputs].iter_mut().filter(|input| !input.is_empty()) {
            *input = rewriter.as_half(input);
        }
        onnx::reads(&node).into_iter().for_each(|value| rewriter.restore(value));
        for output in node.output.iter_mut().filter(|_| gives_half) {
            let value = std::mem::replace(output, format!("{output}/half"));
            rewriter.halves.insert(value.clone(), output.clone());
            rewriter.computed_in_half.insert(value, false);
        }
        rewriter.nodes.push(node);
    }
    graph.output.iter().for_each(|output| rewriter.restore(&output.name));
    // A node is named after its output, and a cast may now have taken that name.
    rewriter.nodes.iter_mut().for_each(|node| node.name.clear());

    let read: HashSet<&str> = rewriter.nodes.iter().flat_map(onnx::reads).collect();
    for tensor in graph.initializer.extract_if(.., |tensor| onnx::is_external(tensor)).collect::<Vec<_>>() {
        let (shape, values, half_name) =
            (weights.shape(&tensor.name), weights.values(&tensor.name), &rewriter.halves[&tensor.name]);
        if read.contains(half_name.as_str()) {
            let halves: Vec<f16> = values.iter().copied().map(f16::from_f32).collect();
            graph.initializer.push(onnx::tensor(half_name, HALF, shape, &halves));
        }
        if read.contains(tensor.name.as_str()) {
            graph.initializer.push(onnx::tensor(&tensor.name, FLOAT, shape, values));
        }
    }
    graph.node = rewriter.nodes;
}
