//! Reading, fitting and writing pictures.
//!
//! A *picture* is what a file holds. An *image* is a model's `[channels, height, width]` floats from −1 to 1.

mod grid;
#[cfg(feature = "photo")]
mod read;

pub use grid::{Grid, can_hold, save_png};
#[cfg(feature = "photo")]
pub use read::Photo;
#[cfg(feature = "photo")]
pub(crate) use read::{Decoding, ImageFolder, ReadOptions};
