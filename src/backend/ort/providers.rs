//! The execution providers and their options. `tools/check_ort_options.py` checks these options
//! against ONNX Runtime's oldest and newest supported builds.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use ort::ep::{ArbitrarilyConfigurableExecutionProvider, CUDA, ExecutionProvider, TensorRT, WebGPU};
use ort::session::builder::SessionBuilder;
use tract_onnx::pb::{GraphProto, TensorProto};

use super::library::Runtime;
use crate::backend::options::{Backend, Precision};
use crate::bundle::{Signature, TensorSpec};
use crate::error::{Field, message};

type Options = Vec<(&'static str, String)>;

const ON: &str = "1";

/// What a network needs of its provider. Sessions that only copy or probe go without.
pub struct ProviderSettings<'a> {
    pub precision: Precision,
    pub signature: &'a Signature,
    pub batch_size: usize,
    /// Whether it runs many times for an image. Only then is a CUDA graph worth the memory that it holds on to.
    pub is_repeated: bool,
    /// Where TensorRT keeps its engine and its timings.
    pub engine_folder: Option<&'a Path>,
}

fn cuda_options(runtime: &Runtime, settings: &ProviderSettings) -> Options {
    let mut options = vec![
        ("enable_cuda_graph", u8::from(settings.is_repeated).to_string()),
        // The exhaustive search costs seconds at each start, and its workspace a board's memory.
        ("cudnn_conv_algo_search", "HEURISTIC".into()),
        ("arena_extend_strategy", "kSameAsRequested".into()),
    ];
    // TF32 has only the 10 mantissa bits of fp16. Before 1.18 it cannot be turned off.
    if settings.precision != Precision::Half && runtime.minor_version >= 18 {
        options.push(("use_tf32", "0".into()));
    }
    options
}

fn tensorrt_options(settings: &ProviderSettings) -> Options {
    let describe = |input: &TensorSpec| {
        let sizes: Vec<String> = input.batch_shape(settings.batch_size).iter().map(usize::to_string).collect();
        format!("{}:{}", input.name, sizes.join("x"))
    };
    let profile = settings.signature.inputs.iter().map(describe).collect::<Vec<_>>().join(",");
    let mut options = vec![
        ("trt_cuda_graph_enable", u8::from(settings.is_repeated).to_string()),
        ("trt_profile_min_shapes", profile.clone()),
        ("trt_profile_opt_shapes", profile.clone()),
        ("trt_profile_max_shapes", profile),
    ];
    // `trt_fp16_enable` would let any layer run in fp16, the timestep's sines too. Without it, the network is
    // strongly typed, and keeps the types of the graph.
    if let Some(folder) = settings.engine_folder.map(|folder| folder.to_string_lossy().into_owned()) {
        options.extend([
            ("trt_engine_cache_enable", ON.into()),
            ("trt_engine_cache_path", folder.clone()),
            ("trt_timing_cache_enable", ON.into()),
            ("trt_timing_cache_path", folder),
        ]);
    }
    options
}

/// Whether the TensorRT that has been loaded keeps a graph's types. Before version 10 it has only the mode in which
/// it chooses them itself. ONNX Runtime does not tell which version it has, but the process's mappings do.
pub fn tensorrt_has_strong_types() -> bool {
    !std::fs::read_to_string("/proc/self/maps").is_ok_and(|mapped| mapped.contains("libnvinfer.so.8"))
}

/// The Python package that has the back end's provider.
fn package(backend: Backend) -> &'static str {
    match backend {
        Backend::Cpu | Backend::Ort => "onnxruntime",
        Backend::Cuda | Backend::Tensorrt => "onnxruntime-gpu",
        Backend::Webgpu => "onnxruntime-webgpu",
    }
}

/// What the provider needs of the machine.
fn requirements(backend: Backend) -> &'static str {
    match backend {
        Backend::Cpu | Backend::Ort => "a supported CPU",
        Backend::Cuda => "an NVIDIA GPU, its driver, CUDA and cuDNN",
        Backend::Tensorrt => "an NVIDIA GPU, its driver, CUDA, cuDNN and TensorRT",
        Backend::Webgpu => "a GPU, its Vulkan driver and libvulkan",
    }
}

/// Refuses a graph that the provider would get wrong.
pub fn check_graph(backend: Backend, graph: &GraphProto) -> Result<()> {
    if backend != Backend::Webgpu {
        return Ok(());
    }
    for TensorProto { name, dims, .. } in &graph.initializer {
        // Seen in ONNX Runtime 1.27, on convolutions from 6 and from 18 channels to 8.
        if let [outputs, inputs, kernel_height, _] = dims[..]
            && kernel_height > 1
            && outputs % 4 == 0
            && inputs % 12 == 6
        {
            bail!(message!(
                Field::Backend,
                " webgpu miscomputes convolutions from {inputs} channels, such as `{name}`; use another back end"
            ));
        }
    }
    Ok(())
}

/// Says what a provider that is there, but did not start, needs.
pub fn cannot_start(runtime: &Runtime, backend: Backend, error: ort::Error) -> anyhow::Error {
    let needs = requirements(backend);
    let path = runtime.path.display();
    anyhow!("it needs {needs}, in the versions that {path} was built for ({})", error.to_string().trim())
}

/// Adds the back end's provider, or says what it lacks.
pub fn register(
    runtime: &Runtime,
    builder: &mut SessionBuilder,
    backend: Backend,
    settings: Option<&ProviderSettings>,
) -> Result<()> {
    match backend {
        Backend::Cpu | Backend::Ort => Ok(()),
        Backend::Cuda => {
            add::<CUDA>(runtime, builder, backend, settings.map(|settings| cuda_options(runtime, settings)))
        }
        Backend::Tensorrt => {
            add::<TensorRT>(runtime, builder, backend, settings.map(tensorrt_options))?;
            // What TensorRT cannot take then stays on the GPU.
            add::<CUDA>(runtime, builder, backend, None)
        }
        Backend::Webgpu => add::<WebGPU>(runtime, builder, backend, None),
    }
}

fn add<Provider>(
    runtime: &Runtime,
    builder: &mut SessionBuilder,
    backend: Backend,
    options: Option<Options>,
) -> Result<()>
where
    Provider: ExecutionProvider + ArbitrarilyConfigurableExecutionProvider + Default,
{
    let name = Provider::NAME;
    let path = runtime.path.display();
    let package = package(backend);
    ensure!(
        Provider::is_available()?,
        "the ONNX Runtime at {path} has no {name}; install {package} in its place, or set ORT_DYLIB_PATH to that package's library"
    );
    let mut provider = Provider::default();
    for (key, value) in options.unwrap_or_default() {
        provider = provider.with_arbitrary_config(key, value);
    }
    provider.register(builder).map_err(|error| cannot_start(runtime, backend, error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::onnx::{self, FLOAT};

    #[test]
    fn webgpu_alone_refuses_the_convolutions_that_it_gets_wrong() {
        let graph = |inputs| GraphProto {
            initializer: vec![onnx::tensor::<f32>("w", FLOAT, &[8, inputs, 3, 3], &[])],
            ..Default::default()
        };
        assert!(check_graph(Backend::Webgpu, &graph(18)).is_err());
        assert!(check_graph(Backend::Webgpu, &graph(96)).is_ok() && check_graph(Backend::Cuda, &graph(18)).is_ok());
    }
}
