//! Checkpoint → bundle. Each architecture is described here, once.

pub mod adapter;
mod adapter_config;
mod autoencoder;
mod blocks;
mod builder;
mod catalogue;
mod checkpoint;
mod clip;
mod config;
mod convert;
pub mod derive;
pub mod diffusers;
pub mod head;
mod import;
mod layers;
mod origin;
mod schedule;
mod scheduler;
mod source;
mod tensors;
mod tokenizer;
mod transformer;
mod unet;
mod unet_config;

pub use origin::{Base, Origin};
pub use schedule::ScheduleOptions;
pub use source::Source;

/// Raise this when the exporter writes something else, so that cached bundles are made again.
const REVISION: u8 = 3;
