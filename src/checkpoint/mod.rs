//! Reading what other tools have saved: where a checkpoint's files are, their tensors by name, their configs,
//! tokenizers and adapters. Nothing here knows an architecture.

pub mod adapter;
pub mod config;
pub mod contents;
pub mod embedding;
mod formats;
#[cfg(feature = "download")]
mod from_hub;
#[cfg(not(feature = "download"))]
#[path = "without_hub.rs"]
mod from_hub;
mod hub_name;
mod key_names;
pub mod ldm_names;
mod location;
mod lookup;
mod pipeline_index;
pub mod safetensors;
pub mod scheduler;
mod shard_index;
mod tensor_file;
pub mod tokenizer;

pub use key_names::KeyNames;
pub use location::Location;
pub use lookup::Checkpoint;
pub use pipeline_index::PipelineIndex;
pub use shard_index::shard_names;
pub use tensor_file::TensorFile;
