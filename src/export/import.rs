//! Turns an ONNX file that someone else exported into a bundle's graph.

use std::collections::HashMap;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use prost::Message;
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::{GraphProto, ModelProto, TensorProto};

use crate::bundle::onnx::{self, Attribute};
use crate::bundle::{NetworkWriter, PREDICTION, SAMPLE, TIMESTEP, Written, files};
use crate::{Progress, Stage};

/// Smaller tensors may be scales or bounds that shape inference must read, and stay in the graph.
const SMALLEST_WEIGHT: usize = 16;

/// The graph with a bundle's inputs, output and weights, and the shape of its images.
pub fn import(path: &Path, mut writer: NetworkWriter, progress: &Progress) -> Result<(Written, [usize; 3])> {
    let model = ModelProto::decode(&*files::map(path)?).ok().filter(|model| model.graph.is_some());
    let mut model = model.with_context(|| {
        format!("{} is cut short or is not an ONNX model; fetch or export it again", path.display())
    })?;
    let graph = model.graph.get_or_insert_default();
    let mut converted = || {
        let shape = adapt_interface(graph, progress)?;
        move_weights(graph, files::parent(path), &mut writer, progress).map(|()| shape)
    };
    let shape = converted().with_context(|| format!("cannot use {}", path.display()))?;
    Ok((writer.finish(&model)?, shape))
}

/// Reads the inputs' order, types and ranks from the graph, and converts a bundle's to them.
fn adapt_interface(graph: &mut GraphProto, progress: &Progress) -> Result<[usize; 3]> {
    let mut inputs = std::mem::take(&mut graph.input);
    inputs.retain(|input| !graph.initializer.iter().any(|tensor| tensor.name == input.name));
    inputs.sort_by_key(|input| onnx::declared(input).is_none_or(|(_, dims)| dims.len() != 4));
    let ([sample, time], [output, ..]) = (&inputs[..], &graph.output[..]) else {
        let names: Vec<_> = inputs.iter().map(|input| &input.name).collect();
        bail!("its inputs are {names:?}, but a denoiser takes an image and a timestep, and returns an image")
    };
    let Some((onnx::FLOAT, dims @ [batch, channels, height, width])) = onnx::declared(sample) else {
        bail!("its input `{}` is not f32 of shape [batch, channels, height, width]", sample.name)
    };
    ensure!(
        onnx::fixed_size(batch).is_none_or(|size| size == 1),
        "its batch size is fixed above 1; export it with a free batch size"
    );
    let [Some(channels), Some(height), Some(width)] = [channels, height, width].map(onnx::fixed_size) else {
        bail!("its input `{}` has a free channel count, height or width; export it with those fixed", sample.name)
    };
    let (time_type, time_dims) =
        onnx::declared(time).with_context(|| format!("its input `{}` has no declared shape", time.name))?;

    let given = "fewstep/timestep";
    let whole = [DataType::Int64 as i32, DataType::Int32 as i32].contains(&time_type);
    if whole {
        progress.note("this graph takes whole timesteps, so fractional ones are rounded; export it with a float timestep for the best images");
    }
    let time_shape: Vec<i64> = (0..time_dims.len()).map(|axis| if axis == 0 { -1 } else { 1 }).collect();
    let adapter = [
        onnx::node(if whole { "Round" } else { "Identity" }, &[TIMESTEP], "fewstep/rounded", &[]),
        onnx::node("Cast", &["fewstep/rounded"], "fewstep/cast", &[("to", Attribute::Int(time_type.into()))]),
        onnx::node("Reshape", &["fewstep/cast", "fewstep/shape"], given, &[]),
    ];
    let mut names =
        HashMap::from([SAMPLE, TIMESTEP, PREDICTION].map(|name| (name.to_owned(), format!("fewstep/inner_{name}"))));
    names.extend(
        [(&sample.name, SAMPLE), (&time.name, given), (&output.name, PREDICTION)]
            .map(|(old, new)| (old.clone(), new.into())),
    );
    rename(graph, &names);
    graph.node.splice(0..0, adapter);
    graph.initializer.push(onnx::tensor("fewstep/shape", onnx::INT64, &[time_shape.len()], &time_shape));

    // A scalar timestep serves one image at a time.
    let mut dims = dims.to_vec();
    dims[0] = if time_dims.is_empty() { onnx::fixed(1) } else { batch.clone() };
    graph.input = vec![
        onnx::value_info(SAMPLE, onnx::FLOAT, dims.clone()),
        onnx::value_info(TIMESTEP, onnx::FLOAT, [dims[0].clone()]),
    ];
    graph.output = vec![onnx::value_info(PREDICTION, onnx::FLOAT, dims)];
    graph.value_info.clear();
    Ok([channels, height, width])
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
fn move_weights(graph: &mut GraphProto, folder: &Path, writer: &mut NetworkWriter, progress: &Progress) -> Result<()> {
    graph.node.retain_mut(|node| {
        let value =
            node.attribute.first_mut().filter(|_| node.op_type == "Constant").and_then(|attribute| attribute.t.take());
        let Some((tensor, name)) = value.zip(node.output.first()) else { return true };
        graph.initializer.push(TensorProto { name: name.clone(), ..tensor });
        false
    });
    let (mut mappings, total) = (HashMap::new(), graph.initializer.len());
    for (done, tensor) in graph.initializer.iter_mut().enumerate() {
        let (shape, len) = onnx::shape(tensor)?;
        if onnx::is_external(tensor) {
            tensor.raw_data = external_bytes(tensor, folder, &mut mappings)?.into();
            (tensor.data_location, tensor.external_data) = (None, Vec::new());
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
        progress.advance(Stage::Export, done + 1, total);
    }
    Ok(())
}

fn external_bytes<'a>(
    tensor: &TensorProto,
    folder: &Path,
    mappings: &'a mut HashMap<String, Mmap>,
) -> Result<&'a [u8]> {
    let (name, location) = (&tensor.name, onnx::external_field(tensor, "location").unwrap_or_default());
    // Links are followed, since the hub's cache is made of them.
    let is_inside =
        Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(is_inside, "tensor `{name}` is stored at {location}, outside the model's folder");
    if !mappings.contains_key(location) {
        mappings.insert(location.into(), files::map(&folder.join(location))?);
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
