//! Writes the model that a run has reached: the moving average of its weights.

use std::path::Path;

use anyhow::Result;
use tract_onnx::pb::ModelProto;

use super::mode::Mode;
use super::state::{State, Version};
use crate::bundle::names::{DENOISER, head_output};
use crate::bundle::{BundleWriter, Manifest, onnx};
use crate::checkpoint::adapter::{self, TrainedLayer};
use crate::export::{checkpoint_shape, head};
use crate::pipeline::Session;
use crate::sampler::{Sampler, Variance};

const ADAPTER: &str = "adapter.safetensors";

/// Writes the denoiser, and the adapter if there is one. Returns the manifest of the bundle at `output`.
pub fn write_model(writer: &BundleWriter, output: &Path, session: &Session, state: &mut State) -> Result<Manifest> {
    state.version = Version::Averaged;
    let denoiser = session.bundle().denoiser();
    let mut manifest = session.manifest().clone();
    let mut graph = denoiser.graph()?;
    let mut ports = denoiser.info.ports.clone();
    match state.mode {
        Mode::VarianceHead(head) => move_head_into_graph(&mut graph, head, state)?,
        _ => head::remove(&std::mem::take(&mut manifest.variance_heads), &mut graph, &mut ports),
    }
    let mut component = writer.component(DENOISER)?;
    // Asking for the weights again notices a checkpoint that has been overwritten during the run.
    component.add_all(&mut graph, &denoiser.weights()?, |name, _| state.changed_values(name))?;
    state.base.release();
    manifest.set_component(component.finish(graph, ports)?);

    if let Mode::Lora { .. } = state.mode {
        let layers = state.tensors.keys().filter_map(|tensor| {
            let shape = checkpoint_shape(tensor, state.base.shape(tensor));
            Some(TrainedLayer { tensor, shape, factors: state.factors(tensor)? })
        });
        adapter::write(&writer.folder().join(ADAPTER), session.manifest(), layers)?;
    }

    manifest.name = std::path::absolute(output)?.file_name().unwrap_or_default().to_string_lossy().into();
    manifest.sample_shape = session.sample_shape();
    manifest.schedule = session.model().schedule.config().clone();
    manifest.defaults = session.model().defaults(Sampler::Auto);
    // The weights have now been trained on this schedule, whatever the first ones were.
    manifest.assumed.retain(|assumption| !assumption.is_about_schedule());
    Ok(manifest)
}

/// A head that lies in the graph is not among the weights, so those keep their hash and their fitted solvers.
fn move_head_into_graph(model: &mut ModelProto, head: Variance, state: &State) -> Result<()> {
    let prefix = head_output(head);
    let initializers = &mut model.graph.get_or_insert_default().initializer;
    for tensor in initializers.iter_mut().filter(|tensor| tensor.name.starts_with(&prefix)) {
        let name = &tensor.name;
        let values = state.changed_values(name)?.unwrap_or_else(|| state.base.values(name));
        *tensor = onnx::tensor(name, onnx::FLOAT, state.base.shape(name), &values);
    }
    Ok(())
}
