//! Runs a sampler on a denoiser that is no network at all: the exact one for data that is −0.5 or
//! 0.5 in every pixel. `cargo run --release --example own_denoiser`.

use fewstep::{Denoiser, Prediction, Request, Sampler, ScheduleConfig};

const BETA: f64 = 0.01;

struct TwoLevels;

impl Denoiser for TwoLevels {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> anyhow::Result<()> {
        let signal = (1.0 - BETA as f32).powf(timestep + 1.0);
        for (clean, noisy) in predictions.iter_mut().zip(samples) {
            *clean = 0.5 * (0.5 * noisy * signal.sqrt() / (1.0 - signal)).tanh();
        }
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let mut schedule = ScheduleConfig::default();
    schedule.beta_start = BETA;
    schedule.beta_end = BETA;
    schedule.prediction_type = Prediction::Sample;
    let request = Request { sampler: Sampler::Ddim, steps: Some(200), ..Request::default() };
    println!("{:.1}", fewstep::sample(&mut TwoLevels, &schedule, [1, 4, 4], &request)?);
    Ok(())
}
