//! One picture, fitted to a model's size and channels.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use image::imageops::FilterType;
use image::{GenericImageView, ImageBuffer, Luma, Pixel, Rgba, Rgba32FImage};
use ndarray::{Array2, Array3};

use super::colour::ToSrgb;
use super::decode::{self, Decoded, Decoding};
use super::view::{self, Crop, Size};

/// A large picture is first averaged down to this many times the wanted size.
const OVERSAMPLING: u32 = 4;

/// A decoded PNG, JPEG, WebP, BMP or GIF.
pub struct Photo {
    decoded: Decoded,
    to_srgb: Option<ToSrgb>,
}

impl Photo {
    /// Reads a picture as a viewer shows it: upright and in sRGB. Its format is told by its contents, not its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_as(path.as_ref(), Decoding::AsSeen)
    }

    pub(crate) fn open_as(path: &Path, decoding: Decoding) -> Result<Self> {
        Self::open_with_hook(path, decoding, || ())
    }

    /// Calls `before_large` before it takes the memory for a large picture.
    pub(super) fn open_with_hook(path: &Path, decoding: Decoding, before_large: impl FnOnce()) -> Result<Self> {
        let open = || -> Result<Self> {
            let decoded = decode::read(path, decoding, before_large)?;
            let to_srgb = ToSrgb::for_picture(&decoded)?;
            Ok(Self { decoded, to_srgb })
        };
        open().map_err(|error| anyhow!("cannot read {} as a picture: {}", path.display(), distinct_causes(&error)))
    }

    /// Whether its stored numbers are in another colour space than sRGB.
    pub fn needs_conversion(&self) -> bool {
        self.to_srgb.is_some()
    }

    /// The width and height, once it is turned as its EXIF data says.
    pub fn size(&self) -> [u32; 2] {
        let Size { width, height } = self.upright_size();
        [width, height]
    }

    fn upright_size(&self) -> Size {
        view::upright_size(&self.decoded.pixels, self.decoded.orientation)
    }

    /// The largest centred part with the proportions of `wanted`, as sRGB and alpha from 0 to 1.
    fn centre_crop(&self, wanted: Size) -> Result<Rgba32FImage> {
        let own = self.upright_size();
        let scale =
            (f64::from(own.width) / f64::from(wanted.width)).min(f64::from(own.height) / f64::from(wanted.height));
        let size = wanted.map(|side| ((f64::from(side) * scale).round() as u32).max(1));
        let crop = Crop { left: (own.width - size.width) / 2, top: (own.height - size.height) / 2, size };
        // A camera's picture would take most of a gigabyte as floats.
        let reduced = (scale > f64::from(OVERSAMPLING)).then(|| wanted.map(|side| OVERSAMPLING * side));
        let mut pixels = view::extract(&self.decoded.pixels, self.decoded.orientation, crop, reduced).into_rgba32f();
        if let Some(to_srgb) = &self.to_srgb {
            to_srgb.apply(&mut pixels)?;
        }
        Ok(pixels)
    }

    /// The middle of the picture as an image of the shape `[channels, height, width]`, from −1 to 1. For a shape
    /// without an alpha channel, what is transparent becomes white.
    pub fn to_image(&self, shape: [usize; 3]) -> Result<Array3<f32>> {
        let [channels, height, width] = shape;
        ensure!(channels <= 4, "this model's images have {channels} channels, which no picture has");
        let wanted = Size { width: width as u32, height: height as u32 };
        let mut pixels = self.centre_crop(wanted)?;
        let has_alpha = matches!(channels, 2 | 4);
        // This comes before the last scaling, which would otherwise mix in the colours of invisible pixels.
        if !has_alpha {
            blend_onto_white(&mut pixels);
        }
        let pixels = image::imageops::resize(&pixels, wanted.width, wanted.height, FilterType::Triangle);
        Ok(Array3::from_shape_fn(shape, |(channel, y, x)| {
            let pixel = pixels.get_pixel(x as u32, y as u32);
            let value = match (channels, channel) {
                (1 | 2, 0) => pixel.to_luma()[0],
                (2, _) => pixel[3],
                _ => pixel[channel],
            };
            2.0 * value - 1.0
        }))
    }

    /// The light pixels, at the size `[height, width]`. What is transparent counts as dark. [`Mask`](super::Mask)
    /// also understands the masks that are made by painting on a clear layer or by erasing.
    pub fn to_mask(&self, size: [usize; 2]) -> Result<Array2<bool>> {
        Ok(self.plane(size, |pixel| pixel.to_luma()[0] * pixel.alpha())?.mapv(|brightness| brightness >= 0.5))
    }

    /// The alpha from 0 to 1, at the size `[height, width]`.
    pub(super) fn opacity(&self, size: [usize; 2]) -> Result<Array2<f32>> {
        self.plane(size, Pixel::alpha)
    }

    /// One value from 0 to 1 for each pixel, scaled and cropped as [`Self::to_image`] does.
    fn plane(&self, [height, width]: [usize; 2], value_of: fn(&Rgba<f32>) -> f32) -> Result<Array2<f32>> {
        let wanted = Size { width: width as u32, height: height as u32 };
        let pixels = self.centre_crop(wanted)?;
        let plane = ImageBuffer::from_fn(pixels.width(), pixels.height(), |x, y| Luma([value_of(&pixels[(x, y)])]));
        let plane = image::imageops::resize(&plane, wanted.width, wanted.height, FilterType::Triangle);
        Ok(Array2::from_shape_vec((height, width), plane.into_raw())?)
    }

    /// All the pixels in 8 bits, neither turned nor converted to sRGB.
    pub(crate) fn stored_pixels(&self) -> impl Iterator<Item = Rgba<u8>> {
        self.decoded.pixels.pixels().map(|(.., mut pixel)| {
            // There the fourth channel is the black ink.
            if self.decoded.is_cmyk {
                pixel[3] = u8::MAX;
            }
            pixel
        })
    }
}

fn blend_onto_white(pixels: &mut Rgba32FImage) {
    for Rgba([colour @ .., alpha]) in pixels.pixels_mut() {
        colour.iter_mut().for_each(|value| *value = *value * *alpha + (1.0 - *alpha));
    }
}

/// An error and its causes on one line. A decoder's error often quotes its own cause, which is then not repeated.
fn distinct_causes(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_gives_the_decoder_s_reason_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR\0\0\0\x01\0\0\0\x01\x08\0\0\0\0\0\0\0\0").unwrap();
        let text = format!("{:#}", Photo::open(&file).err().unwrap());
        assert!(text.contains("it is not a whole PNG"), "{text}");
        assert_eq!(text.matches("CRC error").count(), 1, "{text}");
    }
}
