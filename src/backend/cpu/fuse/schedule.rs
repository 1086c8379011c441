//! Groups fused steps into as few segments as the stock nodes between them allow.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, TensorProto};
use tract_onnx::prelude::{DatumType, Tensor};

use super::graph::Graph;
use super::{Fused, Maps, Unit};
use crate::backend::cpu::program::{Inputs, MapId, Op, Program, SEGMENT_OPERATOR, Segment, Step};
use crate::bundle::onnx::{self, Signature};

/// Stock nodes, and then a segment.
#[derive(Default)]
struct Stage {
    stock: Vec<NodeProto>,
    steps: Vec<Step>,
    imports: Vec<String>,
    exports: Vec<MapId>,
}

struct Scheduler {
    maps: Maps,
    stages: Vec<Stage>,
    /// The first stage at which tract has each computed value.
    in_tract: HashMap<String, usize>,
    /// The stage that writes each map.
    written: HashMap<MapId, usize>,
    /// The map that holds each value that we compute.
    fused: HashMap<String, MapId>,
    /// The graph's inputs that each value depends on.
    depends: HashMap<String, Inputs>,
}

impl Scheduler {
    fn depends<'a>(&self, values: impl IntoIterator<Item = &'a str>) -> Inputs {
        values.into_iter().filter_map(|value| self.depends.get(value)).fold(0, |all, inputs| all | inputs)
    }

    fn stage(&mut self, index: usize) -> &mut Stage {
        self.stages.resize_with(self.stages.len().max(index + 1), Stage::default);
        &mut self.stages[index]
    }

    /// The first stage at which tract has `value`, which is handed to it if we compute it.
    fn hand_to_tract(&mut self, value: &str) -> usize {
        if let Some(map) = self.fused.remove(value) {
            let stage = self.written[&map];
            self.stages[stage].exports.push(map);
            self.in_tract.insert(value.into(), stage + 1);
        }
        self.in_tract.get(value).copied().unwrap_or(0)
    }

    fn add_stock(&mut self, node: &NodeProto) {
        let inputs = onnx::reads(node);
        let stage = inputs.iter().map(|value| self.hand_to_tract(value)).max().unwrap_or(0);
        self.in_tract.extend(node.output.iter().map(|value| (value.clone(), stage)));
        let depends = self.depends(inputs);
        self.depends.extend(node.output.iter().map(|value| (value.clone(), depends)));
        self.stage(stage).stock.push(node.clone());
    }

    fn add_fused(&mut self, Fused { name, op, output }: Fused) {
        let inputs: Vec<_> = op.inputs().into_iter().map(|map| (map, self.maps.operands[map].name.clone())).collect();
        let mut ready = |(map, value): &(MapId, String)| {
            self.written.get(map).copied().unwrap_or_else(|| self.hand_to_tract(value))
        };
        let index = inputs.iter().map(&mut ready).max().unwrap_or(0);
        let depends = self.depends(inputs.iter().map(|(_, value)| value.as_str()));
        for (map, value) in inputs {
            if let Entry::Vacant(unwritten) = self.written.entry(map) {
                unwritten.insert(index);
                let depends = self.depends([value.as_str()]);
                let stage = self.stage(index);
                stage.steps.push(Step {
                    name: value.clone(),
                    op: Op::Import(stage.imports.len()),
                    output: map,
                    depends,
                });
                stage.imports.push(value);
            }
        }
        let value = output.name.clone();
        let output = self.maps.id(output);
        self.written.insert(output, index);
        self.depends.insert(value.clone(), depends);
        self.fused.insert(value, output);
        self.stage(index).steps.push(Step { name, op, output, depends });
    }
}

/// `units` are in the graph's order.
pub fn schedule(
    model: &ModelProto,
    graph: &Graph,
    signature: &Signature,
    maps: Maps,
    units: Vec<Unit>,
) -> Result<(Program, ModelProto)> {
    let mut scheduler = Scheduler {
        maps,
        stages: Vec::new(),
        in_tract: HashMap::new(),
        written: HashMap::new(),
        fused: HashMap::new(),
        depends: signature.inputs.iter().enumerate().map(|(index, (name, _))| (name.clone(), 1 << index)).collect(),
    };
    for unit in units {
        match unit {
            Unit::Stock(node) => scheduler.add_stock(node),
            Unit::Fused(fused) => scheduler.add_fused(fused),
        }
    }
    let outputs = || signature.outputs.iter().map(|(name, _)| name.as_str());
    outputs().for_each(|output| _ = scheduler.hand_to_tract(output));

    let mut program = Program { maps: scheduler.maps.operands, ..Default::default() };
    let (mut nodes, mut token) = (Vec::new(), signature.inputs[0].0.clone());
    for stage in scheduler.stages {
        nodes.extend(stage.stock);
        if stage.steps.is_empty() {
            continue;
        }
        let name = format!("fewstep/segment_{}", program.segments.len());
        let mut node = onnx::node(SEGMENT_OPERATOR, &[&token], &name, &[]);
        node.input.extend(stage.imports);
        let mut segment =
            Segment { steps: program.steps.len()..program.steps.len() + stage.steps.len(), exports: Vec::new() };
        for map in stage.exports {
            let value = &program.maps[map].name;
            segment
                .exports
                .push((map, graph.shape(value).with_context(|| format!("the shape of `{value}` is unknown"))?.into()));
            node.output.push(value.clone());
        }
        program.steps.extend(stage.steps);
        program.segments.push(segment);
        nodes.push(node);
        token = name;
    }

    let computed: HashSet<&str> = nodes.iter().flat_map(|node| &node.output).map(String::as_str).collect();
    let given: BTreeSet<&str> =
        nodes.iter().flat_map(onnx::reads).chain(outputs()).filter(|value| !computed.contains(value)).collect();
    let constant =
        |value| graph.initializer(value).cloned().or_else(|| Some(as_initializer(value, graph.folded(value)?)));
    let initializer = given.into_iter().filter_map(constant).collect();
    let original = model.graph.as_ref().context("the graph is empty")?;
    let graph = GraphProto {
        node: nodes,
        initializer,
        input: original.input.clone(),
        output: original.output.clone(),
        ..Default::default()
    };
    Ok((
        program,
        ModelProto {
            ir_version: model.ir_version,
            opset_import: model.opset_import.clone(),
            graph: Some(graph),
            ..Default::default()
        },
    ))
}

fn as_initializer(name: &str, tensor: &Tensor) -> TensorProto {
    let data_type = match tensor.datum_type() {
        DatumType::F64 => DataType::Double,
        DatumType::I64 => DataType::Int64,
        DatumType::I32 => DataType::Int32,
        DatumType::Bool => DataType::Bool,
        _ => DataType::Float,
    };
    onnx::tensor(name, data_type as i32, tensor.shape(), tensor.as_bytes())
}
