//! Forward processes: noise schedules, blurring, time grids and frequency bands.
//!
//! The notation is x = α x₀ + σ ε, with λ = ln(α/σ) and ρ = σ/α. Only a curve knows how α and σ are related:
//! nothing else may assume that α² + σ² = 1.

mod basis;
mod blur;
mod config;
mod curve;
mod grid;
mod level;
mod prediction;
mod schedule;
mod variance_preserving;

#[cfg(test)]
pub mod test_curves;

pub use basis::{Bands, Basis, radius};
pub use blur::{Blur, USUAL_BLUR};
pub use config::{BetaSchedule, ScheduleConfig, VarianceType};
pub use grid::{Rounding, Spacing};
pub use level::Level;
pub use prediction::{Mix, Prediction};
pub use schedule::Schedule;
