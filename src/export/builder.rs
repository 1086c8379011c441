//! Builds an ONNX graph node by node, passing its weights on to a bundle as it goes.

use anyhow::{Context, Result};
use tract_onnx::pb::{GraphProto, ModelProto, TensorProto};

use super::weight_source::WeightSource;
use crate::bundle::onnx::{self, Attribute};
use crate::bundle::{ComponentWriter, Ports, WrittenComponent, cache};
use crate::progress::{Progress, Stage};

/// The name of a value in the graph. An input's is that of its port.
pub type Value = String;

/// A component's graph while it is being built.
pub struct Graph {
    model: ModelProto,
    weights: WeightSource,
    writer: ComponentWriter,
    progress: Progress,
}

/// Adds to a [`Graph`] under a prefix, which is the path of a module in the checkpoint. It names both the weights
/// and the nodes.
pub struct Builder<'a> {
    graph: &'a mut Graph,
    prefix: String,
}

impl Graph {
    pub fn new(weights: WeightSource, writer: ComponentWriter, progress: &Progress) -> Self {
        let empty = GraphProto { name: "network".into(), ..Default::default() };
        Self::extending(onnx::model(empty), weights, writer, progress)
    }

    /// Adds to a model whose weights `writer` already has.
    pub fn extending(model: ModelProto, weights: WeightSource, writer: ComponentWriter, progress: &Progress) -> Self {
        Self { model, weights, writer, progress: progress.clone() }
    }

    fn proto(&mut self) -> &mut GraphProto {
        self.model.graph.get_or_insert_default()
    }

    /// A builder with no prefix.
    pub fn root(&mut self) -> Builder<'_> {
        Builder { graph: self, prefix: String::new() }
    }

    /// Declares those of the `ports` that the graph does not have yet, with a free batch size, and writes the
    /// component. `values` are what goes to the new outputs, in their order.
    pub fn finish(mut self, ports: Ports, values: &[&str]) -> Result<WrittenComponent> {
        self.weights.check_all_read()?;
        let graph = self.proto();
        let first_input = graph.input.first().and_then(onnx::declared);
        let batch = first_input.and_then(|input| input.dims.first().cloned()).unwrap_or(onnx::free("batch"));
        for input in ports.inputs.iter().skip(graph.input.len()) {
            graph.input.push(onnx::port_info(&input.port, &batch));
        }
        let mut values = values.iter();
        for output in ports.outputs.iter().skip(graph.output.len()) {
            let value = values.next().with_context(|| format!("nothing computes the output `{}`", output.name))?;
            graph.node.push(onnx::node("Identity", &[value], &output.name, &[]));
            graph.output.push(onnx::port_info(output, &batch));
        }
        self.writer.finish(self.model, ports)
    }
}

impl Builder<'_> {
    /// A builder for a module within this one.
    pub fn at(&mut self, module: impl std::fmt::Display) -> Builder<'_> {
        Builder { prefix: self.path_of(module), graph: self.graph }
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    fn path_of(&self, name: impl std::fmt::Display) -> String {
        if self.prefix.is_empty() { name.to_string() } else { format!("{}.{name}", self.prefix) }
    }

    /// This module's tensor `name`, with this shape.
    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Result<Value> {
        let name = self.path_of(name);
        let graph = &mut *self.graph;
        let initializer = graph.weights.write(&name, shape, &mut graph.writer)?;
        graph.proto().initializer.push(initializer);
        let total = graph.weights.total();
        graph.progress.go_on(Stage::Export, total - graph.weights.unread(), total)?;
        Ok(name)
    }

    /// Adds a node of one of ONNX's operators, and returns its output.
    pub fn op(&mut self, op: &str, inputs: &[&str], attributes: &[(&str, Attribute)]) -> Value {
        let nodes = &mut self.graph.proto().node;
        let output = format!("{}/{op}_{}", self.prefix, nodes.len());
        nodes.push(onnx::node(op, inputs, &output, attributes));
        output
    }

    /// The first and the second half of a value along an axis.
    pub fn split(&mut self, input: &str, axis: i64) -> [Value; 2] {
        let first = self.op("Split", &[input], &[("axis", Attribute::Int(axis))]);
        let second = format!("{first}/second");
        if let Some(split) = self.graph.proto().node.last_mut() {
            split.output.push(second.clone());
        }
        [first, second]
    }

    pub fn floats(&mut self, shape: &[usize], values: &[f32]) -> Value {
        self.constant(onnx::tensor("", onnx::FLOAT, shape, values))
    }

    pub fn ints(&mut self, values: &[i64]) -> Value {
        self.constant(onnx::tensor("", onnx::INT64, &[values.len()], values))
    }

    /// Equal constants share one initialiser, which keeps the graph small.
    fn constant(&mut self, mut tensor: TensorProto) -> Value {
        let key = cache::key(&[format!("{} {:?}", tensor.data_type, tensor.dims).as_bytes(), &tensor.raw_data]);
        let name = format!("constant_{}", &key[..12]);
        let initializers = &mut self.graph.proto().initializer;
        if initializers.iter().all(|known| known.name != name) {
            tensor.name = name.clone();
            initializers.push(tensor);
        }
        name
    }

    /// `op(input, scalar)`.
    pub fn with_scalar(&mut self, op: &str, input: &str, scalar: f32) -> Value {
        let scalar = self.floats(&[], &[scalar]);
        self.op(op, &[input, &scalar], &[])
    }

    /// In `shape`, 0 keeps a dimension and −1 takes what is left.
    pub fn reshape(&mut self, input: &str, shape: &[i64]) -> Value {
        let shape = self.ints(shape);
        self.op("Reshape", &[input, &shape], &[])
    }

    pub fn reshape_like(&mut self, input: &str, like: &str) -> Value {
        let shape = self.op("Shape", &[like], &[]);
        self.op("Reshape", &[input, &shape], &[])
    }

    pub fn transpose(&mut self, input: &str, order: &[i64]) -> Value {
        self.op("Transpose", &[input], &[("perm", Attribute::Ints(order))])
    }
}
