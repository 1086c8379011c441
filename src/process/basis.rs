//! An orthonormal basis of images whose coefficients fall into bands.

use std::f64::consts::PI;
use std::ops::Range;

use anyhow::{Result, ensure};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Array3, ArrayView2, ArrayViewMut2, Axis};
use serde::{Deserialize, Serialize};

/// Colour components, each cut into rings of spatial frequency.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bands {
    /// The rows of an orthonormal matrix that takes channels to components.
    pub components: Vec<Vec<f32>>,
    /// The radii between rings, in half-cycles across the image's longer side.
    pub edges: Vec<f32>,
}

/// The type-II DCT of each colour component, with the coefficients sorted by band.
#[derive(Clone, Debug)]
pub struct Basis {
    /// The matrices for channels, rows and columns.
    matrices: [Array2<f32>; 3],
    /// The place in `[component][y][x]` of each sorted coefficient.
    order: Vec<usize>,
    ranges: Vec<Range<usize>>,
    scratch: [Array3<f32>; 2],
}

fn dct(len: usize) -> Array2<f32> {
    Array2::from_shape_fn((len, len), |(frequency, at)| {
        let weight = if frequency == 0 { 1.0 } else { 2.0 } / len as f64;
        (weight.sqrt() * (PI * frequency as f64 * (at as f64 + 0.5) / len as f64).cos()) as f32
    })
}

/// The sum of the two spatial frequencies at `(y, x)`. Pictures have more energy along the axes than
/// along the diagonals, so diamonds follow their spectrum better than circles.
pub fn radius([height, width]: [usize; 2], y: usize, x: usize) -> f32 {
    (height.max(width) * (y * width + x * height)) as f32 / (height * width) as f32
}

impl Basis {
    pub fn new(shape @ [channels, height, width]: [usize; 3], bands: &Bands) -> Result<Self> {
        let is_square = bands.components.len() == channels && bands.components.iter().all(|row| row.len() == channels);
        ensure!(is_square, "components is not a {channels} by {channels} matrix");
        let rings = bands.edges.len() + 1;
        let band = |place: usize| {
            let radius = radius([height, width], place / width % height, place % width);
            place / (height * width) * rings + bands.edges.iter().filter(|&&edge| edge <= radius).count()
        };
        let mut sorted: Vec<_> = (0..channels * height * width).map(|place| (band(place), place)).collect();
        sorted.sort_unstable();
        let start = |band: usize| sorted.partition_point(|&(other, _)| other < band);
        Ok(Self {
            matrices: [
                Array2::from_shape_vec((channels, channels), bands.components.concat())?,
                dct(height),
                dct(width),
            ],
            ranges: (0..channels * rings).map(|band| start(band)..start(band + 1)).collect(),
            order: sorted.into_iter().map(|(_, place)| place).collect(),
            scratch: [Array3::zeros(shape), Array3::zeros(shape)],
        })
    }

    /// Each channel's DCT, in the order of the pixels, as one band.
    pub fn plain(shape @ [channels, height, width]: [usize; 3]) -> Self {
        Self {
            matrices: [Array2::eye(channels), dct(height), dct(width)],
            order: (0..channels * height * width).collect(),
            ranges: std::iter::once(0..channels * height * width).collect(),
            scratch: [Array3::zeros(shape), Array3::zeros(shape)],
        }
    }

    /// Where each band's coefficients lie.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// Replaces an image by its coefficients.
    pub fn analyse(&mut self, values: &mut [f32]) {
        flat(&mut self.scratch[0]).copy_from_slice(values);
        self.transform(false);
        let transformed = flat(&mut self.scratch[1]);
        values.iter_mut().zip(&self.order).for_each(|(value, &place)| *value = transformed[place]);
    }

    /// Replaces coefficients by their image.
    pub fn synthesise(&mut self, values: &mut [f32]) {
        let unsorted = flat(&mut self.scratch[0]);
        values.iter().zip(&self.order).for_each(|(&value, &place)| unsorted[place] = value);
        self.transform(true);
        values.copy_from_slice(flat(&mut self.scratch[1]));
    }

    /// From the first scratch array to the second.
    fn transform(&mut self, inverse: bool) {
        let [colour, vertical, horizontal] =
            self.matrices.each_ref().map(|matrix| if inverse { matrix.t() } else { matrix.view() });
        let [first, second] = &mut self.scratch;
        let multiply = |left: ArrayView2<f32>, right: ArrayView2<f32>, mut out: ArrayViewMut2<f32>| {
            general_mat_mul(1.0, &left, &right, 0.0, &mut out)
        };
        for (mut out, weights) in second.axis_iter_mut(Axis(0)).zip(colour.rows()) {
            out.fill(0.0);
            first.outer_iter().zip(weights).for_each(|(channel, &weight)| out.scaled_add(weight, &channel));
        }
        for (mut plane, mut halfway) in second.outer_iter_mut().zip(first.outer_iter_mut()) {
            multiply(vertical, plane.view(), halfway.view_mut());
            multiply(halfway.view(), horizontal.t(), plane.view_mut());
        }
    }
}

fn flat(array: &mut Array3<f32>) -> &mut [f32] {
    array.as_slice_mut().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wave_lands_in_its_band_and_comes_back() {
        let bands = Bands { components: vec![vec![0.6, 0.8], vec![-0.8, 0.6]], edges: vec![0.5, 2.5, 3.5] };
        let mut basis = Basis::new([2, 4, 8], &bands).unwrap();
        // Three half-cycles across the width, in the second component.
        let wave = |place: usize| {
            [-0.8, 0.6][place / 32] * (3.0 * std::f32::consts::PI * ((place % 8) as f32 + 0.5) / 8.0).cos()
        };
        let image: Vec<f32> = (0..64).map(wave).collect();
        let mut values = image.clone();
        basis.analyse(&mut values);
        for (band, range) in basis.ranges().iter().enumerate() {
            let energy: f32 = values[range.clone()].iter().map(|value| value * value).sum();
            assert!((energy - if band == 6 { 16.0 } else { 0.0 }).abs() < 1e-4, "band {band} has {energy}");
        }
        basis.synthesise(&mut values);
        assert!(values.iter().zip(image).all(|(a, b)| (a - b).abs() < 1e-5));
    }
}
