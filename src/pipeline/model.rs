//! A loaded model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ndarray::{Array4, ArrayView3, Axis};

use super::{Guide, Recipe, Request};
use crate::backend::{self, DeviceOptions, Network};
use crate::bundle::tables::Tables;
use crate::bundle::{Bundle, Manifest};
use crate::error::require;
use crate::export::{ScheduleOptions, Source, derive};
use crate::process::{Schedule, ScheduleConfig};
use crate::sampler::{Executor, Generator, Variance};
use crate::{InvalidRequest, Precision, Progress, Stage};

/// The model that the command line uses unless it is given another.
pub const DEFAULT_MODEL: &str = "google/ddpm-cifar10-32";

/// The most values that are held at once: a gigabyte of them.
const MOST_VALUES: usize = 1 << 28;

/// How to load a model. Start from `LoadOptions::default()`, since fields may be added.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// The images' width, if not the model's own.
    pub width: Option<usize>,
    /// The images' height, if not the model's own.
    pub height: Option<usize>,
    /// A LoRA adapter to merge into it.
    pub lora: Option<PathBuf>,
    /// Where and how it runs.
    pub device: DeviceOptions,
    /// Changes to its schedule.
    pub schedule: ScheduleOptions,
    /// Who hears how the work goes.
    pub progress: Progress,
}

/// A diffusion model at one image size.
pub struct Model {
    bundle: Bundle,
    schedule: Schedule,
    shape: [usize; 3],
    options: LoadOptions,
    /// Started on first use, because a GPU's shapes are fixed for the number of images.
    network: Option<(Option<Variance>, Box<dyn Network>)>,
}

impl Model {
    /// Opens a bundle, a diffusers folder, an ONNX file or a hub id. All but a bundle are exported
    /// to the cache on first use.
    pub fn load(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        options.device.check()?;
        Self::from_bundle(Source::find(model.as_ref())?.bundle(&options.progress)?, options)
    }

    pub(crate) fn from_bundle(mut bundle: Bundle, options: LoadOptions) -> Result<Self> {
        if let Some(adapter) = &options.lora {
            bundle = derive::with_adapter(&bundle, adapter)?;
        }
        let manifest = bundle.manifest();
        let mut shape = manifest.sample_shape;
        for (side, wanted, option) in [(1, options.height, "--height"), (2, options.width, "--width")] {
            let (own, wanted) = (shape[side], wanted.unwrap_or(shape[side]));
            require!(
                manifest.size_multiple.is_some() || wanted == own,
                "{option} is {wanted}, but this model's graph is fixed at {own}"
            );
            manifest.check_side(option, wanted).map_err(InvalidRequest)?;
            shape[side] = wanted;
        }
        let schedule = Schedule::new(options.schedule.apply(&manifest.schedule)?)
            .map_err(|error| InvalidRequest(error.to_string()))?;
        Ok(Self { bundle, schedule, shape, options, network: None })
    }

    /// What the model's bundle says about it.
    pub fn manifest(&self) -> &Manifest {
        self.bundle.manifest()
    }

    /// The channels, height and width of its images.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    pub(crate) fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The network, started for `count` images at a time unless it is already running.
    pub(crate) fn network(&mut self, count: usize, head: Option<Variance>) -> Result<&mut dyn Network> {
        let network = match self.network.take().filter(|(started, _)| *started == head) {
            Some((_, network)) => network,
            None => {
                let (signature, LoadOptions { device, progress, .. }) =
                    (self.manifest().signature(self.shape, head), &self.options);
                backend::load(&self.bundle.denoiser(), &signature, count, device, progress)?
            }
        };
        Ok(self.network.insert((head, network)).1.as_mut())
    }

    /// Replaces the bundle by one of the same shape, and the schedule.
    pub(crate) fn change(&mut self, bundle: Bundle, schedule: &ScheduleConfig) -> Result<()> {
        self.schedule = Schedule::new(schedule.clone()).map_err(|error| InvalidRequest(error.to_string()))?;
        (self.bundle, self.network) = (bundle, None);
        Ok(())
    }

    pub(crate) fn device(&self) -> &DeviceOptions {
        &self.options.device
    }

    pub(crate) fn bundle(&self) -> &Bundle {
        &self.bundle
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.options.progress
    }

    pub(crate) fn tables(&self) -> Tables {
        Tables::new(&self.bundle, self.shape, self.schedule.config())
    }

    /// Refuses a request that this model cannot serve, without starting the network.
    pub(crate) fn resolve(&self, request: &Request, all_at_once: bool) -> Result<Recipe> {
        let recipe = Recipe::new(request, &self.schedule, self.shape, &self.tables(), &self.manifest().variance_heads)?;
        let most = (MOST_VALUES / self.shape.iter().product::<usize>()).max(1);
        require!(
            !all_at_once || request.count <= most,
            "--batch-count is {}, but at most {most} such images fit in one result; write them one by one, with a pattern such as img_%03d.png",
            request.count
        );
        Ok(recipe)
    }

    /// The images as `[count, channels, height, width]`, from about −1 to 1 and not clipped.
    pub fn generate(&mut self, request: &Request) -> Result<Array4<f32>> {
        self.gather(&self.resolve(request, true)?, request)
    }

    /// [`Self::follow`] into one array, for a recipe that was resolved for all images at once.
    pub(crate) fn gather(&mut self, recipe: &Recipe, request: &Request) -> Result<Array4<f32>> {
        let [channels, height, width] = self.shape;
        let mut images = Array4::zeros((request.count, channels, height, width));
        self.follow(recipe, request, |number, image| {
            images.index_axis_mut(Axis(0), number).assign(&image);
            Ok(())
        })?;
        Ok(images)
    }

    /// Passes each image and its number to `receive`, so that memory does not grow with their count.
    pub fn generate_each(
        &mut self,
        request: &Request,
        receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        self.follow(&self.resolve(request, false)?, request, receive)
    }

    /// Makes the request's count of images, from its seed on, by `recipe`.
    pub(crate) fn follow(
        &mut self,
        recipe: &Recipe,
        request: &Request,
        mut receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        let (shape, image_len, progress) = (self.shape, self.shape.iter().product(), self.options.progress.clone());
        let (count, steps) = (request.count, recipe.plan.levels.len());
        let network = self.network(count, recipe.head())?;
        let (batch, precision) = (network.batch_size().min(count), network.precision());
        let denoiser = &mut Guide::new(network, image_len, None, recipe.variances.as_ref());
        let mut executor = Executor::new(&recipe.plan, image_len, batch);
        progress.advance(Stage::Sample, 0, count * steps);
        for first in (0..count).step_by(batch) {
            let numbers = first..count.min(first + batch);
            let mut generators: Vec<_> =
                numbers.clone().map(|number| Generator::new(request.seed.wrapping_add(number as u64))).collect();
            let report =
                |step| progress.advance(Stage::Sample, first * steps + (step + 1) * numbers.len(), count * steps);
            let images = executor.run(denoiser, &mut generators, report).map_err(|error| {
                let remedy = if precision == Precision::Half {
                    "try --precision f32"
                } else {
                    "check the model's weights and schedule"
                };
                anyhow::anyhow!("{error:#}, in {precision} precision; {remedy}")
            })?;
            for (number, image) in numbers.zip(images.chunks_exact(image_len)) {
                receive(number, ArrayView3::from_shape(shape, image)?)?;
            }
        }
        Ok(())
    }
}
