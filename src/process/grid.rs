//! The times that a sampler stops at.

use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::{Level, Schedule};

/// How a sampler's steps are spread over the noise levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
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
        let (top, bottom) = (schedule.at(schedule.top().min(span - 1) as f64), schedule.at(0.0));
        let spread = |segments: usize, warp: fn(Level) -> f64, level: &dyn Fn(f64) -> Level| {
            let inner = (1..segments)
                .map(|point| level(warp(top) + (warp(bottom) - warp(top)) * point as f64 / segments as f64));
            [top].into_iter().chain(inner).chain((segments > 0).then_some(bottom)).collect::<Vec<_>>()
        };
        let karras =
            |segments| spread(segments, |level| level.rho().powf(1.0 / 7.0), &|root| schedule.at_rho(root.powi(7)));
        let end = if rounding == Rounding::Ode { bottom } else { Level::CLEAN };
        match self {
            Self::Logsnr => spread(segments, Level::lambda, &|lambda| schedule.at_lambda(lambda)),
            Self::Quadratic => {
                spread(segments, |level| (level.index + 1.0).sqrt(), &|root| schedule.at(root * root - 1.0))
            }
            Self::Uniform => spread(segments, |level| level.index, &|index| schedule.at(index)),
            Self::Karras if rounding == Rounding::Multistep => {
                let mut levels = karras(segments - 1);
                // diffusers keeps each noise level but rounds its time, even where times then repeat.
                if levels.is_sorted_by(|noisier, cleaner| noisier.index.round() > cleaner.index.round()) {
                    levels.iter_mut().for_each(|level| level.index = level.index.round());
                }
                levels.push(Level::CLEAN);
                levels
            }
            Self::Karras if rounding == Rounding::Euler => {
                let levels = karras(segments - 1).into_iter().map(|level| with_time_by_lambda(schedule, level));
                levels.chain([Level::CLEAN]).collect()
            }
            Self::Karras => karras(segments),
            Self::Linspace if rounding == Rounding::Euler && segments > 1 => {
                let indices = (0..segments).rev().map(|point| point as f64 * top.index / (segments - 1) as f64);
                indices.map(|index| with_linear_rho(schedule, index)).chain([Level::CLEAN]).collect()
            }
            Self::Distilled => {
                let grid_steps = schedule.config().original_inference_steps.min(schedule.len());
                let stride = schedule.len() / grid_steps;
                let points = (grid_steps * span / schedule.len()).max(1);
                // NumPy's `linspace` multiplies a rounded step, which decides where a product is whole.
                let skipped = (0..segments).map(|step| (step as f64 * (points as f64 / segments as f64)) as usize);
                let indices = skipped.map(|skipped| ((points - skipped) * stride - 1) as f64);
                indices.map(|index| schedule.at(index)).chain([end]).collect()
            }
            Self::Leading | Self::Trailing | Self::Linspace => {
                let indices = (0..segments).map(|step| self.whole_index(schedule, span, step, segments, rounding));
                indices.map(|index| schedule.at(index)).chain([end]).collect()
            }
        }
    }

    fn whole_index(self, schedule: &Schedule, span: usize, step: usize, steps: usize, rounding: Rounding) -> f64 {
        let top = schedule.top().min(span - 1);
        let (points, range) = match rounding {
            Rounding::Ancestral | Rounding::Euler => (steps, span),
            _ => (steps + 1, top + 1),
        };
        let remaining = points - 1 - step;
        match self {
            Self::Leading => {
                let stride = range / points;
                let offset = schedule.config().steps_offset.min(range - 1 - (points - 1) * stride);
                (remaining * stride + offset) as f64
            }
            Self::Linspace if points > 1 => (remaining as f64 * (top as f64 / (points - 1) as f64)).round_ties_even(),
            _ => {
                // NumPy's `arange` multiplies a rounded step, which decides the ties.
                let start = (top + 1) as f64;
                let stride = start - (start - start / steps as f64);
                (start - step as f64 * stride).round_ties_even() - 1.0
            }
        }
    }
}

/// The level at a fractional index if ρ is linear between whole ones.
fn with_linear_rho(schedule: &Schedule, index: f64) -> Level {
    let below = schedule.at(index.floor()).rho();
    let above = schedule.at(index.ceil()).rho();
    Level::from_rho(index, below + index.fract() * (above - below))
}

/// The same noise, at the time that it has if λ is linear between whole indices.
fn with_time_by_lambda(schedule: &Schedule, level: Level) -> Level {
    let below = schedule.at(level.index.floor().clamp(0.0, (schedule.len() - 2) as f64));
    let above = schedule.at(below.index + 1.0);
    let share = (level.lambda() - below.lambda()) / (above.lambda() - below.lambda());
    Level { index: below.index + share.clamp(0.0, 1.0), ..level }
}
