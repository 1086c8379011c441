//! An ONNX graph with its shapes and constants known, and the ways to look through it.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, TensorProto};
use tract_onnx::tract_hir::internal::*;

use super::guard;
use super::operand::{Operand, Order};
use super::weight::Constant;
use crate::bundle::onnx;

/// The most values in one tensor. That admits the scores of attention on 512x512 latents, which are never stored.
const MOST_VALUES: usize = 1 << 40;

/// Operators that change neither a value's elements nor their order, where they keep its length and type.
pub const RESHAPES: [&str; 7] = ["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast", "Expand"];

pub struct Graph<'a> {
    proto: &'a GraphProto,
    pub opset: i64,
    producers: HashMap<&'a str, &'a NodeProto>,
    /// The nodes that read a value's elements, once for each time that they do.
    readers: HashMap<&'a str, Vec<&'a NodeProto>>,
    initializers: HashMap<&'a str, &'a TensorProto>,
    /// The shapes of the `f32` values.
    shapes: HashMap<String, Vec<usize>>,
    constants: HashMap<String, Arc<Tensor>>,
}

/// A multiplication by a constant scalar.
#[derive(Clone, Copy)]
pub struct Scaling<'a> {
    pub input: &'a str,
    pub factor: f32,
}

impl<'a> Graph<'a> {
    /// Has tract infer the shapes. It sees the weights as inputs, so it reads none of them.
    pub fn analyse(model: &'a ModelProto) -> Result<Self> {
        let proto = model.graph.as_ref().context("it is empty")?;
        let weightless = with_weights_as_inputs(model)?;
        check_nodes(proto)?;
        let mut parsed = guard::tract(|| tract_onnx::onnx().parse(&weightless, None))?;
        ensure!(parsed.unresolved_inputs.is_empty(), "nothing computes {:?}", parsed.unresolved_inputs);
        guard::analyse(&mut parsed.model)?;

        let mut graph = Self {
            proto,
            opset: onnx::opset(model),
            producers: HashMap::new(),
            readers: HashMap::new(),
            initializers: proto.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect(),
            shapes: HashMap::new(),
            constants: HashMap::new(),
        };
        for (name, outlet) in parsed.outlets_by_name {
            graph.add_fact(name, parsed.model.outlet_fact(outlet)?)?;
        }
        for node in &proto.node {
            graph.producers.extend(node.output.iter().map(|value| (value.as_str(), node)));
            let is_folded = node.output.iter().all(|value| graph.constants.contains_key(value));
            if !is_folded {
                onnx::reads(node).into_iter().for_each(|value| graph.readers.entry(value).or_default().push(node));
            }
        }
        Ok(graph)
    }

    /// Records what tract has inferred of the value `name`.
    fn add_fact(&mut self, name: String, fact: &InferenceFact) -> Result<()> {
        let shape = fact.shape.as_concrete_finite().ok().flatten().filter(|shape| !shape.contains(&0));
        if let Some(shape) = shape.filter(|_| fact.datum_type.concretize() == Some(DatumType::F32)) {
            let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
            ensure!(
                len.is_some_and(|len| len <= MOST_VALUES),
                "its value `{name}` has the shape {shape:?}, which is past the limit of {MOST_VALUES} values"
            );
            self.shapes.insert(name.clone(), shape.to_vec());
        }
        let constant = fact.value.concretize().and_then(|value| match value.datum_type() {
            DatumType::TDim => Some(value.cast_to::<i64>().ok()?.into_owned().into()),
            DatumType::F32 | DatumType::F64 | DatumType::I64 | DatumType::I32 | DatumType::Bool => Some(value),
            _ => None,
        });
        if let Some(constant) = constant {
            self.constants.insert(name, constant);
        }
        Ok(())
    }

    pub fn nodes(&self) -> &'a [NodeProto] {
        &self.proto.node
    }

    /// The shape of an `f32` value.
    pub fn shape(&self, value: &str) -> Option<&[usize]> {
        self.shapes.get(value).map(Vec::as_slice)
    }

    /// The number of elements in an `f32` value.
    pub fn len(&self, value: &str) -> Option<usize> {
        Some(self.shape(value)?.iter().product())
    }

    /// The number of elements in `value`, if it is one of the graph's `i64` inputs.
    pub fn integer_input_len(&self, value: &str) -> Option<usize> {
        let input = self.proto.input.iter().find(|input| input.name == value)?;
        let declared = onnx::declared(input).filter(|declared| declared.data_type == onnx::INT64)?;
        declared.dims.iter().map(onnx::fixed_size).product()
    }

    /// The order of a value that is one image.
    pub fn image_order(&self, value: &str) -> Option<Order> {
        let [channels, height, width] = self.image_shape(value)?;
        Some(Order::planar(channels, height * width))
    }

    /// The channels, height and width of a value that is one image.
    pub fn image_shape(&self, value: &str) -> Option<[usize; 3]> {
        self.shape(value)?.strip_prefix(&[1])?.try_into().ok()
    }

    pub fn initializer(&self, value: &str) -> Option<&'a TensorProto> {
        self.initializers.get(value).copied()
    }

    /// A value that is known without running the graph or reading its weights.
    pub fn folded(&self, value: &str) -> Option<&Tensor> {
        self.constants.get(value).map(Arc::as_ref)
    }

    pub fn elements<T: Datum>(&self, value: &str) -> Option<&[T]> {
        self.folded(value)?.try_as_plain_ram().ok()?.as_slice().ok()
    }

    pub fn scalar(&self, value: &str) -> Option<f32> {
        if let &[scalar] = self.elements::<f32>(value)? { Some(scalar) } else { None }
    }

    /// The node that computes `value`, if it is a standard one.
    pub fn producer(&self, value: &str) -> Option<&'a NodeProto> {
        self.producers.get(value).copied().filter(|node| is(node, &node.op_type))
    }

    /// The node that computes `value`, if it is a standard `op`.
    pub fn made_by(&self, value: &str, op: &str) -> Option<&'a NodeProto> {
        self.producer(value).filter(|node| node.op_type == op)
    }

    pub fn only_reader(&self, value: &str) -> Option<&'a NodeProto> {
        let is_output = self.proto.output.iter().any(|output| output.name == value);
        let &[reader] = &self.readers.get(value)?[..] else { return None };
        (!is_output).then_some(reader)
    }

    /// A weight or a folded constant, through any reshapes.
    pub fn constant(&self, value: &str) -> Option<Constant> {
        let value = self.before_reshapes(value);
        match self.initializer(value) {
            Some(tensor) if onnx::is_external(tensor) => Some(Constant::Stored(value.into())),
            _ => self
                .elements::<f32>(value)
                .filter(|values| values.iter().all(|value| value.is_finite()))
                .map(|values| Constant::Inline(values.into())),
        }
    }

    /// What `node` does, if it multiplies or divides a value by a constant scalar.
    pub fn scaling<'n>(&self, node: &'n NodeProto) -> Option<Scaling<'n>> {
        let scaling = match &node.input[..] {
            [input, divisor] if is(node, "Div") => Scaling { input, factor: 1.0 / self.scalar(divisor)? },
            _ if is(node, "Mul") => {
                either_way(node).find_map(|(input, factor)| Some(Scaling { input, factor: self.scalar(factor)? }))?
            }
            _ => return None,
        };
        scaling.factor.is_normal().then_some(scaling)
    }

    /// The input of a node that changes neither its elements nor their order.
    pub fn reshaped<'n>(&self, node: &'n NodeProto) -> Option<&'n str> {
        let input = match self.scaling(node) {
            Some(Scaling { input, factor: 1.0 }) => input,
            _ => node.input.first().filter(|_| RESHAPES.iter().any(|op| is(node, op)))?,
        };
        (self.len(input)? == self.len(node.output.first()?)?).then_some(input)
    }

    pub fn before_reshapes<'n>(&self, mut value: &'n str) -> &'n str
    where
        'a: 'n,
    {
        while let Some(input) = self.producers.get(value).and_then(|node| self.reshaped(node)) {
            value = input;
        }
        value
    }

    /// A `Transpose`'s input axis for each output axis.
    pub fn permutation(&self, node: &NodeProto) -> Option<Vec<usize>> {
        let rank = self.shape(node.input.first().filter(|_| is(node, "Transpose"))?)?.len();
        Some(
            onnx::attribute(node, "perm")
                .map_or((0..rank).rev().collect(), |perm| perm.ints.iter().map(|&axis| axis as usize).collect()),
        )
    }

    /// The same feature map as the output of `node`, if that only reshapes or transposes `operand`.
    pub fn rearranged(&self, operand: &Operand, node: &NodeProto) -> Option<Operand> {
        let order = match self.reshaped(node) {
            Some(input) if input == operand.name => operand.order.clone(),
            _ => operand.order.transposed(self.shape(&operand.name)?, &self.permutation(node)?)?,
        };
        Some(Operand::new(&node.output[0], order))
    }

    /// The same feature map as `value`, before any reshapes and transposes.
    pub fn origin(&self, value: &str, order: Order) -> Operand {
        let operand = Operand::new(self.before_reshapes(value), order);
        let untransposed = || {
            let node = self.made_by(&operand.name, "Transpose")?;
            let permutation = self.permutation(node)?;
            let inverse: Option<Vec<_>> =
                (0..permutation.len()).map(|axis| permutation.iter().position(|&source| source == axis)).collect();
            Some(self.origin(&node.input[0], operand.order.transposed(self.shape(&operand.name)?, &inverse?)?))
        };
        untransposed().unwrap_or(operand)
    }
}

fn with_weights_as_inputs(model: &ModelProto) -> Result<ModelProto> {
    let mut weightless = model.clone();
    let graph = weightless.graph.get_or_insert_default();
    for tensor in graph.initializer.extract_if(.., |tensor| onnx::is_external(tensor)) {
        let dims = onnx::shape(&tensor)?.into_iter().map(onnx::fixed);
        graph.input.push(onnx::value_info(&tensor.name, onnx::FLOAT, dims));
    }
    Ok(weightless)
}

/// Refuses faults that tract lets through, and that the patterns do not expect.
fn check_nodes(graph: &GraphProto) -> Result<()> {
    let is_computed = |name: &String| graph.node.iter().any(|node| node.output.contains(name));
    ensure!(graph.output.iter().all(|output| is_computed(&output.name)), "nothing computes its output");
    for node in &graph.node {
        let is_empty = node.output.is_empty() || node.input.is_empty() && node.attribute.is_empty();
        ensure!(!is_empty, "its {} node `{}` lacks inputs or outputs", node.op_type, node.name);
        if let Some(perm) = onnx::attribute(node, "perm").filter(|_| is(node, "Transpose")) {
            let is_permutation = (0..perm.ints.len() as i64).all(|axis| perm.ints.contains(&axis));
            ensure!(is_permutation, "a Transpose has the order {:?}", perm.ints);
        }
    }
    Ok(())
}

/// A name for a value within `node`, such as a norm's result before its scale. A pattern may read it as a map, if some
/// operator's `match_value` computes it.
pub fn inner_value(node: &NodeProto) -> String {
    format!("{}/fewstep_inner", node.output[0])
}

/// Whether `node` is the standard operator `op`.
pub fn is(node: &NodeProto, op: &str) -> bool {
    node.op_type == op && ["", "ai.onnx"].contains(&node.domain.as_str())
}

/// The two inputs of a commutative node, in both orders.
pub fn either_way(node: &NodeProto) -> impl Iterator<Item = (&str, &str)> {
    let pair = if let [left, right] = &node.input[..] { Some((left.as_str(), right.as_str())) } else { None };
    pair.into_iter().flat_map(|(left, right)| [(left, right), (right, left)])
}

pub fn int(node: &NodeProto, name: &str, default: i64) -> i64 {
    onnx::attribute(node, name).map_or(default, |attribute| attribute.i)
}

pub fn float(node: &NodeProto, name: &str, default: f32) -> f32 {
    onnx::attribute(node, name).map_or(default, |attribute| attribute.f)
}

pub fn text<'a>(node: &'a NodeProto, name: &str, default: &'a str) -> &'a str {
    onnx::attribute(node, name).map_or(default, |attribute| str::from_utf8(&attribute.s).unwrap_or_default())
}

/// A list of `N` sizes, or `None` if it is something else.
pub fn sizes<const N: usize>(node: &NodeProto, name: &str, default: usize) -> Option<[usize; N]> {
    let Some(attribute) = onnx::attribute(node, name) else { return Some([default; N]) };
    attribute.ints.iter().map(|&size| size.try_into().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// An optional input.
pub fn input(node: &NodeProto, index: usize) -> Option<&str> {
    node.input.get(index).map(String::as_str).filter(|name| !name.is_empty())
}
