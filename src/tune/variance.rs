//! Estimates the variance of the clean image given a noisy one, for Analytic-DPM.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::teacher::Teacher;
use super::{GROUP, Metered, Subject};
use crate::bundle::tables;
use crate::pipeline::Pipeline;
use crate::pipeline::album::Album;
use crate::pipeline::photo::Decoding;
use crate::process::{Rounding, Schedule};
use crate::sampler::{CleanVariances, Denoiser, Generator};
use crate::{Spacing, Stage};

const IMAGES: usize = 4 * GROUP;
const TIMES: usize = 32;

/// Estimates from the pictures in `data`, or else from the model's own samples, and stores the result.
pub fn estimate_variances(subject: &mut Subject, data: Option<&Path>) -> Result<PathBuf> {
    let (schedule, tables) = (subject.model.schedule().clone(), subject.model.tables());
    tables.writable_folder()?;
    let images: Vec<f32> = match data {
        Some(folder) => read_pictures(subject.model, folder)?,
        None => {
            let teacher = Teacher::load(subject, IMAGES)?;
            (0..IMAGES).flat_map(|trajectory| teacher.state(trajectory, teacher.end())).copied().collect()
        }
    };
    let table = estimate(&mut Metered::new(subject, Stage::Fit, IMAGES * TIMES)?, &schedule, &images)?;
    tables.store(&tables::variance_name(subject.cfg_scale), &table)
}

/// Pictures spread evenly over the folder's files, and repeated if there are too few.
fn read_pictures(model: &mut Pipeline, folder: &Path) -> Result<Vec<f32>> {
    let (mut album, mut images) = (Album::list(folder, false)?, Vec::new());
    album.paths = album.paths.iter().step_by((album.paths.len() / IMAGES).max(1)).take(IMAGES).cloned().collect();
    album.read(model, Decoding::AsSeen, |model, _, image| {
        model.encode(image).map(|encoded| images.push(encoded.mean))
    })?;
    Ok(images.iter().cycle().take(IMAGES).flatten().copied().collect())
}

/// For an ideal network, Var(x₀ | x) = ρ² (1 − E ε̂²) = E (x₀ − x̂₀)². The first form is the paper's,
/// but multiplies its sampling error by ρ², which reaches 25,000; the second has no such factor.
fn estimate(network: &mut dyn Denoiser, schedule: &Schedule, images: &[f32]) -> Result<CleanVariances> {
    let (mut generator, mut table) = (Generator::new(0), CleanVariances { times: Vec::new(), variances: Vec::new() });
    let (mut noisy, mut outputs) = (images.to_vec(), images.to_vec());
    for level in Spacing::Quadratic.levels(schedule, schedule.len(), TIMES - 1, Rounding::Ode).into_iter().rev() {
        generator.fill(&mut noisy);
        noisy
            .iter_mut()
            .zip(images)
            .for_each(|(noise, &clean)| *noise = level.alpha as f32 * clean + level.sigma as f32 * *noise);
        network.predict(&noisy, level.index as f32, &mut outputs)?;
        let (of_state, of_output) = schedule.config().prediction_type.clean_weights(level);
        let errors = noisy.iter().zip(&outputs).zip(images).map(|((&state, &output), &clean)| {
            of_state * f64::from(state) + of_output * f64::from(output) - f64::from(clean)
        });
        table.times.push(level.index as f32);
        table.variances.push((errors.map(|error| error * error).sum::<f64>() / images.len() as f64) as f32);
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::gaussian::{DEVIATION, Gaussian, MEAN};

    #[test]
    fn the_estimate_is_the_exact_variance_of_gaussian_data() {
        let schedule = Schedule::new(Default::default()).unwrap();
        let mut images = vec![0.0; 1 << 16];
        Generator::new(5).fill(&mut images);
        images.iter_mut().for_each(|value| *value = (MEAN + DEVIATION * f64::from(*value)) as f32);
        let table = estimate(&mut Gaussian(&schedule), &schedule, &images).unwrap();
        table.check().unwrap();
        for (&time, &variance) in table.times.iter().zip(&table.variances) {
            let exact = Gaussian(&schedule).clean_variance(time.into());
            assert!((f64::from(variance) / exact - 1.0).abs() < 0.02, "{variance} for {exact} at {time}");
        }
    }
}
