//! Files of a model on the Hugging Face hub, through the cache that its Python library also uses.
//!
//! The hub's own Rust client stores error replies as files, checks no hash, does not resume, and sends
//! telemetry, so the few requests that a download takes are made here.

mod cancellation;
mod client;
mod download;
mod environment;
mod failure;
mod integrity;
mod repository;
mod store;
mod transfer;

pub use environment::cache_folder;
pub use failure::Unreachable;
pub use repository::Repository;
