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
//! Nothing is printed; a [`Progress`] hears how the work goes. Errors are [`anyhow::Error`]s, whose
//! `is` method tells an [`InvalidRequest`], an [`Interrupted`] and a [`NotFinite`] from other failures.
//!
//! | Feature, each on by default | What it adds |
//! |---|---|
//! | `cli` | The `fewstep` binary, with `tune`, `bench` and `export` |
//! | `download` | Models from the Hugging Face hub; without it there is no network code |
//! | `ort` | The back ends on ONNX Runtime |
//! | `text` | Models that take a prompt |
//! | `train` | `finetune` |

#![deny(missing_docs, unsafe_code)]
// What only a left-out feature calls is dropped by the linker. The build with all of them checks for dead code.
#![cfg_attr(
    not(all(feature = "cli", feature = "download", feature = "ort", feature = "train")),
    allow(dead_code, unused_imports)
)]

mod backend;
mod bundle;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod error;
mod export;
mod kernels;
mod pipeline;
mod process;
mod progress;
mod sampler;
#[cfg(feature = "train")]
mod train;
#[cfg(feature = "cli")]
mod tune;

pub use backend::{Backend, DeviceOptions, Precision};
pub use bundle::{Defaults, Latent, Manifest, Text};
pub use error::{Interrupted, InvalidRequest, NotFinite};
pub use export::ScheduleOptions;
pub use kernels::InstructionSet;
pub use pipeline::{DEFAULT_MODEL, LoadOptions, Model, Preview, Request, sample, save_png};
pub use process::{BetaSchedule, Prediction, ScheduleConfig, Spacing, VarianceType};
pub use progress::{Canceller, Event, Progress, Stage};
pub use sampler::{Denoiser, Sampler, Variance};
#[cfg(feature = "train")]
pub use train::{Process, Trained, Training, finetune};
/// The crates whose types this one takes and returns.
pub use {anyhow, ndarray};
