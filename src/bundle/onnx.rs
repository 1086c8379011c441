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

use super::ports::{Dim, ElementType, Port};
use crate::tensor::{DType, Layout};

pub const FLOAT: i32 = DataType::Float as i32;
pub const FLOAT16: i32 = DataType::Float16 as i32;
pub const BFLOAT16: i32 = DataType::Bfloat16 as i32;
pub const INT64: i32 = DataType::Int64 as i32;

/// ONNX's code for each plain type of weights.
const WEIGHT_TYPES: [(DType, i32); 3] = [(DType::F32, FLOAT), (DType::F16, FLOAT16), (DType::Bf16, BFLOAT16)];
/// What the `doc_string` of an [`encoded_tensor`] starts with.
const LAYOUT_PREFIX: &str = "fewstep layout ";

fn dtype(code: i32) -> Option<DType> {
    WEIGHT_TYPES.into_iter().find(|&(_, known)| known == code).map(|(dtype, _)| dtype)
}

fn dtype_code(dtype: DType) -> i32 {
    WEIGHT_TYPES.into_iter().find(|&(known, _)| known == dtype).map_or(FLOAT, |(_, code)| code)
}

pub fn element_code(element_type: ElementType) -> i32 {
    match element_type {
        ElementType::F32 => FLOAT,
        ElementType::I64 => INT64,
    }
}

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

/// Where an external tensor's bytes start.
pub struct Location {
    pub file: String,
    pub offset: usize,
}

/// A plain tensor that is stored in another file.
pub fn external_tensor(name: &str, dtype: DType, shape: &[usize], location: Location) -> TensorProto {
    let length = dtype.byte_len(shape.iter().product());
    let entries =
        [("location", location.file), ("offset", location.offset.to_string()), ("length", length.to_string())];
    TensorProto {
        data_location: Some(DataLocation::External as i32),
        external_data: entries.map(|(key, value)| StringStringEntryProto { key: key.into(), value }).into(),
        ..tensor::<u8>(name, dtype_code(dtype), shape, &[])
    }
}

/// A tensor in a checkpoint's file that ONNX cannot describe, such as a quantised or a strided one. Only a cached
/// bundle has these.
///
/// It is declared as the `f32` that a back end is given for it. Its layout is in its `doc_string`, since ONNX Runtime
/// refuses keys of `external_data` that it does not know.
pub fn encoded_tensor(name: &str, layout: &Layout, shape: &[usize], location: Location) -> Result<TensorProto> {
    let doc_string = format!("{LAYOUT_PREFIX}{}", serde_json::to_string(layout)?);
    Ok(TensorProto { doc_string, ..external_tensor(name, DType::F32, shape, location) })
}

/// How the values of an external tensor in one of our own graphs are stored.
pub fn layout(tensor: &TensorProto) -> Option<Layout> {
    match tensor.doc_string.strip_prefix(LAYOUT_PREFIX) {
        Some(layout) => serde_json::from_str(layout).ok(),
        None => dtype(tensor.data_type).map(Layout::contiguous),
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

/// A tensor's shape, whose product is known not to overflow.
pub fn shape(tensor: &TensorProto) -> Result<Vec<usize>> {
    let checked = || {
        let shape: Vec<usize> = tensor.dims.iter().map(|&size| size.try_into().ok()).collect::<Option<_>>()?;
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
        (len <= isize::MAX as usize / 8).then_some(shape)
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

/// The declaration of a port, with `batch` before its own axes.
pub fn port_info(port: &Port, batch: &Dimension) -> ValueInfoProto {
    let axes = port.shape.iter().map(|dim| match dim {
        Dim::Fixed(size) => fixed(*size),
        Dim::Free(name) => free(name),
    });
    value_info(&port.name, element_code(port.element_type), [batch.clone()].into_iter().chain(axes))
}

/// What a graph declares of an input or an output.
pub struct Declared<'a> {
    pub data_type: i32,
    pub dims: &'a [Dimension],
}

pub fn declared(info: &ValueInfoProto) -> Option<Declared<'_>> {
    let type_proto::Value::TensorType(tensor) = info.r#type.as_ref()?.value.as_ref()?;
    Some(Declared { data_type: tensor.elem_type, dims: &tensor.shape.as_ref()?.dim })
}

/// A dimension's size, unless it is free.
pub fn fixed_size(dim: &Dimension) -> Option<usize> {
    match dim.value {
        Some(dimension::Value::DimValue(size)) if size > 0 => Some(size as usize),
        _ => None,
    }
}
