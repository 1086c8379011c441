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
    /// Each pixel of an image is written as a square of `enlargement` by `enlargement`.
    pub fn new(count: usize, [channels, height, width]: [usize; 3], enlargement: usize) -> Self {
        let columns = (count - 1).isqrt() + 1;
        let pixels = Array3::zeros((count.div_ceil(columns) * height, columns * width, channels));
        Self { pixels, columns, enlargement }
    }

    /// Places an image whose range is −1 to 1.
    pub fn place(&mut self, number: usize, image: ArrayView3<f32>) {
        let (_, height, width) = image.dim();
        let (top, left) = (number / self.columns * height, number % self.columns * width);
        let levels = image.permuted_axes([1, 2, 0]).mapv(|value| ((value / 2.0 + 0.5) * 255.0).round_ties_even() as u8);
        self.pixels.slice_mut(s![top..top + height, left..left + width, ..]).assign(&levels);
    }

    /// Writes `levels`, which holds equally many bytes for each of the grid's pixels, enlarged.
    fn write_enlarged(&self, levels: &[u8], to: &mut impl Write) -> std::io::Result<()> {
        let (height, width, _) = self.pixels.dim();
        levels.chunks_exact(levels.len() / height).try_for_each(|row| {
            let pixels =
                row.chunks_exact(row.len() / width).flat_map(|pixel| std::iter::repeat_n(pixel, self.enlargement));
            let row: Vec<u8> = pixels.flatten().copied().collect();
            (0..self.enlargement).try_for_each(|_| to.write_all(&row))
        })
    }

    /// The colours are chosen before it is enlarged, which takes a fraction of the time.
    #[cfg(feature = "cli")]
    pub fn to_gif_frame(&self) -> Result<gif::Frame<'static>> {
        let (height, width, channels) = self.pixels.dim();
        let too_large = "the animation would be wider or higher than a GIF can be; lower --batch-count or --enlarge";
        let [large_width, large_height] =
            [width, height].map(|side| u16::try_from(side * self.enlargement).context(too_large));
        let (large_width, large_height) = (large_width?, large_height?);
        let rgba = self.pixels.rows().into_iter().flat_map(|pixel| {
            let [red, green, blue] = [0, 1, 2].map(|channel| pixel[if channels < 3 { 0 } else { channel }]);
            [red, green, blue, if channels % 2 == 0 { pixel[channels - 1] } else { u8::MAX }]
        });
        // The palette is learnt from every so many pixels, of which it needs some thousands.
        let stride = (height * width / 10_000).clamp(1, 30) as i32;
        let (small, mut indices) = (
            gif::Frame::from_rgba_speed(width as u16, height as u16, &mut rgba.collect::<Vec<_>>(), stride),
            Vec::new(),
        );
        self.write_enlarged(&small.buffer, &mut indices)?;
        Ok(gif::Frame { width: large_width, height: large_height, buffer: indices.into(), ..small })
    }

    /// Writes a PNG that carries these texts, each under its keyword.
    pub fn write_png(&self, to: &mut dyn Write, texts: &[(&str, String)]) -> Result<()> {
        let (height, width, channels) = self.pixels.dim();
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(
            &mut bytes,
            (width * self.enlargement).try_into()?,
            (height * self.enlargement).try_into()?,
        );
        encoder.set_color(color_type(channels).context("a PNG has 1 to 4 channels")?);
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
        self.write_enlarged(self.pixels.as_slice().context("the grid is not contiguous")?, &mut stream)?;
        stream.finish()?;
        writer.finish()?;
        Ok(to.write_all(&bytes)?)
    }
}
