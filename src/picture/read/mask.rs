//! A mask, in any of the ways that editors save one.

use std::path::Path;

use anyhow::Result;
use image::Pixel;
use ndarray::{Array2, ArrayView2, ArrayView3, aview1};

use super::photo::Photo;
use crate::error::{Field, require};

/// How far a brush's colour may vary, in levels of 255. Editors round it at a soft edge.
const PAINT_TOLERANCE: u8 = 24;
/// The mean difference, in an image's range of 2, up to which two pictures are the same photo. It leaves room for
/// another size and for compression.
const PHOTO_TOLERANCE: f32 = 0.2;
/// They are compared by the means of squares of this side, since scaling changes the finest detail.
const BLOCK_SIDE: usize = 4;

/// How a mask marks the part to repaint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaskKind {
    /// It is painted in one colour on a clear layer.
    Painted,
    /// It is erased from a copy of the photo.
    Erased,
    /// It is light, and the rest is dark.
    Light,
    /// Likewise, in a mask that has transparent pixels too. Those count as dark.
    LightOnClear,
}

/// The part of an image to repaint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mask {
    /// True where to repaint, at the image's size.
    pub repainted: Array2<bool>,
    /// How the picture was understood.
    pub kind: MaskKind,
}

impl Mask {
    /// Reads the mask for a photo of this [`Photo::size`], which has become `image`. The mask may have another size
    /// than the photo, but not another shape.
    pub fn open(path: impl AsRef<Path>, photo_size: [u32; 2], image: ArrayView3<f32>) -> Result<Self> {
        let path = path.as_ref();
        let picture = Photo::open(path)?;
        let [width, height] = picture.size();
        let [photo_width, photo_height] = photo_size;
        require!(
            have_same_shape(picture.size(), photo_size),
            Field::Mask,
            " is {width}x{height}, which is another shape than the {photo_width}x{photo_height} of ",
            Field::Image,
            "; paint it over the same picture"
        );
        let strongest = picture.stored_pixels().map(|pixel| pixel.alpha()).max().unwrap_or(0);
        require!(
            strongest > 0,
            Field::Mask,
            " is ",
            path.display(),
            ", which is wholly transparent; paint on it the part to repaint"
        );

        let (_, height, width) = image.dim();
        let size = [height, width];
        // A translucent brush never gets to full opacity, so the edge of the paint lies at half of what it does reach.
        let edge = strongest.div_ceil(2);
        if picture.stored_pixels().all(|pixel| pixel.alpha() >= edge) {
            return Ok(Self { repainted: picture.to_mask(size)?, kind: MaskKind::Light });
        }
        let opacity = picture.opacity(size)?;
        let is_covered = opacity.mapv(|opacity| opacity * 255.0 >= f32::from(edge));
        Ok(if has_one_colour(&picture, edge) {
            Self { repainted: is_covered, kind: MaskKind::Painted }
        } else if shows_image(&picture, opacity.view(), image)? {
            Self { repainted: !is_covered, kind: MaskKind::Erased }
        } else {
            Self { repainted: picture.to_mask(size)?, kind: MaskKind::LightOnClear }
        })
    }
}

/// Whether one size is the other scaled, to within a pixel of the smaller or one part in fifty. A mask that is painted
/// over a generated image has that image's rounded sides.
fn have_same_shape(first: [u32; 2], second: [u32; 2]) -> bool {
    let [first_width, first_height] = first.map(u64::from);
    let [second_width, second_height] = second.map(u64::from);
    let product = first_width * second_height;
    let mismatch = product.abs_diff(second_width * first_height);
    let longest = first_width.max(first_height).max(second_width).max(second_height);
    mismatch < longest || mismatch <= product / 50
}

/// Whether all the pixels that are at least as opaque as `edge` have one colour.
fn has_one_colour(picture: &Photo, edge: u8) -> bool {
    let mut colours = picture.stored_pixels().filter(|pixel| pixel.alpha() >= edge).map(|pixel| pixel.to_rgb().0);
    let first = colours.next().unwrap_or_default();
    colours.all(|colour| colour.into_iter().zip(first).all(|(own, first)| own.abs_diff(first) <= PAINT_TOLERANCE))
}

/// Whether the picture's opaque pixels are those of `image`.
fn shows_image(picture: &Photo, opacity: ArrayView2<f32>, image: ArrayView3<f32>) -> Result<bool> {
    let differences = picture.to_image(image.dim().into())? - image;
    let block = (BLOCK_SIDE.min(opacity.nrows()), BLOCK_SIDE.min(opacity.ncols()));
    let mut block_differences = Vec::new();
    for channel in differences.outer_iter() {
        for (differences, opacity) in channel.exact_chunks(block).into_iter().zip(opacity.exact_chunks(block)) {
            if opacity.iter().all(|&opacity| opacity > 0.99) {
                block_differences.extend(differences.mean().map(f32::abs));
            }
        }
    }
    Ok(aview1(&block_differences).mean().is_some_and(|mean| mean <= PHOTO_TOLERANCE))
}
