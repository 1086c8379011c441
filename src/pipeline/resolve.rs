//! The first half of a request: every open choice is made, and its prompts and its image are encoded.

use std::sync::Arc;

use anyhow::{Result, ensure};
use ndarray::{Array2, Array3, ArrayView3};

use super::guided_denoiser::{Guidance, Variances};
use super::loaded::LoadedModel;
use super::lora_tags;
use super::networks::Variant;
use super::picture_inputs::PictureInputs;
use super::request::{MOST_ADAPTERS, MOST_VALUES, Request};
use super::session::Session;
use crate::bundle::tables::{self, Tables};
use crate::bundle::{Assumption, cache, names};
use crate::checkpoint::adapter::Adapter;
use crate::error::{Field, Message, invalid, message, require};
use crate::process::Schedule;
use crate::sampler::{CleanVariances, FittedSolver, InitLatent, Plan, Planned, Sampler, SamplerConfig, Variance};

/// The evaluations that a fitted solver makes by default: they equal twice as many stock ones.
const FITTED_STEPS: usize = 10;

/// A [`Request`] that a model is known to be able to serve, with every choice made.
pub struct ResolvedRequest {
    pub(super) model: Arc<LoadedModel>,
    pub(super) variant: Variant,
    pub(super) count: usize,
    pub(super) seed: u64,
    pub(super) plan: Plan,
    pub(super) variances: Option<Variances>,
    pub(super) guidance: Guidance,
    pub(super) init_latent: Option<InitLatent>,
    pub(super) masked_latent: Option<InitLatent>,
    pub(super) inpainting: Option<Inpainting>,
    prompt: Option<String>,
    sampler: SamplerConfig,
    cfg_scale: Option<f64>,
    solver_key: Option<String>,
}

/// The picture whose unmasked pixels come back unchanged.
pub struct Inpainting {
    pub image: Array3<f32>,
    pub mask: Array2<bool>,
}

impl ResolvedRequest {
    /// The channels, height and width of its images.
    pub fn shape(&self) -> [usize; 3] {
        self.variant.size.image_shape
    }

    /// The prompt, without the tags that name adapters.
    pub fn prompt(&self) -> Option<&str> {
        self.prompt.as_deref()
    }

    /// The sampler, with all the options that apply to it.
    pub fn sampler(&self) -> SamplerConfig {
        self.sampler
    }

    /// The evaluations for each image.
    pub fn steps(&self) -> usize {
        self.plan.levels().len()
    }

    /// The guidance scale, if the model takes a prompt.
    pub fn cfg_scale(&self) -> Option<f64> {
        self.cfg_scale
    }

    /// All the adapters that apply: the model's, the request's, and then those that its prompt names.
    pub fn adapters(&self) -> &[Adapter] {
        self.variant.adapters.adapters()
    }

    /// What tells its fitted solver from others, if it has one.
    pub fn solver_key(&self) -> Option<&str> {
        self.solver_key.as_deref()
    }

    /// Fails if its images are too many to hold at once.
    pub fn check_fits_at_once(&self) -> Result<()> {
        let count = self.count;
        let most = (MOST_VALUES / self.shape().iter().product::<usize>()).max(1);
        require!(count <= most, Field::Count, " is {count}, but at most {most} such images fit in one result");
        Ok(())
    }

    /// Fails if the model's schedule is a guess, and this image shows it to be wrong.
    pub fn check_range(&self, image: ArrayView3<f32>) -> Result<()> {
        self.fault_of_range(image).map_or(Ok(()), |fault| Err(anyhow::Error::msg(fault)))
    }

    /// A network that is run on another schedule than its own makes values far beyond an image's.
    pub(super) fn fault_of_range(&self, image: ArrayView3<f32>) -> Option<Message> {
        const FAR: f32 = 2.0;
        const MOST_PERCENT: usize = 2;
        if !self.model.is_schedule_assumed {
            return None;
        }
        let percent = 100 * image.iter().filter(|value| value.abs() > FAR).count() / image.len().max(1);
        (percent >= MOST_PERCENT).then(|| {
            message!(
                "{percent}% of the image's values are far outside -1 to 1, so either the assumed schedule is not this model's or the steps are too few; state the schedule with ",
                Field::Prediction,
                ", ",
                Assumption::beta_fields(),
                ", or with ",
                Field::SchedulerConfig
            )
        })
    }

    /// The head that the network must compute too.
    pub(super) fn head(&self) -> Option<Variance> {
        self.sampler.variance.filter(|&variance| variance != Variance::Analytic)
    }
}

/// A fitted solver as it was found.
pub struct FoundSolver {
    plan: Plan,
    pub key: String,
}

/// The fitted solver for this many steps, if there is one.
pub fn find_solver(
    tables: &Tables,
    schedule: &Schedule,
    shape: [usize; 3],
    steps: usize,
    cfg_scale: Option<f64>,
) -> Result<Option<FoundSolver>> {
    tables.find(&tables::solver_name(steps, cfg_scale), |solver: FittedSolver| {
        ensure!(solver.times.len() == steps, "it has {} times", solver.times.len());
        let weights = solver.weights.concat().concat();
        let filter = solver.detail_filter.map_or([0.0; 2], |filter| [filter.threshold, filter.strength]);
        let key = cache::key(&[bytemuck::cast_slice(&weights), bytemuck::cast_slice(&filter)]);
        Ok(FoundSolver { plan: solver.plan(schedule, shape)?, key })
    })
}

/// A request's prompt without its tags, and its adapters with those that the tags name.
struct Untagged {
    prompt: Option<String>,
    adapters: Vec<Adapter>,
}

struct ChosenSampler {
    planned: Planned,
    solver_key: Option<String>,
}

impl Session {
    /// Refuses a request that the model cannot serve, and then encodes its prompts and its image. The denoiser is
    /// not started.
    pub fn resolve(&mut self, request: &Request) -> Result<ResolvedRequest> {
        request.check()?;
        let Untagged { prompt, adapters } = self.untagged(request)?;
        self.select_for(request, &adapters)?;
        if let Some(defaults) = self.model.defaults(Sampler::Auto).filter(|_| request.image.is_some()) {
            defaults.check_takes_image()?;
        }
        let preset = &self.model.manifest().preset;
        let mut config = request.sampler_config();
        config.steps = config.steps.or(preset.steps);
        config.sampler = preset.sampler.filter(|_| config.sampler == Sampler::Auto).unwrap_or(config.sampler);
        let cfg_scale = self.model.cfg_scale(request.cfg_scale, config.sampler)?;
        let ChosenSampler { planned, solver_key } = self.choose_sampler(config, cfg_scale)?;
        let variances = planned.config.variance.map(|variance| self.variances(variance, cfg_scale)).transpose()?;
        self.check_pictures(request)?;
        let prompts = self.prepare_prompts(&[prompt.as_deref()], request, cfg_scale)?;
        self.note_cropping();

        let PictureInputs { conditioning, masked_latent } = self.picture_inputs(request)?;
        let guidance = self.guidances(prompts, &conditioning)?.remove(0);
        let start = request.image.as_ref().filter(|_| !self.starts_from_noise(planned.config));
        let init_latent = start.map(|image| self.init_latent(image, request.mask.as_ref())).transpose()?;
        let inpainting = request.mask.clone().and_then(|mask| Some(Inpainting { image: request.image.clone()?, mask }));
        Ok(ResolvedRequest {
            model: Arc::clone(&self.model),
            variant: self.networks.variant().clone(),
            count: request.count,
            seed: request.seed,
            plan: planned.plan,
            variances,
            guidance,
            init_latent,
            masked_latent,
            inpainting,
            prompt,
            sampler: planned.config,
            cfg_scale,
            solver_key,
        })
    }

    fn untagged(&self, request: &Request) -> Result<Untagged> {
        let mut untagged = Untagged { prompt: request.prompt.clone(), adapters: request.adapters.clone() };
        if let Some(prompt) = request.prompt.as_deref().filter(|_| !request.plain_prompt) {
            let lora_tags::Tagged { text, tags } = lora_tags::split(prompt);
            let count = tags.len();
            require!(count <= MOST_ADAPTERS, Field::Prompt, " names {count} adapters, but may name {MOST_ADAPTERS}");
            for tag in tags {
                untagged.adapters.push(lora_tags::adapter(tag, self.model.lora_dir.as_deref())?);
            }
            untagged.prompt = Some(text);
        }
        Ok(untagged)
    }

    fn note_cropping(&self) {
        let [_, height, width] = self.networks.variant().size.image_shape;
        let [_, made_height, made_width] = self.image_shape();
        if [height, width] != [made_height, made_width] {
            let multiple = self.manifest().side_multiple();
            self.progress().note(format!(
                "this model makes sides that are multiples of {multiple}, so the image is made at {made_width}x{made_height} and cropped to {width}x{height}"
            ));
        }
    }

    /// At full strength an inpainting denoiser learns of the picture through its own inputs alone.
    fn starts_from_noise(&self, config: SamplerConfig) -> bool {
        config.strength.is_none_or(|strength| strength == 1.0 && self.is_for_inpainting())
    }

    /// Takes on the request's size and canceller, and `adapters` on top of the model's own.
    fn select_for(&mut self, request: &Request, adapters: &[Adapter]) -> Result<()> {
        let size = self.model.size.resized(self.model.manifest(), request.width, request.height)?;
        let progress = self.progress().for_request(Some(&request.canceller));
        progress.check()?;
        let recent = &self.networks.variant().adapters;
        let adapters = self.model.adapters.with(adapters, Field::Adapters, self.bundle(), recent, &progress)?;
        self.networks.select(Variant {
            files: self.model.files.clone(),
            adapters,
            size,
            chunks: 1,
            needs_f32: false,
            canceller: Some(request.canceller.clone()),
        });
        Ok(())
    }

    /// A fitted solver if the options allow one and there is one, and otherwise a stock sampler.
    fn choose_sampler(&self, mut config: SamplerConfig, cfg_scale: Option<f64>) -> Result<ChosenSampler> {
        let schedule = &self.model.schedule;
        let shape = self.sample_shape();
        // Blurring diffusion has one sampler, and takes no defaults.
        let is_blurring = schedule.config().blur.is_some();
        let defaults = self.model.defaults(config.sampler).filter(|_| !is_blurring);
        if config.allows_fitted() && !is_blurring {
            let tables = self.tables();
            let usual = defaults.as_ref().map_or(FITTED_STEPS, |defaults| defaults.steps.min(FITTED_STEPS));
            let steps = match config.steps {
                Some(steps) => steps,
                None => tables.tuned_steps(usual, cfg_scale)?.unwrap_or(usual),
            };
            if let Some(FoundSolver { plan, key }) = find_solver(&tables, schedule, shape, steps, cfg_scale)? {
                let config = SamplerConfig { sampler: Sampler::Fitted, steps: Some(steps), ..config };
                return Ok(ChosenSampler { planned: Planned { config, plan }, solver_key: Some(key) });
            }
            require!(
                config.sampler == Sampler::Auto,
                Field::Sampler,
                " fitted has no solver for {steps} steps of this model at this size; fit one with `",
                Field::TuneSteps,
                " {steps}`"
            );
        }
        if let Some(defaults) = defaults.as_ref().filter(|_| config.sampler == Sampler::Auto) {
            config.sampler = defaults.sampler;
        }
        let strength = config.strength;
        if self.starts_from_noise(config) {
            config.strength = None;
        }
        let mut planned = config.plan(schedule, shape, defaults.map(|defaults| defaults.steps))?;
        planned.config.strength = strength;
        if let Some(only) = self.model.defaults(Sampler::Auto).and_then(|defaults| defaults.only_timestep)
            && planned.plan.levels().iter().any(|level| level.index.round() != only as f64)
        {
            self.progress().note(message!(
                "this model was distilled for one step at timestep {only}, and makes poor images at others; leave out ",
                Message::list(&[Field::Steps, Field::Sampler, Field::Spacing])
            ));
        }
        Ok(ChosenSampler { planned, solver_key: None })
    }

    fn variances(&self, variance: Variance, cfg_scale: Option<f64>) -> Result<Variances> {
        if variance != Variance::Analytic {
            // A head knows only the network that it was trained on.
            require!(
                self.manifest().variance_heads.contains(&variance) && self.denoiser_changes().is_empty(),
                Field::Variance,
                " {variance} needs a head that this model lacks; train one with ",
                Field::TrainVariance,
                " {variance}"
            );
            return Ok(Variances::Head { output: names::head_output(variance), schedule: self.model.schedule.clone() });
        }
        let checked = |table: CleanVariances| table.check().map(|()| table);
        let table = self.tables().find(&tables::variance_name(cfg_scale), checked)?;
        table.map(Variances::Table).ok_or_else(|| {
            invalid!(
                Field::Variance,
                " analytic has no estimate for this model at this size; make one with ",
                Field::TuneVariance
            )
        })
    }
}
