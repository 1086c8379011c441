//! Inner products of `f32` vectors, summed in `f64`.

use std::ops::Range;

use nalgebra::DMatrix;

/// Independent sums, which the compiler can keep in one vector register.
const LANES: usize = 4;

pub fn dot(left: &[f32], right: &[f32]) -> f64 {
    let (left_chunks, left_rest) = left.as_chunks::<LANES>();
    let (right_chunks, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + f64::from(left[lane]) * f64::from(right[lane]));
    }
    let rest: f64 = left_rest.iter().zip(right_rest).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
    sums.iter().sum::<f64>() + rest
}

/// The Gram matrix of the `terms` and then the `target`, each cut to `range`.
pub fn gram(terms: &[Vec<f32>], target: &[f32], range: Range<usize>) -> DMatrix<f64> {
    let vectors: Vec<&[f32]> =
        terms.iter().map(Vec::as_slice).chain([target]).map(|vector| &vector[range.clone()]).collect();
    let lower_triangle =
        |row: usize, column: usize| if row < column { 0.0 } else { dot(vectors[row], vectors[column]) };
    let mut gram = DMatrix::from_fn(vectors.len(), vectors.len(), lower_triangle);
    gram.fill_upper_triangle_with_lower_triangle();
    gram
}
