//! Noise → denoise → image. The library's front door.

pub mod album;
mod guide;
mod latent;
mod memory;
mod model;
mod networks;
pub mod photo;
pub mod picture;
mod prompt;
mod recipe;
mod request;

pub use guide::{Guidance, Guide};
pub use model::{DEFAULT_MODEL, LoadOptions, Model};
pub use recipe::Recipe;
pub use request::Request;
