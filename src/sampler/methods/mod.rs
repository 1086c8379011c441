//! The stock samplers, one file for each. The orders or variants of one method share its file.
//!
//! In every file, step `n` goes from the noisier level `s` to the cleaner level `t`.

pub mod ddim;
pub mod ddpm;
pub mod deis;
pub mod dpm_multistep;
pub mod dpm_solver;
pub mod euler;
pub mod heun;
pub mod ipndm;
pub mod lcm;
pub mod sde;
pub mod tcd;
pub mod unipc;
