//! Samplers. Each method is a pure function to a [`Plan`], and one executor runs them all.

mod analytic;
mod blurring;
mod calm;
mod ddim;
mod ddpm;
mod deis;
mod dpm_multistep;
mod dpm_solver;
mod euler;
mod executor;
mod fitted;
mod ipndm;
mod lcm;
mod method;
mod noise;
mod plan;
mod sde;
mod tcd;
mod unipc;

#[cfg(test)]
pub mod gaussian;
#[cfg(test)]
mod tests;

pub use analytic::CleanVariances;
pub use calm::{Calm, Detail};
pub use executor::{Denoiser, Executor, add_scaled};
pub use fitted::FittedSolver;
pub use method::{Choices, Sampler, Variance};
pub use noise::Generator;
pub use plan::Plan;
