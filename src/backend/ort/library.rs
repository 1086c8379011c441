//! Finds and loads ONNX Runtime when a back end first needs it.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use ort::environment::{Environment, EnvironmentBuilder};
use ort::logging::LogLevel;

use super::log;

const VARIABLE: &str = "ORT_DYLIB_PATH";
const REMEDY: &str =
    "install ONNX Runtime 1.17 or later (`pip install onnxruntime`, or onnxruntime-gpu for an NVIDIA GPU)";

pub struct Runtime {
    pub environment: Environment,
    /// 17 for version 1.17.
    pub minor_version: u32,
    pub path: PathBuf,
}

impl fmt::Display for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ONNX Runtime 1.{}", self.minor_version)
    }
}

/// The process's one ONNX Runtime. A failure to load it is remembered too.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Result<Runtime, String>> = OnceLock::new();
    RUNTIME
        .get_or_init(|| load().map_err(|error| format!("{error:#}")))
        .as_ref()
        .map_err(|message| anyhow!("{message}"))
}

fn load() -> Result<Runtime> {
    if let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        let builder = ort::init_from(&path).map_err(|error| {
            let reason = describe(error);
            anyhow!("{VARIABLE} is {}, which cannot be used ({reason}); {REMEDY}, and name its library", path.display())
        })?;
        return start(builder, path);
    }
    for path in candidates() {
        if let Ok(builder) = ort::init_from(&path) {
            return start(builder, path);
        }
    }
    bail!("no usable libonnxruntime was found; {REMEDY}, or set {VARIABLE} to its library")
}

fn start(builder: EnvironmentBuilder, path: PathBuf) -> Result<Runtime> {
    let logger = Arc::new(|level, _: &str, _: &str, _: &str, message: &str| log::record(level, message));
    let environment = builder.with_telemetry(false).with_logger(logger).build()?;
    environment.set_log_level(LogLevel::Error);
    let minor_version = ort::util::probe(&path).context("ONNX Runtime does not tell its version")?;
    Ok(Runtime { environment, minor_version, path })
}

fn describe(error: ort::LoadDynamicError) -> String {
    match error {
        // The loader's own words, which name a missing dependency, are only in the error's cause.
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
