//! An ONNX graph with its shapes and constants known, and the ways to look through it.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, TensorProto};
use tract_onnx::tract_hir::internal::*;

use crate::backend::cpu::guard::{self, guarded};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::Constant;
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

impl<'a> Graph<'a> {
    /// Has tract infer the shapes. It sees the weights as inputs, so it reads none of them.
    pub fn analyse(model: &'a ModelProto) -> Result<Self> {
        let proto = model.graph.as_ref().context("it is empty")?;
        let mut weightless = model.clone();
        let graph = weightless.graph.get_or_insert_default();
        for tensor in graph.initializer.extract_if(.., |tensor| onnx::is_external(tensor)) {
            graph.input.push(onnx::value_info(
                &tensor.name,
                onnx::FLOAT,
                onnx::shape(&tensor)?.0.into_iter().map(onnx::fixed),
            ));
        }
        let computes = |name: &str| proto.node.iter().any(|node| node.output.iter().any(|output| output == name));
        ensure!(proto.output.iter().all(|output| computes(&output.name)), "nothing computes its output");
        if let Some(node) =
            proto.node.iter().find(|node| node.output.is_empty() || node.input.is_empty() && node.attribute.is_empty())
        {
            bail!("its {} node `{}` lacks inputs or outputs", node.op_type, node.name);
        }
        for order in
            proto.node.iter().filter(|node| is(node, "Transpose")).filter_map(|node| onnx::attribute(node, "perm"))
        {
            ensure!(
                (0..order.ints.len() as i64).all(|axis| order.ints.contains(&axis)),
                "a Transpose has the order {:?}",
                order.ints
            );
        }
        let mut parsed = guarded(|| tract_onnx::onnx().parse(&weightless, None))?;
        ensure!(parsed.unresolved_inputs.is_empty(), "nothing computes {:?}", parsed.unresolved_inputs);
        guard::analyse(&mut parsed.model)?;

        let (mut shapes, mut constants) = (HashMap::new(), HashMap::new());
        for (name, outlet) in parsed.outlets_by_name {
            let fact = parsed.model.outlet_fact(outlet)?;
            let shape = fact.shape.as_concrete_finite().ok().flatten().filter(|shape| !shape.contains(&0));
            if let (Some(DatumType::F32), Some(shape)) = (fact.datum_type.concretize(), shape) {
                let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
                ensure!(
                    len.is_some_and(|len| len <= MOST_VALUES),
                    "its value `{name}` has the shape {shape:?}, which is past the limit of {MOST_VALUES} values"
                );
                shapes.insert(name.clone(), shape.to_vec());
            }
            let value = fact.value.concretize().and_then(|value| match value.datum_type() {
                DatumType::TDim => Some(value.cast_to::<i64>().ok()?.into_owned().into()),
                DatumType::F32 | DatumType::F64 | DatumType::I64 | DatumType::I32 | DatumType::Bool => Some(value),
                _ => None,
            });
            constants.extend(value.map(|value| (name, value)));
        }

        let mut readers: HashMap<_, Vec<_>> = HashMap::new();
        for node in proto.node.iter().filter(|node| !node.output.iter().all(|value| constants.contains_key(value))) {
            onnx::reads(node).into_iter().for_each(|value| readers.entry(value).or_default().push(node));
        }
        Ok(Self {
            proto,
            opset: onnx::opset(model),
            producers: proto
                .node
                .iter()
                .flat_map(|node| node.output.iter().map(move |value| (value.as_str(), node)))
                .collect(),
            initializers: proto.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect(),
            readers,
            shapes,
            constants,
        })
    }

    pub fn nodes(&self) -> &'a [NodeProto] {
        &self.proto.node
    }

    pub fn shape(&self, value: &str) -> Option<&[usize]> {
        self.shapes.get(value).map(Vec::as_slice)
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
        if let ([reader], false) = (&self.readers.get(value)?[..], is_output) { Some(reader) } else { None }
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

    /// If `node` multiplies or divides a value by a constant scalar: that value and the factor.
    pub fn scaling<'n>(&self, node: &'n NodeProto) -> Option<(&'n str, f32)> {
        let scaling = match &node.input[..] {
            [value, divisor] if is(node, "Div") => Some((value.as_str(), 1.0 / self.scalar(divisor)?)),
            _ if is(node, "Mul") => either_way(node).find_map(|(value, factor)| Some((value, self.scalar(factor)?))),
            _ => None,
        };
        scaling.filter(|(_, factor)| factor.is_normal())
    }

    /// The input of a node that changes neither its elements nor their order.
    fn reshaped<'n>(&self, node: &'n NodeProto) -> Option<&'n str> {
        let input = match self.scaling(node) {
            Some((input, 1.0)) => input,
            _ => node.input.first().filter(|_| RESHAPES.iter().any(|op| is(node, op)))?,
        };
        let len = |value: &str| Some(self.shape(value)?.iter().product::<usize>());
        (len(input)? == len(node.output.first()?)?).then_some(input)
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
