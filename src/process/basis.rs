//! An orthonormal basis of images whose coefficients fall into bands.

use std::f64::consts::PI;
use std::ops::Range;

use anyhow::{Result, ensure};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Array3, ArrayView2, Axis};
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
    /// From channels to components.
    colour: Array2<f32>,
    vertical_dct: Array2<f32>,
    horizontal_dct: Array2<f32>,
    /// The place in `[component][y][x]` of each sorted coefficient.
    order: Vec<usize>,
    ranges: Vec<Range<usize>>,
    /// What `transform` reads, and then overwrites.
    input: Array3<f32>,
    output: Array3<f32>,
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Inverse,
}

impl Direction {
    /// An orthonormal matrix's inverse is its transpose.
    fn orient(self, matrix: &Array2<f32>) -> ArrayView2<'_, f32> {
        match self {
            Self::Forward => matrix.view(),
            Self::Inverse => matrix.t(),
        }
    }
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
        let band_of: Vec<usize> = (0..channels * height * width).map(band).collect();
        let mut order: Vec<usize> = (0..band_of.len()).collect();
        // The sort must be stable: stored solvers list a band's coefficients in the order of their places.
        order.sort_by_key(|&place| band_of[place]);
        let start = |band: usize| order.partition_point(|&place| band_of[place] < band);
        Ok(Self {
            colour: Array2::from_shape_vec((channels, channels), bands.components.concat())?,
            ranges: (0..channels * rings).map(|band| start(band)..start(band + 1)).collect(),
            order,
            ..Self::plain(shape)
        })
    }

    /// Each channel's DCT, in the order of the pixels, as one band.
    pub fn plain(shape @ [channels, height, width]: [usize; 3]) -> Self {
        Self {
            colour: Array2::eye(channels),
            vertical_dct: dct(height),
            horizontal_dct: dct(width),
            order: (0..channels * height * width).collect(),
            ranges: std::iter::once(0..channels * height * width).collect(),
            input: Array3::zeros(shape),
            output: Array3::zeros(shape),
        }
    }

    /// The number of coefficients of an image.
    pub fn image_len(&self) -> usize {
        self.order.len()
    }

    /// Where each band's coefficients lie.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// Replaces an image by its coefficients.
    pub fn analyse(&mut self, values: &mut [f32]) {
        flat(&mut self.input).copy_from_slice(values);
        self.transform(Direction::Forward);
        let transformed = flat(&mut self.output);
        values.iter_mut().zip(&self.order).for_each(|(value, &place)| *value = transformed[place]);
    }

    /// Replaces coefficients by their image.
    pub fn synthesise(&mut self, values: &mut [f32]) {
        let unsorted = flat(&mut self.input);
        values.iter().zip(&self.order).for_each(|(&value, &place)| unsorted[place] = value);
        self.transform(Direction::Inverse);
        values.copy_from_slice(flat(&mut self.output));
    }

    /// From `input` to `output`.
    fn transform(&mut self, direction: Direction) {
        let colour = direction.orient(&self.colour);
        let vertical = direction.orient(&self.vertical_dct);
        let horizontal = direction.orient(&self.horizontal_dct);
        for (mut plane, weights) in self.output.axis_iter_mut(Axis(0)).zip(colour.rows()) {
            plane.fill(0.0);
            self.input.outer_iter().zip(weights).for_each(|(channel, &weight)| plane.scaled_add(weight, &channel));
        }
        for (mut plane, mut halfway) in self.output.outer_iter_mut().zip(self.input.outer_iter_mut()) {
            general_mat_mul(1.0, &vertical, &plane, 0.0, &mut halfway);
            general_mat_mul(1.0, &halfway, &horizontal.t(), 0.0, &mut plane);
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
