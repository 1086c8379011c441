//! The times that a sampler stops at.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::level::Level;
use super::schedule::Schedule;

/// How a sampler's steps are spread over the noise levels.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumMessage, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Spacing {
    /// Even in the log of the signal-to-noise ratio.
    Logsnr,
    /// Even in the square root of time.
    Quadratic,
    /// Even in time.
    Uniform,
    /// Even in the seventh root of the noise-to-signal ratio.
    Karras,
    /// diffusers' whole steps, counted up from zero.
    Leading,
    /// diffusers' whole steps, counted down from the last.
    Trailing,
    /// diffusers' whole steps, spread from the last to zero.
    Linspace,
    /// For lcm and tcd: among the steps that the model was distilled on.
    Distilled,
}

/// diffusers' families of schedulers give the same spacing different points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// As `DDIMScheduler` and `DDPMScheduler`: `leading` and `linspace` evaluate at step 0.
    Ancestral,
    /// As `DPMSolverMultistepScheduler` and `UniPCMultistepScheduler`.
    Multistep,
    /// As `EulerDiscreteScheduler`: `Ancestral`'s points, but `linspace` and `karras` are not rounded.
    Euler,
    /// As `Multistep` for whole steps, but every grid ends at step 0, where λ is finite.
    Ode,
}

impl Spacing {
    /// The ends of `segments` steps over the first `span` training steps, noisiest first.
    /// With too many steps, some repeat.
    pub(crate) fn levels(self, schedule: &Schedule, span: usize, segments: usize, rounding: Rounding) -> Vec<Level> {
        let top = schedule.top().min(span - 1);
        let grid = TimeGrid { schedule, span, top, rounding };
        match self {
            Self::Logsnr => grid.even_in(segments, Level::lambda, |lambda| schedule.at_lambda(lambda)),
            Self::Quadratic => {
                grid.even_in(segments, |level| (level.index + 1.0).sqrt(), |root| schedule.at(root * root - 1.0))
            }
            Self::Uniform => grid.even_in(segments, |level| level.index, |index| schedule.at(index)),
            Self::Karras => grid.karras(segments),
            Self::Leading => grid.leading(segments),
            Self::Trailing => grid.trailing(segments),
            Self::Linspace => grid.linspace(segments),
            Self::Distilled => grid.distilled(segments),
        }
    }
}

/// The part of a schedule that a sampler crosses.
struct TimeGrid<'a> {
    schedule: &'a Schedule,
    /// The number of training steps in it.
    span: usize,
    /// The noisiest index in it that a solver can start from.
    top: usize,
    rounding: Rounding,
}

impl TimeGrid<'_> {
    /// Levels from the top to step 0 that are evenly spaced in a coordinate. `level_at` is that coordinate's inverse.
    fn even_in(&self, segments: usize, coordinate: fn(Level) -> f64, level_at: impl Fn(f64) -> Level) -> Vec<Level> {
        let top = self.schedule.at(self.top as f64);
        let bottom = self.schedule.at(0.0);
        let extent = coordinate(bottom) - coordinate(top);
        let inner = (1..segments).map(|point| level_at(coordinate(top) + extent * point as f64 / segments as f64));
        [top].into_iter().chain(inner).chain((segments > 0).then_some(bottom)).collect()
    }

    /// The levels at these indices, and then the end of the last step.
    fn at_indices(&self, indices: impl Iterator<Item = f64>) -> Vec<Level> {
        let end = if self.rounding == Rounding::Ode { self.schedule.at(0.0) } else { Level::CLEAN };
        indices.map(|index| self.schedule.at(index)).chain([end]).collect()
    }

    /// Whether diffusers lays out one point more than it evaluates at, and drops the cleanest.
    fn has_spare_point(&self) -> bool {
        matches!(self.rounding, Rounding::Multistep | Rounding::Ode)
    }

    fn karras(&self, segments: usize) -> Vec<Level> {
        let even = |segments| {
            self.even_in(segments, |level| level.rho().powf(1.0 / 7.0), |root| self.schedule.at_rho(root.powi(7)))
        };
        match self.rounding {
            Rounding::Ancestral | Rounding::Ode => even(segments),
            Rounding::Multistep => {
                let mut levels = even(segments - 1);
                // diffusers keeps each noise level but rounds its time. So does this, unless times would then repeat.
                if levels.is_sorted_by(|noisier, cleaner| noisier.index.round() > cleaner.index.round()) {
                    levels.iter_mut().for_each(|level| level.index = level.index.round());
                }
                levels.push(Level::CLEAN);
                levels
            }
            Rounding::Euler => {
                let levels = even(segments - 1).into_iter().map(|level| with_time_by_lambda(self.schedule, level));
                levels.chain([Level::CLEAN]).collect()
            }
        }
    }

    fn leading(&self, segments: usize) -> Vec<Level> {
        let points = if self.has_spare_point() { segments + 1 } else { segments };
        let range = if self.has_spare_point() { self.top + 1 } else { self.span };
        let stride = range / points;
        let offset = self.schedule.config().steps_offset.min(range - 1 - (points - 1) * stride);
        self.at_indices((0..points).rev().take(segments).map(|point| (point * stride + offset) as f64))
    }

    fn trailing(&self, segments: usize) -> Vec<Level> {
        let start = (self.top + 1) as f64;
        // NumPy's `arange` multiplies a rounded step, which decides the ties.
        let stride = start - (start - start / segments as f64);
        self.at_indices((0..segments).map(|step| (start - step as f64 * stride).round_ties_even() - 1.0))
    }

    fn linspace(&self, segments: usize) -> Vec<Level> {
        let points = if self.has_spare_point() { segments + 1 } else { segments };
        if points == 1 {
            // NumPy would put a single point at step 0, where there is no noise to remove.
            return self.trailing(segments);
        }
        let top = self.top as f64;
        let intervals = (points - 1) as f64;
        let positions = (0..points).rev().take(segments).map(|point| point as f64);
        if self.rounding == Rounding::Euler {
            let levels = positions.map(|position| with_linear_rho(self.schedule, position * top / intervals));
            return levels.chain([Level::CLEAN]).collect();
        }
        self.at_indices(positions.map(|position| (position * (top / intervals)).round_ties_even()))
    }

    fn distilled(&self, segments: usize) -> Vec<Level> {
        let training_steps = self.schedule.len();
        let distilled_steps = self.schedule.config().original_inference_steps.min(training_steps);
        let stride = training_steps / distilled_steps;
        let points = (distilled_steps * self.span / training_steps).max(1);
        // NumPy's `linspace` multiplies a rounded step, which decides where a product is whole.
        let skipped = (0..segments).map(|step| (step as f64 * (points as f64 / segments as f64)) as usize);
        self.at_indices(skipped.map(|skipped| ((points - skipped) * stride - 1) as f64))
    }
}

/// The level at a fractional index if ρ is linear between whole ones.
fn with_linear_rho(schedule: &Schedule, index: f64) -> Level {
    let below = schedule.at(index.floor()).rho();
    let above = schedule.at(index.ceil()).rho();
    Level { index, ..schedule.at_rho(below + index.fract() * (above - below)) }
}

/// The same noise, at the time that it has if λ is linear between whole indices.
fn with_time_by_lambda(schedule: &Schedule, level: Level) -> Level {
    let below = schedule.at(level.index.floor().clamp(0.0, (schedule.len() - 2) as f64));
    let above = schedule.at(below.index + 1.0);
    let share = (level.lambda() - below.lambda()) / (above.lambda() - below.lambda());
    Level { index: below.index + share.clamp(0.0, 1.0), ..level }
}
