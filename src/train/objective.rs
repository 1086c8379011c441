//! The losses: DDPM's (Ho et al. 2020), and those of the two variance heads (Bao et al. 2022).

use crate::Variance;
use crate::process::{Blur, Level, Prediction, Schedule};
use crate::sampler::Generator;

pub struct Objective {
    schedule: Schedule,
    blur: Option<Blur>,
    head: Option<Variance>,
}

/// Images on their way into noise, one after another.
#[derive(Default)]
pub struct Batch {
    pub noisy: Vec<f32>,
    pub timesteps: Vec<f32>,
    pub contexts: Vec<f32>,
    clean: Vec<f32>,
    noise: Vec<f32>,
}

impl Objective {
    pub fn new(schedule: &Schedule, shape: [usize; 3], head: Option<Variance>) -> Self {
        Self { schedule: schedule.clone(), blur: Blur::new(schedule, shape), head }
    }

    /// Adds image number `index` of `count`. Each takes its time from its own share of the schedule,
    /// which is as uniform as independent times are, and makes the loss less noisy.
    pub fn add(&mut self, batch: &mut Batch, image: &[f32], [index, count]: [usize; 2], generator: &mut Generator) {
        let share = (index as f64 + f64::from(generator.uniform())) / count as f64;
        let (level, start) = (self.schedule.at((share * self.schedule.len() as f64).floor()), batch.noisy.len());
        batch.timesteps.push(level.index as f32);
        batch.clean.extend(image);
        batch.noisy.extend(image);
        batch.noise.resize(batch.noisy.len(), 0.0);
        generator.fill(&mut batch.noise[start..]);
        if let Some(blur) = &mut self.blur {
            blur.apply(&mut batch.noisy[start..], level.index);
        }
        for (value, noise) in batch.noisy[start..].iter_mut().zip(&batch.noise[start..]) {
            *value = level.alpha as f32 * *value + level.sigma as f32 * noise;
        }
    }

    /// Turns the last of the network's `outputs` into its errors.
    ///
    /// SN-DPM's estimate of ε² is ε̂² plus the head, so either head learns the variance of ε itself.
    pub fn errors(&self, batch: &Batch, outputs: &mut [Vec<f32>]) {
        let (len, prediction) = (batch.noisy.len() / batch.timesteps.len(), self.schedule.config().prediction_type);
        for (image, &timestep) in batch.timesteps.iter().enumerate() {
            let level @ Level { alpha, sigma, .. } = self.schedule.at(timestep.into());
            let (of_state, of_output) = prediction.noise_weights(level);
            for at in image * len..(image + 1) * len {
                let [clean, noise, noisy, output] =
                    [&batch.clean, &batch.noise, &batch.noisy, &outputs[0]].map(|values| f64::from(values[at]));
                let estimate = of_state * noisy + of_output * output;
                let target = match (self.head, prediction) {
                    (Some(Variance::Sn), _) => noise * noise - estimate * estimate,
                    (Some(_), _) => (noise - estimate).powi(2),
                    (None, Prediction::Epsilon) => noise,
                    (None, Prediction::V) => alpha * noise - sigma * clean,
                    (None, Prediction::Sample) => clean,
                };
                outputs[usize::from(self.head.is_some())][at] -= target as f32;
            }
        }
    }
}
