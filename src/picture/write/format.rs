//! The formats that a picture is written in.

use std::path::Path;

/// A format that a [`Grid`](crate::picture::Grid) can be written in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Format {
    /// With a palette it is indexed.
    #[default]
    #[strum(serialize = "PNG")]
    Png,
    /// At quality 95. It has neither a palette nor transparency.
    #[strum(serialize = "JPEG")]
    Jpeg,
    /// Lossless.
    #[strum(serialize = "WebP")]
    Webp,
    /// With a palette and no transparency it is indexed. It has no place for metadata.
    #[strum(serialize = "BMP")]
    Bmp,
}

impl Format {
    /// The format that a file's extension names, in any letter case.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "png" => Some(Self::Png),
            "jpg" | "jpeg" => Some(Self::Jpeg),
            "webp" => Some(Self::Webp),
            "bmp" => Some(Self::Bmp),
            _ => None,
        }
    }

    pub(super) fn longest_side(self) -> usize {
        match self {
            Self::Jpeg => u16::MAX.into(),
            Self::Webp => (1 << 14) - 1,
            Self::Png | Self::Bmp => i32::MAX as usize,
        }
    }
}
