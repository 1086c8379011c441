//! Chooses the bands of a solver: the axes of colour, and the rings of spatial frequency, that get their own weights.

use std::ops::Range;

use nalgebra::DMatrix;

use super::teacher::Teacher;
use crate::process::{Bands, radius};

/// Each ring is this much wider than the last, since images' spectra follow a power law.
const RING_GROWTH: f32 = 1.3;
/// A ring is widened until the trajectories hold this many values in it for each weight. A higher number would merge
/// the mean brightness with the next ring, which costs more than the overfitting that it prevents.
const VALUES_PER_WEIGHT: usize = 5;

/// Bands in which these trajectories suffice to fit `weight_count` weights.
pub fn choose(teacher: &Teacher, trajectories: Range<usize>, weight_count: usize) -> Bands {
    let [channels, height, width] = teacher.shape();
    let smallest_ring = (VALUES_PER_WEIGHT * weight_count).div_ceil(trajectories.len());
    Bands {
        components: principal_colours(trajectories.map(|trajectory| teacher.image(trajectory)), channels),
        edges: ring_edges(height, width, smallest_ring),
    }
}

/// The principal components of the images' colours, strongest first. Brightness rises out of the noise long before
/// hue does, so they need different weights.
fn principal_colours<'a>(images: impl Iterator<Item = &'a [f32]>, channels: usize) -> Vec<Vec<f32>> {
    let second_moments = images.map(|image| {
        let pixels = DMatrix::from_column_slice(image.len() / channels, channels, image).cast::<f64>();
        pixels.tr_mul(&pixels)
    });
    let eigen = second_moments.sum::<DMatrix<f64>>().symmetric_eigen();
    let mut order: Vec<usize> = (0..channels).collect();
    order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
    let component = |axis: usize| eigen.eigenvectors.column(axis).iter().map(|&weight| weight as f32).collect();
    order.into_iter().map(component).collect()
}

/// The edges between rings that each hold at least `smallest_ring` coefficients.
fn ring_edges(height: usize, width: usize, smallest_ring: usize) -> Vec<f32> {
    let radii: Vec<f32> = (0..height * width).map(|at| radius([height, width], at / width, at % width)).collect();
    let candidates = std::iter::successors(Some(0.5f32), |edge| Some((edge * RING_GROWTH).max(edge + 1.0)));
    let mut edges = Vec::new();
    let mut inside_last_edge = 0;
    for edge in candidates {
        let inside = radii.iter().filter(|&&radius| radius < edge).count();
        if radii.len() - inside < smallest_ring {
            break;
        }
        if inside - inside_last_edge >= smallest_ring {
            edges.push(edge);
            inside_last_edge = inside;
        }
    }
    edges
}
