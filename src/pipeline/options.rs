//! How to load a model.

use std::path::PathBuf;

use super::schedule_options::ScheduleOptions;
use crate::backend::DeviceOptions;
use crate::checkpoint::adapter::Adapter;
use crate::progress::Progress;

/// How to load a model. Start from `LoadOptions::default()`, since fields may be added.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// The width for a request that names none, if not the model's own.
    pub width: Option<usize>,
    /// The height for a request that names none, if not the model's own.
    pub height: Option<usize>,
    /// An adapter for all requests, at a strength of 1. It comes before `adapters`.
    pub lora: Option<PathBuf>,
    /// Adapters for all requests, each at its own strength.
    pub adapters: Vec<Adapter>,
    /// The folder that a prompt's `<lora:name:strength>` looks in. Without it, such a prompt is refused.
    pub lora_dir: Option<PathBuf>,
    /// Textual inversions. A prompt calls each by its file's stem.
    pub embeddings: Vec<PathBuf>,
    /// An autoencoder to use in place of its own: a single file, a diffusers folder or a hub id.
    pub vae: Option<PathBuf>,
    /// A ControlNet, likewise. Each request then has a `control_image`.
    pub control_net: Option<PathBuf>,
    /// Where and how it runs.
    pub device: DeviceOptions,
    /// Changes to its schedule.
    pub schedule: ScheduleOptions,
    /// Who hears how the work goes.
    pub progress: Progress,
}
