//! Noise → denoise → image. The library's front door.

mod model;
pub mod picture;
mod request;

pub use model::{DEFAULT_MODEL, LoadOptions, Model};
pub use request::Request;
