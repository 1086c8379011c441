//! A request, resolved against one model.

use anyhow::{Context, Result, ensure};

use super::Request;
use super::guide::Variances;
use crate::InvalidRequest;
use crate::bundle::tables::{self, Tables};
use crate::error::require;
use crate::process::{Blur, Schedule};
use crate::sampler::{Choices, CleanVariances, FittedSolver, Plan, Sampler, Variance};

/// The evaluations that a fitted solver makes by default: they equal twice as many stock ones.
const FITTED_STEPS: usize = 10;

pub struct Recipe {
    /// With every choice made.
    pub choices: Choices,
    pub plan: Plan,
    pub variances: Option<Variances>,
}

impl Recipe {
    pub fn new(
        request: &Request,
        schedule: &Schedule,
        shape: [usize; 3],
        tables: &Tables,
        heads: &[Variance],
    ) -> Result<Self> {
        let choices = request.choices()?;
        if let Some(blur) = Blur::new(schedule, shape) {
            return choices.plan_blurring(schedule, blur).map(|(choices, plan)| Self {
                choices,
                plan,
                variances: None,
            });
        }
        if choices.allows_fitted() {
            let steps = choices.steps.unwrap_or(FITTED_STEPS);
            let plan = tables.find(&tables::solver_name(steps), |solver: FittedSolver| {
                ensure!(solver.times.len() == steps, "it has {} times", solver.times.len());
                solver.plan(schedule, shape)
            })?;
            if let Some(plan) = plan {
                return Ok(Self {
                    choices: Choices { sampler: Sampler::Fitted, steps: Some(steps), ..choices },
                    plan,
                    variances: None,
                });
            }
            require!(
                choices.sampler == Sampler::Auto,
                "--sampler fitted has no solver for {steps} steps of this model at this size; `fewstep tune --steps {steps}` fits one"
            );
        }

        let (choices, mut plan) = choices.plan(schedule)?;
        if let Some(image) = &request.image {
            require!(
                image.shape() == shape,
                "the image to start from has the shape {:?}, but the model's is {shape:?}",
                image.shape()
            );
            require!(image.iter().all(|value| value.is_finite()), "the image to start from holds NaN or infinity");
            plan.given = image.iter().copied().collect();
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
            let repaints = mask.iter().cycle().take(plan.given.len());
            plan.kept = repaints.enumerate().filter(|(_, repaints)| !**repaints).map(|(pixel, _)| pixel).collect();
        }
        let variances = choices.variance.map(|variance| {
            if variance != Variance::Analytic {
                require!(heads.contains(&variance), "--variance {variance} needs a head that this model lacks; `fewstep finetune --variance {variance}` trains one");
                return Ok(Variances::Head(schedule.clone()));
            }
            let table = tables.find(tables::VARIANCE, |table: CleanVariances| table.check().map(|()| Variances::Table(table)))?;
            table.context(InvalidRequest("--variance analytic has no estimate for this model at this size; `fewstep tune --variance analytic` makes one".into()))
        });
        Ok(Self { choices, plan, variances: variances.transpose()? })
    }

    /// The head that the network must compute too.
    pub fn head(&self) -> Option<Variance> {
        self.choices.variance.filter(|&variance| variance != Variance::Analytic)
    }
}
