//! Finds and loads ONNX Runtime when a back end first needs it.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use ort::environment::Environment;

const VARIABLE: &str = "ORT_DYLIB_PATH";

pub struct Runtime {
    pub environment: Environment,
    /// 17 for version 1.17.
    pub minor_version: u32,
    pub path: PathBuf,
}

/// The process's one ONNX Runtime.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();
    RUNTIME
        .get_or_init(|| load().map_err(|error| format!("{error:#}")))
        .as_ref()
        .map_err(|message| anyhow!("{message}"))
}

fn load() -> Result<Runtime> {
    const REMEDY: &str =
        "install ONNX Runtime 1.17 or later (`pip install onnxruntime`, or onnxruntime-gpu for an NVIDIA GPU)";
    let (builder, path) = match std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        Some(path) => {
            let failure = |error| {
                anyhow!(
                    "{VARIABLE} is {}, which cannot be used ({}); {REMEDY}, and name its library",
                    path.display(),
                    describe(error)
                )
            };
            (ort::init_from(&path).map_err(failure)?, path)
        }
        None => candidates().find_map(|path| Some((ort::init_from(&path).ok()?, path))).with_context(|| {
            format!("no usable libonnxruntime was found; {REMEDY}, or set {VARIABLE} to its library")
        })?,
    };
    let logger =
        std::sync::Arc::new(|level, _: &str, _: &str, _: &str, message: &str| super::log::record(level, message));
    let environment = builder.with_telemetry(false).with_logger(logger).build()?;
    environment.set_log_level(ort::logging::LogLevel::Error);
    let minor_version = ort::util::probe(&path).context("ONNX Runtime does not tell its version")?;
    Ok(Runtime { environment, minor_version, path })
}

fn describe(error: ort::LoadDynamicError) -> String {
    match error {
        // The loader's own words, which name a missing dependency, are only in the source.
        ort::LoadDynamicError::Dlopen { error, .. } => anyhow::Error::from(error).root_cause().to_string(),
        other => other.to_string(),
    }
}

/// The names that the system's loader knows, then Python's folders, where JetPack's wheel goes.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let name = format!("{}onnxruntime{}", std::env::consts::DLL_PREFIX, std::env::consts::DLL_SUFFIX);
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let prefixes = environments
        .chain(dirs::home_dir().map(|home| home.join(".local")))
        .chain(["/usr/local", "/usr"].map(PathBuf::from));
    let wheels = prefixes.filter(|prefix| prefix.is_absolute()).flat_map(|prefix| {
        let pattern = format!(
            "{}/lib/python3*/*-packages/onnxruntime/capi/libonnxruntime.*",
            glob::Pattern::escape(&prefix.to_string_lossy())
        );
        glob::glob(&pattern).into_iter().flatten().flatten()
    });
    [format!("{name}.1"), name].map(PathBuf::from).into_iter().chain(wheels)
}
