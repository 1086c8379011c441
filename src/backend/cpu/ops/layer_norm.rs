//! A layer norm over the last axis, as one ONNX operator or spelt out as before opset 17. The step only normalises.
//! The scale and the bias go into the prologue of whatever reads it.

use serde::{Deserialize, Serialize};
use tract_onnx::pb::NodeProto;

use crate::backend::cpu::graph::{Graph, either_way, float, inner_value, input, int, is};
use crate::backend::cpu::operand::{MapId, Operand, Order};
use crate::backend::cpu::operator::backward::Backward;
use crate::backend::cpu::operator::forward::Forward;
use crate::backend::cpu::operator::interface::{Operator, Pattern};
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::operator::prologue::{AffineTerm, TermKind};
use crate::bundle::onnx;
use crate::kernels::{self, InputMap};

#[derive(Debug, Serialize, Deserialize)]
pub struct LayerNormOp {
    input: MapId,
    epsilon: f32,
}

/// A layer norm in the graph.
pub struct LayerNormNodes<'a> {
    input: &'a str,
    epsilon: f32,
    /// The value before any scale and bias.
    pub normalised: Operand,
    /// The names of the scale and the bias that are a part of the node.
    pub terms: Vec<AffineTerm<&'a str>>,
}

impl<'a> LayerNormNodes<'a> {
    /// The norm that ends in `node`.
    pub fn find(graph: &Graph<'a>, node: &'a NodeProto) -> Option<Self> {
        let shape = graph.shape(&node.output[0])?;
        let (&channels, leading) = shape.split_last()?;
        let order = Order::tokens(channels, leading.iter().product());
        let is_last_axis = |axis: i64| axis == -1 || axis == leading.len() as i64;
        if !is(node, "LayerNormalization") {
            return Self::spelt_out(graph, node, order, is_last_axis);
        }
        let scale = input(node, 1).map(|values| AffineTerm { kind: TermKind::Scale, values });
        let bias = input(node, 2).map(|values| AffineTerm { kind: TermKind::Shift, values });
        let terms: Vec<_> = scale.into_iter().chain(bias).collect();
        let fits = is_last_axis(int(node, "axis", -1))
            && terms.iter().all(|term| graph.shape(term.values) == Some(&[channels]));
        fits.then(|| Self {
            input: &node.input[0],
            epsilon: float(node, "epsilon", 1e-5),
            normalised: Operand::new(&inner_value(node), order),
            terms,
        })
    }

    /// `d / sqrt(mean(d²) + ε)`, where `d = x − mean(x)`.
    fn spelt_out(
        graph: &Graph<'a>,
        node: &'a NodeProto,
        order: Order,
        is_last_axis: impl Fn(i64) -> bool,
    ) -> Option<Self> {
        let averaged = |mean: &str| {
            let node = graph.made_by(mean, "ReduceMean").filter(|node| int(node, "keepdims", 1) == 1)?;
            let [axis] = onnx::attribute(node, "axes")?.ints[..] else { return None };
            is_last_axis(axis).then(|| node.input[0].as_str())
        };
        let [centred, deviation] = &is(node, "Div").then_some(node)?.input[..] else { return None };
        let [input, mean] = &graph.made_by(centred, "Sub")?.input[..] else { return None };
        let sum = graph.made_by(&graph.made_by(deviation, "Sqrt")?.input[0], "Add")?;
        let (variance, epsilon) =
            either_way(sum).find_map(|(variance, epsilon)| Some((variance, graph.scalar(epsilon)?)))?;
        let [base, power] = &graph.made_by(averaged(variance)?, "Pow")?.input[..] else { return None };
        let fits = averaged(mean)? == input && base == centred && graph.scalar(power)? == 2.0;
        fits.then(|| Self { input, epsilon, normalised: Operand::new(&node.output[0], order), terms: Vec::new() })
    }
}

impl Pattern for LayerNormOp {
    fn match_value(matcher: &mut Matcher, node: &NodeProto, value: &str) -> Option<Match<Self>> {
        let norm = LayerNormNodes::find(matcher.graph, node).filter(|norm| norm.normalised.name == value)?;
        let input = matcher.input(norm.input, norm.normalised.order.clone());
        Some(Match { name: value.into(), op: Self { input, epsilon: norm.epsilon }, output: norm.normalised })
    }
}

impl Operator for LayerNormOp {
    fn describe(&self) -> String {
        "layer norm".into()
    }

    fn inputs(&self) -> Vec<MapId> {
        vec![self.input]
    }

    fn has_even_channels(&self) -> bool {
        true
    }

    fn forward(&self, step: &mut Forward) {
        let InputMap { values, channels, .. } = step.memory.input_map(self.input);
        kernels::layer_norm(step.engine, step.pool, values, channels, self.epsilon, step.values);
    }

    fn backward(&self, step: &mut Backward) {
        step.for_each_image(&[self.input], |worker, image| {
            let InputMap { values, channels, .. } = image.memory.input_map(self.input);
            let gradient = image.output_gradient;
            let engine = worker.workspace.engine;
            if let Some(target) = image.target(self.input) {
                kernels::layer_norm_gradient(
                    engine,
                    &mut worker.pool,
                    values,
                    channels,
                    self.epsilon,
                    gradient,
                    target,
                );
            }
        });
    }
}
