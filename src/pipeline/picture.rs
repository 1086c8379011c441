//! Images as 8-bit pictures.

use std::io::Write;

use anyhow::{Context, Result};
use ndarray::{Array3, ArrayView3, s};
use png::ColorType;

/// Images side by side in a square grid, as `[height, width, channels]`.
pub struct Grid {
    pixels: Array3<u8>,
    columns: usize,
    enlargement: usize,
}

/// The kind of picture that has this many channels.
pub fn color_type(channels: usize) -> Option<ColorType> {
    [ColorType::Grayscale, ColorType::GrayscaleAlpha, ColorType::Rgb, ColorType::Rgba]
        .into_iter()
        .find(|kind| kind.samples() == channels)
}

impl Grid {
    /// Each pixel of an image becomes a square of `enlargement` by `enlargement`.
    pub fn new(count: usize, [channels, height, width]: [usize; 3], enlargement: usize) -> Self {
        let columns = (count - 1).isqrt() + 1;
        let pixels =
            Array3::zeros((count.div_ceil(columns) * height * enlargement, columns * width * enlargement, channels));
        Self { pixels, columns, enlargement }
    }

    /// Places an image whose range is −1 to 1.
    pub fn place(&mut self, number: usize, image: ArrayView3<f32>) {
        let (height, width) = (image.dim().1 * self.enlargement, image.dim().2 * self.enlargement);
        let (top, left) = (number / self.columns * height, number % self.columns * width);
        let levels = image.permuted_axes([1, 2, 0]).mapv(|value| ((value / 2.0 + 0.5) * 255.0).round_ties_even() as u8);
        let step = self.enlargement;
        for (y, x) in (0..step).flat_map(|y| (0..step).map(move |x| (y, x))) {
            self.pixels.slice_mut(s![top + y..top + height; step, left + x..left + width; step, ..]).assign(&levels);
        }
    }

    #[cfg(feature = "cli")]
    pub fn to_rgba(&self) -> image::RgbaImage {
        let (height, width, channels) = self.pixels.dim();
        image::RgbaImage::from_fn(width as u32, height as u32, |x, y| {
            let level = |channel: usize| self.pixels[[y as usize, x as usize, channel]];
            let [red, green, blue] = [0, 1, 2].map(|channel| level(if channels < 3 { 0 } else { channel }));
            image::Rgba([red, green, blue, if channels % 2 == 0 { level(channels - 1) } else { u8::MAX }])
        })
    }

    /// Writes a PNG that carries these texts, each under its keyword.
    pub fn write_png(&self, to: &mut dyn Write, texts: &[(&str, String)]) -> Result<()> {
        let (height, width, channels) = self.pixels.dim();
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, width.try_into()?, height.try_into()?);
        encoder.set_color(color_type(channels).context("a PNG has 1 to 4 channels")?);
        // Every reader shows the older kind of chunk, but it holds only Latin-1.
        for (keyword, text) in texts.iter().cloned() {
            if text.is_ascii() {
                encoder.add_text_chunk(keyword.into(), text)?;
            } else {
                encoder.add_itxt_chunk(keyword.into(), text)?;
            }
        }
        encoder.write_header()?.write_image_data(self.pixels.as_slice().context("the grid is not contiguous")?)?;
        Ok(to.write_all(&bytes)?)
    }
}
