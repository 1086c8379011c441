//! A point of the forward process, and the transition between two.

/// The shares of signal and noise in x = α x₀ + σ ε at one time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    /// The time that the network is told. Index −1 is the clean image.
    pub index: f64,
    pub alpha: f64,
    pub sigma: f64,
}

impl Level {
    pub const CLEAN: Self = Self { index: -1.0, alpha: 1.0, sigma: 0.0 };

    /// Half the log of the signal-to-noise ratio.
    pub fn lambda(self) -> f64 {
        -self.rho().ln()
    }

    /// The noise-to-signal ratio, which k-diffusion calls σ.
    pub fn rho(self) -> f64 {
        self.sigma / self.alpha
    }

    /// α² + σ²: the variance of x if the data's is 1.
    pub fn total_variance(self) -> f64 {
        self.alpha * self.alpha + self.sigma * self.sigma
    }

    /// The variance of the noise that the forward process adds between this level and a noisier one: DDPM's β.
    pub fn transition_variance(self, noisier: Self) -> f64 {
        let carried_noise = noisier.alpha / self.alpha * self.sigma;
        (noisier.sigma * noisier.sigma - carried_noise * carried_noise).max(0.0)
    }

    /// The standard deviation of x at this level, given x₀ and x at a noisier one.
    pub fn posterior_deviation(self, noisier: Self) -> f64 {
        self.sigma / noisier.sigma * self.transition_variance(noisier).sqrt()
    }
}
