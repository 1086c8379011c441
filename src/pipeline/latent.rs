//! Between images and what the denoiser works on. For a model on pixels, those are the same.

use anyhow::{Result, ensure};
use ndarray::ArrayView2;

use super::Pipeline;
use crate::bundle::{CODEBOOK, Role};

/// The mean of an image's latent, and its deviation if the encoder gives one.
pub struct Encoded {
    pub mean: Vec<f32>,
    pub deviation: Vec<f32>,
}

impl Pipeline {
    pub(crate) fn encode(&mut self, image: Vec<f32>) -> Result<Encoded> {
        let Some(scale) = self.manifest().latent.as_ref().map(|latent| latent.scale) else {
            return Ok(Encoded { mean: image, deviation: Vec::new() });
        };
        let mut mean = self.networks.run(Role::Encoder, self.sample_shape(), &image)?;
        let log_variances = mean.split_off(self.sample_len());
        mean.iter_mut().for_each(|value| *value *= scale);
        Ok(Encoded {
            mean,
            deviation: log_variances.iter().map(|log| scale * (0.5 * log.clamp(-30.0, 20.0)).exp()).collect(),
        })
    }

    pub(crate) fn decode(&mut self, sample: &[f32]) -> Result<Vec<f32>> {
        let Some(latent) = &self.manifest().latent else { return Ok(sample.into()) };
        let mut values: Vec<f32> = sample.iter().map(|value| value / latent.scale).collect();
        if latent.is_quantised {
            let weights = self.networks.weights(Role::Decoder)?;
            let channels = self.sample_shape()[0];
            ensure!(
                matches!(*weights.shape(CODEBOOK), [(1..), width] if width == channels),
                self.bundle().denoiser().damaged(&Role::Decoder.graph_file())
            );
            snap(
                &mut values,
                ArrayView2::from_shape((weights.shape(CODEBOOK)[0], channels), weights.values(CODEBOOK))?,
            );
        }
        self.networks.run(Role::Decoder, self.sample_shape(), &values)
    }
}

/// Moves each pixel to its nearest code.
fn snap(latent: &mut [f32], codes: ArrayView2<f32>) {
    let pixels = latent.len() / codes.ncols();
    let (mut nearest, mut distances) = (vec![(f32::INFINITY, 0u32); pixels], vec![0.0; pixels]);
    for (number, code) in (0..).zip(codes.rows()) {
        distances.fill(0.0);
        for (plane, part) in latent.chunks_exact(pixels).zip(code) {
            distances.iter_mut().zip(plane).for_each(|(distance, value)| *distance += (value - part) * (value - part));
        }
        for (nearest, &distance) in nearest.iter_mut().zip(&distances) {
            *nearest = if distance < nearest.0 { (distance, number) } else { *nearest };
        }
    }
    latent
        .iter_mut()
        .enumerate()
        .for_each(|(at, value)| *value = codes[[nearest[at % pixels].1 as usize, at / pixels]]);
}
