//! The samplers, on a network that the caller runs.

use anyhow::Result;
use ndarray::Array4;

use super::loaded::requested_schedule;
use super::request::{MOST_VALUES, Request};
use crate::error::{Field, require};
use crate::process::ScheduleConfig;
use crate::progress::Progress;
use crate::sampler::{Denoiser, Executor, Generator, InitLatent, Sampler};

/// Makes the request's images, each of `shape`, with a stock sampler on your own denoiser. It is given
/// all the images at once, and with a `variance` is also asked for [`Denoiser::clean_variances`].
pub fn sample(
    denoiser: &mut dyn Denoiser,
    schedule: &ScheduleConfig,
    shape: [usize; 3],
    request: &Request,
) -> Result<Array4<f32>> {
    request.check()?;
    let schedule = requested_schedule(schedule.clone())?;
    require!(
        request.sampler != Sampler::Fitted,
        "a fitted solver belongs to a model's weights; choose a stock sampler"
    );
    let is_plain = request.prompt.is_none()
        && request.negative_prompt.is_none()
        && request.cfg_scale.is_none()
        && request.clip_skip.is_none();
    require!(is_plain, "a denoiser of your own gets no prompt; let it do its own guidance");
    require!(request.control_image.is_none(), Field::ControlImage, " needs ", Field::ControlNet);
    require!(request.adapters.is_empty(), Field::Adapters, " belong to a model's weights; leave them out");
    let [channels, height, width] = shape;
    require!(request.height.is_none_or(|own| own == height), Field::Height, " is not that of the shape {shape:?}");
    require!(request.width.is_none_or(|own| own == width), Field::Width, " is not that of the shape {shape:?}");
    let count = request.count;
    let len = shape.iter().fold(count, |len, &side| len.saturating_mul(side));
    require!(
        (1..=MOST_VALUES).contains(&len),
        "{count} images of the shape {shape:?} are not from 1 to {MOST_VALUES} values"
    );
    request.check_shapes(shape)?;

    let plan = request.sampler_config().plan(&schedule, shape, None)?.plan;
    let init_latent = request.image.as_ref().map(|image| InitLatent {
        mean: image.iter().copied().collect(),
        deviation: None,
        inpaint_mask: request.mask.as_ref().map(|mask| mask.iter().copied().collect()),
    });
    let mut generators: Vec<_> =
        (0..count as u64).map(|number| Generator::new(request.seed.wrapping_add(number))).collect();
    let progress = Progress::default().for_request(Some(&request.canceller));
    let mut executor = Executor::new(&plan, init_latent.as_ref(), len / count, count);
    let images = executor.run(denoiser, &mut generators, |_| progress.check())?;
    Ok(Array4::from_shape_vec((count, channels, height, width), images.to_vec())?)
}
