//! Times each entry of the library on small and large inputs: `cargo bench --bench library -- MODEL`.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::Result;
use fewstep::{Denoiser, LoadOptions, Model, Request, Sampler, ScheduleConfig};

fn timed<T>(entry: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let result = work()?;
    println!("{:10.1} ms  {entry}", 1e3 * start.elapsed().as_secs_f64());
    Ok(result)
}

/// Costs next to nothing, so that the samplers' own work shows.
struct Halving;

impl Denoiser for Halving {
    fn predict(&mut self, samples: &[f32], _timestep: f32, predictions: &mut [f32]) -> Result<()> {
        predictions.iter_mut().zip(samples).for_each(|(noise, sample)| *noise = 0.5 * sample);
        Ok(())
    }
}

fn main() -> Result<()> {
    let name = std::env::args().skip(1).find(|word| word != "--bench").unwrap_or(fewstep::DEFAULT_MODEL.into());
    let request = |count: usize, steps: usize| Request { count, steps: Some(steps), ..Request::default() };
    let model = timed("Model::load", || Model::load(&name, LoadOptions::default()))?;
    let one = timed("generate: the first image, of 1 step", || model.generate(&request(1, 1)))?;
    timed("generate: the second", || model.generate(&request(1, 1)))?;
    timed("generate: 1,000 steps", || model.generate(&request(1, 1000)))?;
    let many = timed("generate: 1,000 images", || model.generate(&request(1000, 1)))?;
    timed("generate: 100 requests of 10 steps", || {
        (0..100).try_for_each(|_| model.generate(&request(1, 10)).map(drop))
    })?;
    timed("generate_each: 1,000 images", || model.generate_each(&request(1000, 1), |_, _| Ok(())))?;
    let mut last = None;
    let watcher = |preview| {
        last = Some(preview);
        ControlFlow::Continue(())
    };
    timed("generate_watched: 1,000 steps", || model.generate_watched(&request(1, 1000), watcher))?;
    if let Some(preview) = last {
        timed("decode", || model.decode(preview.estimate.view()))?;
    }

    let folder = tempfile::tempdir()?;
    for (label, images) in [("save_png: 1 image", one), ("save_png: 1,000 images", many)] {
        timed(label, || fewstep::save_png(images.view(), folder.path().join("images.png")))?;
    }
    for sampler in [Sampler::Ddpm, Sampler::Deis, Sampler::Unipc] {
        for (count, steps, side) in [(1, 10, 32), (1, 1000, 32), (1000, 10, 32), (1, 10, 1024)] {
            let request = Request { sampler, ..request(count, steps) };
            let schedule = ScheduleConfig::default();
            let label = format!("sample: {sampler}, {count} of {side} px, {steps} steps");
            timed(&label, || fewstep::sample(&mut Halving, &schedule, [3, side, side], &request))?;
        }
    }
    Ok(())
}
