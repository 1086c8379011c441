//! From the size that is asked for to the size that the networks work at.

use anyhow::Result;
use ndarray::{Array, Array3, ArrayView, Axis, RemoveAxis, s};

use crate::bundle::Manifest;
use crate::error::{Field, InvalidRequest, require};
use crate::picture::LONGEST_SIDE;

#[derive(Clone, Copy, PartialEq)]
pub struct Size {
    /// That of what is denoised.
    pub sample_shape: [usize; 3],
    /// That of the images that the caller gets. A latent model's may be a little less than its decoder makes.
    pub image_shape: [usize; 3],
}

impl Size {
    /// With nothing cropped.
    pub fn of_sample(manifest: &Manifest, sample_shape: [usize; 3]) -> Self {
        Self { sample_shape, image_shape: manifest.image_shape(sample_shape) }
    }

    /// The one that the model was exported with, or else trained at.
    pub fn usual(manifest: &Manifest) -> Result<Self> {
        let trained =
            Self { sample_shape: manifest.sample_shape, image_shape: manifest.image_shape(manifest.sample_shape) };
        trained.resized(manifest, manifest.preset.width, manifest.preset.height)
    }

    /// This size, with the sides changed that are given.
    pub fn resized(self, manifest: &Manifest, width: Option<usize>, height: Option<usize>) -> Result<Self> {
        let [image_channels, usual_height, usual_width] = self.image_shape;
        let height = height.unwrap_or(usual_height);
        let width = width.unwrap_or(usual_width);
        let sample_height = sample_side(manifest, Field::Height, height, usual_height)?;
        let sample_width = sample_side(manifest, Field::Width, width, usual_width)?;
        Ok(Self {
            sample_shape: [self.sample_shape[0], sample_height, sample_width],
            image_shape: [image_channels, height, width],
        })
    }

    /// The top left part of a decoded image.
    pub fn crop(self, decoded: Array3<f32>) -> Array3<f32> {
        let [_, height, width] = self.image_shape;
        if decoded.shape() == self.image_shape {
            return decoded;
        }
        decoded.slice(s![.., ..height, ..width]).as_standard_layout().into_owned()
    }
}

fn sample_side(manifest: &Manifest, field: Field, wanted: usize, usual: usize) -> Result<usize> {
    let is_fixed = manifest.size_multiple.is_none();
    require!(!is_fixed || wanted == usual, field, " is {wanted}, but this model's graph is fixed at {usual}");
    // A model on pixels is mostly so small that a few more of them would give another picture.
    let is_cropped = manifest.latent.is_some() && (1..=LONGEST_SIDE).contains(&wanted);
    let made = if is_cropped { wanted.next_multiple_of(manifest.side_multiple()) } else { wanted };
    match manifest.fault_of_side(field, made) {
        Some(fault) => Err(InvalidRequest(fault).into()),
        None => Ok(made / manifest.factor()),
    }
}

/// An image or a mask, with its last rows and columns repeated up to this height and width.
pub fn extended<T: Copy, D: RemoveAxis>(picture: ArrayView<T, D>, [height, width]: [usize; 2]) -> Array<T, D> {
    let rows = picture.ndim() - 2;
    let mut shape = picture.raw_dim();
    shape[rows] = height;
    shape[rows + 1] = width;
    let nearest =
        |axis: usize, side: usize| (0..side).map(|at| at.min(picture.len_of(Axis(axis)) - 1)).collect::<Vec<_>>();
    if shape == picture.raw_dim() {
        return picture.to_owned();
    }
    picture.select(Axis(rows), &nearest(rows, height)).select(Axis(rows + 1), &nearest(rows + 1, width))
}
