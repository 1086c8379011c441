//! Chooses a component's precision and batch size, and makes its session.

use std::path::Path;

use anyhow::{Context, Result};
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use tract_onnx::pb::GraphProto;
use tract_onnx::pb::tensor_shape_proto::{Dimension, dimension};

use super::binding::Binding;
use super::engines::{self, EngineFolder};
use super::library::Runtime;
use super::providers::{self, ProviderSettings};
use super::{attention, builder, half, initializers, log};
use crate::backend::options::{Backend, DeviceOptions, Precision};
use crate::bundle::{Component, Signature, TensorSpec, names, onnx};
use crate::checkpoint::adapter::{AdaptedTensors, WeightChanges};
use crate::error::{Field, message, require};
use crate::progress::Progress;

/// A GPU is kept busy by about this many pixels at once.
const BATCH_PIXELS: usize = 1 << 16;
const LARGEST_BATCH: usize = 16;

pub struct Loader<'a> {
    pub runtime: &'static Runtime,
    /// Half or f32.
    pub precision: Precision,
    pub weights: AdaptedTensors,
    component: &'a Component,
    signature: &'a Signature,
    options: &'a DeviceOptions,
    inputs: Vec<DeclaredInput<'a>>,
    batch_size: usize,
}

/// One of the signature's inputs, with the axes that the graph declares for it. The first is the batch.
struct DeclaredInput<'a> {
    spec: &'a TensorSpec,
    dims: Vec<Dimension>,
}

impl<'a> Loader<'a> {
    pub fn new(
        component: &'a Component,
        changes: &WeightChanges,
        signature: &'a Signature,
        count: usize,
        options: &'a DeviceOptions,
    ) -> Result<Self> {
        let backend = options.backend;
        let runtime = builder::working_runtime(backend)
            .with_context(|| message!(Field::Backend, " {backend} does not work here"))?;
        let precision = choose_precision(component, options)?;

        let graph = component.graph()?.graph.unwrap_or_default();
        providers::check_graph(backend, &graph)?;
        // ONNX Runtime may open the weights itself, wherever the graph says that they are, so they are checked here.
        let weights = AdaptedTensors { base: component.weights()?, changes: changes.clone() };
        let inputs = declared_inputs(&graph, signature).with_context(|| component.damaged_graph())?;

        let has_fixed_batch = inputs.iter().any(|input| input.dims.first().and_then(onnx::fixed_size).is_some());
        let batch_size = if backend == Backend::Ort || has_fixed_batch { 1 } else { gpu_batch_size(signature, count) };
        Ok(Self { runtime, precision, weights, component, signature, options, inputs, batch_size })
    }

    /// The name of the folder for its TensorRT engine.
    pub fn engine_name(&self) -> Result<String> {
        let Self { signature, batch_size, precision, runtime, .. } = self;
        let changes = self.weights.changes.key();
        engines::folder_name(
            self.component,
            &format!("{signature:?} {batch_size} {precision} {runtime} {}{changes}", ort::info()),
        )
    }

    /// Starts it on a back end other than TensorRT.
    pub fn start(&self) -> Result<Binding> {
        log::with_logged_reasons(|| self.bind(None))
    }

    /// Starts it on TensorRT, and builds the engine first if its folder is empty.
    pub fn start_with_engine(&self, engine: EngineFolder, progress: &Progress) -> Result<Binding> {
        let folder = engine.path.clone();
        let start = || {
            let mut binding = self.bind(Some(&folder))?;
            // TensorRT may leave building or loading its engine to the first run.
            binding.warm_up()?;
            Ok(binding)
        };
        log::with_logged_reasons(|| {
            if !engine.needs_building() {
                return start();
            }
            progress.note(
                "building a TensorRT engine for this model, size and batch; that happens once, and can take several minutes",
            );
            drop(start()?);
            engine.finish(start)
        })
    }

    fn bind(&self, engine_folder: Option<&Path>) -> Result<Binding> {
        let backend = self.options.backend;
        let path = self.component.graph_path();
        let session = self
            .commit(self.builder(engine_folder)?)
            .with_context(|| message!(Field::Backend, " {backend} cannot run ", path.display()))?;
        self.weights.base.release();
        self.component.check_unchanged()?;
        if backend.is_nvidia() {
            let cuda_session =
                |model: &[u8]| Ok(builder::for_copying(self.runtime, Backend::Cuda)?.commit_from_memory(model)?);
            Binding::on_cuda(session, self.signature, self.batch_size, cuda_session)
        } else {
            Binding::on_host(session, self.signature, self.batch_size)
        }
    }

    /// The session's options, with each free axis fixed so that ONNX Runtime can fold what depends on shapes.
    fn builder(&self, engine_folder: Option<&Path>) -> Result<SessionBuilder> {
        let Self { runtime, precision, signature, batch_size, options, .. } = *self;
        let is_repeated = self.component.name == names::DENOISER;
        let settings = ProviderSettings { precision, signature, batch_size, is_repeated, engine_folder };
        let mut builder = builder::for_network(runtime, options.backend, options.thread_count(), &settings)?;
        for input in &self.inputs {
            for (dim, size) in input.dims.iter().zip(input.spec.batch_shape(batch_size)) {
                if let Some(dimension::Value::DimParam(name)) = &dim.value {
                    builder = builder.with_dimension_override(name, size as i64).map_err(ort::Error::<()>::from)?;
                }
            }
        }
        Ok(builder)
    }

    /// Gives ONNX Runtime the graph and its weights.
    fn commit(&self, mut builder: SessionBuilder) -> Result<Session> {
        let component = self.component;
        if self.precision == Precision::Half {
            let mut model = component.graph()?;
            // TensorRT has no such operator, and fuses attention itself.
            if self.options.backend != Backend::Tensorrt {
                attention::fuse(&mut model);
            }
            half::convert(&mut model, &component.info.ports);
            initializers::commit_converted(builder, model, &self.weights)
        } else if component.is_self_contained() && self.weights.changes.is_empty() {
            Ok(builder.commit_from_file(component.graph_path())?)
        } else {
            initializers::commit_as_stored(builder, component, &self.weights)
        }
    }
}

fn choose_precision(component: &Component, options: &DeviceOptions) -> Result<Precision> {
    let keeps_types = options.backend != Backend::Tensorrt || providers::tensorrt_has_strong_types();
    require!(
        keeps_types || options.precision != Precision::Half,
        Field::Precision,
        " half needs TensorRT 10, since older ones would put norms and attention in fp16 too; use ",
        Field::Backend,
        " cuda, or ",
        Field::Precision,
        " f32"
    );
    let wants_half = match options.precision {
        Precision::Half => true,
        Precision::Auto => options.backend.is_nvidia() && keeps_types,
        Precision::F32 | Precision::Int8 => false,
    };
    // The text encoder runs only once, and the autoencoders' activations overflow fp16.
    Ok(if wants_half && component.name == names::DENOISER { Precision::Half } else { Precision::F32 })
}

/// `None` if the graph does not declare one of the signature's inputs.
fn declared_inputs<'a>(graph: &GraphProto, signature: &'a Signature) -> Option<Vec<DeclaredInput<'a>>> {
    let find = |spec: &'a TensorSpec| {
        let info = graph.input.iter().find(|info| info.name == spec.name)?;
        Some(DeclaredInput { spec, dims: onnx::declared(info)?.dims.to_vec() })
    };
    signature.inputs.iter().map(find).collect()
}

fn gpu_batch_size(signature: &Signature, count: usize) -> usize {
    // The first axis of an image holds its channels.
    let pixels_of = |spec: &TensorSpec| spec.shape.iter().skip(1).product::<usize>();
    let pixels = signature.batched_inputs().map(pixels_of).max().unwrap_or(1);
    // Powers of two keep the number of TensorRT engines small.
    count.next_power_of_two().min(BATCH_PIXELS / pixels).clamp(1, LARGEST_BATCH)
}
