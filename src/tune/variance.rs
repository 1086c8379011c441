//! Estimates the variance of the clean image given a noisy one, for Analytic-DPM.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::guided_model::{GROUP_SIZE, GuidedModel};
use super::teacher::Teacher;
use crate::bundle::{names, tables};
use crate::picture::{Decoding, ImageFolder};
use crate::pipeline::Session;
use crate::process::{Rounding, Schedule, Spacing};
use crate::progress::Stage;
use crate::sampler::{CleanVariances, Denoiser, Generator};

const IMAGE_COUNT: usize = 4 * GROUP_SIZE;
const TIME_COUNT: usize = 32;

/// Estimates from the pictures in `data`, or else from the model's own samples, and stores the result.
pub fn estimate_and_store(model: &mut GuidedModel, data: Option<&Path>) -> Result<PathBuf> {
    let schedule = model.schedule().clone();
    let tables = model.session.tables();
    // A folder that cannot be written is better found before the work than after it.
    tables.writable_folder()?;
    let images = match data {
        Some(folder) => read_pictures(model.session, folder)?,
        None => {
            let teacher = Teacher::load(model, IMAGE_COUNT)?;
            teacher.states(0..IMAGE_COUNT, teacher.end())
        }
    };
    let table = estimate(&mut model.denoiser(Stage::Fit, IMAGE_COUNT * TIME_COUNT)?, &schedule, &images)?;
    tables.store(&tables::variance_name(model.cfg_scale), &table)
}

/// Pictures in the denoiser's space, spread evenly over the folder's files and repeated if there are too few.
fn read_pictures(session: &mut Session, folder: &Path) -> Result<Vec<f32>> {
    let has_captions = false;
    let mut pictures = ImageFolder::list(folder, has_captions, |folder| folder.join(names::MANIFEST).exists())?;
    let stride = (pictures.paths.len() / IMAGE_COUNT).max(1);
    pictures.paths = pictures.paths.into_iter().step_by(stride).take(IMAGE_COUNT).collect();

    let options = session.read_options(Decoding::AsSeen);
    let progress = session.progress().clone();
    let mut latents = Vec::new();
    pictures.read(&options, &progress, |_, image| {
        latents.push(session.encode_image(image)?.mean);
        Ok(())
    })?;
    Ok(latents.iter().cycle().take(IMAGE_COUNT).flatten().copied().collect())
}

/// For an ideal network, Var(x₀ | x) = ρ² (1 − E ε̂²) = E (x₀ − x̂₀)². The first form is the paper's, but multiplies
/// its sampling error by ρ², which reaches 25,000. The second has no such factor, and is the one used here.
fn estimate(denoiser: &mut dyn Denoiser, schedule: &Schedule, images: &[f32]) -> Result<CleanVariances> {
    let levels = Spacing::Quadratic.levels(schedule, schedule.len(), TIME_COUNT - 1, Rounding::Ode);
    let mut table = CleanVariances { times: Vec::new(), variances: Vec::new() };
    let mut generator = Generator::new(0);
    let mut noisy = vec![0.0; images.len()];
    let mut outputs = vec![0.0; images.len()];
    for level in levels.into_iter().rev() {
        generator.fill(&mut noisy);
        for (value, &clean) in noisy.iter_mut().zip(images) {
            *value = level.alpha as f32 * clean + level.sigma as f32 * *value;
        }
        denoiser.predict(&noisy, level.index as f32, &mut outputs)?;

        let clean_mix = schedule.config().prediction_type.clean_weights(level);
        let estimates = noisy.iter().zip(&outputs).map(|(&state, &output)| clean_mix.apply(state, output));
        let errors = estimates.zip(images).map(|(estimate, &clean)| estimate - f64::from(clean));
        let mean_squared_error = errors.map(|error| error * error).sum::<f64>() / images.len() as f64;
        table.times.push(level.index as f32);
        table.variances.push(mean_squared_error as f32);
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
