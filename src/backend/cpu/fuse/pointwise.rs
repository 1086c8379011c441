//! Activations, sums, products and channel slices of values that are already feature maps.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use tract_onnx::pb::NodeProto;

use super::graph::{Graph, either_way, input, is, text};
use super::{Fused, Maps};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::Op;
use crate::kernels::{Activation, Part, Pointwise};

/// The orders of the values that our operators can compute.
pub type Known<'a> = HashMap<&'a str, Order>;

/// How a value is computed from runs of maps' channels.
pub struct Pattern {
    activation: Activation,
    parts: Vec<(Operand, usize)>,
    multiplies: bool,
    pub order: Order,
}

impl Pattern {
    pub fn fuse(self, maps: &mut Maps, name: &str) -> Fused {
        let Self { activation, parts, multiplies, order } = self;
        let runs = parts.iter().map(|(operand, first)| Part { first: *first, of: operand.order.channels() }).collect();
        let pointwise = Pointwise { channels: order.channels(), activation, parts: runs, multiplies };
        let inputs = parts.into_iter().map(|(operand, _)| maps.id(operand)).collect();
        Fused { name: name.into(), op: Op::Pointwise { pointwise, inputs }, output: Operand::new(name, order) }
    }
}

/// The pattern that computes `value`, which is an output of `node`.
pub fn find(graph: &Graph, known: &Known, node: &NodeProto, value: &str) -> Option<Pattern> {
    let same_shape = |other: &str| graph.shape(other).is_some() && graph.shape(other) == graph.shape(value);
    let read = |activation: Activation, value: &str| {
        let whole = || known.get(value).map(|order| (graph.origin(value, order.clone()), 0, order.clone()));
        let (operand, first, order) = slice(graph, known, value).or_else(whole).filter(|_| same_shape(value))?;
        Some(Pattern { activation, parts: vec![(operand, first)], multiplies: false, order })
    };
    let activated = |value: &str| activation(graph, value).and_then(|(activation, input)| read(activation, input));
    if is(node, "Split") || is(node, "Slice") {
        return read(Activation::IDENTITY, value);
    }
    let combined = |first: Pattern, second: &str| {
        let second = read(Activation::IDENTITY, second).filter(|second| second.order == first.order)?;
        Some(Pattern { parts: [first.parts, second.parts].concat(), multiplies: is(node, "Mul"), ..first })
    };
    let pairs = || either_way(node).filter(|_| is(node, "Mul") || is(node, "Add"));
    activated(value)
        .or_else(|| pairs().find_map(|(first, second)| combined(activated(first)?, second)))
        .or_else(|| pairs().find_map(|(first, second)| combined(read(Activation::IDENTITY, first)?, second)))
}

/// If `value` is a run of a known map's channels: that map, the first of them, and the run's order.
fn slice(graph: &Graph, known: &Known, value: &str) -> Option<(Operand, usize, Order)> {
    let node = graph.made_by(value, "Split").or_else(|| graph.made_by(value, "Slice"))?;
    let (whole, shape) = (graph.shape(&node.input[0])?, graph.shape(value)?);
    let order = known.get(node.input[0].as_str())?;
    let axis = (0..shape.len()).find(|&axis| whole.get(axis) != Some(&shape[axis]))?;
    let first = if is(node, "Split") {
        let before = node.output.iter().take_while(|output| *output != value);
        before.map(|output| graph.shape(output)?.get(axis)).sum::<Option<usize>>()?
    } else {
        let is_dense = input(node, 4).is_none_or(|steps| graph.elements::<i64>(steps) == Some(&[1]));
        let &[start] = graph.elements::<i64>(input(node, 1).filter(|_| is_dense)?)? else { return None };
        usize::try_from(if start < 0 { start + whole[axis] as i64 } else { start }).ok()?
    };
    let forms: [fn(usize, usize) -> Order; 2] = [Order::planar, Order::tokens];
    let [outer, inner] = [&whole[..axis], &whole[axis + 1..]].map(|sizes| sizes.iter().product::<usize>());
    let (form, pixels) = if outer == 1 { (forms[0], inner) } else { (forms[1], outer) };
    (*order == form(whole[axis], pixels) && pixels == outer * inner && first + shape[axis] <= whole[axis])
        .then(|| (graph.origin(&node.input[0], order.clone()), first, form(shape[axis], pixels)))
}

/// The activation that computes `value`, and its input.
fn activation<'a>(graph: &Graph<'a>, value: &str) -> Option<(Activation, &'a str)> {
    let node = graph.producer(value)?;
    let unary = node.input.first().map(String::as_str);
    match node.op_type.as_str() {
        "Relu" => Some((Activation::Relu, unary?)),
        "Gelu" if text(node, "approximate", "none") == "none" => Some((Activation::Gelu, unary?)),
        "Sub" => Some((Activation::Linear { factor: 1.0, offset: -graph.scalar(input(node, 1)?)? }, unary?)),
        "Add" => either_way(node).find_map(|(input, offset)| {
            Some((Activation::Linear { factor: 1.0, offset: graph.scalar(offset)? }, input))
        }),
        _ => gated(graph, node)
            .or_else(|| graph.scaling(node).map(|(input, factor)| (Activation::Linear { factor, offset: 0.0 }, input))),
    }
}

/// `x * sigmoid(f x)`, or `x * (1 + erf(x / √2)) / 2` with its factors in any order.
fn gated<'a>(graph: &Graph<'a>, node: &'a NodeProto) -> Option<(Activation, &'a str)> {
    let scaled = |value: &'a str| graph.producer(value).and_then(|node| graph.scaling(node));
    either_way(node).filter(|_| is(node, "Mul")).find_map(|(first, second)| {
        if let Some(sigmoid) = graph.made_by(second, "Sigmoid") {
            let (input, factor) =
                scaled(&sigmoid.input[0]).filter(|(input, _)| *input == first).unwrap_or((&sigmoid.input[0], 1.0));
            return (input == first).then_some((Activation::Swish { factor }, input));
        }
        let (left, right) = either_way(graph.made_by(second, "Mul")?).next()?;
        let factors = [first, left, right];
        let input = factors.iter().find_map(|factor| {
            let (erf, _) = either_way(graph.made_by(factor, "Add")?).find(|(_, one)| graph.scalar(one) == Some(1.0))?;
            let (input, factor) = scaled(&graph.made_by(erf, "Erf")?.input[0])?;
            ((factor - FRAC_1_SQRT_2).abs() < 1e-6).then_some(input)
        })?;
        let halves = factors.iter().any(|factor| graph.scalar(factor) == Some(0.5));
        (halves && factors.contains(&input)).then_some((Activation::Gelu, input))
    })
}
