//! Pictures as people have saved them, read as a model's images.

mod colour;
mod decode;
mod folder;
mod mask;
mod photo;
mod png_colours;
mod view;

pub use decode::Decoding;
pub use folder::{ImageFolder, ReadOptions};
pub use mask::{Mask, MaskKind};
pub use photo::Photo;
