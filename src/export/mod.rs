//! Checkpoint → bundle. Each architecture is described here, once.

mod builder;
mod checkpoint;
mod config;
mod import;
mod layers;
mod source;
mod tensors;
mod unet;

pub use source::{ScheduleOptions, Source};
