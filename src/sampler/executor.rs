//! Runs a [`Plan`] on a network. Each quantity is kept only until the last step that reads it.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::noise::Generator;
use super::plan::{Plan, Term};
use crate::process::{Level, Prediction};

/// A network that estimates the noise in images, or whatever its schedule says it predicts.
pub trait Denoiser {
    /// Evaluates the images that lie one after another in `samples`, all at one timestep.
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()>;
}

/// The buffers for one plan and up to a fixed number of images at once.
pub struct Executor<'a> {
    plan: &'a Plan,
    image_len: usize,
    /// For each step, the terms that it defines and a later one reads.
    defined: Vec<Vec<Term>>,
    slot_of: HashMap<Term, usize>,
    slots: Vec<Vec<f32>>,
    prediction: Vec<f32>,
}

impl<'a> Executor<'a> {
    pub fn new(plan: &'a Plan, image_len: usize, images: usize) -> Self {
        let mut last_read = HashMap::new();
        for (n, step) in plan.steps.iter().enumerate() {
            last_read.insert(Term::State(n), n);
            last_read.extend(step.next.0.iter().map(|&(term, _)| (term, n)));
        }
        last_read.insert(Term::State(plan.steps.len()), plan.steps.len());

        let mut slot_of = HashMap::from([(Term::State(0), 0)]);
        let mut busy_until = vec![last_read[&Term::State(0)]];
        let mut defined = Vec::new();
        for n in 0..plan.steps.len() {
            let mut terms = vec![Term::Noise(n), Term::Clean(n), Term::Clipped(n), Term::Fresh(n), Term::State(n + 1)];
            terms.retain(|term| last_read.contains_key(term));
            for &term in &terms {
                let slot = busy_until.iter().position(|&until| until < n).unwrap_or(busy_until.len());
                busy_until.resize(busy_until.len().max(slot + 1), 0);
                busy_until[slot] = last_read[&term];
                slot_of.insert(term, slot);
            }
            defined.push(terms);
        }
        let prediction = vec![0.0; images * image_len];
        Self { plan, image_len, defined, slot_of, slots: vec![prediction.clone(); busy_until.len()], prediction }
    }

    /// Denoises one image for each generator, and calls `after_step` with each step's number.
    pub fn run(
        &mut self,
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
        after_step: impl FnMut(usize),
    ) -> Result<&[f32]> {
        draw(generators, &mut self.slots[0], self.image_len);
        self.continue_from_start(denoiser, generators, after_step)
    }

    /// [`Self::run`] from a given state 0.
    #[cfg(test)]
    pub fn run_from(&mut self, start: &[f32], denoiser: &mut dyn Denoiser) -> Result<&[f32]> {
        self.slots[0].copy_from_slice(start);
        self.continue_from_start(denoiser, &mut [Generator::new(0)], |_| ())
    }

    fn continue_from_start(
        &mut self,
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
        mut after_step: impl FnMut(usize),
    ) -> Result<&[f32]> {
        let (len, steps) = (generators.len() * self.image_len, &self.plan.steps);
        for (n, step) in steps.iter().enumerate() {
            let state = self.slot_of[&Term::State(n)];
            denoiser.predict(&self.slots[state][..len], step.level.index as f32, &mut self.prediction[..len])?;
            check_finite(&self.prediction[..len], "the network returned", n, self.plan)?;
            for &term in &self.defined[n] {
                let mut values = std::mem::take(&mut self.slots[self.slot_of[&term]]);
                let out = &mut values[..len];
                match term {
                    Term::Fresh(_) => draw(generators, out, self.image_len),
                    Term::State(_) => {
                        out.fill(0.0);
                        for (term, weight) in &step.next.0 {
                            let weight = *weight as f32;
                            out.iter_mut()
                                .zip(&self.slots[self.slot_of[term]])
                                .for_each(|(sum, value)| *sum += weight * value);
                        }
                    }
                    Term::Noise(_) | Term::Clean(_) | Term::Clipped(_) => {
                        let (of_state, of_prediction) = conversion(self.plan.prediction, term, step.level);
                        let bound = if term == Term::Clipped(n) { self.plan.clip } else { f64::INFINITY };
                        for ((out, &state), &prediction) in out.iter_mut().zip(&self.slots[state]).zip(&self.prediction)
                        {
                            *out = (of_state * f64::from(state) + of_prediction * f64::from(prediction))
                                .clamp(-bound, bound) as f32;
                        }
                    }
                }
                self.slots[self.slot_of[&term]] = values;
            }
            after_step(n);
        }
        let images = &self.slots[self.slot_of[&Term::State(steps.len())]][..len];
        check_finite(images, "the sampler reached", steps.len() - 1, self.plan)?;
        Ok(images)
    }
}

fn draw(generators: &mut [Generator], values: &mut [f32], image_len: usize) {
    generators.iter_mut().zip(values.chunks_exact_mut(image_len)).for_each(|(generator, image)| generator.fill(image));
}

/// The weights of the network's input and output in ε or x̂₀.
fn conversion(prediction: Prediction, term: Term, Level { alpha, sigma, .. }: Level) -> (f64, f64) {
    match (prediction, matches!(term, Term::Noise(_))) {
        (Prediction::Epsilon, true) | (Prediction::Sample, false) => (0.0, 1.0),
        (Prediction::Epsilon, false) => (1.0 / alpha, -sigma / alpha),
        (Prediction::Sample, true) => (1.0 / sigma, -alpha / sigma),
        (Prediction::V, true) => (sigma, alpha),
        (Prediction::V, false) => (alpha, -sigma),
    }
}

fn check_finite(values: &[f32], subject: &str, n: usize, plan: &Plan) -> Result<()> {
    if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(());
    }
    let value = if values.iter().any(|value| value.is_nan()) { "NaN" } else { "infinity" };
    bail!("{subject} {value} at step {} of {} (timestep {:.1})", n + 1, plan.steps.len(), plan.steps[n].level.index)
}
