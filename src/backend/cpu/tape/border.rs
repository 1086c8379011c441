//! Where a program meets tract. A graph can be differentiated if stock operators only prepare its inputs, such as the
//! timestep's sines, and rename its outputs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::{NodeProto, ValueInfoProto};

use crate::backend::cpu::compile::Compiled;
use crate::backend::cpu::graph::RESHAPES;
use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::program::{Program, SEGMENT_OPERATOR};
use crate::bundle::{Signature, onnx};

/// Stock operators with weights, which training would silently leave as they are.
const LAYERS: [&str; 4] = ["Conv", "ConvTranspose", "Gemm", "MatMul"];

/// Cuts tract's graph down to what computes the program's imports. Returns the map of each of the signature's outputs.
pub fn cut(compiled: &mut Compiled, signature: &Signature) -> Result<Vec<MapId>> {
    let Compiled { program, model } = compiled;
    let graph = model.graph.get_or_insert_default();
    let first_segment = graph.node.iter().position(|node| node.op_type == SEGMENT_OPERATOR).unwrap_or(0);
    let cut_nodes = graph.node.split_off(first_segment);
    let missing = missing_gradients(program, &graph.node, &cut_nodes);
    ensure!(
        missing.is_empty(),
        "there is no gradient for its {}, as it uses them; train it in PyTorch, or export a network made of the layers in docs/training.md",
        missing.into_iter().collect::<Vec<_>>().join(", ")
    );

    let (segment, renamings) = cut_nodes.split_first().context("it has no layers")?;
    graph.output.clear();
    // The segment's first input is its token.
    for (index, value) in segment.input.iter().skip(1).enumerate() {
        let name = format!("fewstep/import_{index}");
        graph.node.push(onnx::node("Identity", &[value], &name, &[]));
        graph.output.push(ValueInfoProto { name, ..Default::default() });
    }
    signature.outputs.iter().map(|output| output_map(program, renamings, &output.name)).collect()
}

/// The names of the operators that stand in the way. `before` are the stock nodes before the first segment, and `rest`
/// all the other nodes.
fn missing_gradients<'a>(program: &Program, before: &'a [NodeProto], rest: &'a [NodeProto]) -> BTreeSet<&'a str> {
    let stock_layers = before.iter().filter(|node| LAYERS.contains(&node.op_type.as_str()));
    let op_types = rest.iter().chain(stock_layers).map(|node| node.op_type.as_str());
    let mut names: BTreeSet<&str> = op_types.filter(|&op| op != SEGMENT_OPERATOR).collect();
    // Reshapes are at fault only if they alone divide the program into segments.
    if program.segments.len() == 1 || names.iter().any(|op| !RESHAPES.contains(op)) {
        names.retain(|op| !RESHAPES.contains(op));
    }
    names.extend(program.steps.iter().filter_map(|step| step.op.missing_gradient()));
    names
}

/// The map that `renamings` pass on as the output `name`.
fn output_map<'a>(program: &Program, renamings: &'a [NodeProto], mut name: &'a str) -> Result<MapId> {
    for node in renamings.iter().rev() {
        if node.output[0] == name {
            name = &node.input[0];
        }
    }
    let mut exported = program.segments.iter().flat_map(|segment| &segment.exports).map(|export| export.map);
    exported.find(|&map| program.maps[map].name == name).context("no layer computes its output")
}
