//! Finds the fused operators in an ONNX graph, whoever exported it.
//!
//! Each fusion is a function from a node to the step that would compute a value. Walking back from
//! the output then picks the steps and the stock nodes that are needed, so a pattern that matches
//! only in part is simply left to tract.

mod attention;
mod conv;
mod gate;
mod graph;
mod layer_norm;
mod lookup;
mod pointwise;
mod reading;
mod resample;
mod schedule;
mod sensitivity;
mod single_head;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::{ModelProto, NodeProto};

use self::graph::{Graph, is};
use self::layer_norm::LayerNorm;
use self::pointwise::{Known, Pattern};
use super::guard::MOST_STOCK_VALUES;
use super::operand::{Operand, Order};
use super::program::{MapId, Op, Program};
use crate::bundle::onnx::{self, Signature};

pub use graph::RESHAPES;
pub use sensitivity::mark as mark_sensitive_layers;

/// An operator of ours, and the value that it computes.
struct Fused {
    name: String,
    op: Op,
    output: Operand,
}

/// A node for tract, or a step of ours.
enum Unit<'a> {
    Stock(&'a NodeProto),
    Fused(Fused),
}

/// The feature maps that fusions refer to, each once.
#[derive(Default)]
struct Maps {
    operands: Vec<Operand>,
    ids: HashMap<Operand, MapId>,
}

impl Maps {
    fn id(&mut self, operand: Operand) -> MapId {
        *self.ids.entry(operand).or_insert_with_key(|operand| {
            self.operands.push(operand.clone());
            self.operands.len() - 1
        })
    }
}

/// The program for one image of this signature, and the graph that is left for tract.
pub fn compile(mut model: ModelProto, signature: &Signature) -> Result<(Program, ModelProto)> {
    signature.fix(model.graph.get_or_insert_default(), 1);
    let graph = Graph::analyse(&model).with_context(|| {
        format!("the CPU back end cannot read this graph with an input of {:?}", signature.inputs[0].1)
    })?;
    let mut maps = Maps::default();

    // Later layers go first, so a sum of two convolutions becomes the residual of the second.
    let (mut fusions, mut absorbed) = (HashMap::new(), HashSet::new());
    for node in graph.nodes().iter().rev() {
        let fused = attention::fuse(&graph, &mut maps, node)
            .or_else(|| conv::fuse(&graph, &mut maps, node, &mut absorbed))
            .or_else(|| lookup::fuse(&graph, &mut maps, node));
        fusions.extend(fused.map(|fused| (fused.output.name.clone(), fused)));
    }

    let mut patterns = pointwise_patterns(&graph, &fusions, &signature.inputs[0].0);
    let mut needed: HashSet<String> = signature.outputs.iter().map(|(name, _)| name.clone()).collect();
    let mut units = Vec::new();
    for node in graph.nodes().iter().rev() {
        let mut ours = Vec::new();
        if let Some(norm) = LayerNorm::find(&graph, node).filter(|norm| needed.contains(&norm.normal.name)) {
            needed.remove(&norm.normal.name);
            ours.push(norm.fuse(&graph, &mut maps));
        }
        let values = node.output.iter().filter(|&value| needed.contains(value) && graph.folded(value).is_none());
        let fused = values.map(|value| {
            let fused = fusions.remove(value).or_else(|| resample::fuse(&graph, &mut maps, node));
            fused.or_else(|| Some(patterns.remove(value.as_str())?.fuse(&mut maps, value)))
        });
        match fused.collect::<Option<Vec<_>>>() {
            Some(fused) => ours.extend(fused),
            None => {
                let len = |value: &String| graph.shape(value).map_or(0, |shape| shape.iter().product());
                let large = node.output.iter().find(|value| len(value) > MOST_STOCK_VALUES);
                ensure!(
                    large.is_none(),
                    "its {} node `{}` makes more than {MOST_STOCK_VALUES} values; lower --width and --height",
                    node.op_type,
                    node.name
                );
                needed.extend(onnx::reads(node).into_iter().map(String::from));
                units.push(Unit::Stock(node));
            }
        }
        for fused in ours {
            needed.extend(fused.op.inputs().into_iter().map(|map| maps.operands[map].name.clone()));
            units.push(Unit::Fused(fused));
        }
    }
    units.reverse();
    schedule::schedule(&model, &graph, signature, maps, units)
}

/// Joins layers in ways that leave a program without gradients.
pub fn join_layers(program: &mut Program) {
    gate::fuse(program);
    single_head::fuse(program);
}

/// Nothing in a pointwise operator says which axis holds channels, so that is followed forwards
/// from the image and from the other fusions.
fn pointwise_patterns<'a>(
    graph: &Graph<'a>,
    fusions: &HashMap<String, Fused>,
    image: &'a str,
) -> HashMap<&'a str, Pattern> {
    let planar =
        |value: &str| graph.image_shape(value).map(|[channels, height, width]| Order::planar(channels, height * width));
    let mut known: Known = planar(image).map(|order| (image, order)).into_iter().collect();
    let mut patterns = HashMap::new();
    for (node, value) in
        graph.nodes().iter().flat_map(|node| node.output.iter().map(move |value| (node, value.as_str())))
    {
        let rearranged = || {
            node.input
                .iter()
                .find_map(|input| graph.rearranged(&Operand::new(input, known.get(input.as_str())?.clone()), node))
        };
        let mut order =
            fusions.get(value).map(|fused| fused.output.order.clone()).or_else(|| Some(rearranged()?.order));
        if is(node, "AveragePool") || is(node, "Resize") {
            order = planar(value);
        } else if let Some(pattern) = order.is_none().then(|| pointwise::find(graph, &known, node, value)).flatten() {
            order = Some(pattern.order.clone());
            patterns.insert(value, pattern);
        }
        known.extend(order.map(|order| (value, order)));
    }
    patterns
}
