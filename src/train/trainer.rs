//! One step of training, the held-out loss, and samples of the model as it stands.

use std::ops::Range;

use anyhow::Result;

use super::data::Dataset;
use super::mode::Mode;
use super::objective::{Noising, NoisyBatch, Objective};
use super::options::Training;
use super::state::{State, Version};
use crate::backend::cpu::tape::{Gradients, Tape, TapeOptions};
use crate::backend::{Network, Precision};
use crate::bundle::names::{PREDICTION, SAMPLE, TIMESTEP};
use crate::bundle::{Input, Output};
use crate::kernels::gradient::{AdamW, sum_of_squares};
use crate::pipeline::Session;
use crate::sampler::Generator;

const WEIGHT_DECAY: f32 = 0.01;
/// A gradient with a larger norm is scaled down to this.
const LARGEST_GRADIENT_NORM: f64 = 1.0;
/// The held-out loss is measured on about this many values, within these bounds on the images.
const VALIDATION_VALUES: usize = 1 << 18;
const FEWEST_VALIDATION_IMAGES: usize = 8;
const MOST_VALIDATION_IMAGES: usize = 64;

pub struct Trainer<'a> {
    training: &'a Training,
    tape: Tape,
    noising: Noising,
    objective: Objective,
    sample_len: usize,
    pub state: State,
}

/// One image of a batch: its record in the dataset, and the seed of its time and its noise.
struct Draw {
    record: usize,
    seed: u64,
}

/// The tape for a run, which is refused here if the network cannot be differentiated.
pub fn tape(session: &Session, training: &Training, mode: Mode, low_memory: bool) -> Result<Tape> {
    // Activations may take a little more than the weights do.
    let usual_budget = (session.manifest().parameters.saturating_mul(9) / 2).clamp(64 << 20, 1 << 30);
    let options = TapeOptions {
        is_trained: &|tensor| mode.trains(tensor, session.model().family),
        keeps_gradients: mode.lora_rank().is_none(),
        input_gradients: false,
        batch_size: training.batch_size,
        memory_budget: if low_memory { 0 } else { usual_budget },
    };
    Tape::new(session.bundle().denoiser(), &session.denoiser_signature(mode.head())?, session.device(), &options)
}

impl<'a> Trainer<'a> {
    pub fn new(session: &Session, training: &'a Training, mode: Mode, tape: Tape) -> Result<Self> {
        Ok(Self {
            state: State::new(session.bundle().denoiser().weights()?, tape.trained(), mode, training.seed)?,
            noising: Noising::new(&session.model().schedule, session.sample_shape()),
            objective: Objective::of(mode),
            sample_len: session.sample_len(),
            training,
            tape,
        })
    }

    /// Runs these of a batch's images forwards, and returns their errors.
    fn errors(&mut self, data: &mut Dataset, draws: &[Draw], pass: Range<usize>) -> Result<Vec<f32>> {
        let mut batch = NoisyBatch::default();
        for index in pass.clone() {
            let Draw { record, seed } = draws[index];
            self.noising.add(&mut batch, &data.sample(record)?, index, draws.len(), &mut Generator::new(seed));
        }
        let mut inputs = data.conditioning(draws[pass].iter().map(|draw| draw.record))?;
        inputs.push(Input::floats(SAMPLE, &batch.noisy[..]));
        inputs.push(Input::floats(TIMESTEP, &batch.timesteps[..]));
        self.tape.forward(&self.state, &inputs)?;

        let mut predictions = vec![0.0; batch.noisy.len()];
        let mut errors = vec![0.0; batch.noisy.len()];
        self.tape.output(PREDICTION, &mut predictions)?;
        self.tape.output(&self.objective.output(), &mut errors)?;
        self.objective.subtract_targets(&self.noising, &batch, &predictions, &mut errors);
        Ok(errors)
    }

    /// `count` images, cut into as many as the tape takes at once.
    fn passes(&self, count: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = self.tape.images();
        (0..count).step_by(size).map(move |first| first..count.min(first + size))
    }

    /// Takes one step, and returns the loss before it. If that is NaN, nothing has changed.
    pub fn step(&mut self, data: &mut Dataset) -> Result<f64> {
        let Training { batch_size, seed, .. } = *self.training;
        // What a step sees follows from its number, so a resumed run needs no generator's state.
        let first = self.state.step * batch_size;
        let draw = |number: usize| Draw {
            record: data.training_record(seed, number),
            seed: seed.wrapping_mul(0x9e37_79b1).wrapping_add(number as u64),
        };
        let draws: Vec<Draw> = (first..first + batch_size).map(draw).collect();

        self.state.version = Version::Current;
        self.tape.clear();
        self.state.tensors.values_mut().for_each(|tensor| tensor.gradient.fill(0.0));
        let share = 1.0 / (batch_size * self.sample_len) as f64;
        let mut loss = 0.0;
        for pass in self.passes(batch_size) {
            let mut errors = self.errors(data, &draws, pass)?;
            loss += share * squares(&errors);
            errors.iter_mut().for_each(|error| *error *= 2.0 * share as f32);
            self.tape.backward(&mut self.state, &self.objective.output(), &errors)?;
        }
        Ok(if loss.is_finite() && self.apply_gradients() { loss } else { f64::NAN })
    }

    /// Returns false, having changed nothing, if a gradient is not finite.
    fn apply_gradients(&mut self) -> bool {
        let Gradients { tensors: kept, engine, pool } = self.tape.gradients();
        let of_adapters = self.state.tensors.values().map(|tensor| &tensor.gradient[..]);
        let all = kept.iter().copied().chain(of_adapters);
        let norm = all.map(|gradient| sum_of_squares(engine, pool, gradient)).sum::<f64>().sqrt();
        if !norm.is_finite() {
            return false;
        }
        self.state.step += 1;
        let step = self.state.step;
        let peak_rate = self.training.learning_rate.unwrap_or(self.state.mode.usual_learning_rate());
        let warm_up_steps = (self.training.iterations / 10).clamp(1, 100);
        let adam = AdamW {
            step,
            // After the warm-up it is constant. The moving average takes the place of a decay.
            learning_rate: (peak_rate * (step as f64 / warm_up_steps as f64).min(1.0)) as f32,
            weight_decay: WEIGHT_DECAY,
            gradient_scale: (LARGEST_GRADIENT_NORM / (norm + 1e-6)).min(1.0) as f32,
            // The average spans about the last tenth of the run, however short that is.
            ema_rate: (9.0 / (step + 9) as f32).max(1e-4),
        };
        for (index, tensor) in self.state.tensors.values_mut().enumerate() {
            let of_adapter = std::mem::take(&mut tensor.gradient);
            adam.run(engine, pool, kept.get(index).copied().unwrap_or(&of_adapter), tensor.adam_state());
            tensor.gradient = of_adapter;
        }
        true
    }

    /// The moving average's loss on the held-out pictures, with the same times and noise at every call.
    pub fn held_out_loss(&mut self, data: &mut Dataset) -> Result<f64> {
        let count = (VALIDATION_VALUES / self.sample_len).clamp(FEWEST_VALIDATION_IMAGES, MOST_VALIDATION_IMAGES);
        let draw =
            |number: usize| Draw { record: data.validation_record(number), seed: u64::from(u32::MAX) - number as u64 };
        let draws: Vec<Draw> = (0..count).map(draw).collect();
        self.state.version = Version::Averaged;
        let mut sum = 0.0;
        for pass in self.passes(count) {
            sum += squares(&self.errors(data, &draws, pass)?);
        }
        Ok(sum / (count * self.sample_len) as f64)
    }
}

fn squares(errors: &[f32]) -> f64 {
    errors.iter().map(|&error| f64::from(error).powi(2)).sum()
}

/// The moving average, as a network to sample from.
impl Network for Trainer<'_> {
    fn run(&mut self, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        self.state.version = Version::Averaged;
        self.tape.forward(&self.state, inputs)?;
        outputs.iter_mut().try_for_each(|output| self.tape.output(output.name, output.values))
    }

    fn batch_size(&self) -> usize {
        self.tape.images()
    }

    fn precision(&self) -> Precision {
        self.tape.precision()
    }

    fn device(&self) -> String {
        "cpu".into()
    }
}
