//! Assembles every [`Plan`]: a stock sampler's, blurring diffusion's and a fitted solver's.

use anyhow::Result;

use super::analytic;
use super::blurring::Blurring;
use super::config::{SamplerConfig, check_spacing};
use super::fitted::FittedSolver;
use super::method::{Method, Trajectory, prior_deviation};
use super::plan::{FittedParts, Plan, PlanKind};
use super::step::Step;
use super::sum::{Sum, Term};
use super::table::Sampler;
use crate::error::{Field, invalid, require};
use crate::process::{Basis, Blur, Level, Schedule, Spacing};

const DEFAULT_STOCK_STEPS: usize = 20;
const DEFAULT_BLURRING_STEPS: usize = 100;

/// A plan, and the options that it was made with.
#[derive(Clone, Debug)]
pub struct Planned {
    /// With every choice made.
    pub config: SamplerConfig,
    pub plan: Plan,
}

/// A stock sampler with every choice made.
struct Resolved {
    config: SamplerConfig,
    method: &'static Method,
    spacing: Spacing,
    grid: Grid,
}

/// The ends of a sampler's segments, and the number of evaluations that it makes on them.
struct Grid {
    levels: Vec<Level>,
    evaluations: usize,
}

impl SamplerConfig {
    /// Makes the open choices, and plans the sampler for images of this shape.
    /// `usual_steps` is the count to aim for when `steps` is open.
    pub(crate) fn plan(self, schedule: &Schedule, shape: [usize; 3], usual_steps: Option<usize>) -> Result<Planned> {
        self.check_eta()?;
        match Blur::new(schedule, shape) {
            Some(blur) => self.plan_blurring(schedule, blur),
            None => self.plan_stock(schedule, usual_steps),
        }
    }

    pub(super) fn plan_stock(self, schedule: &Schedule, usual_steps: Option<usize>) -> Result<Planned> {
        let Resolved { config, method, spacing, grid } = self.resolve(schedule, usual_steps)?;
        let first = grid.levels[0];
        let start = match config.strength {
            Some(_) => first.alpha * Term::InitLatent + first.sigma * Term::Start,
            None => (method.start_scale)(first, spacing) * Term::Start,
        };
        let trajectory = Trajectory {
            schedule,
            levels: &grid.levels,
            evaluations: grid.evaluations,
            eta: config.eta.unwrap_or(0.0),
            degree: config.degree.unwrap_or(0),
        };
        let plan = if config.variance.is_some() {
            // DDPM, which takes no eta, is DDIM at η = 1.
            let trajectory = Trajectory { eta: config.eta.unwrap_or(1.0), ..trajectory };
            let kind = PlanKind::EstimatedVariance(analytic::noise_scales(&trajectory));
            single_band_plan(schedule, start, analytic::steps(&trajectory), kind)
        } else {
            single_band_plan(schedule, start, (method.steps)(&trajectory), PlanKind::Stock)
        };
        Ok(Planned { config, plan })
    }

    /// Blurring diffusion has one sampler, which takes its times as `ddpm` does.
    fn plan_blurring(self, schedule: &Schedule, blur: Blur) -> Result<Planned> {
        let is_ddpm = [Sampler::Auto, Sampler::Ddpm].contains(&self.sampler);
        require!(
            is_ddpm && self.variance.is_none() && self.strength.is_none(),
            "this model is of blurring diffusion, which takes only ",
            Field::Sampler,
            " ddpm, and neither ",
            Field::Variance,
            " nor ",
            Field::Image
        );
        let steps = self.steps.unwrap_or(DEFAULT_BLURRING_STEPS.min(schedule.len()));
        let spacing = self.spacing.unwrap_or(Spacing::Linspace);
        let Resolved { config, grid, .. } = Self::stock(Sampler::Ddpm, spacing, steps).resolve(schedule, None)?;
        let mut levels = grid.levels;
        levels[grid.evaluations] = Level::CLEAN;
        let start = prior_deviation(levels[0]) * Term::Start;
        let blurring = Box::new(Blurring { blur, levels });
        let plan = single_band_plan(schedule, start, blurring.steps(), PlanKind::Blurring(blurring));
        Ok(Planned { config, plan })
    }

    fn resolve(self, schedule: &Schedule, usual_steps: Option<usize>) -> Result<Resolved> {
        let most = schedule.len();
        let wanted = self.steps.unwrap_or(usual_steps.unwrap_or(DEFAULT_STOCK_STEPS).clamp(1, most));
        require!(wanted <= most, Field::Steps, " is {wanted}, but this model takes 1 to {most}");
        let chosen = if self.sampler == Sampler::Auto { best_stock(wanted) } else { self };
        let sampler = chosen.sampler;
        let method = sampler.method().ok_or_else(|| invalid!(Field::Sampler, " {sampler} is not a stock sampler"))?;
        let spacing = self.spacing.or(chosen.spacing).unwrap_or(method.spacing);
        check_spacing(spacing, sampler)?;

        let refusal = || format!("{sampler} with {spacing} spacing cannot make exactly {wanted} evaluations; ");
        let span = ((self.strength.unwrap_or(1.0) * most as f64).round() as usize).max(2);
        let grid = nearest_grid(method, schedule, spacing, span, wanted)
            .ok_or_else(|| invalid!(refusal(), "choose another ", Field::Spacing))?;
        let count = grid.evaluations;
        let is_acceptable = count == wanted || self.steps.is_none();
        require!(is_acceptable, refusal(), "the nearest count that works is ", Field::Steps, " {count}");

        let config = Self {
            sampler,
            steps: Some(count),
            spacing: Some(spacing),
            eta: self.eta.or(method.eta.map(|range| range.default)),
            degree: self.degree.or(method.degree),
            ..self
        };
        Ok(Resolved { config, method, spacing, grid })
    }
}

impl FittedSolver {
    /// Fails if the solver does not fit the schedule or the shape.
    pub fn plan(&self, schedule: &Schedule, shape: [usize; 3]) -> Result<Plan> {
        let basis = Basis::new(shape, &self.bands)?;
        let levels = self.levels(schedule)?;
        let states = self.states(&basis)?;
        let mean = self.mean_coefficients(&basis)?;
        let parts = FittedParts { basis, mean, detail_filter: self.detail_filter, shape };
        Ok(Plan::new(schedule, levels, states, PlanKind::Fitted(Box::new(parts))))
    }
}

fn single_band_plan(schedule: &Schedule, start: Sum, steps: Vec<Step>, kind: PlanKind) -> Plan {
    let levels = steps.iter().map(|step| step.level).collect();
    let later_states = steps.into_iter().map(|step| step.next.without_zeros());
    let states = [start].into_iter().chain(later_states).map(|sum| vec![sum]).collect();
    Plan::new(schedule, levels, states, kind)
}

/// The grid whose number of evaluations is nearest to `wanted`, and the smaller of two that are as near.
fn nearest_grid(method: &Method, schedule: &Schedule, spacing: Spacing, span: usize, wanted: usize) -> Option<Grid> {
    (0..schedule.len())
        .flat_map(|distance| [wanted.saturating_sub(distance), wanted + distance])
        .filter(|evaluations| (1..=schedule.len()).contains(evaluations))
        .find_map(|evaluations| {
            Some(Grid { levels: method.levels(schedule, spacing, span, evaluations)?, evaluations })
        })
}

/// The winners in `docs/samplers.md`.
fn best_stock(steps: usize) -> SamplerConfig {
    match steps {
        ..14 => SamplerConfig::stock(Sampler::Unipc, Spacing::Trailing, steps),
        19..25 => SamplerConfig::stock(Sampler::DpmMultistep3, Spacing::Karras, steps),
        _ => SamplerConfig::stock(Sampler::Ipndm, Spacing::Quadratic, steps),
    }
}
