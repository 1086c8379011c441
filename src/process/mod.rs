//! Forward processes: noise schedules, time grids and frequency bands.
//!
//! The notation is x = α x₀ + σ ε, with λ = ln(α/σ) and ρ = σ/α.

mod basis;
mod config;
mod grid;
mod schedule;

pub use basis::{Bands, Basis, radius};
pub use config::{BetaSchedule, Prediction, ScheduleConfig, VarianceType};
pub use grid::{Rounding, Spacing};
pub use schedule::{Level, Schedule};
