//! Pictures as people have saved them, read as a model's images.

mod colour;
mod decode;
mod png_colours;
mod view;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::imageops::FilterType;
use image::{GenericImageView, Rgba, Rgba32FImage};
use ndarray::{Array2, Array3};

use self::colour::ToSrgb;
use self::decode::Decoded;
use self::view::Crop;

/// A large picture is first averaged down to this many times the wanted size.
const OVERSAMPLING: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Decoding {
    /// In sRGB, as a viewer shows it. A picture that is cut short is refused.
    AsSeen,
    /// The stored numbers, whatever the colour profile, and grey for what a JPEG lacks. Training runs of format 1
    /// began so, and resume only on the same pixels.
    Raw,
}

pub struct Photo {
    decoded: Decoded,
    to_srgb: Option<ToSrgb>,
}

impl Photo {
    /// Decodes a picture by its contents, not its name.
    pub fn open(path: &Path, decoding: Decoding) -> Result<Self> {
        let open = || -> Result<Self> {
            let decoded = decode::read(path, decoding)?;
            let to_srgb = ToSrgb::for_picture(&decoded)?;
            Ok(Self { decoded, to_srgb })
        };
        open().map_err(|error| anyhow::anyhow!("cannot read {} as a picture: {error}", path.display()))
    }

    /// Whether its stored numbers are not sRGB's.
    #[cfg(feature = "cli")]
    pub fn needs_conversion(&self) -> bool {
        self.to_srgb.is_some()
    }

    /// The width and height, once it is turned as its EXIF data says.
    pub fn size(&self) -> [u32; 2] {
        view::upright_size(&self.decoded.pixels, self.decoded.orientation)
    }

    /// The middle of the picture, scaled to `[height, width]`, as sRGB and alpha from 0 to 1.
    fn fitted(&self, [height, width]: [usize; 2], on_white: bool) -> Result<Rgba32FImage> {
        let wanted = [width as u32, height as u32];
        let own = self.size();
        let scale = (f64::from(own[0]) / f64::from(wanted[0])).min(f64::from(own[1]) / f64::from(wanted[1]));
        let size = wanted.map(|side| ((f64::from(side) * scale).round() as u32).max(1));
        let middle = Crop { corner: [0, 1].map(|axis| (own[axis] - size[axis]) / 2), size };
        // A camera's picture would take most of a gigabyte as floats.
        let reduced = (scale > f64::from(OVERSAMPLING)).then(|| wanted.map(|side| OVERSAMPLING * side));
        let mut pixels = view::extract(&self.decoded.pixels, self.decoded.orientation, middle, reduced).into_rgba32f();
        if let Some(to_srgb) = &self.to_srgb {
            to_srgb.apply(&mut pixels)?;
        }
        // Before the last scaling, which would otherwise mix in the colours of invisible pixels.
        for Rgba([colour @ .., alpha]) in pixels.pixels_mut().filter(|_| on_white) {
            colour.iter_mut().for_each(|value| *value = *value * *alpha + (1.0 - *alpha));
        }
        Ok(image::imageops::resize(&pixels, wanted[0], wanted[1], FilterType::Triangle))
    }

    /// From −1 to 1. For a model without an alpha channel, what is transparent becomes white.
    pub fn to_image(&self, shape @ [channels, height, width]: [usize; 3]) -> Result<Array3<f32>> {
        ensure!(channels <= 4, "this model's images have {channels} channels, which no picture has");
        let pixels = self.fitted([height, width], channels % 2 == 1)?;
        Ok(Array3::from_shape_fn(shape, |(channel, y, x)| {
            let pixel = pixels.get_pixel(x as u32, y as u32);
            let value = match (channels, channel) {
                (1 | 2, 0) => image::Pixel::to_luma(pixel)[0],
                (2, _) => pixel[3],
                _ => pixel[channel],
            };
            2.0 * value - 1.0
        }))
    }

    /// The pixels to repaint, which are the light ones.
    pub fn to_mask(&self, [height, width]: [usize; 2]) -> Result<Array2<bool>> {
        let Decoded { pixels, is_cmyk, .. } = &self.decoded;
        // Some editors mark the part to repaint by erasing it, and others by painting on a clear layer.
        let is_opaque = *is_cmyk || !pixels.has_alpha() || pixels.pixels().all(|(.., pixel)| pixel[3] == u8::MAX);
        is_opaque.then_some(()).context("it has transparent pixels, which could mean either; save it opaque, white where to repaint and black elsewhere")?;
        Ok(self.to_image([1, height, width])?.index_axis_move(ndarray::Axis(0), 0).mapv(|value| value >= 0.0))
    }
}
