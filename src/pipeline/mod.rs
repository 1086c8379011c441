//! Noise → denoise → image. The library's front door.

mod model;
pub mod photo;
pub mod picture;
mod recipe;
mod request;

pub use model::{DEFAULT_MODEL, LoadOptions, Model};
pub use recipe::Recipe;
pub use request::Request;
