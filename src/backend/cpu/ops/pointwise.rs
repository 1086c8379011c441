//! Activations, sums, products and channel slices of values that are already feature maps.

use std::f32::consts::FRAC_1_SQRT_2;

use serde::{Deserialize, Serialize};
use tract_onnx::pb::NodeProto;
use tract_onnx::prelude::TVec;

use crate::backend::cpu::graph::{Graph, Scaling, either_way, input, is, text};
use crate::backend::cpu::operand::{MapId, Operand, Order};
use crate::backend::cpu::operator::backward::Backward;
use crate::backend::cpu::operator::forward::{Forward, Memory};
use crate::backend::cpu::operator::interface::{Operator, Pattern};
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::kernels::{ChannelSlice, Nonlinearity, Pointwise};

#[derive(Debug, Serialize, Deserialize)]
pub struct PointwiseOp {
    pub pointwise: Pointwise,
    /// The map of each of its parts.
    pub inputs: Vec<MapId>,
}

/// Nothing in a pointwise node says which axis holds the channels, so it takes its order from its operands.
impl Pattern for PointwiseOp {
    fn value_order(matcher: &Matcher, node: &NodeProto, value: &str) -> Option<Order> {
        Some(Formula::find(matcher, node, value)?.first.order)
    }

    fn match_value(matcher: &mut Matcher, node: &NodeProto, value: &str) -> Option<Match<Self>> {
        let Formula { activation, first, second } = Formula::find(matcher, node, value)?;
        let order = first.order.clone();
        let multiplies = second.is_some() && is(node, "Mul");
        let mut parts = Vec::new();
        let mut inputs = Vec::new();
        for slice in [first].into_iter().chain(second) {
            parts.push(ChannelSlice { start: slice.start, map_channels: slice.map.order.channels() });
            inputs.push(matcher.id(slice.map));
        }
        let pointwise = Pointwise { channels: order.channels(), activation, parts, multiplies };
        Some(Match { name: value.into(), op: Self { pointwise, inputs }, output: Operand::new(value, order) })
    }
}

impl PointwiseOp {
    fn input_values<'a>(&self, memory: Memory<'a>) -> TVec<&'a [f32]> {
        self.inputs.iter().map(|&map| memory.values(map)).collect()
    }
}

impl Operator for PointwiseOp {
    fn describe(&self) -> String {
        "pointwise".into()
    }

    fn inputs(&self) -> Vec<MapId> {
        self.inputs.clone()
    }

    fn forward(&self, step: &mut Forward) {
        self.pointwise.run(step.engine, step.pool, &self.input_values(step.memory), step.values);
    }

    fn backward(&self, step: &mut Backward) {
        step.for_each_image(&self.inputs, |worker, image| {
            let engine = worker.workspace.engine;
            let values = self.input_values(image.memory);
            let gradient = image.output_gradient;
            for (part, &map) in self.inputs.iter().enumerate() {
                let Some(target) = image.target(map) else { continue };
                // The kernel only adds, and only to the channels of its part.
                if !target.accumulate {
                    target.values.fill(0.0);
                }
                self.pointwise.add_gradient(engine, &mut worker.pool, &values, part, gradient, target.values);
            }
        });
    }
}

/// `activation(first)`, and then its sum or product with `second` if there is one.
struct Formula {
    activation: Nonlinearity,
    first: Slice,
    second: Option<Slice>,
}

/// Consecutive channels of a map, which may be all of them.
struct Slice {
    map: Operand,
    start: usize,
    /// The order of the slice itself.
    order: Order,
}

/// An activation in the graph.
struct Activated<'a> {
    activation: Nonlinearity,
    input: &'a str,
}

impl Formula {
    /// The formula for `value`, which is an output of `node`.
    fn find(matcher: &Matcher, node: &NodeProto, value: &str) -> Option<Self> {
        let graph = matcher.graph;
        // A multiplication by 1 counts as a reshape, which needs no step.
        if graph.reshaped(node).is_some() {
            return None;
        }
        let shape = graph.shape(value)?;
        let operand = |name: &str| Slice::find(matcher, name).filter(|_| graph.shape(name) == Some(shape));
        let plain = |name: &str| Some(Self { activation: Nonlinearity::IDENTITY, first: operand(name)?, second: None });
        let activated = |name: &str| {
            let Activated { activation, input } = activation(graph, name)?;
            Some(Self { activation, first: operand(input)?, second: None })
        };
        if is(node, "Split") || is(node, "Slice") {
            return plain(value);
        }
        let combined = |formula: Self, second: &str| {
            let second = operand(second).filter(|second| second.order == formula.first.order)?;
            Some(Self { second: Some(second), ..formula })
        };
        let pairs = || either_way(node).filter(|_| is(node, "Mul") || is(node, "Add"));
        activated(value)
            .or_else(|| pairs().find_map(|(first, second)| combined(activated(first)?, second)))
            .or_else(|| pairs().find_map(|(first, second)| combined(plain(first)?, second)))
    }
}

impl Slice {
    fn find(matcher: &Matcher, value: &str) -> Option<Self> {
        Self::cut_from_map(matcher, value).or_else(|| {
            let order = matcher.orders.get(value)?;
            Some(Self { map: matcher.graph.origin(value, order.clone()), start: 0, order: order.clone() })
        })
    }

    /// A `Split` or a `Slice` along the channels of a value whose order is known.
    fn cut_from_map(matcher: &Matcher, value: &str) -> Option<Self> {
        let graph = matcher.graph;
        let node = graph.made_by(value, "Split").or_else(|| graph.made_by(value, "Slice"))?;
        let whole_shape = graph.shape(&node.input[0])?;
        let whole_order = matcher.orders.get(node.input[0].as_str())?;
        let shape = graph.shape(value)?;
        let axis = (0..shape.len()).find(|&axis| whole_shape.get(axis) != Some(&shape[axis]))?;
        let whole_channels = *whole_shape.get(axis)?;
        let start = if is(node, "Split") {
            let earlier = node.output.iter().take_while(|output| *output != value);
            earlier.map(|output| graph.shape(output)?.get(axis)).sum::<Option<usize>>()?
        } else {
            let is_dense = input(node, 4).is_none_or(|steps| graph.elements::<i64>(steps) == Some(&[1]));
            let &[start] = graph.elements::<i64>(input(node, 1).filter(|_| is_dense)?)? else { return None };
            usize::try_from(if start < 0 { start + whole_channels as i64 } else { start }).ok()?
        };
        let outer: usize = whole_shape[..axis].iter().product();
        let inner: usize = whole_shape[axis + 1..].iter().product();
        let order_of = match (outer, inner) {
            (1, _) => Order::planar,
            (_, 1) => Order::tokens,
            _ => return None,
        };
        let fits = *whole_order == order_of(whole_channels, outer * inner) && start + shape[axis] <= whole_channels;
        fits.then(|| Self {
            map: graph.origin(&node.input[0], whole_order.clone()),
            start,
            order: order_of(shape[axis], outer * inner),
        })
    }
}

/// The activation that computes `value`.
fn activation<'a>(graph: &Graph<'a>, value: &str) -> Option<Activated<'a>> {
    let node = graph.producer(value)?;
    let unary = |activation| Some(Activated { activation, input: node.input.first()? });
    let linear = |input, factor, offset| Activated { activation: Nonlinearity::Linear { factor, offset }, input };
    match node.op_type.as_str() {
        "Relu" => unary(Nonlinearity::Relu),
        "Gelu" if text(node, "approximate", "none") == "none" => unary(Nonlinearity::Gelu),
        "Sub" => unary(Nonlinearity::Linear { factor: 1.0, offset: -graph.scalar(input(node, 1)?)? }),
        "Add" => either_way(node).find_map(|(input, offset)| Some(linear(input, 1.0, graph.scalar(offset)?))),
        _ => {
            let mut products = either_way(node).filter(|_| is(node, "Mul"));
            let gated =
                products.find_map(|(left, right)| swish(graph, left, right).or_else(|| gelu(graph, left, right)));
            gated.or_else(|| graph.scaling(node).map(|Scaling { input, factor }| linear(input, factor, 0.0)))
        }
    }
}

/// `x * sigmoid(factor * x)`.
fn swish<'a>(graph: &Graph<'a>, input: &'a str, gate: &str) -> Option<Activated<'a>> {
    let argument = &graph.made_by(gate, "Sigmoid")?.input[0];
    let factor = if argument == input {
        1.0
    } else {
        graph.scaling(graph.producer(argument)?).filter(|scaling| scaling.input == input)?.factor
    };
    Some(Activated { activation: Nonlinearity::Swish { factor }, input })
}

/// `x * (1 + erf(x / √2)) * 0.5`, with its three factors in any order. `product` is that of two of them.
fn gelu<'a>(graph: &Graph<'a>, first: &'a str, product: &str) -> Option<Activated<'a>> {
    let (second, third) = either_way(graph.made_by(product, "Mul")?).next()?;
    let factors = [first, second, third];
    let input = factors.iter().find_map(|factor| {
        let (erf, _) = either_way(graph.made_by(factor, "Add")?).find(|(_, one)| graph.scalar(one) == Some(1.0))?;
        let scaling = graph.scaling(graph.producer(&graph.made_by(erf, "Erf")?.input[0])?)?;
        ((scaling.factor - FRAC_1_SQRT_2).abs() < 1e-6).then_some(scaling.input)
    })?;
    let is_halved = factors.iter().any(|factor| graph.scalar(factor) == Some(0.5));
    (is_halved && factors.contains(&input)).then_some(Activated { activation: Nonlinearity::Gelu, input })
}
