//! A part of a picture, upright and reduced, with no copy of the whole.

use image::imageops::thumbnail;
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageBuffer};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    pub fn map(self, change: impl Fn(u32) -> u32) -> Self {
        Self { width: change(self.width), height: change(self.height) }
    }
}

/// A rectangle of the upright picture.
#[derive(Clone, Copy)]
pub struct Crop {
    pub left: u32,
    pub top: u32,
    pub size: Size,
}

/// How the axes of the stored pixels follow from the upright picture's.
#[derive(Clone, Copy)]
struct AxisMapping {
    transposes: bool,
    reverses_columns: bool,
    reverses_rows: bool,
}

impl From<Orientation> for AxisMapping {
    fn from(orientation: Orientation) -> Self {
        use Orientation::*;
        Self {
            transposes: matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH),
            reverses_columns: matches!(orientation, FlipHorizontal | Rotate180 | Rotate270 | Rotate270FlipH),
            reverses_rows: matches!(orientation, FlipVertical | Rotate180 | Rotate90 | Rotate270FlipH),
        }
    }
}

pub fn upright_size(stored: &DynamicImage, orientation: Orientation) -> Size {
    let (width, height) = stored.dimensions();
    if AxisMapping::from(orientation).transposes {
        Size { width: height, height: width }
    } else {
        Size { width, height }
    }
}

struct View<'a, Stored> {
    stored: &'a Stored,
    axes: AxisMapping,
    crop: Crop,
}

impl<Stored: GenericImageView> GenericImageView for View<'_, Stored> {
    type Pixel = Stored::Pixel;

    fn dimensions(&self) -> (u32, u32) {
        (self.crop.size.width, self.crop.size.height)
    }

    #[inline]
    fn get_pixel(&self, x: u32, y: u32) -> Self::Pixel {
        let x = self.crop.left + x;
        let y = self.crop.top + y;
        let (column, row) = if self.axes.transposes { (y, x) } else { (x, y) };
        self.stored.get_pixel(
            if self.axes.reverses_columns { self.stored.width() - 1 - column } else { column },
            if self.axes.reverses_rows { self.stored.height() - 1 - row } else { row },
        )
    }
}

/// The crop's pixels, averaged down to `reduced` if that is given.
pub fn extract(stored: &DynamicImage, orientation: Orientation, crop: Crop, reduced: Option<Size>) -> DynamicImage {
    macro_rules! extract_from {
        ($stored:expr) => {{
            let view = View { stored: $stored, axes: orientation.into(), crop };
            match reduced {
                Some(Size { width, height }) => thumbnail(&view, width, height).into(),
                None => ImageBuffer::from_fn(view.width(), view.height(), |x, y| view.get_pixel(x, y)).into(),
            }
        }};
    }
    match stored {
        DynamicImage::ImageLuma8(pixels) => extract_from!(pixels),
        DynamicImage::ImageLumaA8(pixels) => extract_from!(pixels),
        DynamicImage::ImageRgb8(pixels) => extract_from!(pixels),
        DynamicImage::ImageLuma16(pixels) => extract_from!(pixels),
        DynamicImage::ImageLumaA16(pixels) => extract_from!(pixels),
        DynamicImage::ImageRgb16(pixels) => extract_from!(pixels),
        DynamicImage::ImageRgba16(pixels) => extract_from!(pixels),
        // 8-bit RGBA, since none of these formats holds floats.
        other => extract_from!(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_has_the_pixels_of_a_turned_and_cropped_copy() {
        let rgb = image::RgbImage::from_fn(23, 17, |x, y| image::Rgb([11 * x as u8, 15 * y as u8, (x * y) as u8]));
        let rgb = DynamicImage::from(rgb);
        for stored in [rgb.to_luma8().into(), rgb.to_luma_alpha16().into(), rgb.to_rgba8().into(), rgb] {
            for orientation in (1..=8).filter_map(Orientation::from_exif) {
                let mut upright: DynamicImage = stored.clone();
                upright.apply_orientation(orientation);
                assert_eq!(
                    upright_size(&stored, orientation),
                    Size { width: upright.width(), height: upright.height() }
                );
                let copy = upright.crop_imm(2, 3, 13, 11);
                let crop = Crop { left: 2, top: 3, size: Size { width: 13, height: 11 } };
                let view = |reduced| extract(&stored, orientation, crop, reduced);
                assert_eq!(view(None).into_rgba32f(), copy.to_rgba32f(), "{orientation:?}");
                assert_eq!(
                    view(Some(Size { width: 4, height: 3 })).into_rgba32f(),
                    copy.thumbnail_exact(4, 3).into_rgba32f()
                );
            }
        }
    }
}
