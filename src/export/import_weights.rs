//! Takes the weights out of an ONNX file that someone else exported.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::{GraphProto, TensorProto};

use crate::bundle::{ComponentWriter, onnx};
use crate::files::{self, MappedFile};
use crate::progress::{Progress, Stage};
use crate::tensor::{DType, MappedTensor};

/// Smaller tensors may be scales or bounds that shape inference must read, and stay in the graph.
const SMALLEST_WEIGHT: usize = 16;

/// Passes the weights of the graph at `path` to `writer`, and moves every other tensor into the graph.
pub fn move_weights(
    graph: &mut GraphProto,
    path: &Path,
    writer: &mut ComponentWriter,
    progress: &Progress,
) -> Result<()> {
    constants_to_initializers(graph);
    ensure!(
        !onnx::has_nested_external(graph),
        "a tensor within one of its nodes is stored in another file; export it with those in the graph"
    );
    let mut data_files = DataFiles { graph: path, mapped: HashMap::new() };
    let total = graph.initializer.len();
    for (done, tensor) in graph.initializer.iter_mut().enumerate() {
        move_tensor(tensor, &mut data_files, writer)?;
        progress.go_on(Stage::Export, done + 1, total)?;
    }
    Ok(())
}

fn constants_to_initializers(graph: &mut GraphProto) {
    graph.node.retain_mut(|node| {
        let attribute = node.attribute.first_mut().filter(|_| node.op_type == "Constant");
        let Some(name) = node.output.first() else { return true };
        let Some(tensor) = attribute.and_then(|attribute| attribute.t.take()) else { return true };
        graph.initializer.push(TensorProto { name: name.clone(), ..tensor });
        false
    });
}

fn move_tensor(tensor: &mut TensorProto, data_files: &mut DataFiles, writer: &mut ComponentWriter) -> Result<()> {
    let shape = onnx::shape(tensor)?;
    let len: usize = shape.iter().product();
    let is_weight = tensor.data_type == onnx::FLOAT && len >= SMALLEST_WEIGHT;
    if onnx::is_external(tensor) {
        let file = data_files.file_of(tensor)?;
        let bytes = byte_range(tensor, &file)?;
        let mapped = MappedTensor::new(&file, bytes.start, DType::F32, shape.clone());
        let is_sound = |mapped: &MappedTensor| is_weight && bytes.len() >= 4 * len && mapped.summary().is_finite;
        if let Some(mapped) = mapped.filter(is_sound) {
            *tensor = writer.add(&tensor.name, &shape, &mapped)?;
            return Ok(());
        }
        tensor.raw_data = file[bytes].into();
        tensor.data_location = None;
        tensor.external_data.clear();
        file.release();
    }
    if !is_weight {
        return Ok(());
    }
    let mut values = std::mem::take(&mut tensor.float_data);
    values.extend(tensor.raw_data.as_chunks().0.iter().copied().map(f32::from_le_bytes));
    ensure!(values.len() == len, "tensor `{}` has {} values for the shape {shape:?}", tensor.name, values.len());
    // An attention mask may hold infinities, which a weight may not.
    *tensor = if values.iter().any(|value| value.is_infinite()) {
        onnx::tensor(&tensor.name, onnx::FLOAT, &shape, &values)
    } else {
        writer.add_values(&tensor.name, &shape, &values)?
    };
    Ok(())
}

/// The files that a graph's external tensors lie in.
struct DataFiles<'a> {
    graph: &'a Path,
    mapped: HashMap<String, Arc<MappedFile>>,
}

impl DataFiles<'_> {
    /// A stranger's graph must not have us read a file from outside its folder.
    fn file_of(&mut self, tensor: &TensorProto) -> Result<Arc<MappedFile>> {
        let name = &tensor.name;
        let location = onnx::external_field(tensor, "location").unwrap_or_default();
        if let Some(file) = self.mapped.get(location) {
            return Ok(Arc::clone(file));
        }
        let is_plain =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_plain, "tensor `{name}` is stored at {location}, outside the model's folder");
        let folder = files::parent(self.graph);
        let path = folder.join(location);
        let target = path.canonicalize().with_context(|| format!("cannot open {}", path.display()))?;
        // In the hub's cache, the graph and its data are both links into one folder of blobs.
        let is_inside =
            target.starts_with(folder.canonicalize()?) || target.parent() == self.graph.canonicalize()?.parent();
        ensure!(is_inside, "tensor `{name}` is stored at {location}, which is a link to outside the model's folder");
        let file = Arc::new(files::map(&target)?);
        self.mapped.insert(location.into(), Arc::clone(&file));
        Ok(file)
    }
}

fn byte_range(tensor: &TensorProto, file: &MappedFile) -> Result<Range<usize>> {
    let range = || {
        let start: usize = onnx::external_field(tensor, "offset").unwrap_or("0").parse().ok()?;
        let end = match onnx::external_field(tensor, "length") {
            Some(length) => start.checked_add(length.parse().ok()?)?,
            None => file.len(),
        };
        file.get(start..end).map(|_| start..end)
    };
    let location = onnx::external_field(tensor, "location").unwrap_or_default();
    range().with_context(|| format!("tensor `{}` runs past the end of {location}, which may be cut short", tensor.name))
}
