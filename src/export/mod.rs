//! Checkpoint → bundle. Each architecture is described here, once.

pub mod adapter;
mod builder;
mod checkpoint;
mod config;
pub mod derive;
pub mod diffusers;
mod import;
mod layers;
mod source;
mod tensors;
mod unet;

pub use source::{ScheduleOptions, Source};

/// Raise this when the exporter writes something else, so that cached bundles are made again.
const REVISION: u8 = 2;
