//! Finds the fused operators in an ONNX graph, whoever exported it.
//!
//! Each fusion is a function from a node to the step that would compute a value. Walking back from
//! the output then picks the steps and the stock nodes that are needed, so a pattern that matches
//! only in part is simply left to tract.

mod attention;
mod conv;
mod graph;
mod reading;
mod resample;
mod schedule;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use tract_onnx::pb::{ModelProto, NodeProto};

use self::graph::Graph;
use super::operand::Operand;
use super::program::{MapId, Op, Program};
use crate::bundle::{PREDICTION, onnx};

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

/// The program for one image of `shape`, and the graph that is left for tract.
pub fn compile(mut model: ModelProto, shape: [usize; 3]) -> Result<(Program, ModelProto)> {
    onnx::fix_shapes(model.graph.get_or_insert_default(), [1, shape[0], shape[1], shape[2]]);
    let graph = Graph::analyse(&model)
        .with_context(|| format!("the CPU back end cannot read this graph at {}x{}", shape[2], shape[1]))?;
    let mut maps = Maps::default();

    // Later layers go first, so a sum of two convolutions becomes the residual of the second.
    let (mut fusions, mut absorbed) = (HashMap::new(), HashSet::new());
    for node in graph.nodes().iter().rev() {
        let fused =
            attention::fuse(&graph, &mut maps, node).or_else(|| conv::fuse(&graph, &mut maps, node, &mut absorbed));
        fusions.extend(fused.map(|fused| (fused.output.name.clone(), fused)));
    }

    let mut needed = HashSet::from([PREDICTION.to_owned()]);
    let mut units = Vec::new();
    for node in graph.nodes().iter().rev() {
        if !node.output.iter().any(|value| needed.contains(value) && graph.folded(value).is_none()) {
            continue;
        }
        match fusions.remove(&node.output[0]).or_else(|| resample::fuse(&graph, &mut maps, node)) {
            Some(fused) => {
                needed.extend(fused.op.inputs().into_iter().map(|map| maps.operands[map].name.clone()));
                units.push(Unit::Fused(fused));
            }
            None => {
                needed.extend(onnx::reads(node).into_iter().map(String::from));
                units.push(Unit::Stock(node));
            }
        }
    }
    units.reverse();
    schedule::schedule(&model, &graph, maps, units)
}
