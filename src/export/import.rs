//! Turns an ONNX file that someone else exported into a bundle's component, with our names and types for its ports.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use prost::Message;
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, ValueInfoProto};

use super::import_weights;
use crate::bundle::names::{CONTEXT, SAMPLE, TIMESTEP, TOKENS};
use crate::bundle::onnx::{self, Attribute, Declared};
use crate::bundle::{Assumption, ComponentWriter, ElementType, Port, Ports, WrittenComponent};
use crate::files;
use crate::progress::Progress;

/// What other exporters call our ports.
const ALIASES: [(&str, &[&str]); 4] = [
    (SAMPLE, &["x", "latent", "hidden_states"]),
    (TIMESTEP, &["t", "time", "timesteps"]),
    (CONTEXT, &["encoder_hidden_states"]),
    (TOKENS, &["input_ids"]),
];

pub struct ForeignGraph {
    model: ModelProto,
    path: PathBuf,
}

impl ForeignGraph {
    pub fn read(path: &Path) -> Result<Self> {
        let decoded = ModelProto::decode(&*files::map(path)?).ok().filter(|model| model.graph.is_some());
        let mut model = decoded.with_context(|| {
            format!("{} is cut short or is not an ONNX model; fetch or export it again", path.display())
        })?;
        // Old exporters list the weights among the inputs.
        let graph = model.graph.get_or_insert_default();
        graph.input.retain(|input| !graph.initializer.iter().any(|tensor| tensor.name == input.name));
        Ok(Self { model, path: path.into() })
    }

    pub fn inputs(&self) -> &[ValueInfoProto] {
        self.model.graph.as_ref().map_or(&[], |graph| &graph.input)
    }

    pub fn has_output(&self, name: &str) -> bool {
        self.model.graph.iter().flat_map(|graph| &graph.output).any(|output| output.name == name)
    }

    /// The graph's own input for each of `ports`. Exporters often make up names such as `input.1`, so an input
    /// whose name says nothing goes to the port of its rank. From here on, only our names count.
    pub fn match_inputs(&self, ports: &Ports) -> Result<Vec<ValueInfoProto>> {
        let mut unmatched = self.inputs().to_vec();
        let names: Vec<&String> = self.inputs().iter().map(|input| &input.name).collect();
        let wanted = ports.inputs.len();
        ensure!(names.len() == wanted, "its inputs are {names:?}, but it must have {wanted} and an output");
        let mut matched: Vec<Option<ValueInfoProto>> = vec![None; wanted];
        for fits in [has_name_of, has_rank_of, |_: &ValueInfoProto, _: &Port| true] {
            for (input, slot) in ports.inputs.iter().zip(&mut matched).filter(|(_, slot)| slot.is_none()) {
                *slot = unmatched.iter().position(|own| fits(own, &input.port)).map(|at| unmatched.remove(at));
            }
        }
        Ok(matched.into_iter().flatten().collect())
    }

    /// What is assumed of a denoiser with these ports, if its timestep is an integer.
    pub fn rounding(&self, ports: &Ports) -> Option<Assumption> {
        let own_inputs = self.match_inputs(ports).ok()?;
        let (_, timestep) = ports.inputs.iter().zip(&own_inputs).find(|(input, _)| input.port.name == TIMESTEP)?;
        is_integer(onnx::declared(timestep)?.data_type).then_some(Assumption::WholeTimesteps)
    }

    /// An encoder that draws its own noise would not repeat. Without that noise, it gives its mean.
    pub fn remove_noise(&mut self) {
        let nodes = &mut self.model.graph.get_or_insert_default().node;
        for node in nodes.iter_mut().filter(|node| node.op_type == "RandomNormalLike") {
            // Zeros of the same shape are the input less itself.
            node.op_type = "Sub".into();
            node.attribute.clear();
            node.input.extend_from_within(..);
        }
    }

    /// Writes it with these ports. Its outputs are taken in their order, and any further ones are dropped.
    pub fn write(mut self, ports: Ports, mut writer: ComponentWriter, progress: &Progress) -> Result<WrittenComponent> {
        let converted = self.match_inputs(&ports).and_then(|own_inputs| {
            let graph = self.model.graph.get_or_insert_default();
            adapt_interface(graph, &own_inputs, &ports)?;
            import_weights::move_weights(graph, &self.path, &mut writer, progress)
        });
        converted.with_context(|| format!("cannot use {}", self.path.display()))?;
        writer.finish(self.model, ports)
    }
}

/// The files beside a graph that may hold its weights, by the names that exporters give them.
pub fn data_files(graph: &Path) -> impl Iterator<Item = PathBuf> {
    let by_extension = ["onnx.data", "onnx_data", "data", "weights"].map(|extension| graph.with_extension(extension));
    by_extension.into_iter().chain([graph.with_file_name("weights.pb")]).filter(|path| path.is_file())
}

/// A name counts only where the rank allows it, since `x` may be anything.
fn has_name_of(own: &ValueInfoProto, port: &Port) -> bool {
    let is_alias = ALIASES.iter().any(|(name, aliases)| *name == port.name && aliases.contains(&own.name.as_str()));
    (own.name == port.name || is_alias) && (port.shape.is_empty() || has_rank_of(own, port))
}

fn has_rank_of(own: &ValueInfoProto, port: &Port) -> bool {
    onnx::declared(own).is_some_and(|declared| declared.dims.len() == 1 + port.shape.len())
}

fn is_integer(data_type: i32) -> bool {
    [DataType::Int64 as i32, DataType::Int32 as i32].contains(&data_type)
}

/// Gives the graph our ports, and puts nodes before it that convert them to its own types and ranks.
fn adapt_interface(graph: &mut GraphProto, own_inputs: &[ValueInfoProto], ports: &Ports) -> Result<()> {
    ensure!(graph.output.len() >= ports.outputs.len(), "it has {} outputs, which is too few", graph.output.len());
    // A value within the graph may already have one of our names.
    let our_names = ports.inputs.iter().map(|input| &input.port).chain(&ports.outputs).map(|port| &port.name);
    let mut renamed: HashMap<String, String> =
        our_names.map(|name| (name.clone(), format!("fewstep/inner_{name}"))).collect();
    for (own, port) in graph.output.iter().zip(&ports.outputs) {
        renamed.insert(own.name.clone(), port.name.clone());
    }
    let mut conversions = Vec::new();
    let mut batch = onnx::free("batch");
    for (own, input) in own_inputs.iter().zip(&ports.inputs) {
        let declared =
            onnx::declared(own).with_context(|| format!("its input `{}` has no declared shape", own.name))?;
        ensure!(
            is_integer(declared.data_type) || declared.data_type == onnx::FLOAT || input.port.shape.is_empty(),
            "its input `{}` is not f32; export it in f32, which fewstep can then run in half",
            own.name
        );
        // A scalar timestep serves one image at a time.
        if let Some(size) = declared.dims.first().map_or(Some(1), onnx::fixed_size) {
            ensure!(size == 1, "its batch size is fixed above 1; export it with a free batch size");
            batch = onnx::fixed(1);
        }
        let nodes = convert_input(graph, &input.port, &declared);
        let converted = nodes.last().map_or(&input.port.name, |node| &node.name);
        renamed.insert(own.name.clone(), converted.clone());
        conversions.extend(nodes);
    }
    rename(graph, &renamed);
    graph.node.splice(0..0, conversions);
    graph.input = ports.inputs.iter().map(|input| onnx::port_info(&input.port, &batch)).collect();
    graph.output = ports.outputs.iter().map(|output| onnx::port_info(output, &batch)).collect();
    graph.value_info.clear();
    Ok(())
}

/// The chain of nodes from a port to what the graph has declared.
fn convert_input(graph: &mut GraphProto, port: &Port, declared: &Declared) -> Vec<NodeProto> {
    let name = &port.name;
    let mut nodes: Vec<NodeProto> = Vec::new();
    let mut append = |op: &str, operands: &[&str], attributes: &[(&str, Attribute)]| {
        let input = nodes.last().map_or(name, |node| &node.name);
        nodes.push(onnx::node(
            op,
            &[&[input.as_str()], operands].concat(),
            &format!("fewstep/{name}_{op}"),
            attributes,
        ));
    };
    if port.element_type == ElementType::F32 && is_integer(declared.data_type) {
        append("Round", &[], &[]);
    }
    if declared.data_type != onnx::element_code(port.element_type) {
        append("Cast", &[], &[("to", Attribute::Int(declared.data_type.into()))]);
    }
    // One number for each image may be declared with any rank.
    if port.shape.is_empty() {
        let shape: Vec<i64> = (0..declared.dims.len()).map(|axis| if axis == 0 { -1 } else { 1 }).collect();
        let shape_name = format!("fewstep/{name}_shape");
        graph.initializer.push(onnx::tensor(&shape_name, onnx::INT64, &[shape.len()], &shape));
        append("Reshape", &[&shape_name], &[]);
    }
    nodes
}

fn rename(graph: &mut GraphProto, names: &HashMap<String, String>) {
    for node in &mut graph.node {
        for name in node.input.iter_mut().chain(&mut node.output) {
            if let Some(new) = names.get(name) {
                name.clone_from(new);
            }
        }
        for body in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()) {
            rename(body, names);
        }
    }
}
