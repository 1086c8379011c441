//! Groups fused steps into as few segments as the stock nodes between them allow.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, TensorProto};
use tract_onnx::prelude::{DatumType, Tensor};

use super::select::Unit;
use crate::backend::cpu::graph::Graph;
use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::ops::import::ImportOp;
use crate::backend::cpu::program::{Export, Program, SEGMENT_OPERATOR, Segment};
use crate::backend::cpu::step::{Dependence, Step};
use crate::bundle::{Signature, onnx};
use crate::tensor::TensorMap;

pub struct Compiled {
    pub program: Program,
    /// The graph for tract: the stock nodes, and a node for each of the program's segments.
    pub model: ModelProto,
}

impl Compiled {
    /// Puts the weights that stock nodes read into the graph, since tract copies them anyway.
    pub fn embed_stock_weights(&mut self, weights: &TensorMap) {
        let graph = self.model.graph.get_or_insert_default();
        for tensor in graph.initializer.iter_mut().filter(|tensor| onnx::is_external(tensor)) {
            let name = &tensor.name;
            *tensor = onnx::tensor(name, onnx::FLOAT, weights.shape(name), &weights.values(name));
        }
    }
}

/// `units` are in the graph's order.
pub fn schedule(model: &ModelProto, signature: &Signature, matcher: Matcher, units: Vec<Unit>) -> Result<Compiled> {
    let graph = matcher.graph;
    let mut scheduler = Scheduler::new(matcher, signature);
    for unit in units {
        match unit {
            Unit::Stock(node) => scheduler.add_stock(node),
            Unit::Fused(fused) => scheduler.add_fused(fused),
        }
    }
    for output in &signature.outputs {
        scheduler.hand_to_tract(&output.name);
    }

    let mut program = Program { maps: scheduler.matcher.maps, ..Default::default() };
    let mut nodes = Vec::new();
    // Any input will do as the first segment's token. It keeps tract from taking the segment for a constant.
    let mut token = signature.batched_inputs().next().context("the network has no input")?.name.clone();
    for mut stage in scheduler.stages {
        nodes.append(&mut stage.stock);
        if !stage.steps.is_empty() {
            let node = add_segment(&mut program, graph, stage, &token)?;
            token = node.output[0].clone();
            nodes.push(node);
        }
    }
    Ok(Compiled { program, model: model_for_tract(model, graph, nodes)? })
}

/// Stock nodes, and then a segment.
#[derive(Default)]
struct Stage {
    stock: Vec<NodeProto>,
    steps: Vec<Step>,
    imports: Vec<String>,
    exports: Vec<MapId>,
}

/// Puts each unit in the earliest stage that has its inputs.
struct Scheduler<'a> {
    matcher: Matcher<'a>,
    stages: Vec<Stage>,
    /// The first stage at which tract has each computed value.
    stage_in_tract: HashMap<String, usize>,
    /// The stage that writes each map.
    stage_of_map: HashMap<MapId, usize>,
    /// The map of each value that a step computes, and that tract has not been handed.
    unexported: HashMap<String, MapId>,
    dependences: HashMap<String, Dependence>,
}

impl<'a> Scheduler<'a> {
    fn new(matcher: Matcher<'a>, signature: &Signature) -> Self {
        let dependences = signature.inputs.iter().enumerate().map(|(index, input)| {
            (input.name.clone(), if input.is_batched { Dependence::Image } else { Dependence::Shared(index) })
        });
        Self {
            matcher,
            stages: Vec::new(),
            stage_in_tract: HashMap::new(),
            stage_of_map: HashMap::new(),
            unexported: HashMap::new(),
            dependences: dependences.collect(),
        }
    }

    fn dependence(&self, value: &str) -> Dependence {
        self.dependences.get(value).copied().unwrap_or(Dependence::Constant)
    }

    fn stage(&mut self, index: usize) -> &mut Stage {
        self.stages.resize_with(self.stages.len().max(index + 1), Stage::default);
        &mut self.stages[index]
    }

    /// The first stage at which tract has `value`, which is exported to it if a step computes it.
    fn hand_to_tract(&mut self, value: &str) -> usize {
        if let Some(map) = self.unexported.remove(value) {
            let stage = self.stage_of_map[&map];
            self.stages[stage].exports.push(map);
            self.stage_in_tract.insert(value.into(), stage + 1);
        }
        self.stage_in_tract.get(value).copied().unwrap_or(0)
    }

    fn add_stock(&mut self, node: &NodeProto) {
        let mut stage = 0;
        let mut dependence = Dependence::Constant;
        for value in onnx::reads(node) {
            stage = stage.max(self.hand_to_tract(value));
            dependence = dependence.and(self.dependence(value));
        }
        for value in &node.output {
            self.stage_in_tract.insert(value.clone(), stage);
            self.dependences.insert(value.clone(), dependence);
        }
        self.stage(stage).stock.push(node.clone());
    }

    fn add_fused(&mut self, Match { name, op, output }: Match<Op>) {
        let mut stage = 0;
        let mut dependence = Dependence::Constant;
        for map in op.inputs() {
            let value = self.matcher.maps[map].name.clone();
            // A value that a step has computed in another order comes back through tract.
            let ready = self.stage_of_map.get(&map).copied().unwrap_or_else(|| self.hand_to_tract(&value));
            stage = stage.max(ready);
            dependence = dependence.and(self.dependence(&value));
        }
        for map in op.inputs() {
            if !self.stage_of_map.contains_key(&map) {
                self.add_import(map, stage);
            }
        }
        let value = output.name.clone();
        let output = self.matcher.id(output);
        self.stage_of_map.insert(output, stage);
        self.dependences.insert(value.clone(), dependence);
        self.unexported.insert(value, output);
        self.stage(stage).steps.push(Step { name, op, output, dependence });
    }

    fn add_import(&mut self, map: MapId, stage: usize) {
        let value = self.matcher.maps[map].name.clone();
        let dependence = self.dependence(&value);
        self.stage_of_map.insert(map, stage);
        let stage = self.stage(stage);
        let op = ImportOp { index: stage.imports.len() }.into();
        stage.steps.push(Step { name: value.clone(), op, output: map, dependence });
        stage.imports.push(value);
    }
}

/// Adds the stage's steps to the program, and returns the node that stands for them. Its first input is `token`, and
/// its first output the token for the next segment.
fn add_segment(program: &mut Program, graph: &Graph, stage: Stage, token: &str) -> Result<NodeProto> {
    let name = format!("fewstep/segment_{}", program.segments.len());
    let mut node = onnx::node(SEGMENT_OPERATOR, &[token], &name, &[]);
    node.input.extend(stage.imports);
    let mut exports = Vec::new();
    for map in stage.exports {
        let value = &program.maps[map].name;
        let shape = graph.shape(value).with_context(|| format!("the shape of `{value}` is unknown"))?;
        exports.push(Export { map, shape: shape.into() });
        node.output.push(value.clone());
    }
    let first_step = program.steps.len();
    program.steps.extend(stage.steps);
    program.segments.push(Segment { steps: first_step..program.steps.len(), exports });
    Ok(node)
}

/// `model` with these nodes in place of its own, and only the constants that they read.
fn model_for_tract(model: &ModelProto, graph: &Graph, nodes: Vec<NodeProto>) -> Result<ModelProto> {
    let original = model.graph.as_ref().context("the graph is empty")?;
    let computed: HashSet<&str> = nodes.iter().flat_map(|node| &node.output).map(String::as_str).collect();
    let outputs = original.output.iter().map(|output| output.name.as_str());
    let given: BTreeSet<&str> =
        nodes.iter().flat_map(onnx::reads).chain(outputs).filter(|value| !computed.contains(value)).collect();
    let constant =
        |value| graph.initializer(value).cloned().or_else(|| Some(as_initializer(value, graph.folded(value)?)));
    let initializer = given.into_iter().filter_map(constant).collect();
    let graph = GraphProto {
        node: nodes,
        initializer,
        input: original.input.clone(),
        output: original.output.clone(),
        ..Default::default()
    };
    Ok(ModelProto {
        ir_version: model.ir_version,
        opset_import: model.opset_import.clone(),
        graph: Some(graph),
        ..Default::default()
    })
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
