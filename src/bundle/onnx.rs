//! Making and reading the pieces of an ONNX graph.

use std::collections::HashSet;

use anyhow::{Context, Result};
use tract_onnx::pb::attribute_proto::AttributeType;
use tract_onnx::pb::tensor_proto::{DataLocation, DataType};
use tract_onnx::pb::tensor_shape_proto::{Dimension, dimension};
use tract_onnx::pb::{
    AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, StringStringEntryProto, TensorProto,
    TensorShapeProto, TypeProto, ValueInfoProto, type_proto,
};
use tract_onnx::prelude::TVec;

pub const FLOAT: i32 = DataType::Float as i32;
pub const INT64: i32 = DataType::Int64 as i32;

/// An attribute's value.
#[derive(Clone, Copy)]
pub enum Attribute<'a> {
    Float(f32),
    Int(i64),
    Ints(&'a [i64]),
    Text(&'a str),
}

pub fn node(op: &str, inputs: &[&str], output: &str, attributes: &[(&str, Attribute)]) -> NodeProto {
    let attributes = attributes.iter().map(|&(name, value)| {
        // The type is what tells a zero from a missing value.
        let typed =
            |kind: AttributeType| AttributeProto { name: name.into(), r#type: kind as i32, ..Default::default() };
        match value {
            Attribute::Float(f) => AttributeProto { f, ..typed(AttributeType::Float) },
            Attribute::Int(i) => AttributeProto { i, ..typed(AttributeType::Int) },
            Attribute::Ints(ints) => AttributeProto { ints: ints.into(), ..typed(AttributeType::Ints) },
            Attribute::Text(text) => AttributeProto { s: text.into(), ..typed(AttributeType::String) },
        }
    });
    NodeProto {
        op_type: op.into(),
        name: output.into(),
        input: inputs.iter().map(|&input| input.into()).collect(),
        output: vec![output.into()],
        attribute: attributes.collect(),
        ..Default::default()
    }
}

pub fn attribute<'a>(node: &'a NodeProto, name: &str) -> Option<&'a AttributeProto> {
    node.attribute.iter().find(|attribute| attribute.name == name)
}

/// Every value that a node reads, those that its subgraphs capture included.
pub fn reads(node: &NodeProto) -> Vec<&str> {
    let mut names: Vec<&str> = node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
    for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
        let mut local: HashSet<&str> = graph.node.iter().flat_map(|node| &node.output).map(String::as_str).collect();
        local.extend(graph.input.iter().map(|input| input.name.as_str()));
        local.extend(graph.initializer.iter().map(|tensor| tensor.name.as_str()));
        names.extend(graph.node.iter().flat_map(reads).filter(|name| !local.contains(name)));
    }
    names
}

/// A model in opset 17, which the oldest supported ONNX Runtime reads.
pub fn model(graph: GraphProto) -> ModelProto {
    ModelProto {
        ir_version: 8,
        opset_import: vec![OperatorSetIdProto { domain: String::new(), version: 17 }],
        producer_name: env!("CARGO_PKG_NAME").into(),
        graph: Some(graph),
        ..Default::default()
    }
}

/// The version of the standard operators that a model uses.
pub fn opset(model: &ModelProto) -> i64 {
    let standard = model.opset_import.iter().find(|import| ["", "ai.onnx"].contains(&import.domain.as_str()));
    standard.map_or(0, |import| import.version)
}

/// A tensor that is stored in the graph.
pub fn tensor<T: bytemuck::Pod>(name: &str, data_type: i32, shape: &[usize], values: &[T]) -> TensorProto {
    TensorProto {
        name: name.into(),
        data_type,
        dims: shape.iter().map(|&size| size as i64).collect(),
        raw_data: bytemuck::cast_slice(values).into(),
        ..Default::default()
    }
}

/// An `f32` tensor that is stored in another file.
pub fn external_tensor(name: &str, shape: &[usize], file: &str, offset: usize) -> TensorProto {
    let length = 4 * shape.iter().product::<usize>();
    let entries = [("location", file.into()), ("offset", offset.to_string()), ("length", length.to_string())];
    TensorProto {
        data_location: Some(DataLocation::External as i32),
        external_data: entries.map(|(key, value)| StringStringEntryProto { key: key.into(), value }).into(),
        ..tensor::<f32>(name, FLOAT, shape, &[])
    }
}

pub fn is_external(tensor: &TensorProto) -> bool {
    tensor.data_location == Some(DataLocation::External as i32)
}

/// Whether a tensor other than the graph's own initialisers names a file, which a runtime would then open.
pub fn has_nested_external(graph: &GraphProto) -> bool {
    let inner = |graph: &GraphProto| graph.initializer.iter().any(is_external) || has_nested_external(graph);
    let names_file = |attribute: &AttributeProto| {
        attribute.t.iter().chain(&attribute.tensors).any(is_external)
            || attribute.sparse_tensor.is_some()
            || attribute.g.iter().chain(&attribute.graphs).any(inner)
    };
    !graph.sparse_initializer.is_empty() || graph.node.iter().flat_map(|node| &node.attribute).any(names_file)
}

/// One of `location`, `offset` and `length` of an external tensor.
pub fn external_field<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

/// A tensor's shape and its number of elements.
pub fn shape(tensor: &TensorProto) -> Result<(Vec<usize>, usize)> {
    let checked = || {
        let shape: Vec<usize> = tensor.dims.iter().map(|&size| size.try_into().ok()).collect::<Option<_>>()?;
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
        (len <= isize::MAX as usize / 8).then_some((shape, len))
    };
    checked().with_context(|| format!("tensor `{}` has the impossible shape {:?}", tensor.name, tensor.dims))
}

pub fn fixed(size: usize) -> Dimension {
    Dimension { value: Some(dimension::Value::DimValue(size as i64)), ..Default::default() }
}

pub fn free(name: &str) -> Dimension {
    Dimension { value: Some(dimension::Value::DimParam(name.into())), ..Default::default() }
}

/// The declaration of a graph's input or output.
pub fn value_info(name: &str, elem_type: i32, dims: impl IntoIterator<Item = Dimension>) -> ValueInfoProto {
    let shape = Some(TensorShapeProto { dim: dims.into_iter().collect() });
    let value = Some(type_proto::Value::TensorType(type_proto::Tensor { elem_type, shape }));
    ValueInfoProto { name: name.into(), r#type: Some(TypeProto { value, ..Default::default() }), ..Default::default() }
}

/// A declaration's element type and dimensions.
pub fn declared(info: &ValueInfoProto) -> Option<(i32, &[Dimension])> {
    let type_proto::Value::TensorType(tensor) = info.r#type.as_ref()?.value.as_ref()?;
    Some((tensor.elem_type, &tensor.shape.as_ref()?.dim))
}

/// A dimension's size, unless it is free.
pub fn fixed_size(dim: &Dimension) -> Option<usize> {
    match dim.value {
        Some(dimension::Value::DimValue(size)) if size > 0 => Some(size as usize),
        _ => None,
    }
}

/// The names and shapes of a network's `f32` inputs and of the outputs that are wanted, for one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub inputs: Vec<(String, Vec<usize>)>,
    pub outputs: Vec<(String, Vec<usize>)>,
}

impl Signature {
    pub fn input_len(&self, index: usize) -> usize {
        self.inputs[index].1.iter().product()
    }

    pub fn output_len(&self, index: usize) -> usize {
        self.outputs[index].1.iter().product()
    }

    /// One image's values, from inputs that each hold a value for every image or one for all.
    pub fn item<'a>(&self, inputs: &[&'a [f32]], image: usize) -> TVec<&'a [f32]> {
        let part = |(index, values): (usize, &&'a [f32])| {
            &values[image * self.input_len(index) % values.len()..][..self.input_len(index)]
        };
        inputs.iter().enumerate().map(part).collect()
    }

    /// Declares these shapes for a batch, and drops the declared shapes that may contradict them.
    pub fn fix(&self, graph: &mut GraphProto, batch: usize) {
        let declare = |(name, shape): &(String, Vec<usize>)| {
            value_info(name, FLOAT, [batch].iter().chain(shape).copied().map(fixed))
        };
        graph.input = self.inputs.iter().map(declare).collect();
        graph.output = self.outputs.iter().map(declare).collect();
        graph.value_info.clear();
    }
}
