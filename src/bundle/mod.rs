//! The on-disk format of a model, the hub download and the cache.
//!
//! A bundle is a folder with a manifest and named components, each of which is an ONNX graph and its weights.
//! `docs/models.md` specifies it.

mod assumption;
mod bundle_cache;
pub mod cache;
mod component;
mod component_writer;
pub mod derived;
pub mod eviction;
#[cfg(feature = "download")]
pub mod hub;
pub mod inventory;
mod manifest;
mod manifest_file;
mod migration;
pub mod names;
pub mod onnx;
mod opened;
mod ports;
mod preset;
mod signature;
mod stored_weights;
pub mod tables;
mod update;
mod writer;

pub use assumption::Assumption;
pub use bundle_cache::BundleCache;
pub use component::Component;
pub use component_writer::{ComponentWriter, Storage};
pub use manifest::{ComponentInfo, Defaults, Latent, Manifest, Text, TextEncoder, WrittenComponent};
pub use opened::Bundle;
pub use ports::{Dim, ElementType, InputPort, Port, Ports, Scope};
pub use preset::{OnlyPacked, Preset};
pub use signature::{Batch, Input, Output, Signature, TensorSpec, Values};
#[cfg(feature = "ort")]
pub use stored_weights::weight_name;
pub use writer::BundleWriter;
