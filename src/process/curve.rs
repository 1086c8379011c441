//! What a forward process must define for every sampler and grid to work on it.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;

use super::level::Level;

/// α and σ as functions of a continuous index, along which ρ rises. Its SDE is dx = f x dt + g dw, with the index as t.
pub trait Curve: Debug + Send + Sync + RefUnwindSafe {
    fn at(&self, index: f64) -> Level;

    /// The index at which σ/α is `rho`, or the last index if the curve ends sooner.
    fn index_of_rho(&self, rho: f64) -> f64;

    /// f = d ln α / dt. At a kink it is taken on the clean side.
    fn drift(&self, index: f64) -> f64;

    /// g² = dσ²/dt − 2 f σ². At a kink it is taken on the clean side.
    fn diffusion_squared(&self, index: f64) -> f64;
}
