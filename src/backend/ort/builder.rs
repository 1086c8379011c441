//! A session's options for each back end, and a test of whether that back end works.

use anyhow::Result;
use ort::logging::LogLevel;
use ort::session::Session;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};

use super::binding::copying_model;
use super::library::{self, Runtime};
use super::log;
use super::providers::{self, ProviderSettings};
use crate::backend::options::Backend;
use crate::bundle::{ElementType, TensorSpec};

/// A builder for a network's session.
pub fn for_network(
    runtime: &Runtime,
    backend: Backend,
    threads: usize,
    settings: &ProviderSettings,
) -> Result<SessionBuilder> {
    let mut builder = without_provider(runtime, backend, threads)?;
    providers::register(runtime, &mut builder, backend, Some(settings))?;
    Ok(builder)
}

/// A builder for a session that only copies, and so takes its provider's defaults.
pub fn for_copying(runtime: &Runtime, backend: Backend) -> Result<SessionBuilder> {
    let mut builder = without_provider(runtime, backend, 1)?;
    providers::register(runtime, &mut builder, backend, None)?;
    Ok(builder)
}

fn without_provider(runtime: &Runtime, backend: Backend, threads: usize) -> ort::Result<SessionBuilder> {
    let builder = Session::builder(&runtime.environment)?
        .with_optimization_level(GraphOptimizationLevel::All)?
        .with_log_level(LogLevel::Error)?
        .with_intra_threads(threads)?;
    Ok(if backend == Backend::Ort { builder } else { builder.with_disable_cpu_fallback()? })
}

/// Starts the back end on a trivial model. Says which library it uses, or why it does not work.
pub fn probe(backend: Backend) -> Result<String> {
    let runtime = working_runtime(backend)?;
    Ok(format!("{runtime} at {}", runtime.path.display()))
}

/// The library, once it has started a trivial model on this back end.
pub fn working_runtime(backend: Backend) -> Result<&'static Runtime> {
    log::with_logged_reasons(|| {
        let runtime = library::runtime()?;
        let mut builder = for_copying(runtime, backend)?;
        // Registering TensorRT has loaded its libraries; giving it a model would build an engine.
        if backend == Backend::Tensorrt {
            builder = for_copying(runtime, Backend::Cuda)?;
        }
        let scalar =
            TensorSpec { name: "value".into(), element_type: ElementType::F32, shape: Vec::new(), is_batched: true };
        let started = builder.commit_from_memory(&copying_model(&[scalar], 1));
        started.map_err(|error| providers::cannot_start(runtime, backend, error))?;
        Ok(runtime)
    })
}
