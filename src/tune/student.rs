//! Fits a solver's weights for one choice of times.
//!
//! At each step, the teacher's next state is regressed on the terms that the student has met on its own way there.
//! So each step also corrects the errors of those before it.

use std::ops::Range;

use anyhow::Result;

use super::bands;
use super::regression::{Example, regress};
use super::teacher::Teacher;
use crate::process::{Bands, Basis, Prediction};
use crate::sampler::{Denoiser, FittedSolver, add_scaled};

/// The terms that come before a solver's first x̂₀: the start noise and the mean image.
pub const LEADING_TERMS: usize = 2;
/// The mean image is smooth, so it is kept only in bands that end within this many coefficients of a channel.
const MEAN_COEFFICIENTS: usize = 64;

/// The terms of one trajectory so far, each as coefficients.
type Terms = Vec<Vec<f32>>;

pub struct Student<'a> {
    teacher: &'a Teacher,
    trajectories: Range<usize>,
    prediction: Prediction,
    bands: Bands,
    basis: Basis,
    /// The coefficients of the mean image.
    mean: Vec<f32>,
}

pub struct Fit {
    pub solver: FittedSolver,
    /// On the trajectories that it was fitted to.
    pub mean_psnr: f64,
}

impl<'a> Student<'a> {
    pub fn new(teacher: &'a Teacher, trajectories: Range<usize>, prediction: Prediction, steps: usize) -> Result<Self> {
        let bands = bands::choose(teacher, trajectories.clone(), LEADING_TERMS + steps);
        let mut basis = Basis::new(teacher.shape(), &bands)?;
        let mean = mean_coefficients(teacher, trajectories.clone(), &mut basis);
        Ok(Self { teacher, trajectories, prediction, bands, basis, mean })
    }

    /// Fits the solver that evaluates at these of the teacher's positions.
    pub fn fit(&mut self, denoiser: &mut dyn Denoiser, positions: &[usize]) -> Result<Fit> {
        let image_len = self.teacher.image_len();
        let start_noise = self.teacher_coefficients(0);
        let mut terms: Vec<Terms> =
            start_noise.chunks_exact(image_len).map(|noise| vec![noise.to_vec(), self.mean.clone()]).collect();
        drop(start_noise);

        let mut weights = Vec::new();
        for &position in positions {
            let state_weights = self.fit_state(&terms, position);
            let states = self.mix(&terms, &state_weights);
            let estimates = self.clean_estimates(denoiser, &states, position)?;
            for (terms, estimate) in terms.iter_mut().zip(estimates.chunks_exact(image_len)) {
                terms.push(estimate.to_vec());
            }
            weights.push(state_weights);
        }
        let image_weights = self.fit_state(&terms, self.teacher.end());
        let images = self.mix(&terms, &image_weights);
        weights.push(image_weights);

        let solver = FittedSolver {
            times: positions.iter().map(|&position| self.teacher.level(position).index).collect(),
            bands: self.bands.clone(),
            mean: self.mean_by_band(),
            weights,
            detail_filter: None,
        };
        Ok(Fit { solver, mean_psnr: self.teacher.mean_psnr(&images, self.trajectories.clone()) })
    }

    /// The coefficients of the teacher's states at `position`, one trajectory after another.
    fn teacher_coefficients(&mut self, position: usize) -> Vec<f32> {
        let mut states = self.teacher.states(self.trajectories.clone(), position);
        states.chunks_exact_mut(self.teacher.image_len()).for_each(|state| self.basis.analyse(state));
        states
    }

    /// For each band, the weights of the terms that come nearest to the teacher's states at `position`.
    fn fit_state(&mut self, terms: &[Terms], position: usize) -> Vec<Vec<f32>> {
        let targets = self.teacher_coefficients(position);
        let pairs = terms.iter().zip(targets.chunks_exact(self.teacher.image_len()));
        let examples: Vec<Example> = pairs.map(|(terms, target)| Example { terms, target }).collect();
        regress(&examples, self.basis.ranges())
    }

    /// Each trajectory's weighted sum of its terms, as pixels.
    fn mix(&mut self, terms: &[Terms], weights_by_band: &[Vec<f32>]) -> Vec<f32> {
        let image_len = self.teacher.image_len();
        let mut states = vec![0.0; terms.len() * image_len];
        for (state, terms) in states.chunks_exact_mut(image_len).zip(terms) {
            for (band, weights) in self.basis.ranges().iter().zip(weights_by_band) {
                for (term, &weight) in terms.iter().zip(weights) {
                    add_scaled(&mut state[band.clone()], weight.into(), &term[band.clone()]);
                }
            }
            self.basis.synthesise(state);
        }
        states
    }

    /// The coefficients of x̂₀ for each of the `states`.
    fn clean_estimates(&mut self, denoiser: &mut dyn Denoiser, states: &[f32], position: usize) -> Result<Vec<f32>> {
        let level = self.teacher.level(position);
        let mut values = vec![0.0; states.len()];
        denoiser.predict(states, level.index as f32, &mut values)?;
        let clean_mix = self.prediction.clean_weights(level);
        for (value, &state) in values.iter_mut().zip(states) {
            *value = clean_mix.apply(state, *value) as f32;
        }
        values.chunks_exact_mut(self.teacher.image_len()).for_each(|estimate| self.basis.analyse(estimate));
        Ok(values)
    }

    /// The mean as it is stored, with nothing for a band that is all zeros.
    fn mean_by_band(&self) -> Vec<Vec<f32>> {
        let stored = |band: &Range<usize>| {
            let values = &self.mean[band.clone()];
            if values.iter().all(|&value| value == 0.0) { Vec::new() } else { values.to_vec() }
        };
        self.basis.ranges().iter().map(stored).collect()
    }
}

/// The low frequencies of the mean of these trajectories' first x̂₀.
fn mean_coefficients(teacher: &Teacher, trajectories: Range<usize>, basis: &mut Basis) -> Vec<f32> {
    let count = trajectories.len() as f32;
    let mut mean = vec![0.0; teacher.image_len()];
    for trajectory in trajectories {
        for (sum, value) in mean.iter_mut().zip(teacher.first_estimate(trajectory)) {
            *sum += value / count;
        }
    }
    basis.analyse(&mut mean);
    let [_, height, width] = teacher.shape();
    for band in basis.ranges() {
        let end_in_channel = band.start % (height * width) + band.len();
        if end_in_channel > MEAN_COEFFICIENTS {
            mean[band.clone()].fill(0.0);
        }
    }
    mean
}
