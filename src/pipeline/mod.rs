//! The library's front door: a model, a session that runs it, and a request's way through conditioning, denoising and
//! decoding. It knows no family by name.

mod adapters;
mod array_serde;
mod bench;
pub mod cleaning;
mod conditioning;
mod custom;
mod embeddings;
mod exporting;
mod guided_denoiser;
mod inspection;
mod latent;
mod loaded;
mod lora_tags;
mod memory;
mod model;
mod model_files;
mod model_source;
mod networks;
mod options;
mod picture_inputs;
mod preview;
mod request;
mod resolve;
mod run;
mod schedule_options;
mod session;
mod size;
mod tokenizers;

pub use bench::{BenchOptions, Timing};
pub use custom::sample;
pub use exporting::{ExportOptions, export, export_diffusers};
pub use guided_denoiser::{Guidance, GuidedDenoiser};
pub use inspection::{ModelInfo, cache_folders, inspect};
pub use loaded::LoadedModel;
pub use model::{DEFAULT_MODEL, DEFAULT_PROMPT_MODEL, Model};
pub use model_files::Base;
pub use options::LoadOptions;
pub use preview::{Preview, Watcher};
pub use request::Request;
pub use resolve::ResolvedRequest;
pub use schedule_options::ScheduleOptions;
pub use session::Session;
