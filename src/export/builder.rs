//! Builds an ONNX graph node by node, streaming its weights into a bundle.

use anyhow::Result;
use tract_onnx::pb::{GraphProto, ModelProto, TensorProto};

use super::tensors::Tensors;
use crate::bundle::onnx::{self, Attribute};
use crate::bundle::{BundleWriter, PREDICTION, SAMPLE, TIMESTEP};
use crate::{Progress, Stage};

/// The name of a value in the graph.
pub type Value = String;

pub struct Builder<'a> {
    graph: GraphProto,
    tensors: Tensors<'a>,
    writer: &'a mut BundleWriter,
    progress: &'a Progress,
    /// The layer being built, which names its nodes.
    scope: String,
}

impl<'a> Builder<'a> {
    pub fn new(tensors: Tensors<'a>, writer: &'a mut BundleWriter, progress: &'a Progress) -> Self {
        Self {
            graph: GraphProto { name: "denoiser".into(), ..Default::default() },
            tensors,
            writer,
            progress,
            scope: String::new(),
        }
    }

    pub fn enter(&mut self, layer: &str) {
        self.scope = layer.into();
    }

    pub fn op(&mut self, op: &str, inputs: &[&str], attributes: &[(&str, Attribute)]) -> Value {
        let output = format!("{}/{op}_{}", self.scope, self.graph.node.len());
        self.graph.node.push(onnx::node(op, inputs, &output, attributes));
        output
    }

    /// The first and the second half of a value's channels.
    pub fn split_channels(&mut self, input: &str) -> [Value; 2] {
        let first = self.op("Split", &[input], &[("axis", Attribute::Int(1))]);
        let second = format!("{first}/second");
        self.graph.node.last_mut().into_iter().for_each(|split| split.output.push(second.clone()));
        [first, second]
    }

    /// The checkpoint's tensor `name`, with this shape.
    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Result<Value> {
        let values = self.tensors.take(name, shape)?;
        self.graph.initializer.push(self.writer.add(name, shape, &values)?);
        let (done, total) = self.tensors.progress();
        self.progress.advance(Stage::Export, done, total);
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
        let is_same = |known: &&TensorProto| {
            !onnx::is_external(known)
                && (known.data_type, &known.dims, &known.raw_data) == (tensor.data_type, &tensor.dims, &tensor.raw_data)
        };
        if let Some(known) = self.graph.initializer.iter().find(is_same) {
            return known.name.clone();
        }
        let name = format!("constant_{}", self.graph.initializer.len());
        tensor.name = name.clone();
        self.graph.initializer.push(tensor);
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

    /// The model whose prediction is `output`, for images of any batch size, height and width.
    pub fn finish(mut self, output: &str, channels: usize) -> Result<ModelProto> {
        self.tensors.check_all_read()?;
        let images = |name| {
            onnx::value_info(
                name,
                onnx::FLOAT,
                [onnx::free("batch"), onnx::fixed(channels), onnx::free("height"), onnx::free("width")],
            )
        };
        self.graph.node.push(onnx::node("Identity", &[output], PREDICTION, &[]));
        self.graph.input = vec![images(SAMPLE), onnx::value_info(TIMESTEP, onnx::FLOAT, [onnx::free("batch")])];
        self.graph.output = vec![images(PREDICTION)];
        Ok(onnx::model(self.graph))
    }
}
