//! Samplers. Each method is a pure function to the steps of a [`Plan`], and one executor runs them all.
//!
//! A sampler is a file in `methods` and a row in `table`. `config` checks a request's options against the table,
//! `planner` turns them into a plan, and `executor` runs the plan on a network.

mod analytic;
mod blurring;
mod config;
mod denoiser;
mod detail_filter;
mod executor;
mod fitted;
mod method;
mod methods;
mod noise;
mod plan;
mod planner;
mod slots;
mod step;
mod sum;
mod table;

#[cfg(test)]
pub mod gaussian;
#[cfg(test)]
mod tests;

pub use analytic::{CleanVariances, Variance};
pub use config::SamplerConfig;
pub use denoiser::Denoiser;
pub use detail_filter::{Detail, DetailFilter};
pub use executor::{Executor, InitLatent, add_scaled};
pub use fitted::FittedSolver;
pub use noise::Generator;
pub use plan::Plan;
pub use planner::Planned;
pub use table::Sampler;
