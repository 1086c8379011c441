//! Iteratively reweighted least squares in each band, with every image counting equally in decibels.

use std::ops::Range;

use nalgebra::{DMatrix, DVector};

use super::inner_products::gram;

/// The mean of the images' log errors falls with each round.
const REWEIGHTING_ROUNDS: usize = 3;
/// Successive x̂₀ are almost collinear; this keeps their weights from amplifying rounding noise.
const RIDGE: f64 = 1e-9;

/// One image's part in a regression.
pub struct Example<'a> {
    pub terms: &'a [Vec<f32>],
    pub target: &'a [f32],
}

/// For each band, the weights with which each example's terms come nearest to its target.
///
/// Plain least squares would favour the busiest images and leave grain in the flat ones, so each image is weighted by
/// the inverse of its error.
pub fn regress(examples: &[Example], bands: &[Range<usize>]) -> Vec<Vec<f32>> {
    let grams_by_band = |example: &Example| -> Vec<DMatrix<f64>> {
        bands.iter().map(|band| gram(example.terms, example.target, band.clone())).collect()
    };
    let grams_by_example: Vec<_> = examples.iter().map(grams_by_band).collect();

    let mut importances = vec![1.0; examples.len()];
    let mut solutions = Vec::new();
    for _ in 0..REWEIGHTING_ROUNDS {
        let pooled_gram = |band: usize| -> DMatrix<f64> {
            grams_by_example.iter().zip(&importances).map(|(grams, &importance)| &grams[band] * importance).sum()
        };
        solutions = (0..bands.len()).map(|band| solve(&pooled_gram(band))).collect();
        importances = grams_by_example.iter().map(|grams| 1.0 / squared_error(grams, &solutions).max(1e-12)).collect();
    }
    solutions.iter().map(|weights| weights.iter().map(|&weight| weight as f32).collect()).collect()
}

/// Solves the normal equations, which the Gram matrix of the terms and the target holds.
fn solve(gram: &DMatrix<f64>) -> DVector<f64> {
    let term_count = gram.nrows() - 1;
    let mut normal = gram.view((0, 0), (term_count, term_count)).into_owned();
    // The constant keeps a term that is zero throughout the band from making the matrix singular.
    normal.set_diagonal(&normal.diagonal().map(|energy| energy * (1.0 + RIDGE) + 1e-20));
    let right_side = gram.column(term_count).rows(0, term_count).into_owned();
    normal.lu().solve(&right_side).unwrap_or_else(|| DVector::zeros(term_count))
}

/// One example's error over all bands, from its Gram matrix and the weights in each.
fn squared_error(grams: &[DMatrix<f64>], solutions: &[DVector<f64>]) -> f64 {
    let band_errors = grams.iter().zip(solutions).map(|(gram, weights)| {
        // The residual is the weighted terms less the target.
        let residual = weights.push(-1.0);
        (gram * &residual).dot(&residual)
    });
    band_errors.sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::Generator;

    #[test]
    fn each_band_gets_its_own_weights_and_an_outlier_does_not_move_them() {
        const LEN: usize = 30;
        const EDGE: usize = 11;
        let mut generator = Generator::new(1);
        let mut draw = || {
            let mut values = vec![0.0; LEN];
            generator.fill(&mut values);
            values
        };
        let mut terms = Vec::new();
        let mut targets: Vec<Vec<f32>> = Vec::new();
        for image in 0..20 {
            let a = draw();
            let b = draw();
            let noise = draw();
            let noise_scale = if image == 0 { 20.0 } else { 0.01 };
            let exact = |at: usize| if at < EDGE { 2.0 * a[at] - b[at] } else { 0.5 * b[at] };
            targets.push((0..LEN).map(|at| exact(at) + noise[at] * noise_scale).collect());
            terms.push([a, vec![0.0; LEN], b]);
        }
        let examples: Vec<Example> =
            terms.iter().zip(&targets).map(|(terms, target)| Example { terms, target }).collect();

        let weights = regress(&examples, &[0..EDGE, EDGE..LEN]).concat();
        let expected = [2.0, 0.0, -1.0, 0.0, 0.0, 0.5];
        assert!(weights.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01), "{weights:?}");
    }
}
