//! A sampler and its options, and the checks that need no model.

use anyhow::Result;

use super::analytic::Variance;
use super::table::Sampler;
use crate::error::{Field, Message, invalid, message, require};
use crate::process::Spacing;

/// A sampler and its options. `None` leaves a choice open, or stands for one that does not apply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplerConfig {
    /// The method.
    pub sampler: Sampler,
    /// The number of evaluations of the network on one trajectory.
    pub steps: Option<usize>,
    /// How the steps are spread over the noise levels.
    pub spacing: Option<Spacing>,
    /// How much noise each step adds, for a sampler that has the choice.
    pub eta: Option<f64>,
    /// The degree of the polynomial through earlier predictions, for a sampler that has the choice.
    pub degree: Option<usize>,
    /// The estimate of the variance that replaces the sampler's own noise.
    pub variance: Option<Variance>,
    /// The share of the schedule to run, when starting from an image.
    pub strength: Option<f64>,
}

impl SamplerConfig {
    pub(crate) fn stock(sampler: Sampler, spacing: Spacing, steps: usize) -> Self {
        Self { sampler, spacing: Some(spacing), steps: Some(steps), ..Default::default() }
    }

    /// Whether a fitted solver can honour every option.
    pub(crate) fn allows_fitted(self) -> bool {
        self.sampler.method().is_none() && self.spacing.is_none() && self.strength.is_none() && self.eta.is_none()
    }

    /// Refuses an option that is out of range, or that the sampler would ignore.
    pub(crate) fn check(self) -> Result<()> {
        let sampler = self.sampler;
        require!(self.steps != Some(0), Field::Steps, " is 0, but must be at least 1");
        // A model's own sampler may take an eta, so that of `auto` is checked once the model is known.
        if sampler != Sampler::Auto {
            self.check_eta()?;
        }
        self.check_degree()?;
        if let Some(strength) = self.strength {
            let is_in_range = strength > 0.0 && strength <= 1.0;
            require!(is_in_range, Field::Strength, " is {strength}, but must be above 0 and at most 1");
        }
        if self.variance.is_some() && !sampler.takes_variance() {
            return Err(misplaced(Field::Variance, Sampler::takes_variance, sampler));
        }
        require!(
            sampler != Sampler::Fitted || self.allows_fitted(),
            Field::Sampler,
            " fitted has its own times and starts from pure noise, so it takes neither ",
            Field::Spacing,
            " nor ",
            Field::Image
        );
        Ok(())
    }

    pub(super) fn check_eta(self) -> Result<()> {
        let Self { sampler, eta: Some(eta), .. } = self else { return Ok(()) };
        let range = sampler.method().and_then(|method| method.eta);
        let largest = range.ok_or_else(|| misplaced(Field::Eta, Sampler::takes_eta, sampler))?.largest;
        require!((0.0..=largest).contains(&eta), Field::Eta, " is {eta}, but {sampler} takes 0 to {largest}");
        Ok(())
    }

    fn check_degree(self) -> Result<()> {
        let Self { sampler, degree: Some(degree), .. } = self else { return Ok(()) };
        let highest = sampler.method().and_then(|method| method.degree);
        let highest = highest.ok_or_else(|| misplaced(Field::Degree, Sampler::takes_degree, sampler))?;
        require!(degree <= highest, Field::Degree, " is {degree}, but {sampler} takes 0 to {highest}");
        Ok(())
    }
}

pub(super) fn check_spacing(spacing: Spacing, sampler: Sampler) -> Result<()> {
    if spacing == Spacing::Distilled && !sampler.is_for_distilled() {
        return Err(misplaced(message!(Field::Spacing, " {spacing}"), Sampler::is_for_distilled, sampler));
    }
    Ok(())
}

/// The refusal of an option that `sampler` would ignore. It lists the samplers that take the option.
fn misplaced(option: impl Into<Message>, takes_it: fn(Sampler) -> bool, sampler: Sampler) -> anyhow::Error {
    invalid!(option, " applies to ", Field::Sampler, " ", Sampler::list(takes_it), ", not {sampler}")
}
