//! Forward processes: noise schedules and time grids.
//!
//! The notation is x = α x₀ + σ ε, with λ = ln(α/σ) and ρ = σ/α.

mod config;
mod grid;
mod schedule;

pub use config::{BetaSchedule, Prediction, ScheduleConfig, VarianceType};
pub use grid::{Rounding, Spacing};
pub use schedule::{Level, Schedule};
