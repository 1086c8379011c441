//! From a sampler's name and options to its plan.

use anyhow::Result;

use super::plan::{Plan, Step, Term};
use super::{ddim, ddpm, deis, dpm_multistep, dpm_solver, euler, ipndm, unipc};
use crate::InvalidRequest;
use crate::error::require;
use crate::process::{Level, Rounding, Schedule, Spacing};

/// A way to get from noise to an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Sampler {
    /// The best one for the number of steps.
    #[default]
    Auto,
    /// Ancestral sampling, with the checkpoint's variance.
    Ddpm,
    /// DDIM; eta from 0 to 1 adds noise.
    Ddim,
    /// Euler steps on the probability-flow ODE.
    Euler,
    /// Euler–Maruyama steps on the reverse SDE, with eta as its noise level.
    Sde,
    /// Single-step DPM-Solver of order 2.
    #[value(name = "dpm-solver-2")]
    DpmSolver2,
    /// Single-step DPM-Solver of order 3.
    #[value(name = "dpm-solver-3")]
    DpmSolver3,
    /// Multistep DPM-Solver++ of order 2.
    #[value(name = "dpm++2m")]
    DpmMultistep2,
    /// Multistep DPM-Solver++ of order 3.
    #[value(name = "dpm++3m")]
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
}

crate::error::display_as_option_value!(Sampler);

impl Sampler {
    fn default_spacing(self) -> Spacing {
        match self {
            Self::DpmSolver2 | Self::DpmSolver3 => Spacing::Logsnr,
            Self::Deis | Self::DeisRhoAb | Self::DeisRhoRk => Spacing::Quadratic,
            Self::Euler | Self::Sde | Self::Ipndm => Spacing::Uniform,
            _ => Spacing::Trailing,
        }
    }

    /// The default and the largest eta, for a sampler that takes one.
    fn eta(self) -> Option<(f64, f64)> {
        match self {
            Self::Ddim => Some((0.0, 1.0)),
            Self::Sde => Some((1.0, 100.0)),
            _ => None,
        }
    }
}

const HIGHEST_DEGREE: usize = 3;

/// A sampler with every choice made and checked.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Method {
    /// The sampler; never [`Sampler::Auto`].
    pub sampler: Sampler,
    /// Its time grid.
    pub spacing: Spacing,
    /// The number of network evaluations.
    pub steps: usize,
    /// The noise level, for `ddim` and `sde`.
    pub eta: Option<f64>,
    /// The polynomial's degree, for `deis`, `deis-rho-ab` and `ipndm`.
    pub degree: Option<usize>,
}

impl Method {
    pub(crate) fn new(
        sampler: Sampler,
        steps: usize,
        spacing: Option<Spacing>,
        eta: Option<f64>,
        degree: Option<usize>,
    ) -> Result<Self> {
        if let Some(eta) = eta {
            let (_, largest) = sampler
                .eta()
                .ok_or(InvalidRequest(format!("--eta applies to --sampler ddim and sde, not {sampler}")))?;
            require!((0.0..=largest).contains(&eta), "--eta is {eta}, but {sampler} takes 0 to {largest}");
        }
        let has_degree = matches!(sampler, Sampler::Deis | Sampler::DeisRhoAb | Sampler::Ipndm);
        if let Some(degree) = degree {
            require!(has_degree, "--degree applies to --sampler deis, deis-rho-ab and ipndm, not {sampler}");
            require!(degree <= HIGHEST_DEGREE, "--degree is {degree}, but {sampler} takes 0 to {HIGHEST_DEGREE}");
        }
        let (sampler, usual_spacing) = match sampler {
            Sampler::Auto => best_stock(steps),
            _ => (sampler, sampler.default_spacing()),
        };
        Ok(Self {
            sampler,
            spacing: spacing.unwrap_or(usual_spacing),
            steps,
            eta: eta.or(sampler.eta().map(|(default, _)| default)),
            degree: degree.or(has_degree.then_some(HIGHEST_DEGREE)),
        })
    }

    pub(crate) fn plan(self, schedule: &Schedule) -> Result<Plan> {
        let Self { sampler, spacing, steps: count, .. } = self;
        let most = schedule.len();
        require!((1..=most).contains(&count), "--steps is {count}, but this model takes 1 to {most}");
        let Some(levels) = self.levels(schedule) else {
            let neighbours = (1..most).flat_map(|distance| [count.saturating_sub(distance), count + distance]);
            let mut working = neighbours
                .filter(|&steps| (1..=most).contains(&steps) && Self { steps, ..self }.levels(schedule).is_some());
            let remedy = working.next().map_or("choose another --spacing".into(), |steps| {
                format!("the nearest count that works is --steps {steps}")
            });
            return Err(InvalidRequest(format!(
                "{sampler} with {spacing} spacing cannot make exactly {count} evaluations; {remedy}"
            ))
            .into());
        };
        let mut steps = self.steps(schedule, &levels);
        steps.iter_mut().for_each(|step| step.next.0.retain(|&(_, weight)| weight != 0.0));
        Ok(Plan { steps, prediction: schedule.config().prediction_type, clip: schedule.config().clip_sample_range })
    }

    fn dpm_orders(self) -> Vec<usize> {
        dpm_solver::orders(if self.sampler == Sampler::DpmSolver2 { 2 } else { 3 }, self.steps)
    }

    /// The ends of the method's segments, or `None` if it cannot make this many evaluations.
    fn levels(self, schedule: &Schedule) -> Option<Vec<Level>> {
        let (segments, rounding) = match self.sampler {
            Sampler::Ddim | Sampler::Ddpm => (self.steps, Rounding::Ancestral),
            Sampler::DpmMultistep2 | Sampler::DpmMultistep3 | Sampler::Unipc => (self.steps, Rounding::Multistep),
            Sampler::DpmSolver2 | Sampler::DpmSolver3 => (self.dpm_orders().len(), Rounding::Ode),
            Sampler::DeisRhoRk => (self.steps.is_multiple_of(3).then_some(self.steps / 3)?, Rounding::Ode),
            _ => (self.steps, Rounding::Ode),
        };
        let mut levels = self.spacing.levels(schedule, segments, rounding);
        if !levels.is_sorted_by(|noisier, cleaner| noisier.index > cleaner.index) {
            return None;
        }
        // Only `leading` may end with a step that goes nowhere, as it does in diffusers.
        let stops_short = self.sampler == Sampler::Ddim && !schedule.config().set_alpha_to_one;
        if stops_short && (self.spacing == Spacing::Leading || levels[segments - 1].index > 0.0) {
            levels[segments] = schedule.at(0.0);
        }
        Some(levels)
    }

    fn steps(self, schedule: &Schedule, levels: &[Level]) -> Vec<Step> {
        let clean = if schedule.config().clip_sample { Term::Clipped } else { Term::Clean };
        let (eta, degree) = (self.eta.unwrap_or(0.0), self.degree.unwrap_or(0));
        match self.sampler {
            Sampler::Ddpm => ddpm::steps(levels, schedule.config().variance_type, clean),
            Sampler::Ddim => ddim::steps(levels, eta, clean),
            Sampler::Euler | Sampler::Sde => euler::steps(schedule, levels, eta),
            Sampler::DpmSolver2 | Sampler::DpmSolver3 => dpm_solver::steps(schedule, levels, &self.dpm_orders()),
            Sampler::DpmMultistep2 => dpm_multistep::steps(levels, 2),
            Sampler::DpmMultistep3 => dpm_multistep::steps(levels, 3),
            Sampler::Unipc | Sampler::Auto => unipc::steps(levels),
            Sampler::Deis => deis::adams_bashforth(schedule, levels, degree, |level| level.index),
            Sampler::DeisRhoAb => deis::adams_bashforth(schedule, levels, degree, Level::rho),
            Sampler::DeisRhoRk => deis::runge_kutta(schedule, levels),
            Sampler::Ipndm => ipndm::steps(levels, degree),
        }
    }
}

/// The winners of the table in `docs/samplers.md`.
fn best_stock(steps: usize) -> (Sampler, Spacing) {
    if steps < 15 { (Sampler::Unipc, Spacing::Trailing) } else { (Sampler::DpmMultistep3, Spacing::Karras) }
}
