//! Forward processes: noise schedules, blurring, time grids and frequency bands.
//!
//! The notation is x = α x₀ + σ ε, with λ = ln(α/σ) and ρ = σ/α.

mod basis;
mod blur;
mod config;
mod grid;
mod schedule;

pub use basis::{Bands, Basis, radius};
pub use blur::{Blur, USUAL_BLUR};
pub use config::{BetaSchedule, Prediction, ScheduleConfig, VarianceType};
pub use grid::{Rounding, Spacing};
pub use schedule::{Level, Schedule};
