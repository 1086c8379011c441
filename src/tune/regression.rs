//! Least squares in each band, with every image counting equally in decibels.

use std::ops::Range;

use nalgebra::{DMatrix, DVector};

/// Rounds of reweighting. The mean of log errors falls with each.
const ROUNDS: usize = 3;
/// Successive x̂₀ are almost collinear; this keeps their weights from amplifying rounding noise.
const RIDGE: f64 = 1e-9;

pub fn dot(left: &[f32], right: &[f32]) -> f64 {
    let ((left_fours, left_rest), (right_fours, right_rest)) = (left.as_chunks::<4>(), right.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (left, right) in left_fours.iter().zip(right_fours) {
        sums = std::array::from_fn(|lane| sums[lane] + f64::from(left[lane]) * f64::from(right[lane]));
    }
    sums.iter().sum::<f64>() + left_rest.iter().zip(right_rest).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
}

/// The products of each pair of vectors, within a band.
pub fn gram(vectors: &[&[f32]], band: &Range<usize>) -> DMatrix<f64> {
    let product = |row: usize, column: usize| {
        if row < column { 0.0 } else { dot(&vectors[row][band.clone()], &vectors[column][band.clone()]) }
    };
    let mut gram = DMatrix::from_fn(vectors.len(), vectors.len(), product);
    gram.fill_upper_triangle_with_lower_triangle();
    gram
}

/// The weights, for each band, that best make each image's last vector from its others.
///
/// Plain least squares would serve the busiest images and leave grain in the flat ones, so each
/// image is weighted by the inverse of its error.
pub fn regress(images: &[Vec<&[f32]>], bands: &[Range<usize>]) -> Vec<Vec<f32>> {
    let terms = images[0].len() - 1;
    let grams: Vec<Vec<_>> =
        images.iter().map(|vectors| bands.iter().map(|band| gram(vectors, band)).collect()).collect();

    let (mut importance, mut solutions) = (vec![1.0; images.len()], Vec::new());
    for _ in 0..ROUNDS {
        let pooled = |band: usize| grams.iter().zip(&importance).map(|(grams, &weight)| &grams[band] * weight).sum();
        solutions = (0..bands.len()).map(|band| solve(&pooled(band))).collect();
        let error = |grams: &Vec<DMatrix<f64>>| {
            grams.iter().zip(&solutions).map(|(gram, weights)| (gram * weights).dot(weights)).sum::<f64>()
        };
        importance = grams.iter().map(|grams| 1.0 / error(grams).max(1e-12)).collect();
    }
    solutions.iter().map(|weights| weights.iter().take(terms).map(|&weight| weight as f32).collect()).collect()
}

/// The regression's weights, and then −1 for its target.
fn solve(gram: &DMatrix<f64>) -> DVector<f64> {
    let terms = gram.nrows() - 1;
    let mut normal = gram.view((0, 0), (terms, terms)).into_owned();
    // The constant keeps a term that is zero throughout the band from making it singular.
    normal.set_diagonal(&normal.diagonal().map(|energy| energy * (1.0 + RIDGE) + 1e-20));
    let target = gram.column(terms).rows(0, terms).into_owned();
    normal.lu().solve(&target).unwrap_or_else(|| DVector::zeros(terms)).push(-1.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::Generator;

    #[test]
    fn each_band_gets_its_own_weights_and_a_wild_image_does_not_move_them() {
        let mut generator = Generator::new(1);
        let mut draw = || {
            let mut values = vec![0.0; 30];
            generator.fill(&mut values);
            values
        };
        let images: Vec<[Vec<f32>; 4]> = (0..20)
            .map(|image| {
                let (a, b, noise) = (draw(), draw(), draw());
                let exact = |at: usize| if at < 11 { 2.0 * a[at] - b[at] } else { 0.5 * b[at] };
                let target = (0..30).map(|at| exact(at) + noise[at] * if image == 0 { 20.0 } else { 0.01 }).collect();
                [a, vec![0.0; 30], b, target]
            })
            .collect();
        let images: Vec<Vec<&[f32]>> =
            images.iter().map(|vectors| vectors.iter().map(Vec::as_slice).collect()).collect();
        let weights = regress(&images, &[0..11, 11..30]).concat();
        assert!(weights.iter().zip([2.0, 0.0, -1.0, 0.0, 0.0, 0.5]).all(|(a, b)| (a - b).abs() < 0.01), "{weights:?}");
    }
}
