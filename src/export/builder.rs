//! Builds an ONNX graph node by node, streaming its weights into a bundle.

use anyhow::Result;
use tract_onnx::pb::tensor_shape_proto::Dimension;
use tract_onnx::pb::{GraphProto, ModelProto, TensorProto, ValueInfoProto};

use super::tensors::Tensors;
use crate::bundle::onnx::{self, Attribute};
use crate::bundle::{NetworkWriter, Written, cache};
use crate::{Progress, Stage};

/// The name of a value in the graph.
pub type Value = String;

pub struct Builder<'a> {
    /// The graph, and the model that it goes back into.
    graph: GraphProto,
    model: ModelProto,
    tensors: Tensors<'a>,
    writer: NetworkWriter,
    progress: &'a Progress,
    /// The layer being built, which names its nodes.
    scope: String,
    /// Whether the next layer has no bias.
    pub(super) is_unbiased: bool,
}

impl<'a> Builder<'a> {
    pub fn new(tensors: Tensors<'a>, writer: NetworkWriter, progress: &'a Progress) -> Self {
        Self::extend(
            onnx::model(GraphProto { name: "network".into(), ..Default::default() }),
            tensors,
            writer,
            progress,
        )
    }

    /// Adds to a model whose weights `writer` already has.
    pub fn extend(mut model: ModelProto, tensors: Tensors<'a>, writer: NetworkWriter, progress: &'a Progress) -> Self {
        Self {
            graph: model.graph.take().unwrap_or_default(),
            model,
            tensors,
            writer,
            progress,
            scope: String::new(),
            is_unbiased: false,
        }
    }

    pub fn enter(&mut self, layer: &str) {
        self.scope = layer.into();
    }

    /// Leaves out the next layer's bias.
    pub fn unbiased(&mut self) -> &mut Self {
        self.is_unbiased = true;
        self
    }

    pub fn op(&mut self, op: &str, inputs: &[&str], attributes: &[(&str, Attribute)]) -> Value {
        let output = format!("{}/{op}_{}", self.scope, self.graph.node.len());
        self.graph.node.push(onnx::node(op, inputs, &output, attributes));
        output
    }

    /// The first and the second half of a value along an axis.
    pub fn split(&mut self, input: &str, axis: i64) -> [Value; 2] {
        let first = self.op("Split", &[input], &[("axis", Attribute::Int(axis))]);
        let second = format!("{first}/second");
        self.graph.node.last_mut().into_iter().for_each(|split| split.output.push(second.clone()));
        [first, second]
    }

    /// The checkpoint's tensor `name`, with this shape.
    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Result<Value> {
        let values = self.tensors.take(name, shape)?;
        self.graph.initializer.push(self.writer.add(name, shape, &values)?);
        let (done, total) = self.tensors.progress();
        self.progress.go_on(Stage::Export, done, total)?;
        Ok(name.into())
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
        if self.graph.initializer.iter().all(|known| known.name != name) {
            tensor.name = name.clone();
            self.graph.initializer.push(tensor);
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

    /// Declares an input. Its batch size is free.
    pub fn input(&mut self, name: &str, dims: &[Dimension]) {
        self.graph.input.push(declare(name, dims));
    }

    pub fn output(&mut self, name: &str, value: &str, dims: &[Dimension]) {
        self.graph.node.push(onnx::node("Identity", &[value], name, &[]));
        self.graph.output.push(declare(name, dims));
    }

    pub fn output_like_the_first(&mut self, name: &str, value: &str) {
        self.graph.node.push(onnx::node("Identity", &[value], name, &[]));
        self.graph.output.push(ValueInfoProto { name: name.into(), ..self.graph.output[0].clone() });
    }

    pub fn finish(self) -> Result<Written> {
        self.tensors.check_all_read()?;
        self.writer.finish(&ModelProto { graph: Some(self.graph), ..self.model })
    }
}

fn declare(name: &str, dims: &[Dimension]) -> ValueInfoProto {
    onnx::value_info(name, onnx::FLOAT, [onnx::free("batch")].into_iter().chain(dims.iter().cloned()))
}

/// The dimensions of an image of any size, whose names start with `prefix`.
pub fn image_dims(channels: usize, prefix: &str) -> [Dimension; 3] {
    [onnx::fixed(channels), onnx::free(&format!("{prefix}height")), onnx::free(&format!("{prefix}width"))]
}
