//! One step of training, the held-out loss, and samples of the model as it stands.

use std::ops::Range;

use anyhow::Result;

use super::Training;
use super::data::Dataset;
use super::objective::{Batch, Objective};
use super::state::State;
use crate::backend::cpu::tape::{Tape, Wanted};
use crate::backend::{Network, Precision};
use crate::bundle::head_output;
use crate::kernels::gradient::{AdamW, sum_of_squares};
use crate::pipeline::Pipeline;
use crate::sampler::Generator;

const WEIGHT_DECAY: f32 = 0.01;
/// A longer gradient is shortened to this.
const LONGEST_GRADIENT: f64 = 1.0;
/// Values in the images that the held-out loss is measured on, and the fewest and most of those images.
const TESTED_VALUES: usize = 1 << 18;
const TESTED_IMAGES: [usize; 2] = [8, 64];

pub struct Trainer<'a> {
    training: &'a Training,
    tape: Tape,
    objective: Objective,
    image_len: usize,
    pub state: State,
}

/// The tape for a run, which is refused here if the network cannot be differentiated.
pub fn tape(model: &Pipeline, training: &Training, low_memory: bool) -> Result<Tape> {
    let (manifest, head) = (model.manifest(), training.variance.map(head_output));
    // Stable Diffusion's adapters are on its attention's projections, as diffusers trains them.
    let tensors = |name: &str| {
        head.as_ref().map_or(manifest.text.is_none() || name.contains(".to_"), |head| name.starts_with(head))
    };
    let keeps = training.lora_rank.is_none();
    // Maps may take a little more than the weights do.
    let budget = if low_memory { 0 } else { (manifest.parameters * 9 / 2).clamp(64 << 20, 1 << 30) };
    let wanted = Wanted { tensors: &tensors, keeps, inputs: false, batch: training.batch_size, budget };
    Tape::new(
        model.bundle().denoiser(),
        &manifest.signature(model.sample_shape(), training.variance),
        model.device(),
        &wanted,
    )
}

impl<'a> Trainer<'a> {
    pub fn new(model: &Pipeline, training: &'a Training, tape: Tape) -> Result<Self> {
        Ok(Self {
            state: State::new(model.bundle().denoiser().weights()?, tape.trained(), training.lora_rank, training.seed)?,
            objective: Objective::new(model.schedule(), model.sample_shape(), training.variance),
            image_len: model.sample_shape().iter().product(),
            training,
            tape,
        })
    }

    /// Runs these of `count` images forwards, and returns their errors. `draw` gives each its record and the seed of its noise.
    fn errors(
        &mut self,
        data: &mut Dataset,
        images: Range<usize>,
        count: usize,
        draw: impl Fn(&mut Dataset, usize) -> (usize, u64),
    ) -> Result<Vec<f32>> {
        let mut batch = Batch::default();
        for index in images {
            let (record, seed) = draw(data, index);
            let [image, context] = data.record(record)?;
            self.objective.add(&mut batch, &image, [index, count], &mut Generator::new(seed));
            batch.contexts.extend(context);
        }
        let inputs = [&batch.noisy[..], &batch.timesteps, &batch.contexts];
        self.tape.forward(&self.state, &inputs[..2 + usize::from(!batch.contexts.is_empty())])?;
        let mut outputs = vec![vec![0.0; batch.noisy.len()]; 1 + usize::from(self.training.variance.is_some())];
        outputs.iter_mut().enumerate().for_each(|(index, output)| self.tape.output(index, output));
        self.objective.errors(&batch, &mut outputs);
        Ok(outputs.pop().unwrap_or_default())
    }

    fn passes(&self, count: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = self.tape.images();
        (0..count).step_by(size).map(move |first| first..count.min(first + size))
    }

    /// Takes one step, and returns the loss before it. If that is NaN, nothing has changed.
    pub fn step(&mut self, data: &mut Dataset) -> Result<f64> {
        let (&Training { batch_size, seed, .. }, mut loss) = (self.training, 0.0);
        let (first, share) = (self.state.step * batch_size, 1.0 / (batch_size * self.image_len) as f64);
        // What a step sees follows from its number, so a resumed run needs no generator's state.
        let draw = |data: &mut Dataset, index: usize| {
            (data.drawn(seed, first + index), seed.wrapping_mul(0x9e37_79b1).wrapping_add((first + index) as u64))
        };
        self.state.averaged = false;
        self.tape.clear();
        self.state.tensors.values_mut().for_each(|tensor| tensor.gradient.fill(0.0));
        for images in self.passes(batch_size) {
            let mut errors = self.errors(data, images, batch_size, draw)?;
            loss += share * errors.iter().map(|&error| f64::from(error).powi(2)).sum::<f64>();
            errors.iter_mut().for_each(|error| *error *= 2.0 * share as f32);
            self.tape.backward(&mut self.state, &errors)?;
        }
        let (kept, (engine, pool)) = self.tape.gradients();
        let own = self.state.tensors.values().map(|tensor| &tensor.gradient[..]);
        let length = kept
            .iter()
            .copied()
            .chain(own)
            .map(|gradient| sum_of_squares((engine, pool), gradient))
            .sum::<f64>()
            .sqrt();
        if !(loss + length).is_finite() {
            return Ok(f64::NAN);
        }
        self.state.step += 1;
        let adam = AdamW {
            step: self.state.step,
            learning_rate: self.training.rate(self.state.step) as f32,
            weight_decay: WEIGHT_DECAY,
            gradient_scale: (LONGEST_GRADIENT / (length + 1e-6)).min(1.0) as f32,
            // The average spans about the last tenth of the run, however short that is.
            average_share: (9.0 / (self.state.step + 9) as f32).max(1e-4),
        };
        for (index, tensor) in self.state.tensors.values_mut().enumerate() {
            adam.run(
                (engine, pool),
                kept.get(index).copied().unwrap_or(&tensor.gradient),
                tensor.moving.each_mut().map(Vec::as_mut_slice),
            );
        }
        Ok(loss)
    }

    /// The moving average's loss on the held-out pictures, with the same times and noise at every call.
    pub fn held_out_loss(&mut self, data: &mut Dataset) -> Result<f64> {
        let (count, mut squares) = ((TESTED_VALUES / self.image_len).clamp(TESTED_IMAGES[0], TESTED_IMAGES[1]), 0.0);
        self.state.averaged = true;
        for images in self.passes(count) {
            let errors = self
                .errors(data, images, count, |data, index| (data.tested(index), u64::from(u32::MAX) - index as u64))?;
            squares += errors.iter().map(|&error| f64::from(error).powi(2)).sum::<f64>();
        }
        Ok(squares / (count * self.image_len) as f64)
    }
}

/// The moving average, as a network to sample from.
impl Network for Trainer<'_> {
    fn run(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()> {
        self.state.averaged = true;
        self.tape.forward(&self.state, inputs).map(|()| self.tape.output(0, outputs[0]))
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
