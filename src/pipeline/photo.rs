//! Pictures as people have saved them, read as a model's images.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::imageops::{FilterType, thumbnail};
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageReader};
use ndarray::{Array2, Array3};

/// A large picture is first averaged down to this many times the wanted size.
const OVERSAMPLING: u32 = 4;

/// Decodes a picture by its contents, not its name, and turns it as its EXIF data says.
pub fn open(path: &Path) -> Result<DynamicImage> {
    let decode = || -> Result<DynamicImage> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        image::Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        ensure!(picture.width() > 0 && picture.height() > 0, "it has no pixels");
        picture.apply_orientation(orientation);
        Ok(picture)
    };
    decode().map_err(|error| {
        anyhow::anyhow!("cannot read {} as a PNG, JPEG, WebP, BMP or GIF picture: {error}", path.display())
    })
}

/// The middle of the picture, scaled to `[height, width]`, as RGBA from 0 to 1.
fn fitted(picture: &DynamicImage, [height, width]: [usize; 2], on_white: bool) -> image::Rgba32FImage {
    let (height, width) = (height as u32, width as u32);
    let scale = (f64::from(picture.width()) / f64::from(width)).min(f64::from(picture.height()) / f64::from(height));
    let [across, down] = [width, height].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
    let (left, top) = ((picture.width() - across) / 2, (picture.height() - down) / 2);
    let (finer_width, finer_height) = (OVERSAMPLING * width, OVERSAMPLING * height);
    // A camera's picture would take most of a gigabyte as floats. Averaged in place, it also takes half the time.
    let middle = match (scale > f64::from(OVERSAMPLING), picture.as_rgb8()) {
        (true, Some(rgb)) => thumbnail(&*rgb.view(left, top, across, down), finer_width, finer_height).into(),
        (true, None) => picture.crop_imm(left, top, across, down).thumbnail_exact(finer_width, finer_height),
        (false, _) => picture.crop_imm(left, top, across, down),
    };
    let mut pixels = middle.into_rgba32f();
    // Before the last scaling, which would otherwise mix in the colours of invisible pixels.
    for image::Rgba([colour @ .., alpha]) in pixels.pixels_mut().filter(|_| on_white) {
        colour.iter_mut().for_each(|value| *value = *value * *alpha + (1.0 - *alpha));
    }
    image::imageops::resize(&pixels, width, height, FilterType::Triangle)
}

/// From −1 to 1. For a model without an alpha channel, what is transparent becomes white.
pub fn to_image(picture: &DynamicImage, shape @ [channels, height, width]: [usize; 3]) -> Result<Array3<f32>> {
    ensure!(channels <= 4, "this model's images have {channels} channels, which no picture has");
    let pixels = fitted(picture, [height, width], channels % 2 == 1);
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
pub fn to_mask(picture: &DynamicImage, [height, width]: [usize; 2]) -> Result<Array2<bool>> {
    // Some editors mark the part to repaint by erasing it, and others by painting on a clear layer.
    let is_opaque = !picture.has_alpha() || picture.to_luma_alpha8().pixels().all(|pixel| pixel[1] == u8::MAX);
    is_opaque.then_some(()).context("it has transparent pixels, which could mean either; save it opaque, white where to repaint and black elsewhere")?;
    Ok(to_image(picture, [1, height, width])?.index_axis_move(ndarray::Axis(0), 0).mapv(|value| value >= 0.0))
}
