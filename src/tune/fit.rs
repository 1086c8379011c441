//! Fits a solver's weights for one choice of times.
//!
//! Step by step, the student runs to where it has got, and the teacher's next state is regressed on
//! all that the student has seen. So each step also corrects the errors of those before it.

use std::ops::Range;

use anyhow::Result;
use nalgebra::DMatrix;

use super::regression::regress;
use super::teacher::Teacher;
use crate::process::{Bands, Basis, Prediction, radius};
use crate::sampler::{Denoiser, FittedSolver, add_scaled};

/// Each ring is this much wider than the last, since images' spectra follow a power law.
const RING_GROWTH: f32 = 1.3;
/// A ring is widened until it has this many values for each weight. More would merge the mean
/// brightness with the next ring, which costs more than the noise that it saves.
const VALUES_FOR_A_WEIGHT: usize = 5;
/// The mean image is smooth, so it is kept only in bands that end within this many coefficients.
const MEAN_COEFFICIENTS: usize = 64;

pub struct Student<'a> {
    teacher: &'a Teacher,
    trajectories: Range<usize>,
    prediction: Prediction,
    bands: Bands,
    basis: Basis,
    mean: Vec<f32>,
}

impl<'a> Student<'a> {
    pub fn new(
        teacher: &'a Teacher,
        trajectories: Range<usize>,
        shape: [usize; 3],
        prediction: Prediction,
        steps: usize,
    ) -> Result<Self> {
        let least = (VALUES_FOR_A_WEIGHT * (steps + 2)).div_ceil(trajectories.len());
        let bands = Bands {
            components: principal_colours(teacher, trajectories.clone(), shape[0]),
            edges: ring_edges([shape[1], shape[2]], least),
        };
        let mut basis = Basis::new(shape, &bands)?;
        let mut mean = vec![0.0; shape.iter().product()];
        for trajectory in trajectories.clone() {
            mean.iter_mut()
                .zip(teacher.first_estimate(trajectory))
                .for_each(|(mean, value)| *mean += value / trajectories.len() as f32);
        }
        basis.analyse(&mut mean);
        for band in
            basis.ranges().iter().filter(|band| band.start % (shape[1] * shape[2]) + band.len() > MEAN_COEFFICIENTS)
        {
            mean[band.clone()].fill(0.0);
        }
        Ok(Self { teacher, trajectories, prediction, bands, basis, mean })
    }

    /// The teacher's states at `position`, as coefficients.
    fn targets(&mut self, position: usize) -> Vec<Vec<f32>> {
        let mut states: Vec<Vec<f32>> =
            self.trajectories.clone().map(|trajectory| self.teacher.state(trajectory, position).into()).collect();
        states.iter_mut().for_each(|state| self.basis.analyse(state));
        states
    }

    /// The solver that evaluates at these of the teacher's positions, and its mean PSNR on the
    /// trajectories that it was fitted to.
    pub fn fit(&mut self, network: &mut dyn Denoiser, positions: &[usize]) -> Result<(FittedSolver, f64)> {
        let (image_len, bands) = (self.mean.len(), self.basis.ranges().to_vec());
        // For each trajectory, the terms so far.
        let mut known: Vec<Vec<Vec<f32>>> =
            self.targets(0).into_iter().map(|noise| vec![noise, self.mean.clone()]).collect();
        let (mut weights, mut states) = (Vec::new(), vec![0.0; known.len() * image_len]);
        for &position in positions.iter().chain([&self.teacher.end()]) {
            let targets = self.targets(position);
            let images: Vec<Vec<&[f32]>> = known
                .iter()
                .zip(&targets)
                .map(|(terms, target)| terms.iter().chain([target]).map(Vec::as_slice).collect())
                .collect();
            let mix = regress(&images, &bands);
            states.fill(0.0);
            for (state, terms) in states.chunks_exact_mut(image_len).zip(&known) {
                for (band, mix) in bands.iter().zip(&mix) {
                    terms.iter().zip(mix).for_each(|(term, &weight)| {
                        add_scaled(&mut state[band.clone()], weight.into(), &term[band.clone()])
                    });
                }
                self.basis.synthesise(state);
            }
            weights.push(mix);
            if position < self.teacher.end() {
                known
                    .iter_mut()
                    .zip(self.estimates(network, &states, position)?)
                    .for_each(|(terms, clean)| terms.push(clean));
            }
        }

        let scores = states
            .chunks_exact(image_len)
            .zip(self.trajectories.clone())
            .map(|(image, trajectory)| self.teacher.psnr(image, trajectory));
        let kept = |band: &Range<usize>| {
            Some(self.mean[band.clone()].to_vec()).filter(|mean| mean.iter().any(|&value| value != 0.0))
        };
        let solver = FittedSolver {
            times: positions.iter().map(|&position| self.teacher.levels[position].index).collect(),
            bands: self.bands.clone(),
            mean: bands.iter().map(|band| kept(band).unwrap_or_default()).collect(),
            weights,
            calm: None,
        };
        Ok((solver, scores.sum::<f64>() / known.len() as f64))
    }

    /// The coefficients of x̂₀ for each of the `states`.
    fn estimates(&mut self, network: &mut dyn Denoiser, states: &[f32], position: usize) -> Result<Vec<Vec<f32>>> {
        let level = self.teacher.levels[position];
        let mut outputs = vec![0.0; states.len()];
        network.predict(states, level.index as f32, &mut outputs)?;
        let (of_state, of_output) = self.prediction.clean_weights(level);
        outputs.iter_mut().zip(states).for_each(|(output, &state)| {
            *output = (of_state * f64::from(state) + of_output * f64::from(*output)) as f32
        });
        outputs.chunks_exact_mut(self.mean.len()).for_each(|clean| self.basis.analyse(clean));
        Ok(outputs.chunks_exact(self.mean.len()).map(Vec::from).collect())
    }
}

/// The axes along which the images' colours vary independently, widest first. Brightness rises out
/// of the noise long before hue does, so they need different weights.
fn principal_colours(teacher: &Teacher, trajectories: Range<usize>, channels: usize) -> Vec<Vec<f32>> {
    let images = trajectories.map(|trajectory| teacher.state(trajectory, teacher.end()));
    let moments = images
        .map(|image| DMatrix::from_column_slice(image.len() / channels, channels, image).cast::<f64>())
        .map(|pixels| pixels.tr_mul(&pixels));
    let axes = moments.sum::<DMatrix<f64>>().symmetric_eigen();
    let mut order: Vec<usize> = (0..channels).collect();
    order.sort_by(|&a, &b| axes.eigenvalues[b].total_cmp(&axes.eigenvalues[a]));
    order.into_iter().map(|axis| axes.eigenvectors.column(axis).iter().map(|&weight| weight as f32).collect()).collect()
}

/// Edges between rings that each hold at least `least` coefficients.
fn ring_edges(size: [usize; 2], least: usize) -> Vec<f32> {
    let radii: Vec<f32> = (0..size[0] * size[1]).map(|place| radius(size, place / size[1], place % size[1])).collect();
    let (mut edges, mut inside) = (Vec::new(), 0);
    for edge in std::iter::successors(Some(0.5f32), |edge| Some((edge * RING_GROWTH).max(edge + 1.0))) {
        let count = radii.iter().filter(|&&radius| radius < edge).count();
        if radii.len() - count < least {
            break;
        }
        if count - inside >= least {
            edges.push(edge);
            inside = count;
        }
    }
    edges
}
