//! Makes images with diffusion models on small offline machines, and trains them there.
//!
//! ```no_run
//! use fewstep::{LoadOptions, Model, Request};
//!
//! let model = Model::load(fewstep::DEFAULT_MODEL, LoadOptions::default())?;
//! let images = model.generate(&Request { count: 4, seed: 7, ..Request::default() })?;
//! fewstep::save_png(images.view(), "four.png")?;
//! # anyhow::Ok(())
//! ```
//!
//! A [`Model`] never changes. A [`Session`] holds the threads and the compiled networks that run it, and serves one
//! [`Request`] after another. The `fewstep` command uses nothing but what is public here.
//!
//! Nothing is printed; a [`Progress`] hears how the work goes. Errors are [`anyhow::Error`]s, whose
//! `is` method tells an [`InvalidRequest`], an [`Interrupted`] and a [`NotFinite`] from other failures.
//! They name the [`Field`] at fault, and [`describe`] spells that as a front end would.
//!
//! | Feature, each on by default | What it adds |
//! |---|---|
//! | `cli` | The `fewstep` binary |
//! | `download` | Models from the Hugging Face hub; without it there is no network code |
//! | `ort` | The back ends on ONNX Runtime |
//! | `photo` | Reading pictures, palettes, and writing other formats than PNG |
//! | `text` | Models that take a prompt |
//! | `train` | `finetune` |
//! | `tune` | `Tuner` |

#![deny(missing_docs, unsafe_code)]
// What only a left-out feature calls is dropped by the linker. The build with all of them checks for dead code.
#![cfg_attr(
    not(all(feature = "download", feature = "ort", feature = "train", feature = "tune")),
    allow(dead_code, unused_imports)
)]

mod backend;
mod bundle;
mod checkpoint;
mod error;
mod export;
mod family;
pub mod files;
mod kernels;
pub mod picture;
mod pipeline;
mod process;
mod progress;
mod sampler;
mod tensor;
#[cfg(feature = "train")]
mod train;
#[cfg(feature = "tune")]
mod tune;

/// The user's cache.
pub mod cache {
    pub use crate::bundle::cache::{file_key, key, recall_path, remember_path};
    pub use crate::bundle::inventory::bytes;
    pub use crate::pipeline::cache_folders as folders;
    pub use crate::pipeline::cleaning::{CachedModel, Cleaned, Listing, clean, list};
}

pub use backend::{Backend, CpuInfo, DeviceOptions, LayerCost, Precision};
pub use bundle::{
    ComponentInfo, Defaults, Dim, ElementType, InputPort, Latent, Manifest, OnlyPacked, Port, Ports, Preset, Scope,
    Text, TextEncoder,
};
pub use checkpoint::adapter::Adapter;
pub use error::{Field, Interrupted, InvalidRequest, Message, NotFinite, Spelling, describe};
pub use family::{Fact, KnownModel};
pub use kernels::InstructionSet;
pub use picture::save_png;
pub use pipeline::{
    BenchOptions, DEFAULT_MODEL, DEFAULT_PROMPT_MODEL, ExportOptions, LoadOptions, Model, ModelInfo, Preview, Request,
    ResolvedRequest, ScheduleOptions, Session, Timing, Watcher, export, export_diffusers, inspect, sample,
};
pub use process::{BetaSchedule, Prediction, ScheduleConfig, Spacing, VarianceType};
pub use progress::{Canceller, Event, Progress, Stage};
pub use sampler::{Denoiser, Sampler, SamplerConfig, Variance};
#[cfg(feature = "train")]
pub use train::{Process, Trained, Training, finetune};
#[cfg(feature = "tune")]
pub use tune::{SolverOptions, SolverScores, Tuner};
/// The crates whose types this one takes and returns.
pub use {anyhow, ndarray};
