//! Turns an ONNX file that someone else exported into a bundle's graph.

use std::collections::HashMap;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use prost::Message;
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::tensor_shape_proto::Dimension;
use tract_onnx::pb::{GraphProto, ModelProto, TensorProto};

use crate::bundle::onnx::{self, Attribute};
use crate::bundle::{Assumption, LATENT, Manifest, NetworkWriter, PREDICTION, SAMPLE, TIMESTEP, Written, files};
use crate::{Progress, Stage};

/// Smaller tensors may be scales or bounds that shape inference must read, and stay in the graph.
const SMALLEST_WEIGHT: usize = 16;

/// How a bundle declares a value: its name, and its dimensions after the batch.
pub type Declared<'a> = (&'a str, Vec<Dimension>);

pub fn read(path: &Path) -> Result<ModelProto> {
    let mut model =
        ModelProto::decode(&*files::map(path)?).ok().filter(|model| model.graph.is_some()).with_context(|| {
            format!("{} is cut short or is not an ONNX model; fetch or export it again", path.display())
        })?;
    let graph = model.graph.get_or_insert_default();
    graph.input.retain(|input| !graph.initializer.iter().any(|tensor| tensor.name == input.name));
    // The image, the timestep, and then the prompt.
    graph.input.sort_by_key(|input| onnx::declared(input).map(|(_, dims)| (dims.len() != 4, dims.len() == 3)));
    Ok(model)
}

/// Writes a bare ONNX file as a bundle's denoiser. It says nothing of its schedule.
pub fn denoiser(path: &Path, writer: NetworkWriter, progress: &Progress) -> Result<Manifest> {
    let model = read(path)?;
    let shape = fixed_shape(&model).with_context(|| format!("cannot use {}", path.display()))?;
    let dims = shape.map(onnx::fixed).to_vec();
    let inputs = [(SAMPLE, dims.clone()), (TIMESTEP, Vec::new())];
    let assumed = [Assumption::Betas, Assumption::Prediction].into_iter().chain(rounding(&model)).collect();
    let written = write((model, path), &inputs, (PREDICTION, dims), writer, progress)?;
    Ok(Manifest { assumed, ..Manifest::new("", shape, None, written, Default::default()) })
}

/// What is assumed of a denoiser that was [`read`], if its timestep is an integer.
pub fn rounding(model: &ModelProto) -> Option<Assumption> {
    let (data_type, _) = onnx::declared(model.graph.as_ref()?.input.get(1)?)?;
    is_integer(data_type).then_some(Assumption::WholeTimesteps)
}

fn is_integer(data_type: i32) -> bool {
    [DataType::Int64 as i32, DataType::Int32 as i32].contains(&data_type)
}

fn fixed_shape(model: &ModelProto) -> Result<[usize; 3]> {
    let inputs = model.graph.as_ref().map_or(&[][..], |graph| &graph.input);
    let [sample, _] = inputs else {
        let names: Vec<_> = inputs.iter().map(|input| &input.name).collect();
        bail!(
            "its inputs are {names:?}, but a denoiser takes an image and a timestep, and returns an image; for Stable Diffusion, pass the whole folder"
        )
    };
    let Some((onnx::FLOAT, [_, channels, height, width])) = onnx::declared(sample) else {
        bail!("its input `{}` is not f32 of shape [batch, channels, height, width]", sample.name)
    };
    let [Some(channels), Some(height), Some(width)] = [channels, height, width].map(onnx::fixed_size) else {
        bail!("its input `{}` has a free channel count, height or width; export it with those fixed", sample.name)
    };
    Ok([channels, height, width])
}

/// Writes a model that was [`read`] from a path, with a bundle's inputs, output and weights.
pub fn write(
    (mut model, path): (ModelProto, &Path),
    inputs: &[Declared],
    output: Declared,
    mut writer: NetworkWriter,
    progress: &Progress,
) -> Result<Written> {
    let graph = model.graph.get_or_insert_default();
    let converted =
        adapt_interface(graph, inputs, output).and_then(|()| move_weights(graph, path, &mut writer, progress));
    converted.with_context(|| format!("cannot use {}", path.display()))?;
    writer.finish(&model)
}

/// Reads the inputs' types and ranks from the graph, and converts a bundle's to them.
fn adapt_interface(graph: &mut GraphProto, inputs: &[Declared], output: Declared) -> Result<()> {
    let own = std::mem::take(&mut graph.input);
    let own_names: Vec<_> = own.iter().map(|input| &input.name).collect();
    ensure!(
        own.len() == inputs.len() && !graph.output.is_empty(),
        "its inputs are {own_names:?}, but it must have {} and an output",
        inputs.len()
    );
    let ours = inputs.iter().chain([&output]).map(|(name, _)| (name.to_string(), format!("fewstep/inner_{name}")));
    let mut names: HashMap<String, String> = ours.collect();
    names.insert(graph.output[0].name.clone(), output.0.into());
    let (mut adapter, mut batch) = (Vec::new(), onnx::free("batch"));
    for (input, (name, dims)) in own.iter().zip(inputs) {
        let (data_type, own_dims) =
            onnx::declared(input).with_context(|| format!("its input `{}` has no declared shape", input.name))?;
        let is_whole = is_integer(data_type);
        ensure!(
            is_whole || data_type == onnx::FLOAT || dims.is_empty(),
            "its input `{}` is not f32; export it in f32, and use --precision half",
            input.name
        );
        // A scalar timestep serves one image at a time.
        if let Some(size) = own_dims.first().map_or(Some(1), onnx::fixed_size) {
            ensure!(size == 1, "its batch size is fixed above 1; export it with a free batch size");
            batch = onnx::fixed(1);
        }
        let mut value = name.to_string();
        let mut then = |op: &str, second: Option<&str>, attributes: &[(&str, Attribute)]| {
            let next = format!("fewstep/{name}_{op}");
            adapter.push(onnx::node(
                op,
                &[value.as_str()].into_iter().chain(second).collect::<Vec<_>>(),
                &next,
                attributes,
            ));
            value = next;
        };
        if is_whole {
            then("Round", None, &[]);
        }
        if data_type != onnx::FLOAT {
            then("Cast", None, &[("to", Attribute::Int(data_type.into()))]);
        }
        if dims.is_empty() {
            let shape: Vec<i64> = (0..own_dims.len()).map(|axis| if axis == 0 { -1 } else { 1 }).collect();
            graph.initializer.push(onnx::tensor("fewstep/shape", onnx::INT64, &[shape.len()], &shape));
            then("Reshape", Some("fewstep/shape"), &[]);
        }
        names.insert(input.name.clone(), value);
    }
    rename(graph, &names);
    graph.node.splice(0..0, adapter);
    // An encoder that draws its own noise would not repeat; without it, it gives its mean.
    for node in graph.node.iter_mut().filter(|node| node.op_type == "RandomNormalLike" && output.0 == LATENT) {
        (node.op_type, node.attribute) = ("Sub".into(), Vec::new());
        node.input.extend_from_within(..);
    }
    let declare =
        |(name, dims): &Declared| onnx::value_info(name, onnx::FLOAT, [&batch].into_iter().chain(dims).cloned());
    (graph.input, graph.output) = (inputs.iter().map(declare).collect(), vec![declare(&output)]);
    graph.value_info.clear();
    Ok(())
}

fn rename(graph: &mut GraphProto, names: &HashMap<String, String>) {
    for node in &mut graph.node {
        for name in node.input.iter_mut().chain(&mut node.output) {
            if let Some(new) = names.get(name) {
                name.clone_from(new);
            }
        }
        node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()).for_each(|inner| rename(inner, names));
    }
}

/// Moves the weights to the bundle's file, and every other tensor into the graph.
fn move_weights(graph: &mut GraphProto, path: &Path, writer: &mut NetworkWriter, progress: &Progress) -> Result<()> {
    graph.node.retain_mut(|node| {
        let value =
            node.attribute.first_mut().filter(|_| node.op_type == "Constant").and_then(|attribute| attribute.t.take());
        let Some((tensor, name)) = value.zip(node.output.first()) else { return true };
        graph.initializer.push(TensorProto { name: name.clone(), ..tensor });
        false
    });
    ensure!(
        !onnx::has_nested_external(graph),
        "a tensor within one of its nodes is stored in another file; export it with those in the graph"
    );
    let (mut mappings, total) = (HashMap::new(), graph.initializer.len());
    for (done, tensor) in graph.initializer.iter_mut().enumerate() {
        let (shape, len) = onnx::shape(tensor)?;
        if onnx::is_external(tensor) {
            tensor.raw_data = external_bytes(tensor, path, &mut mappings)?.into();
            (tensor.data_location, tensor.external_data) = (None, Vec::new());
            mappings.values().for_each(|file| files::release(file, 0..file.len()));
        }
        if tensor.data_type == onnx::FLOAT && len >= SMALLEST_WEIGHT {
            let mut values = std::mem::take(&mut tensor.float_data);
            values.extend(tensor.raw_data.as_chunks().0.iter().copied().map(f32::from_le_bytes));
            ensure!(
                values.len() == len,
                "tensor `{}` has {} values for the shape {shape:?}",
                tensor.name,
                values.len()
            );
            // An attention mask may hold infinities, which a weight may not.
            *tensor = match values.iter().any(|value| value.is_infinite()) {
                true => onnx::tensor(&tensor.name, onnx::FLOAT, &shape, &values),
                false => writer.add(&tensor.name, &shape, &values)?,
            };
        }
        progress.go_on(Stage::Export, done + 1, total)?;
    }
    Ok(())
}

fn external_bytes<'a>(tensor: &TensorProto, graph: &Path, mappings: &'a mut HashMap<String, Mmap>) -> Result<&'a [u8]> {
    let (name, location) = (&tensor.name, onnx::external_field(tensor, "location").unwrap_or_default());
    if !mappings.contains_key(location) {
        let is_plain =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_plain, "tensor `{name}` is stored at {location}, outside the model's folder");
        let file = files::parent(graph).join(location);
        let target = file.canonicalize().with_context(|| format!("cannot open {}", file.display()))?;
        // In the hub's cache, the graph and its data are both links into one folder of blobs.
        let is_inside = target.starts_with(files::parent(graph).canonicalize()?)
            || target.parent() == graph.canonicalize()?.parent();
        ensure!(is_inside, "tensor `{name}` is stored at {location}, which is a link to outside the model's folder");
        mappings.insert(location.into(), files::map(&target)?);
    }
    let bytes = || {
        let rest = mappings[location].get(onnx::external_field(tensor, "offset").unwrap_or("0").parse().ok()?..)?;
        onnx::external_field(tensor, "length").map_or(Some(rest), |length| rest.get(..length.parse().ok()?))
    };
    bytes().with_context(|| format!("tensor `{name}` runs past the end of {location}, which may be cut short"))
}

/// The files beside `path` that may hold its weights, by the names that exporters give them.
pub fn data_files(path: &Path) -> impl Iterator<Item = std::path::PathBuf> {
    ["onnx.data", "onnx_data", "data", "weights"]
        .map(|extension| path.with_extension(extension))
        .into_iter()
        .chain([path.with_file_name("weights.pb")])
        .filter(|path| path.is_file())
}
