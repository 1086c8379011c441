//! The back ends that run on ONNX Runtime, which is loaded at run time. None falls back to the CPU.

mod binding;
mod engines;
mod half;
mod library;
mod log;
mod providers;

use anyhow::{Context, Result};
use ort::session::Session;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use tract_onnx::pb::tensor_shape_proto::dimension;

use self::binding::Binding;
use self::engines::EngineFolder;
use self::library::Runtime;
use self::providers::Tuning;
use super::{Backend, DeviceOptions, Network, Precision};
use crate::Progress;
use crate::bundle::onnx::{self, Signature};
use crate::bundle::{Component, PACKED, Role, SAMPLE};
use crate::error::require;

/// A GPU is kept busy by about this many pixels at once, and takes at most this many images.
const BATCH_PIXELS: usize = 1 << 16;
const LARGEST_BATCH: usize = 16;

pub struct OrtNetwork {
    binding: Binding,
    batch: usize,
    half: bool,
    device: String,
}

fn builder(runtime: &Runtime, backend: Backend, threads: usize, tuning: Option<&Tuning>) -> Result<SessionBuilder> {
    let configured = || -> ort::Result<SessionBuilder> {
        let builder = Session::builder(&runtime.environment)?.with_optimization_level(GraphOptimizationLevel::All)?;
        let builder = builder.with_log_level(ort::logging::LogLevel::Error)?.with_intra_threads(threads)?;
        Ok(if backend == Backend::Ort { builder } else { builder.with_disable_cpu_fallback()? })
    };
    let mut builder = configured()?;
    providers::register(runtime, &mut builder, backend, tuning)?;
    Ok(builder)
}

fn describe(runtime: &Runtime) -> String {
    format!("ONNX Runtime 1.{}", runtime.minor_version)
}

/// Starts the back end on a trivial model. Says which library it uses, or why it does not work.
pub fn probe(backend: Backend) -> Result<String> {
    log::explained(|| start_trivial(backend))
}

fn start_trivial(backend: Backend) -> Result<String> {
    let runtime = library::runtime()?;
    let mut session = builder(runtime, backend, 1, None)?;
    // Registering TensorRT has loaded its libraries; giving it a model would build an engine.
    if backend == Backend::Tensorrt {
        session = builder(runtime, Backend::Cuda, 1, None)?;
    }
    let started = session.commit_from_memory(&binding::copying_model(&[(SAMPLE.into(), Vec::new())], 1));
    started.map_err(|error| providers::cannot_start(runtime, backend, error))?;
    Ok(format!("{} at {}", describe(runtime), runtime.path.display()))
}

/// Builds a TensorRT engine for this machine's GPU and `count` images at a time, in the bundle.
pub fn pack_tensorrt(
    network: &Component,
    signature: &Signature,
    count: usize,
    precision: Precision,
    progress: &Progress,
) -> Result<()> {
    let options = DeviceOptions { backend: Backend::Tensorrt, precision, ..Default::default() };
    options.check()?;
    let place = |name: &str| EngineFolder::within(&network.folder.join(PACKED), name);
    OrtNetwork::start(network, signature, count, &options, progress, place).map(drop)
}

pub fn load(
    network: &Component,
    signature: &Signature,
    count: usize,
    options: &DeviceOptions,
    progress: &Progress,
) -> Result<Box<dyn Network + Send>> {
    Ok(Box::new(OrtNetwork::start(network, signature, count, options, progress, |name| {
        EngineFolder::find(&network.folder, name)
    })?))
}

impl OrtNetwork {
    fn start(
        network: &Component,
        signature: &Signature,
        count: usize,
        options: &DeviceOptions,
        progress: &Progress,
        engine_folder: impl FnOnce(&str) -> Result<EngineFolder>,
    ) -> Result<Self> {
        let backend = options.backend;
        let runtime = probe(backend)
            .and_then(|_| library::runtime())
            .with_context(|| format!("--backend {backend} does not work here"))?;
        let on_nvidia = matches!(backend, Backend::Cuda | Backend::Tensorrt);
        // The text encoder runs once, and the autoencoders' activations overflow fp16.
        let keeps_types = backend != Backend::Tensorrt || providers::has_strong_types();
        require!(
            keeps_types || options.precision != Precision::Half,
            "--precision half needs TensorRT 10, since older ones would put norms and attention in fp16 too; use --backend cuda, or --precision f32"
        );
        let is_asked =
            options.precision == Precision::Half || options.precision == Precision::Auto && on_nvidia && keeps_types;
        let half = is_asked && network.role == Role::Denoiser;

        let model = network.graph()?;
        let path = network.graph_path();
        let graph = model.graph.as_ref().context("the graph is empty")?;
        providers::check_graph(backend, graph)?;
        // ONNX Runtime opens the weights itself, wherever the graph says that they are, so they are checked here.
        let weights = network.weights()?;
        let first = graph.input.first().and_then(onnx::declared);
        let dims = first.with_context(|| network.damaged(&network.role.graph_file()))?.1.to_vec();
        // Powers of two keep the number of TensorRT engines small.
        let batches = backend != Backend::Ort && dims.first().and_then(onnx::fixed_size).is_none();
        let pixels: usize = signature.inputs[0].1[1..].iter().product();
        let batch =
            if batches { count.next_power_of_two().min(BATCH_PIXELS / pixels).clamp(1, LARGEST_BATCH) } else { 1 };

        let settings = format!("{signature:?} {batch} {half} {} {}", describe(runtime), ort::info());
        let engine =
            (backend == Backend::Tensorrt).then(|| engine_folder(&engines::name(network, &settings)?)).transpose()?;
        let engine_path = engine.as_ref().map(|engine| engine.path.clone());
        let tuning = Tuning { half, signature, batch, engine_folder: engine_path.as_deref() };
        let start = || -> Result<Binding> {
            let mut session = builder(runtime, backend, options.thread_count(), Some(&tuning))?;
            let declared = graph.input.iter().filter_map(onnx::declared).zip(&signature.inputs);
            for (dim, size) in
                declared.flat_map(|((_, dims), (_, shape))| dims.iter().zip([&batch].into_iter().chain(shape)))
            {
                if let Some(dimension::Value::DimParam(name)) = &dim.value {
                    session = session.with_dimension_override(name, *size as i64).map_err(ort::Error::<()>::from)?;
                }
            }
            let session = if half {
                session.commit_from_memory(&half::encode(model.clone(), &weights))
            } else {
                session.commit_from_file(&path)
            };
            let session = session.with_context(|| format!("--backend {backend} cannot run {}", path.display()))?;
            network.check_unchanged()?;
            let cuda_session = |model: &[u8]| Ok(builder(runtime, Backend::Cuda, 1, None)?.commit_from_memory(model)?);
            let mut binding = Binding::new(session, signature, batch, on_nvidia.then_some(cuda_session))?;
            // TensorRT may leave building or loading its engine to the first run.
            if backend == Backend::Tensorrt {
                binding.run(&[], &mut [])?;
            }
            Ok(binding)
        };
        let binding = log::explained(|| match engine.filter(EngineFolder::needs_building) {
            Some(engine) => {
                progress.note("building a TensorRT engine for this model, size and batch; that happens once, and can take several minutes");
                drop(start()?);
                engine.finish(start)
            }
            None => start(),
        })?;
        Ok(Self { binding, batch, half, device: describe(runtime) })
    }
}

impl Network for OrtNetwork {
    fn run(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()> {
        log::explained(|| self.binding.run(inputs, outputs))
    }

    fn batch_size(&self) -> usize {
        self.batch
    }

    fn precision(&self) -> Precision {
        if self.half { Precision::Half } else { Precision::F32 }
    }

    fn device(&self) -> String {
        self.device.clone()
    }
}
