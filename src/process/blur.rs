//! Blurring diffusion (Hoogeboom and Salimans 2023): the heat equation damps each DCT frequency of
//! the image, on top of a cosine noise schedule.

use std::f64::consts::{FRAC_PI_2, PI};

use super::basis::Basis;
use super::schedule::Schedule;

/// The blur's standard deviation at the end of the process, in pixels, as in the paper.
pub const USUAL_BLUR: f64 = 20.0;
/// What is left of a frequency that the blur has wiped out.
const FLOOR: f64 = 0.001;

/// The blur of one schedule, on images of one shape.
#[derive(Clone, Debug)]
pub struct Blur {
    deviation: f64,
    last_index: f64,
    /// The squared angular frequency of each coefficient of one channel.
    frequencies: Vec<f64>,
    pub basis: Basis,
}

impl Blur {
    /// `None` for a schedule that only adds noise.
    pub fn new(schedule: &Schedule, shape @ [_, height, width]: [usize; 3]) -> Option<Self> {
        let square = |index: usize, len: usize| (PI * index as f64 / len as f64).powi(2);
        Some(Self {
            deviation: schedule.config().blur?,
            last_index: (schedule.len() - 1) as f64,
            frequencies: (0..height * width).map(|at| square(at / width, height) + square(at % width, width)).collect(),
            basis: Basis::plain(shape),
        })
    }

    /// What multiplies α at this index, for each coefficient of one channel.
    pub fn damping(&self, index: f64) -> impl Iterator<Item = f64> + Clone {
        let deviation = self.deviation * (FRAC_PI_2 * index.max(0.0) / self.last_index).sin().powi(2);
        let duration = deviation * deviation / 2.0;
        self.frequencies.iter().map(move |frequency| (1.0 - FLOOR) * (-frequency * duration).exp() + FLOOR)
    }

    /// Blurs an image as the process has by this index.
    pub fn apply(&mut self, image: &mut [f32], index: f64) {
        self.basis.analyse(image);
        image.iter_mut().zip(self.damping(index).cycle()).for_each(|(value, damping)| *value *= damping as f32);
        self.basis.synthesise(image);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::config::ScheduleConfig;

    #[test]
    fn a_point_spreads_into_a_gaussian_on_the_paper_s_schedule() {
        let schedule =
            Schedule::new(ScheduleConfig { blur: Some(4.0), num_train_timesteps: 1001, ..Default::default() }).unwrap();
        for (index, lambda) in [(0.0, 5.0), (500.0, 0.0), (1000.0, -5.0)] {
            assert!((schedule.at(index).lambda() - lambda).abs() < 1e-6);
        }
        let mut image = vec![0.0; 33 * 33];
        image[16 * 33 + 16] = 1.0;
        Blur::new(&schedule, [1, 33, 33]).unwrap().apply(&mut image, 500.0);
        for distance in 1..8 {
            let gaussian = (-(distance as f64).powi(2) / 8.0).exp() / (8.0 * PI);
            assert!((f64::from(image[16 * 33 + 16 + distance]) - gaussian).abs() < 1e-4);
        }
    }
}
