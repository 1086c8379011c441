//! Runs a [`Plan`] on a network. Every buffer is made before the first step.

use std::ops::Range;

use anyhow::Result;

use super::blurring::{Blurring, FrequencyWeights};
use super::denoiser::Denoiser;
use super::detail_filter::{Detail, DetailFilter};
use super::noise::Generator;
use super::plan::{Plan, PlanKind};
use super::slots::{Slots, terms_made_for};
use super::sum::Term;
use crate::error::{NotFinite, message};
use crate::process::{Basis, Mix};

/// The image to start from, in the space that the network works in.
#[derive(Clone, Debug)]
pub struct InitLatent {
    pub mean: Vec<f32>,
    /// With these, each image draws its own latent around `mean`, before its start noise.
    pub deviation: Option<Vec<f32>>,
    /// One entry for each pixel of one channel: true to repaint it, false to keep `mean` there.
    pub inpaint_mask: Option<Vec<bool>>,
}

/// A value that inpainting keeps.
struct KnownValue {
    /// Its place in one image.
    place: usize,
    value: f32,
}

impl InitLatent {
    fn draw(&self, generator: &mut Generator, image: &mut [f32]) {
        let Some(deviations) = &self.deviation else { return image.copy_from_slice(&self.mean) };
        generator.fill(image);
        for ((value, mean), deviation) in image.iter_mut().zip(&self.mean).zip(deviations) {
            *value = mean + deviation * *value;
        }
    }

    /// A latent for each generator, one after another.
    pub fn draw_each(&self, generators: &mut [Generator]) -> Vec<f32> {
        let mut latents = vec![0.0; generators.len() * self.mean.len()];
        for (generator, latent) in generators.iter_mut().zip(latents.chunks_exact_mut(self.mean.len())) {
            self.draw(generator, latent);
        }
        latents
    }

    fn known_values(&self) -> Vec<KnownValue> {
        let Some(mask) = &self.inpaint_mask else { return Vec::new() };
        let places = (0..self.mean.len()).filter(|place| !mask[place % mask.len()]);
        places.map(|place| KnownValue { place, value: self.mean[place] }).collect()
    }
}

/// A fitted solver's filter, with its scratch space.
struct FinalFilter {
    filter: DetailFilter,
    detail: Detail,
}

/// The buffers for one plan and up to a fixed number of images at once.
pub struct Executor<'a> {
    plan: &'a Plan,
    init_latent: Option<&'a InitLatent>,
    known_values: Vec<KnownValue>,
    image_len: usize,
    /// A copy of the plan's, since a transform writes to its scratch space.
    basis: Option<Basis>,
    bands: Vec<Range<usize>>,
    slots: Slots,
    /// The latest state, as pixels.
    pixels: Vec<f32>,
    /// The network's latest output.
    output: Vec<f32>,
    /// The weights of one step of blurring diffusion.
    frequency_weights: Vec<FrequencyWeights>,
    final_filter: Option<FinalFilter>,
}

impl<'a> Executor<'a> {
    /// A plan that was made with a strength needs an init latent.
    pub fn new(plan: &'a Plan, init_latent: Option<&'a InitLatent>, image_len: usize, images: usize) -> Self {
        let slots = Slots::new(plan, images * image_len);
        assert!(init_latent.is_some() || !slots.is_read(Term::InitLatent), "the plan starts from an init latent");
        let bands = match plan.basis() {
            Some(basis) => basis.ranges().to_vec(),
            None => std::iter::once(0..image_len).collect(),
        };
        let frequency_weights = match plan.kind() {
            PlanKind::Blurring(blurring) => blurring.weights(0).collect(),
            _ => Vec::new(),
        };
        let final_filter = match plan.kind() {
            PlanKind::Fitted(fitted) => {
                fitted.detail_filter.map(|filter| FinalFilter { filter, detail: Detail::new(fitted.shape) })
            }
            _ => None,
        };
        Self {
            plan,
            init_latent,
            known_values: init_latent.map(InitLatent::known_values).unwrap_or_default(),
            image_len,
            basis: plan.basis().cloned(),
            bands,
            slots,
            pixels: vec![0.0; images * image_len],
            output: vec![0.0; images * image_len],
            frequency_weights,
            final_filter,
        }
    }

    /// Denoises one image for each generator, and calls `after_step` with each step's number.
    pub fn run(
        &mut self,
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
        after_step: impl FnMut(usize) -> Result<()>,
    ) -> Result<&[f32]> {
        self.start(denoiser, generators)?;
        self.finish(denoiser, generators, after_step)
    }

    /// The first part of [`Self::run`], which draws the first state and evaluates nothing.
    pub fn start(&mut self, denoiser: &mut dyn Denoiser, generators: &mut [Generator]) -> Result<()> {
        self.make_state(0, denoiser, generators)
    }

    /// The rest of [`Self::run`].
    pub fn finish(
        &mut self,
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
        mut after_step: impl FnMut(usize) -> Result<()>,
    ) -> Result<&[f32]> {
        let len = generators.len() * self.image_len;
        let steps = self.plan.levels().len();
        for n in 0..steps {
            self.evaluate(n, denoiser, len)?;
            self.make_state(n + 1, denoiser, generators)?;
            after_step(n)?;
        }
        self.finish_images(len);
        check_finite(&self.pixels[..len], "the sampler reached", steps - 1, self.plan)?;
        Ok(&self.pixels[..len])
    }

    /// Evaluates the network on `pixels`, and leaves the result in `output`, in the plan's basis.
    fn evaluate(&mut self, n: usize, denoiser: &mut dyn Denoiser, len: usize) -> Result<()> {
        let level = self.plan.levels()[n];
        let states = &self.pixels[..len];
        let outputs = &mut self.output[..len];
        denoiser.predict(states, level.index as f32, outputs)?;
        check_finite(outputs, "the network returned", n, self.plan)?;
        // Where the image is known, the output is replaced by the one that makes x̂₀ equal to it.
        let Mix { of_state, of_output } = self.plan.prediction().clean_weights(level);
        for (output, state) in outputs.chunks_exact_mut(self.image_len).zip(states.chunks_exact(self.image_len)) {
            for &KnownValue { place, value } in &self.known_values {
                output[place] = ((f64::from(value) - of_state * f64::from(state[place])) / of_output) as f32;
            }
        }
        analyse(self.basis.as_mut(), outputs, self.image_len);
        Ok(())
    }

    /// Makes state `n` and the terms that are new in it, and leaves it in `pixels`.
    fn make_state(&mut self, n: usize, denoiser: &mut dyn Denoiser, generators: &mut [Generator]) -> Result<()> {
        let len = generators.len() * self.image_len;
        for term in terms_made_for(n) {
            if self.slots.is_read(term) {
                let mut buffer = self.slots.take(term);
                let made = self.make_term(term, &mut buffer[..len], denoiser, generators);
                self.slots.put_back(term, buffer);
                made?;
            }
        }
        self.pixels[..len].copy_from_slice(&self.slots.get(Term::State(n))[..len]);
        if let Some(basis) = &mut self.basis {
            self.pixels[..len].chunks_exact_mut(self.image_len).for_each(|image| basis.synthesise(image));
        }
        Ok(())
    }

    fn make_term(
        &mut self,
        term: Term,
        out: &mut [f32],
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
    ) -> Result<()> {
        let plan = self.plan;
        let noise_mix = |n: usize| plan.prediction().noise_weights(plan.levels()[n]);
        let clean_mix = |n: usize| plan.prediction().clean_weights(plan.levels()[n]);
        match term {
            Term::InitLatent => {
                let init_latent = self.init_latent.expect("`new` has checked for it");
                for (generator, image) in generators.iter_mut().zip(out.chunks_exact_mut(self.image_len)) {
                    init_latent.draw(generator, image);
                }
            }
            Term::MeanImage => {
                let PlanKind::Fitted(fitted) = plan.kind() else { unreachable!("only a fitted solver has a mean") };
                out.chunks_exact_mut(self.image_len).for_each(|image| image.copy_from_slice(&fitted.mean));
            }
            Term::Start => self.draw_noise(generators, out),
            Term::Fresh(n) => {
                self.draw_noise(generators, out);
                self.scale_by_variance(n, denoiser, out)?;
            }
            Term::Noise(n) => self.mix_output(n, noise_mix(n), f64::INFINITY, out),
            Term::Clean(n) => self.mix_output(n, clean_mix(n), f64::INFINITY, out),
            Term::Clipped(n) => self.mix_output(n, clean_mix(n), plan.clip_bound(), out),
            Term::State(n) => match plan.kind() {
                PlanKind::Blurring(blurring) if n > 0 => self.sum_by_frequency(n, blurring, out),
                _ => self.sum_by_band(n, out),
            },
        }
        Ok(())
    }

    /// Noise is drawn as pixels whatever the basis, so that a seed means the same to every sampler.
    fn draw_noise(&mut self, generators: &mut [Generator], out: &mut [f32]) {
        for (generator, image) in generators.iter_mut().zip(out.chunks_exact_mut(self.image_len)) {
            generator.fill(image);
        }
        analyse(self.basis.as_mut(), out, self.image_len);
    }

    /// Scales step `n`'s fresh noise pixel by pixel, if the plan uses an estimated variance.
    fn scale_by_variance(&mut self, n: usize, denoiser: &mut dyn Denoiser, noise: &mut [f32]) -> Result<()> {
        let PlanKind::EstimatedVariance(scales) = self.plan.kind() else { return Ok(()) };
        let scale = scales[n];
        // `pixels` is free between an evaluation and the next state.
        let variances = &mut self.pixels[..noise.len()];
        denoiser.clean_variances(variances)?;
        noise.iter_mut().zip(variances).for_each(|(noise, variance)| *noise *= scale.deviation(*variance));
        Ok(())
    }

    /// Mixes evaluation `n`'s input and output, and clips the result to ±`bound`.
    fn mix_output(&self, n: usize, mix: Mix, bound: f64, out: &mut [f32]) {
        let inputs = self.slots.get(Term::State(n)).iter().zip(&self.output);
        for (out, (&state, &output)) in out.iter_mut().zip(inputs) {
            *out = mix.apply(state, output).clamp(-bound, bound) as f32;
        }
    }

    fn sum_by_band(&self, n: usize, out: &mut [f32]) {
        out.fill(0.0);
        for (band, sum) in self.bands.iter().zip(&self.plan.states()[n]) {
            for &(term, weight) in &sum.0 {
                let images = self.slots.get(term).chunks_exact(self.image_len);
                for (out, image) in out.chunks_exact_mut(self.image_len).zip(images) {
                    add_scaled(&mut out[band.clone()], weight, &image[band.clone()]);
                }
            }
        }
    }

    fn sum_by_frequency(&mut self, n: usize, blurring: &Blurring, out: &mut [f32]) {
        self.frequency_weights.clear();
        self.frequency_weights.extend(blurring.weights(n - 1));
        out.fill(0.0);
        for term in self.plan.states()[n][0].terms() {
            let weighted = self.slots.get(term).iter().zip(self.frequency_weights.iter().cycle());
            out.iter_mut().zip(weighted).for_each(|(sum, (value, weights))| *sum += value * weights.of(term));
        }
    }

    fn finish_images(&mut self, len: usize) {
        for image in self.pixels[..len].chunks_exact_mut(self.image_len) {
            if let Some(FinalFilter { filter, detail }) = &mut self.final_filter {
                filter.apply(image, detail);
            }
            self.known_values.iter().for_each(|known| image[known.place] = known.value);
        }
    }
}

pub fn add_scaled(sums: &mut [f32], weight: f64, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight as f32 * value);
}

fn analyse(basis: Option<&mut Basis>, images: &mut [f32], image_len: usize) {
    if let Some(basis) = basis {
        images.chunks_exact_mut(image_len).for_each(|image| basis.analyse(image));
    }
}

fn check_finite(values: &[f32], subject: &str, n: usize, plan: &Plan) -> Result<()> {
    // Unlike `all`, a fold has no early exit, so it is vectorised.
    if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(());
    }
    let value = if values.iter().any(|value| value.is_nan()) { "NaN" } else { "infinity" };
    let step = n + 1;
    let steps = plan.levels().len();
    let timestep = plan.levels()[n].index;
    Err(NotFinite(message!("{subject} {value} at step {step} of {steps} (timestep {timestep:.1})")).into())
}
