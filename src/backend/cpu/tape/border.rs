//! Where a program meets tract. A graph can be differentiated if stock operators only prepare its
//! inputs, such as the timestep's sines, and rename its outputs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::{ModelProto, NodeProto, ValueInfoProto};

use super::super::fuse::RESHAPES;
use super::super::program::{MapId, Op, Program, SEGMENT_OPERATOR};
use crate::bundle::onnx::{self, Signature};

const LAYERS: [&str; 4] = ["Conv", "ConvTranspose", "Gemm", "MatMul"];

/// Cuts `model` down to what computes the program's imports, and returns the maps of its outputs.
pub fn cut(program: &Program, model: &mut ModelProto, signature: &Signature) -> Result<Vec<MapId>> {
    let graph = model.graph.get_or_insert_default();
    let first = graph.node.iter().position(|node| node.op_type == SEGMENT_OPERATOR).unwrap_or(0);
    let after = graph.node.split_off(first);
    let stock = after.iter().chain(graph.node.iter().filter(|node| LAYERS.contains(&node.op_type.as_str())));
    let mut names: BTreeSet<&str> =
        stock.map(|node| node.op_type.as_str()).filter(|&op| op != SEGMENT_OPERATOR).collect();
    if program.segments.len() == 1 || names.iter().any(|op| !RESHAPES.contains(op)) {
        names.retain(|op| !RESHAPES.contains(op));
    }
    // The gradient of a convolution's input is a convolution with the opposite padding.
    let is_overpadded = |op: &Op| matches!(op, Op::Conv(op) if op.conv.adjoint(op.reading.size).is_none());
    names
        .extend(program.steps.iter().any(|step| is_overpadded(&step.op)).then_some("Conv with more padding than taps"));
    names.extend(program.steps.iter().any(|step| matches!(step.op, Op::Lookup { .. })).then_some("Gather"));
    ensure!(
        names.is_empty(),
        "there is no gradient for its {}, as it uses them; train it in PyTorch, or export a network made of the layers in docs/training.md",
        names.into_iter().collect::<Vec<_>>().join(", ")
    );
    let segment = after.first().context("it has no layers")?;
    let copy =
        |(index, value): (usize, &String)| onnx::node("Identity", &[value], &format!("fewstep/import_{index}"), &[]);
    let copies: Vec<NodeProto> = segment.input[1..].iter().enumerate().map(copy).collect();
    graph.output = copies.iter().map(|copy| ValueInfoProto { name: copy.name.clone(), ..Default::default() }).collect();
    graph.node.extend(copies);
    let map_of = |(name, _): &(String, Vec<usize>)| {
        let renaming = after[1..].iter().rev();
        let name = renaming.fold(name, |name, node| if node.output[0] == *name { &node.input[0] } else { name });
        let export = program.segments[0].exports.iter().find(|(map, _)| program.maps[*map].name == *name);
        export.map(|(map, _)| *map).context("no layer computes its output")
    };
    signature.outputs.iter().map(map_of).collect()
}
