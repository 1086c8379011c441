//! From a sampler's name and options to its plan.

use anyhow::Result;
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::blurring::Blurring;
use super::plan::{Plan, Step, Term};
use super::{analytic, ddim, ddpm, deis, dpm_multistep, dpm_solver, euler, ipndm, lcm, sde, tcd, unipc};
use crate::InvalidRequest;
use crate::error::require;
use crate::process::{Blur, Level, Rounding, Schedule, Spacing};

/// A way to get from noise to an image.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    Display,
    EnumMessage,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Sampler {
    /// The fitted solver where there is one, or else the best stock sampler for the step count.
    #[default]
    Auto,
    /// Ancestral sampling, with the checkpoint's variance.
    Ddpm,
    /// DDIM; eta from 0 to 1 adds noise.
    Ddim,
    /// Euler steps in sigma, as in k-diffusion and diffusers.
    Euler,
    /// Ancestral Euler steps; eta from 0 to 1 scales their noise.
    EulerA,
    /// Euler–Maruyama steps in time on the reverse SDE, with eta as its noise level.
    Sde,
    /// For a latent consistency model, or its adapter.
    Lcm,
    /// For a model made by trajectory consistency distillation; eta from 0 to 1 adds noise.
    Tcd,
    /// Single-step DPM-Solver of order 2.
    #[strum(serialize = "dpm-solver-2")]
    #[serde(rename = "dpm-solver-2")]
    DpmSolver2,
    /// Single-step DPM-Solver of order 3.
    #[strum(serialize = "dpm-solver-3")]
    #[serde(rename = "dpm-solver-3")]
    DpmSolver3,
    /// Multistep DPM-Solver++ of order 2.
    #[strum(serialize = "dpm++2m")]
    #[serde(rename = "dpm++2m")]
    DpmMultistep2,
    /// Multistep DPM-Solver++ of order 3.
    #[strum(serialize = "dpm++3m")]
    #[serde(rename = "dpm++3m")]
    DpmMultistep3,
    /// UniPC of order 2.
    Unipc,
    /// DEIS with a polynomial in time.
    Deis,
    /// DEIS with a polynomial in the noise-to-signal ratio.
    DeisRhoAb,
    /// DEIS with third-order Runge–Kutta steps.
    DeisRhoRk,
    /// Improved PNDM.
    Ipndm,
    /// The solver that `tune` has fitted to the model.
    Fitted,
}

/// The noise that a stochastic step adds.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    Display,
    EnumMessage,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Variance {
    /// The best variance for each timestep, as `tune` has estimated it.
    Analytic,
    /// For each pixel, from a head that `finetune` has trained on the squared noise.
    Sn,
    /// For each pixel, from a head that `finetune` has trained on the squared error of the predicted noise.
    Npr,
}

impl Sampler {
    fn default_spacing(self) -> Spacing {
        match self {
            Self::DpmSolver2 | Self::DpmSolver3 => Spacing::Logsnr,
            Self::Deis | Self::DeisRhoAb | Self::DeisRhoRk => Spacing::Quadratic,
            Self::Sde | Self::Ipndm => Spacing::Uniform,
            Self::Lcm | Self::Tcd => Spacing::Distilled,
            _ => Spacing::Trailing,
        }
    }

    /// Whether it is for models that were distilled to a few unguided steps.
    pub(crate) fn is_for_distilled(self) -> bool {
        self.default_spacing() == Spacing::Distilled
    }

    fn has_degree(self) -> bool {
        matches!(self, Self::Deis | Self::DeisRhoAb | Self::Ipndm)
    }

    /// The default and the largest eta, for a sampler that takes one.
    fn eta(self) -> Option<(f64, f64)> {
        match self {
            Self::Ddim | Self::Tcd => Some((0.0, 1.0)),
            Self::EulerA => Some((1.0, 1.0)),
            Self::Sde => Some((1.0, 100.0)),
            _ => None,
        }
    }
}

const HIGHEST_DEGREE: usize = 3;
const STOCK_STEPS: usize = 20;

/// A sampler and its options. `None` leaves a choice open, or stands for one that does not apply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Choices {
    pub sampler: Sampler,
    pub steps: Option<usize>,
    pub spacing: Option<Spacing>,
    pub eta: Option<f64>,
    pub degree: Option<usize>,
    pub variance: Option<Variance>,
    /// The share of the schedule to run, when starting from an image.
    pub strength: Option<f64>,
    /// The steps to aim for when `steps` is open.
    pub usual_steps: Option<usize>,
}

impl Choices {
    pub fn stock(sampler: Sampler, spacing: Spacing, steps: usize) -> Self {
        Self { sampler, spacing: Some(spacing), steps: Some(steps), ..Default::default() }
    }

    /// Whether a fitted solver can honour every option.
    pub fn allows_fitted(self) -> bool {
        matches!(self.sampler, Sampler::Auto | Sampler::Fitted)
            && self.spacing.is_none()
            && self.strength.or(self.eta).is_none()
    }

    /// Refuses an option that is out of range, or that the sampler would ignore.
    pub fn checked(self) -> Result<Self> {
        let sampler = self.sampler;
        require!(self.steps != Some(0), "--steps is 0, but must be at least 1");
        // A model's own sampler may take an eta, so that of `auto` is checked once the model is known.
        if sampler != Sampler::Auto {
            self.check_eta()?;
        }
        if let Some(degree) = self.degree {
            require!(sampler.has_degree(), "--degree applies to --sampler deis, deis-rho-ab and ipndm, not {sampler}");
            require!(degree <= HIGHEST_DEGREE, "--degree is {degree}, but {sampler} takes 0 to {HIGHEST_DEGREE}");
        }
        if let Some(strength) = self.strength {
            require!(strength > 0.0 && strength <= 1.0, "--strength is {strength}, but must be above 0 and at most 1");
        }
        require!(
            self.variance.is_none() || matches!(sampler, Sampler::Ddpm | Sampler::Ddim),
            "--variance applies to --sampler ddpm and ddim, not {sampler}"
        );
        require!(
            sampler != Sampler::Fitted || self.allows_fitted(),
            "--sampler fitted has its own times and starts from pure noise, so it takes neither --spacing nor --init-image"
        );
        Ok(self)
    }

    fn check_eta(self) -> Result<()> {
        let Self { sampler, eta: Some(eta), .. } = self else { return Ok(()) };
        let misplaced =
            || InvalidRequest(format!("--eta applies to --sampler ddim, euler-a, sde and tcd, not {sampler}"));
        let (_, largest) = sampler.eta().ok_or_else(misplaced)?;
        require!((0.0..=largest).contains(&eta), "--eta is {eta}, but {sampler} takes 0 to {largest}");
        Ok(())
    }

    /// Plans the one sampler of blurring diffusion.
    pub fn plan_blurring(self, schedule: &Schedule, blur: Blur) -> Result<(Self, Plan)> {
        const BLURRING_STEPS: usize = 100;
        self.check_eta()?;
        require!(
            matches!(self.sampler, Sampler::Auto | Sampler::Ddpm) && self.variance.is_none() && self.strength.is_none(),
            "this model is of blurring diffusion, which takes only --sampler ddpm, and neither --variance nor --init-image"
        );
        let (steps, spacing) =
            (self.steps.unwrap_or(BLURRING_STEPS.min(schedule.len())), self.spacing.unwrap_or(Spacing::Linspace));
        let (made, mut plain) = Self::stock(Sampler::Ddpm, spacing, steps).plan(schedule)?;
        plain.levels.push(Level::CLEAN);
        let blurring = Blurring { blur, levels: plain.levels };
        let plan = Plan::new(schedule, blurring.steps());
        Ok((made, Plan { basis: Some(blurring.blur.basis.clone()), blurring: Some(blurring), ..plan }))
    }

    /// Makes the open choices for a stock sampler, and plans it.
    pub fn plan(self, schedule: &Schedule) -> Result<(Self, Plan)> {
        self.check_eta()?;
        let (wanted, most) =
            (self.steps.unwrap_or(self.usual_steps.unwrap_or(STOCK_STEPS).clamp(1, schedule.len())), schedule.len());
        require!(wanted <= most, "--steps is {wanted}, but this model takes 1 to {most}");
        let (sampler, usual_spacing) = match self.sampler {
            Sampler::Auto => best_stock(wanted),
            sampler => (sampler, sampler.default_spacing()),
        };
        let spacing = self.spacing.unwrap_or(usual_spacing);
        require!(
            spacing != Spacing::Distilled || sampler.is_for_distilled(),
            "--spacing distilled applies to --sampler lcm and tcd, not {sampler}"
        );
        let eta = self.eta.or(sampler.eta().map(|(default, _)| default));
        let made = Self {
            sampler,
            spacing: Some(spacing),
            eta,
            degree: self.degree.or(sampler.has_degree().then_some(HIGHEST_DEGREE)),
            ..self
        };

        let counts = (0..most)
            .flat_map(|distance| [wanted.saturating_sub(distance), wanted + distance])
            .filter(|count| (1..=most).contains(count));
        let refusal = |remedy: &str| {
            InvalidRequest(format!(
                "{sampler} with {spacing} spacing cannot make exactly {wanted} evaluations; {remedy}"
            ))
        };
        let nearest = counts.into_iter().find_map(|count| Some((count, made.levels(schedule, spacing, count)?)));
        let (count, levels) = nearest.ok_or_else(|| refusal("choose another --spacing"))?;
        if count != wanted && self.steps.is_some() {
            return Err(refusal(&format!("the nearest count that works is --steps {count}")).into());
        }

        let (steps, spreads) = match self.variance {
            Some(_) => analytic::steps(&levels, eta.unwrap_or(1.0), clean_term(schedule)),
            None => (made.steps(schedule, &levels, count), Vec::new()),
        };
        let mut plan = Plan { spreads, ..Plan::new(schedule, steps) };
        if self.strength.is_some() {
            plan.states[0] = vec![levels[0].alpha * Term::Given + levels[0].sigma * Term::Start];
        } else if matches!(sampler, Sampler::Euler | Sampler::EulerA) && spacing != Spacing::Leading {
            // These start from ρ times the noise, where the others start from √(1 + ρ²) times it.
            plan.states[0] = vec![levels[0].sigma * Term::Start];
        }
        Ok((Self { steps: Some(count), ..made }, plan))
    }

    fn dpm_orders(self, count: usize) -> Vec<usize> {
        dpm_solver::orders(if self.sampler == Sampler::DpmSolver2 { 2 } else { 3 }, count)
    }

    /// The ends of the sampler's segments, or `None` if it cannot make `count` evaluations.
    fn levels(self, schedule: &Schedule, spacing: Spacing, count: usize) -> Option<Vec<Level>> {
        let (segments, rounding) = match self.sampler {
            Sampler::Ddim | Sampler::Ddpm => (count, Rounding::Ancestral),
            Sampler::Euler | Sampler::EulerA => (count, Rounding::Euler),
            Sampler::DpmMultistep2 | Sampler::DpmMultistep3 | Sampler::Unipc => (count, Rounding::Multistep),
            Sampler::DpmSolver2 | Sampler::DpmSolver3 => (self.dpm_orders(count).len(), Rounding::Ode),
            Sampler::DeisRhoRk => (count.is_multiple_of(3).then_some(count / 3)?, Rounding::Ode),
            _ => (count, Rounding::Ode),
        };
        let span = ((self.strength.unwrap_or(1.0) * schedule.len() as f64).round() as usize).max(2);
        let mut levels = spacing.levels(schedule, span, segments, rounding);
        // A consistency model's last step always goes to the image.
        if self.sampler.is_for_distilled() {
            levels[segments] = Level::CLEAN;
        }
        if !levels.is_sorted_by(|noisier, cleaner| noisier.index > cleaner.index) {
            return None;
        }
        // Only `leading` may end with a step that goes nowhere, as it does in diffusers.
        let stops_short = self.sampler == Sampler::Ddim && !schedule.config().set_alpha_to_one;
        if stops_short && (spacing == Spacing::Leading || levels[segments - 1].index > 0.0) {
            levels[segments] = schedule.at(0.0);
        }
        Some(levels)
    }

    fn steps(self, schedule: &Schedule, levels: &[Level], count: usize) -> Vec<Step> {
        let clean = clean_term(schedule);
        let (eta, degree) = (self.eta.unwrap_or(0.0), self.degree.unwrap_or(0));
        match self.sampler {
            Sampler::Ddpm => ddpm::steps(levels, schedule.config().variance_type, clean),
            Sampler::Ddim => ddim::steps(levels, eta, clean),
            Sampler::Euler | Sampler::EulerA => euler::steps(levels, eta),
            Sampler::Sde => sde::steps(schedule, levels, eta),
            Sampler::Lcm => lcm::steps(levels, schedule.config().timestep_scaling, clean),
            Sampler::Tcd => tcd::steps(schedule, levels, eta),
            Sampler::DpmSolver2 | Sampler::DpmSolver3 => dpm_solver::steps(schedule, levels, &self.dpm_orders(count)),
            Sampler::DpmMultistep2 => dpm_multistep::steps(levels, 2),
            Sampler::DpmMultistep3 => dpm_multistep::steps(levels, 3),
            Sampler::Unipc => unipc::steps(levels),
            Sampler::Deis => deis::adams_bashforth(schedule, levels, degree, |level| level.index),
            Sampler::DeisRhoAb => deis::adams_bashforth(schedule, levels, degree, Level::rho),
            Sampler::DeisRhoRk => deis::runge_kutta(schedule, levels),
            Sampler::Ipndm => ipndm::steps(levels, degree),
            Sampler::Auto | Sampler::Fitted => unreachable!("{} is not a stock sampler", self.sampler),
        }
    }
}

/// x̂₀, clipped if the checkpoint says so.
fn clean_term(schedule: &Schedule) -> fn(usize) -> Term {
    if schedule.config().clip_sample { Term::Clipped } else { Term::Clean }
}

/// The winners in `docs/samplers.md`.
fn best_stock(steps: usize) -> (Sampler, Spacing) {
    match steps {
        ..14 => (Sampler::Unipc, Spacing::Trailing),
        19..25 => (Sampler::DpmMultistep3, Spacing::Karras),
        _ => (Sampler::Ipndm, Spacing::Quadratic),
    }
}
