//! Noise → denoise → decode: prompts, guidance, and pictures in and out.

#[cfg(any(feature = "cli", feature = "train"))]
pub mod album;
mod custom;
mod guide;
mod latent;
mod memory;
mod model;
mod networks;
#[cfg(any(feature = "cli", feature = "train"))]
pub mod photo;
pub mod picture;
mod preview;
mod prompt;
mod recipe;
mod request;
mod stages;

pub use custom::sample;
pub use guide::{Guidance, Guide};
pub use model::{DEFAULT_MODEL, LoadOptions, Model, save_png};
pub use preview::Preview;
pub use recipe::{Recipe, fitted_solver};
pub use request::Request;
pub use stages::{Hooks, Pipeline};
