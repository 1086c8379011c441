//! From a grid to a file's bytes.

use std::io::Write;

use anyhow::Result;
use image::codecs::bmp::BmpEncoder;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::webp::WebPEncoder;
use image::{ExtendedColorType, ImageEncoder};

use super::format::Format;
use super::metadata::Metadata;
use super::palette::Palette;
use crate::error::{Field, require};
use crate::picture::grid::{Grid, Indexed, can_hold};

const JPEG_QUALITY: u8 = 95;
/// A JPEG's EXIF data lies in one segment, whose 16-bit length counts 8 bytes of header too.
const MOST_JPEG_EXIF_BYTES: usize = u16::MAX as usize - 8;

/// How a [`Grid`] is written. Start from `Encoding::default()`, which is a plain PNG, since fields may be added.
#[derive(Clone, Debug, Default)]
pub struct Encoding {
    /// The file's format.
    pub format: Format,
    /// The few colours to reduce the picture to, before it is enlarged.
    pub palette: Option<Palette>,
}

impl Encoding {
    /// Refuses what no grid could be written with.
    pub fn check(&self) -> Result<()> {
        require!(
            self.palette.is_none() || self.format != Format::Jpeg,
            "a JPEG cannot keep to the colours of ",
            Field::Palette,
            "; write a PNG, a WebP or a BMP"
        );
        Ok(())
    }
}

impl Grid {
    /// Refuses what [`Self::write`] would, which can be known before any image is placed.
    pub fn check(&self, encoding: &Encoding, metadata: Option<&Metadata>) -> Result<()> {
        encoding.check()?;
        let format = encoding.format;
        let channels = self.channels();
        require!(can_hold(channels), "the images have {channels} channels, which a {format} cannot hold");
        let [width, height] = self.size();
        let longest = format.longest_side();
        require!(
            width.max(height) <= longest,
            "the picture would be {width}x{height}, but a {format} has at most {longest} pixels a side; write a PNG"
        );
        if format == Format::Jpeg {
            require!(
                !self.has_alpha(),
                "the images have transparency, which a JPEG cannot hold; write a PNG or a WebP"
            );
            let exif = metadata.map(Metadata::to_exif).transpose()?.unwrap_or_default();
            require!(
                exif.len() <= MOST_JPEG_EXIF_BYTES,
                "the prompts and settings take more than the 64 KB that a JPEG has for them; write a PNG or a WebP"
            );
        }
        encoding.palette.as_ref().map_or(Ok(()), |palette| palette.check(self))
    }

    /// Writes the grid as a picture. A BMP is written without the metadata.
    pub fn write(&self, to: &mut dyn Write, encoding: &Encoding, metadata: Option<&Metadata>) -> Result<()> {
        self.check(encoding, metadata)?;
        let indexed = encoding.palette.as_ref().map(|palette| palette.apply(self)).transpose()?;
        // Encoding into memory leaves a failure of `to` as a plain I/O error, which a caller can tell from others.
        let mut bytes = Vec::new();
        match encoding.format {
            Format::Png => {
                let texts = metadata.map(Metadata::to_png_texts).unwrap_or_default();
                bytes = self.encode_png(indexed.as_ref(), &texts)?;
            }
            Format::Jpeg => {
                let encoder = JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY);
                self.encode(encoder, &self.levels(None), metadata)?;
            }
            Format::Webp => {
                self.encode(WebPEncoder::new_lossless(&mut bytes), &self.levels(indexed.as_ref()), metadata)?
            }
            Format::Bmp => match &indexed {
                Some(indexed) if !self.has_alpha() => self.encode_indexed_bmp(&mut bytes, indexed)?,
                _ => self.encode(BmpEncoder::new(&mut bytes), &self.levels(indexed.as_ref()), None)?,
            },
        }
        Ok(to.write_all(&bytes)?)
    }

    /// Each pixel as grey, RGB or RGBA. A BMP has no grey with alpha.
    fn levels(&self, indexed: Option<&Indexed>) -> Vec<u8> {
        match indexed {
            Some(indexed) => indexed.levels(),
            None if self.has_alpha() => self.pixels().rows().into_iter().flat_map(Self::rgba).collect(),
            None => self.pixels().iter().copied().collect(),
        }
    }

    fn encode(&self, mut encoder: impl ImageEncoder, levels: &[u8], metadata: Option<&Metadata>) -> Result<()> {
        let (rows, columns, _) = self.pixels().dim();
        let colour_type = match levels.len().checked_div(rows * columns) {
            Some(1) => ExtendedColorType::L8,
            Some(3) => ExtendedColorType::Rgb8,
            _ => ExtendedColorType::Rgba8,
        };
        if let Some(metadata) = metadata {
            encoder.set_exif_metadata(metadata.to_exif()?)?;
        }
        let [width, height] = self.size();
        Ok(encoder.write_image(&self.enlarged(levels)?, width.try_into()?, height.try_into()?, colour_type)?)
    }

    fn encode_indexed_bmp(&self, bytes: &mut Vec<u8>, indexed: &Indexed) -> Result<()> {
        let [width, height] = self.size();
        Ok(BmpEncoder::new(bytes).encode_with_palette(
            &self.enlarged(&indexed.indices)?,
            width.try_into()?,
            height.try_into()?,
            ExtendedColorType::L8,
            Some(&indexed.colours),
        )?)
    }

    fn enlarged(&self, levels: &[u8]) -> Result<Vec<u8>> {
        let mut enlarged = Vec::new();
        self.write_enlarged(levels, &mut enlarged)?;
        Ok(enlarged)
    }
}

impl Indexed {
    /// Each pixel as RGB, or as RGBA if there is a transparent colour.
    fn levels(&self) -> Vec<u8> {
        let mut levels = Vec::new();
        for &index in &self.indices {
            levels.extend(self.colours[usize::from(index)]);
            levels.extend(self.transparent.map(|transparent| if index == transparent { 0 } else { u8::MAX }));
        }
        levels
    }
}
