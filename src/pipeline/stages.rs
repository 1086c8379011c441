//! A model's networks and schedule, and the way from a request through them to images.

use std::path::Path;

use anyhow::{Result, ensure};
use ndarray::{Array4, ArrayView3, Axis};

use super::networks::Networks;
use super::preview::{Watched, Watcher};
use super::prompt::Tokenizer;
use super::{Guide, LoadOptions, Recipe, Request};
use crate::backend::{Backend, DeviceOptions, Network};
use crate::bundle::tables::Tables;
use crate::bundle::{Assumption, Bundle, Defaults, Manifest, Role};
use crate::error::require;
use crate::export::{Base, Origin};
use crate::process::{Schedule, ScheduleConfig};
use crate::sampler::{Denoiser, Executor, Generator, Sampler, Variance};
use crate::{InvalidRequest, NotFinite, Precision, Progress, Stage};

/// The most values that are held at once: a gigabyte of them.
pub const MOST_VALUES: usize = 1 << 28;
/// The most images that are denoised together, and the most pixels in them.
const GROUP: usize = 16;
const GROUP_PIXELS: usize = 1 << 18;

/// A diffusion model at one image size.
pub struct Pipeline {
    pub(super) networks: Networks,
    pub(super) tokenizer: Option<Tokenizer>,
    schedule: Schedule,
    defaults: Option<Defaults>,
    /// Whether some of the schedule is a guess.
    is_assumed: bool,
    sample_shape: [usize; 3],
}

/// What a caller may put into the way from noise to image.
#[derive(Default)]
pub struct Hooks<'a> {
    /// Takes the denoiser's place.
    pub stand_in: Option<&'a mut dyn Network>,
    pub watcher: Option<&'a mut Watcher<'a>>,
}

/// A network that is run on another schedule than its own makes values far beyond an image's.
#[derive(Clone, Copy)]
pub struct RangeCheck;

impl RangeCheck {
    pub fn check(self, image: ArrayView3<f32>) -> Result<()> {
        const FAR: f32 = 2.0;
        const MOST_PERCENT: usize = 2;
        let percent = 100 * image.iter().filter(|value| value.abs() > FAR).count() / image.len();
        ensure!(
            percent < MOST_PERCENT,
            "{percent}% of the image's values are far outside -1 to 1, so either the assumed schedule is not this model's or the steps are too few; state the schedule with --prediction, --beta-schedule, --beta-start and --beta-end, or with --scheduler-config"
        );
        Ok(())
    }
}

pub(super) fn schedule(config: ScheduleConfig) -> Result<Schedule> {
    Ok(Schedule::new(config).map_err(|error| InvalidRequest(error.to_string()))?)
}

impl Pipeline {
    pub fn load(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        Self::open(Base::Model(model.as_ref().into()), options)
    }

    pub fn open(base: Base, options: LoadOptions) -> Result<Self> {
        let LoadOptions { mut device, progress, lora, vae, .. } = options;
        device.check()?;
        let origin = Origin { base, lora, vae };
        let bundle = origin.open(&progress)?;
        let mut manifest = bundle.manifest().clone();
        let mut shape = manifest.image_shape(manifest.sample_shape);
        for (side, wanted, option) in [(1, options.height, "--height"), (2, options.width, "--width")] {
            let (own, wanted) = (shape[side], wanted.unwrap_or(shape[side]));
            require!(
                manifest.size_multiple.is_some() || wanted == own,
                "{option} is {wanted}, but this model's graph is fixed at {own}"
            );
            manifest.check_side(option, wanted).map_err(InvalidRequest)?;
            shape[side] = wanted;
        }
        let sample_shape = [manifest.sample_shape[0], shape[1] / manifest.factor(), shape[2] / manifest.factor()];
        options.schedule.apply(&mut manifest)?;
        let schedule = schedule(manifest.schedule.clone())?;
        manifest.note_assumptions(&progress);
        if device.backend == Backend::Cpu && !device.low_memory {
            device.low_memory = super::memory::is_short(manifest.parameters, shape, device.precision, &progress);
        }
        Ok(Self {
            networks: Networks::new(bundle, Some(origin), device, progress),
            tokenizer: None,
            schedule,
            defaults: manifest.defaults,
            is_assumed: manifest.assumed.iter().any(Assumption::is_about_schedule),
            sample_shape,
        })
    }

    /// What the model's bundle says about it.
    pub fn manifest(&self) -> &Manifest {
        self.bundle().manifest()
    }

    /// The channels, height and width of its images.
    pub fn shape(&self) -> [usize; 3] {
        self.manifest().image_shape(self.sample_shape)
    }

    /// The shape of what is denoised: its latents, or else its images.
    pub fn sample_shape(&self) -> [usize; 3] {
        self.sample_shape
    }

    pub fn sample_len(&self) -> usize {
        self.sample_shape.iter().product()
    }

    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The settings for what a request with this sampler leaves open.
    pub fn defaults(&self, sampler: Sampler) -> Option<Defaults> {
        let is_distilled = self.defaults.as_ref().is_some_and(|defaults| defaults.sampler.is_for_distilled());
        // Such a sampler on another model means that an adapter has distilled it.
        if sampler.is_for_distilled() && !is_distilled {
            Some(Defaults::distilled(sampler))
        } else {
            self.defaults.clone()
        }
    }

    /// What shows a wrong guess, if some of the schedule is one.
    pub fn range_check(&self) -> Option<RangeCheck> {
        self.is_assumed.then_some(RangeCheck)
    }

    pub fn bundle(&self) -> &Bundle {
        &self.networks.bundle
    }

    pub fn device(&self) -> &DeviceOptions {
        &self.networks.device
    }

    pub fn progress(&self) -> &Progress {
        &self.networks.progress
    }

    pub fn tables(&self) -> Tables {
        Tables::new(self.bundle(), self.sample_shape, self.schedule.config())
    }

    pub fn networks(&mut self) -> &mut Networks {
        &mut self.networks
    }

    /// The denoiser, started for `count` images at a time unless it is already running.
    pub fn network(&mut self, count: usize, head: Option<Variance>) -> Result<&mut dyn Network> {
        let signature = self.manifest().signature(self.sample_shape, head);
        self.networks.get(Role::Denoiser, signature, count)
    }

    /// For training: replaces the schedule, and the bundle by one of the same shape whose weights are checked.
    pub fn change(&mut self, bundle: Bundle, config: &ScheduleConfig) -> Result<()> {
        self.schedule = schedule(config.clone())?;
        self.is_assumed = false;
        self.networks = Networks::new(bundle, None, self.device().clone(), self.progress().clone());
        Ok(())
    }

    /// Refuses a request that this model cannot serve, without starting the denoiser.
    pub fn resolve(&mut self, request: &Request, all_at_once: bool) -> Result<Recipe> {
        request.choices()?;
        let most = (MOST_VALUES / self.shape().iter().product::<usize>()).max(1);
        require!(
            !all_at_once || request.count <= most,
            "--batch-count is {}, but at most {most} such images fit in one result; write them one by one, with a pattern such as img_%03d.png",
            request.count
        );
        Recipe::new(request, self)
    }

    /// [`Self::follow`] into one array, for a recipe that was resolved for all images at once.
    pub fn gather(&mut self, recipe: &Recipe, request: &Request, hooks: Hooks) -> Result<Array4<f32>> {
        let [channels, height, width] = self.shape();
        let mut images = Array4::zeros((request.count, channels, height, width));
        self.follow(recipe, request, hooks, |number, image| {
            images.index_axis_mut(Axis(0), number).assign(&image);
            Ok(())
        })?;
        Ok(images)
    }

    /// Makes the request's count of images, from its seed on, by `recipe`.
    pub fn follow(
        &mut self,
        recipe: &Recipe,
        request: &Request,
        Hooks { mut stand_in, mut watcher }: Hooks,
        mut receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        let (shape, sample_shape, sample_len, progress) =
            (self.shape(), self.sample_shape, self.sample_len(), self.progress().clone());
        let (count, steps, is_shown) = (request.count, recipe.plan.levels.len(), stand_in.is_none());
        let group = (GROUP_PIXELS / (shape[1] * shape[2])).clamp(1, GROUP).min(count);
        let mut executor = Executor::new(&recipe.plan, sample_len, group);
        let mut range = self.range_check();
        for first in (0..count).step_by(group) {
            let network: &mut dyn Network = match &mut stand_in {
                Some(network) => &mut **network,
                None => self.network(group, recipe.head())?,
            };
            let (numbers, precision) = (first..count.min(first + group), network.precision());
            let mut generators: Vec<_> =
                numbers.clone().map(|number| Generator::new(request.seed.wrapping_add(number as u64))).collect();
            let mut guide = Guide::new(network, sample_len, recipe.guidance.as_ref(), recipe.variances.as_ref());
            let denoiser: &mut dyn Denoiser = match &mut watcher {
                Some(watcher) => &mut Watched {
                    denoiser: &mut guide,
                    watcher: &mut **watcher,
                    plan: &recipe.plan,
                    shape: sample_shape,
                    first,
                    step: 0,
                },
                None => &mut guide,
            };
            let report = |done: usize| {
                if is_shown {
                    progress.advance(Stage::Sample, first * steps + done * numbers.len(), count * steps);
                }
                progress.check()
            };
            report(0)?;
            let samples = executor.run(denoiser, &mut generators, |step| report(step + 1)).map_err(|error| {
                let remedy = if precision != Precision::F32 {
                    "try --precision f32"
                } else {
                    "check the model's weights and schedule"
                };
                error.downcast().map_or_else(
                    |other| other,
                    |NotFinite(what)| NotFinite(format!("{what}, in {precision} precision; {remedy}")).into(),
                )
            })?;
            for (number, sample) in numbers.zip(samples.chunks_exact(sample_len)) {
                let mut image = self.decode(sample)?;
                // An autoencoder changes every pixel a little.
                if let Some((start, mask)) = request.image.as_ref().zip(request.mask.as_ref()) {
                    let kept = image.iter_mut().zip(start).zip(mask.iter().cycle()).filter(|(_, repaints)| !**repaints);
                    kept.for_each(|((pixel, start), _)| *pixel = *start);
                }
                let image = ArrayView3::from_shape(shape, &image)?;
                receive(number, image)?;
                if let Some(Err(fault)) = range.map(|range| range.check(image)) {
                    progress.note(&fault.to_string());
                    range = None;
                }
            }
        }
        Ok(())
    }
}
