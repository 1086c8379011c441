//! The samplers, on a network that the caller runs.

use anyhow::Result;
use ndarray::Array4;

use super::{Request, recipe, stages};
use crate::ScheduleConfig;
use crate::error::require;
use crate::process::Blur;
use crate::sampler::{Denoiser, Executor, Generator, Sampler};

/// Makes the request's images, each of `shape`, with a stock sampler on your own denoiser. It is given
/// all the images at once, and with a `variance` is also asked for [`Denoiser::clean_variances`].
pub fn sample(
    denoiser: &mut dyn Denoiser,
    schedule: &ScheduleConfig,
    shape: [usize; 3],
    request: &Request,
) -> Result<Array4<f32>> {
    let (choices, schedule) = (request.choices()?, stages::schedule(schedule.clone())?);
    require!(
        choices.sampler != Sampler::Fitted,
        "a fitted solver belongs to a model's weights; choose a stock sampler"
    );
    let is_plain = request.prompt.is_none() && request.negative_prompt.is_none() && request.cfg_scale.is_none();
    require!(is_plain, "a denoiser of your own gets no prompt; let it do its own guidance");
    let len = shape
        .iter()
        .try_fold(request.count, |len, &side| len.checked_mul(side))
        .filter(|len| (1..=stages::MOST_VALUES).contains(len));
    require!(
        len.is_some(),
        "{} images of the shape {shape:?} are not from 1 to {} values",
        request.count,
        stages::MOST_VALUES
    );
    recipe::check_start(request, shape)?;
    let (_, mut plan) = Blur::new(&schedule, shape)
        .map_or_else(|| choices.plan(&schedule), |blur| choices.plan_blurring(&schedule, blur))?;
    plan.given = request.image.iter().flatten().copied().collect();
    plan.kept = request.mask.as_ref().map_or(Vec::new(), |mask| recipe::kept_values(mask, shape));
    let mut generators: Vec<_> =
        (0..request.count as u64).map(|number| Generator::new(request.seed.wrapping_add(number))).collect();
    let images = Executor::new(&plan, shape.iter().product(), request.count)
        .run(denoiser, &mut generators, |_| Ok(()))?
        .to_vec();
    Ok(Array4::from_shape_vec((request.count, shape[0], shape[1], shape[2]), images)?)
}
