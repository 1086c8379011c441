//! Takes the grain out of an image's flat areas.
//!
//! A linear solver adds the same amount of detail everywhere, which shows as grain in flat areas. This filter lowers
//! the high frequencies where their local energy is small, which no mix of whole bands can do.

use serde::{Deserialize, Serialize};

use crate::process::{Basis, radius};

/// Fine detail starts at this share of the image's side, as a [`radius`].
const DETAIL_CUTOFF: f32 = 0.375;
/// The deviation, in pixels, of the neighbourhood whose detail counts.
const NEIGHBOURHOOD: f32 = 1.5;

/// Lowers an image's fine detail by a gain that depends on its local energy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DetailFilter {
    /// The local energy of detail at which half of `strength` applies.
    pub threshold: f32,
    /// The share of its detail that a wholly flat area loses.
    pub strength: f32,
}

/// An image's fine detail, and the energy of that around each pixel.
pub struct Detail {
    pub values: Vec<f32>,
    pub energy: Vec<f32>,
    size: [usize; 2],
    /// For one channel.
    basis: Basis,
}

impl Detail {
    pub fn new([channels, height, width]: [usize; 3]) -> Self {
        let values = vec![0.0; channels * height * width];
        let energy = vec![0.0; height * width];
        Self { values, energy, size: [height, width], basis: Basis::plain([1, height, width]) }
    }

    /// Sets `values` by a high-pass filter, and `energy` by a Gaussian blur of their squares.
    pub fn measure(&mut self, image: &[f32]) {
        let size @ [height, width] = self.size;
        let mut filter = |plane: &mut [f32], gain: &dyn Fn(usize, usize) -> f32| {
            self.basis.analyse(plane);
            plane.iter_mut().enumerate().for_each(|(at, value)| *value *= gain(at / width, at % width));
            self.basis.synthesise(plane);
        };
        self.values.copy_from_slice(image);
        self.energy.fill(0.0);
        for plane in self.values.chunks_exact_mut(height * width) {
            filter(plane, &|y, x| f32::from(radius(size, y, x) >= DETAIL_CUTOFF * height.max(width) as f32));
            self.energy.iter_mut().zip(plane).for_each(|(energy, value)| *energy += *value * *value);
        }
        let square =
            |index: usize, len: usize| (std::f32::consts::PI * NEIGHBOURHOOD * index as f32 / len as f32).powi(2);
        filter(&mut self.energy, &|y, x| (-(square(y, height) + square(x, width)) / 2.0).exp());
    }
}

impl DetailFilter {
    /// What multiplies the detail where it has this local energy.
    pub fn gain(self, energy: f32) -> f32 {
        1.0 - self.strength / (1.0 + (energy / self.threshold).powi(2))
    }

    /// `detail` is scratch space for the image's shape.
    pub fn apply(self, image: &mut [f32], detail: &mut Detail) {
        detail.measure(image);
        for ((value, fine), &energy) in image.iter_mut().zip(&detail.values).zip(detail.energy.iter().cycle()) {
            *value += (self.gain(energy) - 1.0) * fine;
        }
    }
}
