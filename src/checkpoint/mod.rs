//! Reading what other tools have saved: where a checkpoint's files are, their tensors by name, their configs,
//! tokenizers and adapters. Nothing here knows an architecture.

pub mod adapter;
mod adapter_config;
pub mod config;
#[cfg(feature = "download")]
mod from_hub;
#[cfg(not(feature = "download"))]
#[path = "without_hub.rs"]
mod from_hub;
mod key_names;
mod location;
mod lookup;
mod pipeline_index;
pub mod safetensors;
pub mod scheduler;
pub mod tokenizer;

pub use key_names::KeyNames;
pub use location::Location;
pub use lookup::Checkpoint;
pub use pipeline_index::PipelineIndex;
