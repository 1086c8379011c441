//! Writing images as 8-bit pictures.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use ndarray::{Array3, ArrayView1, ArrayView3, ArrayView4, Ix2, SliceInfo, SliceInfoElem, s};
use png::ColorType;

use crate::error::{NotFinite, message, require};
use crate::files;

/// Images side by side in a square grid, with 8 bits for each channel.
pub struct Grid {
    pixels: Array3<u8>,
    count: usize,
    columns: usize,
    enlargement: usize,
}

/// A grid whose pixels are the numbers of a few colours.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Indexed {
    /// At most 256, as red, green and blue.
    pub colours: Vec<[u8; 3]>,
    /// The number of the colour that stands for a transparent pixel, in a grid with alpha.
    pub transparent: Option<u8>,
    /// One for each of [`Grid::pixels`], row by row.
    pub indices: Vec<u8>,
}

/// Whether a picture can have this many channels: grey or RGB, each with or without alpha.
pub fn can_hold(channels: usize) -> bool {
    color_type(channels).is_some()
}

fn color_type(channels: usize) -> Option<ColorType> {
    match channels {
        1 => Some(ColorType::Grayscale),
        2 => Some(ColorType::GrayscaleAlpha),
        3 => Some(ColorType::Rgb),
        4 => Some(ColorType::Rgba),
        _ => None,
    }
}

/// Writes images of 1 to 4 channels as one PNG; several make a grid. The file is whole or as it was.
pub fn save_png(images: ArrayView4<f32>, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    require!(!images.is_empty(), "there is no image to save in ", path.display());
    if !images.iter().all(|value| value.is_finite()) {
        bail!(NotFinite(message!("the images for ", path.display(), " hold NaN or infinity")));
    }
    let (count, channels, height, width) = images.dim();
    let mut grid = Grid::new(count, [channels, height, width], 1);
    for (number, image) in images.outer_iter().enumerate() {
        grid.place(number, image);
    }
    files::write_whole(path, |file| grid.write_png(file, &[]))
}

impl Grid {
    /// A black grid for `count` images whose shape is `[channels, height, width]`. Each pixel of an image is written
    /// as a square of `enlargement` by `enlargement`.
    pub fn new(count: usize, shape: [usize; 3], enlargement: usize) -> Self {
        let [channels, height, width] = shape;
        // The square root, rounded up.
        let columns = count.saturating_sub(1).isqrt() + 1;
        let rows = count.div_ceil(columns);
        Self { pixels: Array3::zeros((rows * height, columns * width, channels)), count, columns, enlargement }
    }

    /// Places an image whose range is −1 to 1. Places are numbered from 0, row by row.
    ///
    /// # Panics
    /// If the image has other channels than the grid, or would lie outside it.
    pub fn place(&mut self, number: usize, image: ArrayView3<f32>) {
        let (_, height, width) = image.dim();
        let top = number / self.columns * height;
        let left = number % self.columns * width;
        let levels = image.permuted_axes([1, 2, 0]).mapv(|value| ((value / 2.0 + 0.5) * 255.0).round_ties_even() as u8);
        self.pixels.slice_mut(s![top..top + height, left..left + width, ..]).assign(&levels);
    }

    /// The whole grid before it is enlarged, as `[height, width, channels]`.
    pub fn pixels(&self) -> ArrayView3<'_, u8> {
        self.pixels.view()
    }

    /// One of [`Self::pixels`] as red, green, blue and alpha.
    ///
    /// # Panics
    /// If it has no channels.
    pub fn rgba(pixel: ArrayView1<u8>) -> [u8; 4] {
        match pixel.len() {
            1 => [pixel[0], pixel[0], pixel[0], u8::MAX],
            2 => [pixel[0], pixel[0], pixel[0], pixel[1]],
            3 => [pixel[0], pixel[1], pixel[2], u8::MAX],
            _ => [pixel[0], pixel[1], pixel[2], pixel[3]],
        }
    }

    /// The width and height of the picture, once it is enlarged.
    pub fn size(&self) -> [usize; 2] {
        let (height, width, _) = self.pixels.dim();
        [width, height].map(|side| side * self.enlargement)
    }

    pub(super) fn channels(&self) -> usize {
        self.pixels.dim().2
    }

    pub(super) fn has_alpha(&self) -> bool {
        matches!(self.channels(), 2 | 4)
    }

    /// The rows and columns of each image.
    pub(super) fn places(&self) -> impl Iterator<Item = SliceInfo<[SliceInfoElem; 2], Ix2, Ix2>> {
        let (grid_height, grid_width, _) = self.pixels.dim();
        (0..self.count).map(move |number| {
            let height = grid_height / self.count.div_ceil(self.columns);
            let width = grid_width / self.columns;
            let top = number / self.columns * height;
            let left = number % self.columns * width;
            s![top..top + height, left..left + width]
        })
    }

    /// The side of the square that each pixel is written as.
    pub fn enlargement(&self) -> usize {
        self.enlargement
    }

    /// Writes `levels` enlarged. It holds equally many bytes for each of [`Self::pixels`], such as a palette's index.
    pub fn write_enlarged(&self, levels: &[u8], to: &mut (impl Write + ?Sized)) -> io::Result<()> {
        let (height, width, _) = self.pixels.dim();
        if levels.is_empty() || !levels.len().is_multiple_of(height * width) {
            let reason = format!("{} bytes do not fit a grid of {width}x{height} pixels", levels.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        let pixel_len = levels.len() / (height * width);
        for row in levels.chunks_exact(width * pixel_len) {
            let pixels = row.chunks_exact(pixel_len).flat_map(|pixel| std::iter::repeat_n(pixel, self.enlargement));
            let enlarged: Vec<u8> = pixels.flatten().copied().collect();
            for _ in 0..self.enlargement {
                to.write_all(&enlarged)?;
            }
        }
        Ok(())
    }

    /// Writes a PNG that carries these texts, each under its keyword.
    pub fn write_png(&self, to: &mut dyn Write, texts: &[(&str, String)]) -> Result<()> {
        // Encoding into memory leaves a failure of `to` as a plain I/O error, which a caller can tell from others.
        Ok(to.write_all(&self.encode_png(None, texts)?)?)
    }

    /// A PNG of the grid's own pixels, or of `indexed` in their place.
    pub(super) fn encode_png(&self, indexed: Option<&Indexed>, texts: &[(&str, String)]) -> Result<Vec<u8>> {
        let [width, height] = self.size();
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, width.try_into()?, height.try_into()?);
        let levels = if let Some(Indexed { colours, transparent, indices }) = indexed {
            encoder.set_color(ColorType::Indexed);
            encoder.set_palette(colours.as_flattened());
            if let Some(transparent) = *transparent {
                // Each colour's alpha, up to the last that is not opaque.
                encoder.set_trns([vec![u8::MAX; transparent.into()], vec![0]].concat());
            }
            indices.as_slice()
        } else {
            encoder.set_color(color_type(self.channels()).context("a PNG has 1 to 4 channels")?);
            self.pixels.as_slice().context("the grid is not contiguous")?
        };
        // Every reader shows the older kind of chunk, but it holds only Latin-1.
        for (keyword, text) in texts.iter().cloned() {
            if text.is_ascii() {
                encoder.add_text_chunk(keyword.into(), text)?;
            } else {
                encoder.add_itxt_chunk(keyword.into(), text)?;
            }
        }
        let mut writer = encoder.write_header()?;
        let mut stream = writer.stream_writer()?;
        self.write_enlarged(levels, &mut stream)?;
        stream.finish()?;
        writer.finish()?;
        Ok(bytes)
    }
}
