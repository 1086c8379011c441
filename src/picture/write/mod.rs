//! A grid as a file of any format, with a palette and with its settings.

mod encoding;
mod format;
mod metadata;
mod palette;

pub use encoding::Encoding;
pub use format::Format;
pub use metadata::{Metadata, read_command};
pub use palette::Palette;
