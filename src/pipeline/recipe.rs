//! A request, resolved against one model.

use anyhow::{Context, Result, ensure};
use ndarray::Array2;

use super::guide::{Guidance, Variances};
use super::{Pipeline, Request};
use crate::InvalidRequest;
use crate::bundle::{cache, tables};
use crate::error::require;
use crate::process::Blur;
use crate::sampler::{Choices, CleanVariances, FittedSolver, Plan, Sampler, Variance};

/// The evaluations that a fitted solver makes by default: they equal twice as many stock ones.
const FITTED_STEPS: usize = 10;

pub struct Recipe {
    /// With every choice made.
    pub choices: Choices,
    pub cfg_scale: Option<f64>,
    pub plan: Plan,
    /// What tells its fitted solver from others, if it has one.
    pub solver_key: Option<String>,
    pub variances: Option<Variances>,
    pub guidance: Option<Guidance>,
}

impl Recipe {
    /// Refuses a request that the model cannot serve, and then encodes its prompts and its image.
    pub fn new(request: &Request, model: &mut Pipeline) -> Result<Self> {
        let cfg_scale = model.cfg_scale(request.cfg_scale, request.sampler)?;
        let Planned { choices, mut plan, solver_key } = plan(request.choices()?, model, cfg_scale)?;
        let variances = choices.variance.map(|variance| variances(variance, model, cfg_scale)).transpose()?;
        check_start(request, model.shape())?;
        let guidance = model.guidance([request.prompt.as_deref(), request.negative_prompt.as_deref()], cfg_scale)?;
        if let Some(image) = &request.image {
            let encoded = model.encode(image.iter().copied().collect())?;
            (plan.given, plan.given_deviation) = (encoded.mean, encoded.deviation);
        }
        if let Some(mask) = &request.mask {
            plan.kept = kept_values(mask, model.sample_shape());
        }
        model.networks.stop_encoders();
        Ok(Self { choices, cfg_scale, plan, solver_key, variances, guidance })
    }

    /// The head that the network must compute too.
    pub fn head(&self) -> Option<Variance> {
        self.choices.variance.filter(|&variance| variance != Variance::Analytic)
    }
}

pub struct Solver {
    plan: Plan,
    pub key: String,
}

/// The fitted solver for this many steps, if the model has one.
pub fn fitted_solver(model: &Pipeline, steps: usize, cfg_scale: Option<f64>) -> Result<Option<Solver>> {
    model.tables().find(&tables::solver_name(steps, cfg_scale), |solver: FittedSolver| {
        ensure!(solver.times.len() == steps, "it has {} times", solver.times.len());
        let weights = solver.weights.concat().concat();
        let filter = solver.calm.map_or([0.0; 2], |calm| [calm.threshold, calm.strength]);
        let key = cache::key(&[bytemuck::cast_slice(&weights), bytemuck::cast_slice(&filter)]);
        Ok(Solver { plan: solver.plan(model.schedule(), model.sample_shape())?, key })
    })
}

struct Planned {
    choices: Choices,
    plan: Plan,
    solver_key: Option<String>,
}

fn plan(mut choices: Choices, model: &Pipeline, cfg_scale: Option<f64>) -> Result<Planned> {
    let stock = |(choices, plan)| Planned { choices, plan, solver_key: None };
    let (schedule, shape, defaults) = (model.schedule(), model.sample_shape(), model.defaults(choices.sampler));
    if let Some(blur) = Blur::new(schedule, shape) {
        return choices.plan_blurring(schedule, blur).map(stock);
    }
    if choices.allows_fitted() {
        let usual = defaults.as_ref().map_or(FITTED_STEPS, |defaults| defaults.steps.min(FITTED_STEPS));
        let steps = match choices.steps {
            Some(steps) => steps,
            None => model.tables().tuned_steps(usual, cfg_scale)?.unwrap_or(usual),
        };
        if let Some(Solver { plan, key }) = fitted_solver(model, steps, cfg_scale)? {
            let choices = Choices { sampler: Sampler::Fitted, steps: Some(steps), ..choices };
            return Ok(Planned { choices, plan, solver_key: Some(key) });
        }
        require!(
            choices.sampler == Sampler::Auto,
            "--sampler fitted has no solver for {steps} steps of this model at this size; `fewstep tune --steps {steps}` fits one"
        );
    }
    if let Some(defaults) = defaults {
        choices.sampler = if choices.sampler == Sampler::Auto { defaults.sampler } else { choices.sampler };
        choices.usual_steps = Some(defaults.steps);
    }
    choices.plan(schedule).map(stock)
}

fn variances(variance: Variance, model: &Pipeline, cfg_scale: Option<f64>) -> Result<Variances> {
    if variance != Variance::Analytic {
        let has_head = model.manifest().variance_heads.contains(&variance);
        require!(
            has_head,
            "--variance {variance} needs a head that this model lacks; `fewstep finetune --variance {variance}` trains one"
        );
        return Ok(Variances::Head(model.schedule().clone()));
    }
    let table = model
        .tables()
        .find(&tables::variance_name(cfg_scale), |table: CleanVariances| table.check().map(|()| table))?;
    let missing =
        "--variance analytic has no estimate for this model at this size; `fewstep tune --variance analytic` makes one";
    table.map(Variances::Table).context(InvalidRequest(missing.into()))
}

pub fn check_start(request: &Request, shape: [usize; 3]) -> Result<()> {
    if let Some(image) = &request.image {
        require!(
            image.shape() == shape,
            "the image to start from has the shape {:?}, but the model's is {shape:?}",
            image.shape()
        );
        require!(image.iter().all(|value| value.is_finite()), "the image to start from holds NaN or infinity");
    }
    if let Some(mask) = &request.mask {
        require!(
            mask.shape() == &shape[1..],
            "--mask has the shape {:?}, but the image's is {:?}",
            mask.shape(),
            &shape[1..]
        );
        require!(
            mask.iter().any(|&repaints| repaints),
            "--mask is all black, so nothing would change; make the part to repaint white"
        );
    }
    Ok(())
}

/// The places in a sample of `shape` that stand for no pixel that is repainted.
pub fn kept_values(mask: &Array2<bool>, [channels, height, _]: [usize; 3]) -> Vec<usize> {
    let factor = mask.nrows() / height;
    let kept: Vec<bool> =
        mask.exact_chunks((factor, factor)).into_iter().map(|square| square.iter().all(|repaints| !repaints)).collect();
    (0..channels * kept.len()).filter(|place| kept[place % kept.len()]).collect()
}
