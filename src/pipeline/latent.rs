//! Between images and what the denoiser works on. For a model on pixels, those are the same.

use anyhow::{Result, ensure};
use ndarray::{Array3, ArrayView2, ArrayView3};

use super::networks::Variant;
use super::session::Session;
use super::size::Size;
use crate::bundle::Input;
use crate::bundle::names::{CODEBOOK, DECODER, ENCODER, IMAGE, LATENT};
use crate::error::require;
use crate::sampler::InitLatent;

impl Session {
    /// The mean of an image's latent, and its deviation if the encoder gives one.
    pub(crate) fn encode_image(&mut self, image: Vec<f32>) -> Result<InitLatent> {
        let Some(latent) = self.manifest().latent.clone() else {
            return Ok(InitLatent { mean: image, deviation: None, inpaint_mask: None });
        };
        let moments = self.networks.run_for(ENCODER, Input::floats(IMAGE, image), LATENT)?;
        let len = self.sample_len();
        let expected_len = if latent.has_variance { 2 * len } else { len };
        ensure!(moments.len() == expected_len, "the encoder's output does not fit the latents; export the model again");
        let (mean, log_variances) = moments.split_at(len);
        // The bounds are diffusers'.
        let deviation = |log_variance: &f32| latent.scale * (0.5 * log_variance.clamp(-30.0, 20.0)).exp();
        Ok(InitLatent {
            mean: mean.iter().map(|value| value * latent.scale).collect(),
            deviation: latent.has_variance.then(|| log_variances.iter().map(deviation).collect()),
            inpaint_mask: None,
        })
    }

    /// The image at the size that was asked for.
    pub(super) fn decode_sample(&mut self, sample: &[f32]) -> Result<Array3<f32>> {
        let decoded = Array3::from_shape_vec(self.image_shape(), self.run_decoder(sample)?)?;
        Ok(self.networks.variant().size.crop(decoded))
    }

    fn run_decoder(&mut self, sample: &[f32]) -> Result<Vec<f32>> {
        let Some(latent) = &self.manifest().latent else { return Ok(sample.into()) };
        let mut values: Vec<f32> = sample.iter().map(|value| value / latent.scale).collect();
        if latent.is_quantised {
            let weights = self.networks.read(|bundle| bundle.component(DECODER)?.weights())?;
            let [channels, ..] = self.sample_shape();
            let shape = weights.shape(CODEBOOK);
            ensure!(
                matches!(*shape, [(1..), width] if width == channels),
                self.bundle().component(DECODER)?.damaged_graph()
            );
            quantise(&mut values, ArrayView2::from_shape((shape[0], channels), &weights.values(CODEBOOK))?);
        }
        self.networks.run_for(DECODER, Input::floats(LATENT, values), IMAGE)
    }

    /// The image that a [`Preview::estimate`](crate::Preview::estimate) stands for.
    pub fn decode(&mut self, estimate: ArrayView3<f32>) -> Result<Array3<f32>> {
        let sample_shape: [usize; 3] = estimate.dim().into();
        let mut size = self.networks.variant().size;
        if size.sample_shape != sample_shape {
            size = Size::of_sample(self.manifest(), sample_shape);
        }
        let [_, height, width] = size.image_shape;
        let usual = self.model.size.sample_shape;
        require!(
            self.model.size.resized(self.manifest(), Some(width), Some(height)).is_ok_and(|valid| valid == size),
            "the estimate has the shape {sample_shape:?}, which this model does not make; its usual one is {usual:?}"
        );
        self.networks.select(Variant { size, canceller: None, ..self.networks.variant().clone() });
        self.decode_sample(&estimate.iter().copied().collect::<Vec<_>>())
    }
}

#[derive(Clone, Copy)]
struct NearestCode {
    distance: f32,
    number: u32,
}

/// Moves each pixel to its nearest code.
fn quantise(latent: &mut [f32], codes: ArrayView2<f32>) {
    let pixels = latent.len() / codes.ncols();
    let mut nearest = vec![NearestCode { distance: f32::INFINITY, number: 0 }; pixels];
    let mut distances = vec![0.0; pixels];
    for (number, code) in (0..).zip(codes.rows()) {
        distances.fill(0.0);
        for (plane, part) in latent.chunks_exact(pixels).zip(code) {
            for (distance, value) in distances.iter_mut().zip(plane) {
                *distance += (value - part) * (value - part);
            }
        }
        for (best, &distance) in nearest.iter_mut().zip(&distances) {
            *best = if distance < best.distance { NearestCode { distance, number } } else { *best };
        }
    }
    for (channel, plane) in latent.chunks_exact_mut(pixels).enumerate() {
        for (value, best) in plane.iter_mut().zip(&nearest) {
            *value = codes[[best.number as usize, channel]];
        }
    }
}
