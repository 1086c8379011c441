//! Reading, fitting and writing pictures.
//!
//! A *picture* is what a file holds. An *image* is a model's `[channels, height, width]` floats from −1 to 1.

mod grid;
#[cfg(feature = "photo")]
mod read;
mod sizing;
#[cfg(feature = "photo")]
mod write;

pub use grid::{Grid, Indexed, can_hold, save_png};
#[cfg(feature = "photo")]
pub(crate) use read::{Decoding, ImageFolder, ReadOptions};
#[cfg(feature = "photo")]
pub use read::{Mask, MaskKind, Photo};
pub use sizing::{ImageSize, LONGEST_SIDE, Sizing};
#[cfg(feature = "photo")]
pub use write::{Encoding, Format, Metadata, Palette, read_command};
