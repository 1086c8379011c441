//! Makes images with diffusion models on small offline machines.
//!
//! ```no_run
//! use fewstep::{LoadOptions, Model, Request};
//!
//! let mut model = Model::load(fewstep::DEFAULT_MODEL, LoadOptions::default())?;
//! let images = model.generate(&Request { count: 4, seed: 7, ..Request::default() })?;
//! assert_eq!(images.shape(), [4, 3, 32, 32]);
//! # anyhow::Ok(())
//! ```

#![deny(missing_docs, unsafe_code)]

mod backend;
mod bundle;
#[doc(hidden)]
pub mod cli;
mod error;
mod export;
mod kernels;
mod pipeline;
mod process;
mod progress;
mod sampler;
mod train;
mod tune;

pub use backend::{Backend, DeviceOptions, Precision};
pub use bundle::{Defaults, Latent, Manifest, Text};
pub use error::{Interrupted, InvalidRequest, NotFinite};
pub use export::ScheduleOptions;
pub use kernels::InstructionSet;
pub use pipeline::{DEFAULT_MODEL, LoadOptions, Model, Request};
pub use process::{BetaSchedule, Prediction, ScheduleConfig, Spacing, VarianceType};
pub use progress::{Canceller, Event, Progress, Stage};
pub use sampler::{Sampler, Variance};
pub use train::{Process, Trained, Training, finetune};
