//! Samplers. Each method is a pure function to a [`Plan`], and one executor runs them all.

mod ddim;
mod ddpm;
mod deis;
mod dpm_multistep;
mod dpm_solver;
mod euler;
mod executor;
mod ipndm;
mod method;
mod noise;
mod plan;
mod unipc;

#[cfg(test)]
mod tests;

pub use executor::{Denoiser, Executor};
pub use method::{Method, Sampler};
pub use noise::Generator;
