//! A layer norm over the last axis, as one operator or spelt out as before opset 17.

use tract_onnx::pb::NodeProto;

use super::graph::{Graph, either_way, float, input, int, is};
use super::{Fused, Maps};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::Op;
use crate::bundle::onnx;

pub struct LayerNorm<'a> {
    source: &'a str,
    epsilon: f32,
    /// The value before any scale and bias, which the one operator gives no name.
    pub normal: Operand,
    /// The scale and the bias that are a part of the node: whether each multiplies, and its name.
    pub terms: Vec<(bool, &'a str)>,
}

impl<'a> LayerNorm<'a> {
    pub fn find(graph: &Graph<'a>, node: &'a NodeProto) -> Option<Self> {
        let (&channels, leading) = graph.shape(&node.output[0])?.split_last()?;
        let order = Order::tokens(channels, leading.iter().product());
        let is_last = |axis: i64| axis == -1 || axis == leading.len() as i64;
        if is(node, "LayerNormalization") {
            let terms: Vec<_> = [(true, 1), (false, 2)]
                .into_iter()
                .filter_map(|(scales, at)| Some((scales, input(node, at)?)))
                .collect();
            let fits = is_last(int(node, "axis", -1))
                && terms.iter().all(|(_, values)| graph.shape(values) == Some(&[channels]));
            let normal = Operand::new(&format!("{}/fewstep_normal", node.output[0]), order);
            return fits.then_some(Self {
                source: &node.input[0],
                epsilon: float(node, "epsilon", 1e-5),
                normal,
                terms,
            });
        }
        let mean_of = |value: &str| {
            let mean = graph.made_by(value, "ReduceMean").filter(|mean| int(mean, "keepdims", 1) == 1)?;
            matches!(onnx::attribute(mean, "axes")?.ints[..], [axis] if is_last(axis)).then(|| mean.input[0].as_str())
        };
        let [centred, deviation] = &is(node, "Div").then_some(node)?.input[..] else { return None };
        let [source, mean] = &graph.made_by(centred, "Sub")?.input[..] else { return None };
        let sum = graph.made_by(&graph.made_by(deviation, "Sqrt")?.input[0], "Add")?;
        let (variance, epsilon) =
            either_way(sum).find_map(|(variance, epsilon)| Some((variance, graph.scalar(epsilon)?)))?;
        let [base, power] = &graph.made_by(mean_of(variance)?, "Pow")?.input[..] else { return None };
        (mean_of(mean)? == source && base == centred && graph.scalar(power)? == 2.0).then(|| Self {
            source,
            epsilon,
            normal: Operand::new(&node.output[0], order),
            terms: Vec::new(),
        })
    }

    pub fn fuse(self, graph: &Graph, maps: &mut Maps) -> Fused {
        let input = maps.id(graph.origin(self.source, self.normal.order.clone()));
        Fused {
            name: self.normal.name.clone(),
            op: Op::LayerNorm { input, epsilon: self.epsilon },
            output: self.normal,
        }
    }
}
