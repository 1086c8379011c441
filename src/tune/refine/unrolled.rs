//! A solver's steps unrolled into one differentiable function, from its weights and times to the images' errors.

use std::ops::Range;

use anyhow::Result;
use nalgebra::DVector;

use crate::backend::cpu::tape::Tape;
use crate::bundle::Input;
use crate::bundle::names::{PREDICTION, SAMPLE, TIMESTEP};
use crate::checkpoint::adapter::AdaptedTensors;
use crate::process::{Basis, Mix, Schedule};
use crate::sampler::{FittedSolver, add_scaled};
use crate::tune::inner_products::dot;
use crate::tune::student::LEADING_TERMS;
use crate::tune::teacher::Teacher;

/// The step of the finite difference that gives the gradient of a time.
pub const TIME_DELTA: f64 = 0.1;

/// `[state][band]`, as a solver's weights are.
pub type ByStateAndBand<T> = Vec<Vec<T>>;

/// What a forward pass has computed. Each vector holds the coefficients of all its images.
pub struct Rollout {
    /// The start noise, the mean, and each x̂₀.
    pub terms: Vec<Vec<f32>>,
    /// Each evaluation's input, and then the images.
    pub states: Vec<Vec<f32>>,
}

impl Rollout {
    /// The terms that state `n` is a sum of.
    pub fn terms_of_state(&self, n: usize) -> &[Vec<f32>] {
        &self.terms[..LEADING_TERMS + n]
    }
}

/// The gradient of the sum of the images' log errors, up to constant factors, which Adam ignores.
pub struct Gradient {
    pub weights: ByStateAndBand<DVector<f64>>,
    pub times: Vec<f64>,
}

pub struct UnrolledSolver<'a> {
    pub solver: FittedSolver,
    /// How each x̂₀ is made from a state and the network's output. These stay fixed while the times move, so that a
    /// time matters only to the network.
    pub clean_mixes: Vec<Mix>,
    pub teacher: &'a Teacher,
    tape: Tape,
    network_weights: AdaptedTensors,
    basis: Basis,
    /// The coefficients of the mean image.
    mean: Vec<f32>,
}

/// An image's squared error, kept above zero so that it can be divided by.
pub fn squared_error(error: &[f32]) -> f64 {
    dot(error, error).max(1e-9)
}

impl<'a> UnrolledSolver<'a> {
    pub fn new(
        solver: FittedSolver,
        teacher: &'a Teacher,
        schedule: &Schedule,
        tape: Tape,
        network_weights: AdaptedTensors,
    ) -> Result<Self> {
        let basis = Basis::new(teacher.shape(), &solver.bands)?;
        let mean = solver.mean_coefficients(&basis)?;
        let prediction = schedule.config().prediction_type;
        let clean_mixes = solver.times.iter().map(|&time| prediction.clean_weights(schedule.at(time))).collect();
        Ok(Self { solver, clean_mixes, teacher, tape, network_weights, basis, mean })
    }

    pub fn steps(&self) -> usize {
        self.solver.times.len()
    }

    /// The most trajectories that one call of [`Self::forward`] takes.
    pub fn pass_size(&self) -> usize {
        self.tape.images()
    }

    /// A value for each state and band, made from the number of its terms.
    pub fn by_state_and_band<T>(&self, make: impl Fn(usize) -> T) -> ByStateAndBand<T> {
        self.solver.weights.iter().map(|bands| bands.iter().map(|weights| make(weights.len())).collect()).collect()
    }

    /// Where a band lies in each image of a vector of this length.
    pub fn band_ranges(&self, band: usize, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let band = self.basis.ranges()[band].clone();
        (0..len).step_by(self.basis.image_len()).map(move |image| image + band.start..image + band.end)
    }

    /// The coefficients of the teacher's states at `position`.
    pub fn teacher_coefficients(&mut self, trajectories: &[usize], position: usize) -> Vec<f32> {
        self.analyse(self.teacher.states(trajectories.iter().copied(), position))
    }

    /// Runs the solver from these trajectories' start noise.
    pub fn forward(&mut self, trajectories: &[usize]) -> Result<Rollout> {
        let mut terms = vec![self.teacher_coefficients(trajectories, 0), self.mean.repeat(trajectories.len())];
        let mut states = Vec::new();
        for n in 0..=self.steps() {
            let mut state = vec![0.0; trajectories.len() * self.basis.image_len()];
            for (term, values) in terms.iter().enumerate() {
                self.add_weighted(n, term, values, &mut state);
            }
            if n < self.steps() {
                terms.push(self.clean_estimate(n, &state)?);
            }
            states.push(state);
        }
        Ok(Rollout { terms, states })
    }

    /// The gradient for a batch of trajectories, which takes as many passes as the tape's memory calls for.
    pub fn gradient(&mut self, batch: &[usize]) -> Result<Gradient> {
        let mut gradient = Gradient { weights: self.by_state_and_band(DVector::zeros), times: vec![0.0; self.steps()] };
        for trajectories in batch.chunks(self.pass_size()) {
            let rollout = self.forward(trajectories)?;
            self.backward(trajectories, &rollout, &mut gradient)?;
        }
        Ok(gradient)
    }

    /// Adds to `gradient`. It must directly follow the forward pass that made `rollout`.
    fn backward(&mut self, trajectories: &[usize], rollout: &Rollout, gradient: &mut Gradient) -> Result<()> {
        let steps = self.steps();
        let image_gradient = self.loss_gradient(trajectories, &rollout.states[steps]);
        let mut term_gradients = vec![vec![0.0; image_gradient.len()]; rollout.terms.len()];
        self.backward_through_sum(steps, rollout, &image_gradient, &mut term_gradients, gradient);
        for n in (0..steps).rev() {
            // The tape holds one evaluation, which at first is the last. The others are computed again.
            if n + 1 < steps {
                self.run_network(n, &rollout.states[n])?;
            }
            let state_gradient = self.backward_through_network(n, &term_gradients[LEADING_TERMS + n], gradient)?;
            self.backward_through_sum(n, rollout, &state_gradient, &mut term_gradients, gradient);
        }
        Ok(())
    }

    /// The gradient of each image's log error with respect to its coefficients.
    fn loss_gradient(&mut self, trajectories: &[usize], images: &[f32]) -> Vec<f32> {
        let teacher = self.teacher;
        let mut errors = self.synthesise(images.to_vec());
        for (image, &trajectory) in errors.chunks_exact_mut(teacher.image_len()).zip(trajectories) {
            for (value, &target) in image.iter_mut().zip(teacher.image(trajectory)) {
                let target = teacher.clip(target);
                // A value beyond the bound is right if the teacher's is clipped there too.
                *value = if teacher.clip(*value) == target { 0.0 } else { *value - target };
            }
            let factor = 1.0 / squared_error(image) as f32;
            image.iter_mut().for_each(|error| *error *= factor);
        }
        self.analyse(errors)
    }

    /// Passes the gradient of state `n` on to its terms and its weights.
    fn backward_through_sum(
        &self,
        n: usize,
        rollout: &Rollout,
        state_gradient: &[f32],
        term_gradients: &mut [Vec<f32>],
        gradient: &mut Gradient,
    ) {
        for (term, values) in rollout.terms_of_state(n).iter().enumerate() {
            self.add_weighted(n, term, state_gradient, &mut term_gradients[term]);
            for (band, weight_gradients) in gradient.weights[n].iter_mut().enumerate() {
                let ranges = self.band_ranges(band, values.len());
                let by_image = ranges.map(|range| dot(&state_gradient[range.clone()], &values[range]));
                weight_gradients[term] += by_image.sum::<f64>();
            }
        }
    }

    /// From the gradient of the x̂₀ of evaluation `n`, which the tape must hold, to that of its state.
    /// The gradient of its time is added to `gradient`.
    fn backward_through_network(
        &mut self,
        n: usize,
        clean_gradient: &[f32],
        gradient: &mut Gradient,
    ) -> Result<Vec<f32>> {
        let Mix { of_state, of_output } = self.clean_mixes[n];
        let output_gradient = self.synthesise(clean_gradient.iter().map(|value| of_output as f32 * value).collect());
        self.tape.backward(&mut self.network_weights, PREDICTION, &output_gradient)?;
        let mut sample_gradient = vec![0.0; output_gradient.len()];
        self.tape.input_gradient(SAMPLE, &mut sample_gradient)?;

        // The tape wants every input here, but reads only the shared ones, so any values will do for the sample.
        let later_time = [self.solver.times[n] as f32 + TIME_DELTA as f32];
        let nearby = [Input::floats(SAMPLE, &sample_gradient[..]), Input::floats(TIMESTEP, &later_time[..])];
        gradient.times[n] += self.tape.change_towards(&nearby)?;

        let mut state_gradient = self.analyse(sample_gradient);
        add_scaled(&mut state_gradient, of_state, clean_gradient);
        Ok(state_gradient)
    }

    /// The coefficients of evaluation `n`'s x̂₀.
    fn clean_estimate(&mut self, n: usize, state: &[f32]) -> Result<Vec<f32>> {
        self.run_network(n, state)?;
        let mut output = vec![0.0; state.len()];
        self.tape.output(PREDICTION, &mut output)?;
        let output = self.analyse(output);
        let clean_mix = self.clean_mixes[n];
        Ok(state.iter().zip(output).map(|(&state, output)| clean_mix.apply(state, output) as f32).collect())
    }

    /// Records evaluation `n` on the tape.
    fn run_network(&mut self, n: usize, state: &[f32]) -> Result<()> {
        let pixels = self.synthesise(state.to_vec());
        let time = [self.solver.times[n] as f32];
        self.tape.forward(&self.network_weights, &[Input::floats(SAMPLE, pixels), Input::floats(TIMESTEP, &time[..])])
    }

    /// Adds `values` to `sums`, with the weight that this term has in each band of state `n`.
    fn add_weighted(&self, n: usize, term: usize, values: &[f32], sums: &mut [f32]) {
        for (band, weights) in self.solver.weights[n].iter().enumerate() {
            for range in self.band_ranges(band, sums.len()) {
                add_scaled(&mut sums[range.clone()], weights[term].into(), &values[range]);
            }
        }
    }

    fn analyse(&mut self, mut images: Vec<f32>) -> Vec<f32> {
        images.chunks_exact_mut(self.basis.image_len()).for_each(|image| self.basis.analyse(image));
        images
    }

    fn synthesise(&mut self, mut images: Vec<f32>) -> Vec<f32> {
        images.chunks_exact_mut(self.basis.image_len()).for_each(|image| self.basis.synthesise(image));
        images
    }
}
