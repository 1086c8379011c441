//! Refines all of a solver's weights and times together, by gradients through the network.
//!
//! Regression makes each state as near as it can to the teacher's. What counts is the image, and
//! for that a state may do better to keep its noise, or to be evaluated at another time.

use std::ops::Range;

use anyhow::{Result, ensure};
use nalgebra::{DMatrix, DVector};

use super::adam::Adam;
use super::regression::{dot, gram};
use super::teacher::Teacher;
use crate::Stage;
use crate::backend::cpu::tape::{Tape, Wanted};
use crate::bundle::Weights;
use crate::pipeline::Pipeline;
use crate::process::{Basis, Schedule};
use crate::sampler::{FittedSolver, add_scaled};

const BATCH: usize = 8;
/// How far one step of Adam moves a state, as a share of its distance from the teacher's.
const RATE: f64 = 0.2;
/// How far it moves a time, as a share of the gap to the next.
const TIME_RATE: f64 = 0.02;
/// Batches whose statistics set the scale of each weight.
const MEASURED_BATCHES: usize = 4;

/// `[state][band]`.
type ByBand<T> = Vec<Vec<T>>;

/// One batch's way through the solver. Each vector holds all its images, as coefficients.
struct Path {
    /// The start noise, the mean, and each x̂₀.
    terms: Vec<Vec<f32>>,
    states: Vec<Vec<f32>>,
}

pub struct Refiner<'a> {
    tape: Tape,
    weights: Weights,
    teacher: &'a Teacher,
    schedule: Schedule,
    basis: Basis,
    bands: Vec<Range<usize>>,
    image_len: usize,
    mean: Vec<f32>,
    solver: FittedSolver,
    /// The weights of the state and the network's output in each x̂₀. They stay as the times move.
    clean: Vec<(f64, f64)>,
}

/// Starts the tape, which is refused if the network cannot be differentiated.
pub fn tape(model: &Pipeline) -> Result<Tape> {
    let wanted = Wanted { tensors: &|_| false, keeps: false, inputs: true, batch: BATCH, budget: 200 << 20 };
    Tape::new(
        model.bundle().denoiser(),
        &model.manifest().signature(model.sample_shape(), None),
        model.device(),
        &wanted,
    )
}

impl<'a> Refiner<'a> {
    pub fn new(model: &Pipeline, tape: Tape, teacher: &'a Teacher, solver: FittedSolver) -> Result<Self> {
        let (schedule, basis) = (model.schedule().clone(), Basis::new(model.sample_shape(), &solver.bands)?);
        Ok(Self {
            tape,
            weights: model.bundle().denoiser().weights()?,
            teacher,
            bands: basis.ranges().into(),
            image_len: model.sample_shape().iter().product(),
            mean: solver.plan(&schedule, model.sample_shape())?.given,
            clean: solver
                .times
                .iter()
                .map(|&time| schedule.config().prediction_type.clean_weights(schedule.at(time)))
                .collect(),
            schedule,
            basis,
            solver,
        })
    }

    fn analysed(&mut self, mut images: Vec<f32>) -> Vec<f32> {
        images.chunks_exact_mut(self.image_len).for_each(|image| self.basis.analyse(image));
        images
    }

    fn synthesised(&mut self, mut images: Vec<f32>) -> Vec<f32> {
        images.chunks_exact_mut(self.image_len).for_each(|image| self.basis.synthesise(image));
        images
    }

    fn taught(&self, trajectories: &[usize], position: usize) -> Vec<f32> {
        trajectories.iter().flat_map(|&trajectory| self.teacher.state(trajectory, position)).copied().collect()
    }

    /// Each image's coefficients in a band.
    fn places(&self, band: usize, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let band = self.bands[band].clone();
        (0..len).step_by(self.image_len).map(move |start| start + band.start..start + band.end)
    }

    /// Adds `from`, weighted as term `term` is in state `n`, to `to`.
    fn add_term(&self, n: usize, term: usize, from: &[f32], to: &mut [f32]) {
        for (band, weights) in self.solver.weights[n].iter().enumerate() {
            self.places(band, to.len())
                .for_each(|place| add_scaled(&mut to[place.clone()], weights[term].into(), &from[place]));
        }
    }

    fn evaluate(&mut self, n: usize, state: &[f32]) -> Result<()> {
        let pixels = self.synthesised(state.into());
        self.tape.forward(&self.weights, &[&pixels, &[self.solver.times[n] as f32]])
    }

    fn forward(&mut self, trajectories: &[usize]) -> Result<Path> {
        let terms = vec![self.analysed(self.taught(trajectories, 0)), self.mean.repeat(trajectories.len())];
        let mut path = Path { terms, states: Vec::new() };
        for n in 0..self.solver.weights.len() {
            let mut state = vec![0.0; path.terms[0].len()];
            path.terms.iter().enumerate().for_each(|(term, values)| self.add_term(n, term, values, &mut state));
            if let Some(&(of_state, of_output)) = self.clean.get(n) {
                let mut output = state.clone();
                self.evaluate(n, &state)?;
                self.tape.output(0, &mut output);
                let pairs = self.analysed(output).into_iter().zip(&state);
                path.terms.push(
                    pairs
                        .map(|(output, &state)| (of_state * f64::from(state) + of_output * f64::from(output)) as f32)
                        .collect(),
                );
            }
            path.states.push(state);
        }
        Ok(path)
    }

    /// Adds the gradients of the images' log errors, whose mean is their PSNR.
    fn add_gradients(
        &mut self,
        trajectories: &[usize],
        of_weights: &mut ByBand<DVector<f64>>,
        of_times: &mut [f64],
    ) -> Result<()> {
        let (path, steps) = (self.forward(trajectories)?, self.clean.len());
        let mut errors = self.synthesised(path.states[steps].clone());
        for (error, target) in errors.iter_mut().zip(self.taught(trajectories, self.teacher.end())) {
            let target = target.clamp(-self.teacher.bound, self.teacher.bound);
            *error -= if error.clamp(-self.teacher.bound, self.teacher.bound) == target { *error } else { target };
        }
        for image in errors.chunks_exact_mut(self.image_len) {
            let factor = 1.0 / dot(image, image).max(1e-9) as f32;
            image.iter_mut().for_each(|error| *error *= factor);
        }
        let (mut of_state, mut of_terms) = (self.analysed(errors), vec![vec![0.0; path.terms[0].len()]; steps + 2]);
        for n in (0..=steps).rev() {
            if let Some(&(state_weight, output_weight)) = self.clean.get(n) {
                // The tape still holds the last evaluation.
                if n + 1 < steps {
                    self.evaluate(n, &path.states[n])?;
                }
                let mut gradient =
                    self.synthesised(of_terms[n + 2].iter().map(|value| output_weight as f32 * value).collect());
                self.tape.backward(&mut self.weights, &gradient)?;
                self.tape.sample_gradient(&mut gradient)?;
                of_times[n] += self.tape.change_towards(&[&gradient, &[self.solver.times[n] as f32 + 0.1]])?;
                of_state = self.analysed(gradient);
                add_scaled(&mut of_state, state_weight, &of_terms[n + 2]);
            }
            for (term, values) in path.terms[..n + 2].iter().enumerate() {
                self.add_term(n, term, &of_state, &mut of_terms[term]);
                for (band, gradient) in of_weights[n].iter_mut().enumerate() {
                    gradient[term] += self
                        .places(band, values.len())
                        .map(|place| dot(&of_state[place.clone()], &values[place]))
                        .sum::<f64>();
                }
            }
        }
        Ok(())
    }

    /// For each state and band, a matrix whose columns are changes of the weights that move the state
    /// in independent directions, each by its share of the state's error. Successive x̂₀ are almost
    /// collinear, so steps in the weights themselves would get nowhere.
    fn directions(&mut self, trajectories: &[usize]) -> Result<ByBand<DMatrix<f64>>> {
        let mut grams = self.by_band(|terms| DMatrix::zeros(terms + 1, terms + 1));
        let positions: Vec<usize> =
            self.solver.times.iter().map(|&time| self.teacher.nearest(time)).chain([self.teacher.end()]).collect();
        for pass in trajectories.chunks(self.tape.images()) {
            let path = self.forward(pass)?;
            let errors = positions.iter().zip(&path.states).map(|(&position, state)| {
                self.analysed(self.taught(pass, position))
                    .iter()
                    .zip(state)
                    .map(|(target, state)| target - state)
                    .collect()
            });
            let errors: Vec<Vec<f32>> = errors.collect();
            // As in the loss, an image counts by the inverse of its error.
            let importance: Vec<f64> = errors[self.clean.len()]
                .chunks(self.image_len)
                .map(|error| 1.0 / dot(error, error).max(1e-9))
                .collect();
            for (n, grams) in grams.iter_mut().enumerate() {
                let vectors: Vec<&[f32]> = path.terms[..n + 2].iter().chain([&errors[n]]).map(Vec::as_slice).collect();
                for (band, sum) in grams.iter_mut().enumerate() {
                    self.places(band, errors[n].len())
                        .zip(&importance)
                        .for_each(|(place, &weight)| *sum += gram(&vectors, &place) * weight);
                }
            }
        }
        let whiten = |gram: &DMatrix<f64>| {
            let terms = gram.nrows() - 1;
            let mut normal = gram.view((0, 0), (terms, terms)).into_owned();
            normal
                .set_diagonal(&normal.diagonal().map(|energy| if energy > 0.0 { energy * (1.0 + 1e-7) } else { 1e30 }));
            let inverse = normal.cholesky().and_then(|factors| factors.l().transpose().try_inverse());
            inverse.unwrap_or_else(|| DMatrix::zeros(terms, terms)) * (gram[(terms, terms)] / terms as f64).sqrt()
        };
        Ok(grams.iter().map(|bands| bands.iter().map(whiten).collect()).collect())
    }

    fn by_band<T>(&self, make: impl Fn(usize) -> T) -> ByBand<T> {
        self.solver.weights.iter().map(|bands| bands.iter().map(|weights| make(weights.len())).collect()).collect()
    }

    /// Takes `rounds` steps of Adam, each on a batch of these trajectories.
    pub fn refine(mut self, model: &Pipeline, trajectories: Range<usize>, rounds: usize) -> Result<FittedSolver> {
        let mut draws = trajectories.cycle();
        let directions = self.directions(&draws.clone().take(MEASURED_BATCHES * BATCH).collect::<Vec<_>>())?;
        let (steps, mut adam) = (self.clean.len(), Adam::default());
        let gaps: Vec<f64> =
            (0..steps).map(|n| self.solver.times[n] - self.solver.times.get(n + 1).unwrap_or(&0.0)).collect();
        for round in 0..rounds {
            let (mut of_weights, mut of_times) = (self.by_band(DVector::zeros), vec![0.0; steps]);
            for pass in draws.by_ref().take(BATCH).collect::<Vec<_>>().chunks(self.tape.images()) {
                self.add_gradients(pass, &mut of_weights, &mut of_times)?;
            }
            let along = directions
                .iter()
                .flatten()
                .zip(of_weights.iter().flatten())
                .map(|(directions, gradient)| directions.tr_mul(gradient));
            let gradient: Vec<f64> =
                of_times.into_iter().chain(along.flat_map(|along| Vec::from(along.data))).collect();
            ensure!(
                gradient.iter().all(|value| value.is_finite()),
                "the gradient is NaN or infinite; try --precision f32"
            );
            let pace = ((round + 1) as f64 / 5.0).min(1.0) * (1.0 - round as f64 / rounds as f64);
            let mut moves = adam.moves(&gradient).into_iter();
            for ((time, gap), change) in self.solver.times.iter_mut().zip(&gaps).zip(&mut moves) {
                *time = (*time - pace * TIME_RATE * gap * change).clamp(0.0, (self.schedule.len() - 1) as f64 - 0.1);
            }
            for (weights, directions) in self.solver.weights.iter_mut().flatten().zip(directions.iter().flatten()) {
                let change = directions * DVector::from_iterator(weights.len(), moves.by_ref().take(weights.len()));
                weights.iter_mut().zip(&change).for_each(|(weight, change)| *weight -= (pace * RATE * change) as f32);
            }
            model.progress().go_on(Stage::Refine, round + 1, rounds)?;
        }
        Ok(self.rebased())
    }

    /// The same solver, on the x̂₀ of the times that it has ended with.
    fn rebased(mut self) -> FittedSolver {
        let prediction = self.schedule.config().prediction_type;
        for band in 0..self.bands.len() {
            // Column k holds the old term k in the new terms.
            let mut terms = DMatrix::<f64>::identity(self.clean.len() + 2, self.clean.len() + 2);
            for (n, bands) in self.solver.weights.iter_mut().enumerate() {
                let state = terms.columns(0, n + 2)
                    * DVector::from_iterator(n + 2, bands[band].iter().map(|&weight| f64::from(weight)));
                bands[band].iter_mut().zip(&state).for_each(|(weight, &new)| *weight = new as f32);
                if let Some(&(of_state, of_output)) = self.clean.get(n) {
                    let (new_of_state, new_of_output) =
                        prediction.clean_weights(self.schedule.at(self.solver.times[n]));
                    terms.set_column(n + 2, &(state * (of_state - of_output / new_of_output * new_of_state)));
                    terms[(n + 2, n + 2)] = of_output / new_of_output;
                }
            }
        }
        self.solver
    }
}
