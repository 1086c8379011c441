//! Runs a [`Plan`] on a network. Each quantity is kept only until the last step that reads it.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail};

use super::blurring::Blurring;
use super::calm::{Calm, Detail};
use super::noise::Generator;
use super::plan::{Plan, Term};
use crate::NotFinite;
use crate::process::Basis;

/// A network that estimates the noise in images, or whatever its schedule says it predicts.
pub trait Denoiser {
    /// Evaluates the images that lie one after another in `samples`, each `[channels, height, width]`,
    /// all at one timestep, which may lie between two training steps.
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()>;

    /// The variance of each pixel of the clean images, given the samples that it last evaluated.
    fn clean_variances(&mut self, _variances: &mut [f32]) -> Result<()> {
        bail!("this model has no estimate of its variance")
    }
}

/// The buffers for one plan and up to a fixed number of images at once.
pub struct Executor<'a> {
    plan: &'a Plan,
    image_len: usize,
    basis: Option<Basis>,
    bands: Vec<Range<usize>>,
    /// For each state, the terms that are made for it: those that something reads, and itself.
    made: Vec<Vec<Term>>,
    slot_of: HashMap<Term, usize>,
    slots: Vec<Vec<f32>>,
    /// A state as pixels, and the network's output.
    pixels: Vec<f32>,
    prediction: Vec<f32>,
    by_frequency: Vec<[f32; 3]>,
    calm: Option<(Calm, Detail)>,
}

impl<'a> Executor<'a> {
    pub fn new(plan: &'a Plan, image_len: usize, images: usize) -> Self {
        let mut last_read = HashMap::new();
        for (n, sums) in plan.states.iter().enumerate() {
            last_read.extend(sums.iter().flat_map(|sum| &sum.0).map(|&(term, _)| (term, n)));
            last_read.insert(Term::State(n), n + 1);
        }
        let (mut slot_of, mut busy_until, mut made) = (HashMap::new(), Vec::new(), Vec::new());
        for n in 0..plan.states.len() {
            let mut terms = match n.checked_sub(1) {
                None => vec![Term::Given, Term::Start, Term::State(0)],
                Some(last) => {
                    vec![Term::Noise(last), Term::Clean(last), Term::Clipped(last), Term::Fresh(last), Term::State(n)]
                }
            };
            terms.retain(|term| last_read.contains_key(term));
            for &term in &terms {
                let slot = busy_until.iter().position(|&until| until < n).unwrap_or(busy_until.len());
                busy_until.resize(busy_until.len().max(slot + 1), 0);
                busy_until[slot] = last_read[&term];
                slot_of.insert(term, slot);
            }
            made.push(terms);
        }
        let (basis, buffer) = (plan.basis.clone(), vec![0.0; images * image_len]);
        let bands =
            basis.as_ref().map_or_else(|| std::iter::once(0..image_len).collect(), |basis| basis.ranges().into());
        Self {
            plan,
            image_len,
            basis,
            bands,
            made,
            slot_of,
            slots: vec![buffer.clone(); busy_until.len()],
            pixels: buffer.clone(),
            prediction: buffer,
            by_frequency: Vec::new(),
            calm: plan.calm.map(|(calm, shape)| (calm, Detail::new(shape))),
        }
    }

    /// Denoises one image for each generator, and calls `after_step` with each step's number.
    pub fn run(
        &mut self,
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
        mut after_step: impl FnMut(usize) -> Result<()>,
    ) -> Result<&[f32]> {
        let (plan, len) = (self.plan, generators.len() * self.image_len);
        self.make_state(0, denoiser, generators)?;
        for (n, level) in plan.levels.iter().enumerate() {
            denoiser.predict(&self.pixels[..len], level.index as f32, &mut self.prediction[..len])?;
            check_finite(&self.prediction[..len], "the network returned", n, plan)?;
            // Where the image is known, so is the right prediction.
            let (of_state, of_prediction) = plan.prediction.clean_weights(*level);
            for at in plan.kept.iter().flat_map(|&pixel| (pixel..len).step_by(self.image_len)) {
                let clean = f64::from(plan.given[at % self.image_len]);
                self.prediction[at] = ((clean - of_state * f64::from(self.pixels[at])) / of_prediction) as f32;
            }
            analyse(&mut self.basis, &mut self.prediction[..len], self.image_len);
            self.make_state(n + 1, denoiser, generators)?;
            after_step(n)?;
        }
        for image in self.pixels[..len].chunks_exact_mut(self.image_len) {
            self.calm.iter_mut().for_each(|(calm, detail)| calm.apply(image, detail));
            plan.kept.iter().for_each(|&pixel| image[pixel] = plan.given[pixel]);
        }
        check_finite(&self.pixels[..len], "the sampler reached", plan.levels.len() - 1, plan)?;
        Ok(&self.pixels[..len])
    }

    /// Makes state `n` and what goes into it, and leaves it in `pixels`.
    fn make_state(&mut self, n: usize, denoiser: &mut dyn Denoiser, generators: &mut [Generator]) -> Result<()> {
        let (plan, image_len, len) = (self.plan, self.image_len, generators.len() * self.image_len);
        for &term in &self.made[n] {
            let mut values = std::mem::take(&mut self.slots[self.slot_of[&term]]);
            let out = &mut values[..len];
            match term {
                Term::Start | Term::Fresh(_) => {
                    generators
                        .iter_mut()
                        .zip(out.chunks_exact_mut(image_len))
                        .for_each(|(generator, image)| generator.fill(image));
                    if let Some(spread) = n.checked_sub(1).and_then(|last| plan.spreads.get(last)) {
                        denoiser.clean_variances(&mut self.pixels[..len])?;
                        out.iter_mut()
                            .zip(&self.pixels)
                            .for_each(|(noise, &variance)| *noise *= spread.deviation(variance));
                    }
                    analyse(&mut self.basis, out, image_len);
                }
                Term::Given if plan.given_deviation.is_empty() => {
                    out.chunks_exact_mut(image_len).for_each(|image| image.copy_from_slice(&plan.given))
                }
                Term::Given => {
                    for (generator, image) in generators.iter_mut().zip(out.chunks_exact_mut(image_len)) {
                        generator.fill(image);
                        let moments = plan.given.iter().zip(&plan.given_deviation);
                        image
                            .iter_mut()
                            .zip(moments)
                            .for_each(|(value, (mean, deviation))| *value = mean + deviation * *value);
                    }
                }
                Term::Noise(last) | Term::Clean(last) | Term::Clipped(last) => {
                    let level = plan.levels[last];
                    let (of_state, of_prediction) = if term == Term::Noise(last) {
                        plan.prediction.noise_weights(level)
                    } else {
                        plan.prediction.clean_weights(level)
                    };
                    let bound = if term == Term::Clipped(last) { plan.clip } else { f64::INFINITY };
                    let inputs = self.slots[self.slot_of[&Term::State(last)]].iter().zip(&self.prediction);
                    for (out, (&state, &prediction)) in out.iter_mut().zip(inputs) {
                        *out = (of_state * f64::from(state) + of_prediction * f64::from(prediction))
                            .clamp(-bound, bound) as f32;
                    }
                }
                Term::State(1..) if plan.blurring.is_some() => {
                    plan.blurring.iter().for_each(|blurring| blurring.weigh(n - 1, &mut self.by_frequency));
                    out.fill(0.0);
                    for &(term, _) in &plan.states[n][0].0 {
                        let weighted = self.slots[self.slot_of[&term]].iter().zip(self.by_frequency.iter().cycle());
                        out.iter_mut()
                            .zip(weighted)
                            .for_each(|(sum, (value, weights))| *sum += value * weights[Blurring::column(term)]);
                    }
                    self.pixels[..len].copy_from_slice(out);
                }
                Term::State(_) => {
                    out.fill(0.0);
                    for (band, sum) in self.bands.iter().zip(&plan.states[n]) {
                        for &(term, weight) in &sum.0 {
                            for (out, values) in out
                                .chunks_exact_mut(image_len)
                                .zip(self.slots[self.slot_of[&term]].chunks_exact(image_len))
                            {
                                add_scaled(&mut out[band.clone()], weight, &values[band.clone()]);
                            }
                        }
                    }
                    self.pixels[..len].copy_from_slice(out);
                }
            }
            self.slots[self.slot_of[&term]] = values;
        }
        if let Some(basis) = &mut self.basis {
            self.pixels[..len].chunks_exact_mut(image_len).for_each(|image| basis.synthesise(image));
        }
        Ok(())
    }
}

pub fn add_scaled(sums: &mut [f32], weight: f64, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight as f32 * value);
}

fn analyse(basis: &mut Option<Basis>, images: &mut [f32], image_len: usize) {
    if let Some(basis) = basis {
        images.chunks_exact_mut(image_len).for_each(|image| basis.analyse(image));
    }
}

fn check_finite(values: &[f32], subject: &str, n: usize, plan: &Plan) -> Result<()> {
    if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(());
    }
    let value = if values.iter().any(|value| value.is_nan()) { "NaN" } else { "infinity" };
    Err(NotFinite(format!(
        "{subject} {value} at step {} of {} (timestep {:.1})",
        n + 1,
        plan.levels.len(),
        plan.levels[n].index
    ))
    .into())
}
