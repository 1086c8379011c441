//! The execution providers and their options. `tools/check_ort_options.py` checks these options
//! against ONNX Runtime's oldest and newest supported builds.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use ort::ep::{ArbitrarilyConfigurableExecutionProvider, CUDA, ExecutionProvider, TensorRT, WebGPU};
use ort::session::builder::SessionBuilder;

use super::library::Runtime;
use crate::backend::Backend;
use crate::bundle::{SAMPLE, TIMESTEP};

type Options = Vec<(&'static str, String)>;

const ON: &str = "1";

/// What a network needs of its provider. Sessions that only copy or probe go without.
pub struct Tuning<'a> {
    pub half: bool,
    pub shape: [usize; 4],
    /// Where TensorRT keeps its engine and its timings.
    pub engine_folder: Option<&'a Path>,
}

fn cuda_options(runtime: &Runtime, tuning: &Tuning) -> Options {
    let mut options = vec![
        ("enable_cuda_graph", ON.into()),
        // The exhaustive search costs seconds at each start, and its workspace a board's memory.
        ("cudnn_conv_algo_search", "HEURISTIC".into()),
        ("arena_extend_strategy", "kSameAsRequested".into()),
    ];
    // TF32 has half's 10 bits. Before 1.18 it cannot be turned off.
    if !tuning.half && runtime.minor_version >= 18 {
        options.push(("use_tf32", "0".into()));
    }
    options
}

fn tensorrt_options(tuning: &Tuning) -> Options {
    let [batch, channels, height, width] = tuning.shape;
    let profile = format!("{SAMPLE}:{batch}x{channels}x{height}x{width},{TIMESTEP}:{batch}");
    let mut options = vec![
        ("trt_cuda_graph_enable", ON.into()),
        ("trt_profile_min_shapes", profile.clone()),
        ("trt_profile_opt_shapes", profile.clone()),
        ("trt_profile_max_shapes", profile),
    ];
    if tuning.half {
        options.extend([("trt_fp16_enable", ON.into()), ("trt_layer_norm_fp32_fallback", ON.into())]);
    }
    if let Some(folder) = tuning.engine_folder.map(|folder| folder.to_string_lossy().into_owned()) {
        options.extend([
            ("trt_engine_cache_enable", ON.into()),
            ("trt_engine_cache_path", folder.clone()),
            ("trt_timing_cache_enable", ON.into()),
            ("trt_timing_cache_path", folder),
        ]);
    }
    options
}

/// Adds the back end's provider, or says what it lacks.
pub fn register(
    runtime: &Runtime,
    builder: &mut SessionBuilder,
    backend: Backend,
    tuning: Option<&Tuning>,
) -> Result<()> {
    match backend {
        Backend::Cpu | Backend::Ort => Ok(()),
        Backend::Cuda => {
            let options = tuning.map(|tuning| cuda_options(runtime, tuning)).unwrap_or_default();
            add::<CUDA>(runtime, builder, options, "onnxruntime-gpu", "an NVIDIA GPU, its driver, CUDA and cuDNN")
        }
        Backend::Tensorrt => {
            let options = tuning.map(tensorrt_options).unwrap_or_default();
            add::<TensorRT>(
                runtime,
                builder,
                options,
                "onnxruntime-gpu",
                "an NVIDIA GPU, its driver, CUDA, cuDNN and TensorRT",
            )?;
            // What TensorRT cannot take then stays on the GPU.
            register(runtime, builder, Backend::Cuda, None)
        }
        Backend::Webgpu => add::<WebGPU>(
            runtime,
            builder,
            Options::new(),
            "onnxruntime-webgpu",
            "a GPU, its Vulkan driver and libvulkan",
        ),
    }
}

fn add<Provider>(
    runtime: &Runtime,
    builder: &mut SessionBuilder,
    options: Options,
    package: &str,
    needs: &str,
) -> Result<()>
where
    Provider: ExecutionProvider + ArbitrarilyConfigurableExecutionProvider + Default,
{
    let (name, path) = (Provider::NAME, runtime.path.display());
    ensure!(
        Provider::is_available()?,
        "the ONNX Runtime at {path} has no {name}; install {package} in its place, or set ORT_DYLIB_PATH to that package's library"
    );
    let provider = options
        .into_iter()
        .fold(Provider::default(), |provider, (key, value)| provider.with_arbitrary_config(key, value));
    provider.register(builder).map_err(|error| {
        anyhow!(
            "{name} cannot start ({}); it needs {needs}, in the versions that {path} was built for",
            error.to_string().trim()
        )
    })
}
