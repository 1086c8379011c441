//! Adam (Kingma and Ba 2015) on a solver's few parameters, with outliers clipped.

const BETA_1: f64 = 0.9;
const BETA_2: f64 = 0.98;
const EPSILON: f64 = 1e-30;
/// A gradient is clipped to this many times its running root mean square. A seed on the border between two different
/// images has a huge gradient, which says nothing of the other seeds.
const CLIP_FACTOR: f64 = 3.0;
/// The first steps are not clipped, since the running mean is not yet reliable.
const UNCLIPPED_STEPS: i32 = 5;

#[derive(Clone, Copy, Default)]
struct Moments {
    first: f64,
    second: f64,
}

#[derive(Default)]
pub struct Adam {
    moments: Vec<Moments>,
    steps: i32,
}

impl Adam {
    /// What to subtract from each parameter at a learning rate of 1.
    pub fn step(&mut self, gradient: &[f64]) -> Vec<f64> {
        self.moments.resize(gradient.len(), Moments::default());
        self.steps += 1;
        let first_correction = 1.0 - BETA_1.powi(self.steps);
        let second_correction = 1.0 - BETA_2.powi(self.steps);
        let root_mean_square = |moments: &Moments| (moments.second / second_correction).sqrt();
        let is_clipping = self.steps > UNCLIPPED_STEPS;

        let updates = self.moments.iter_mut().zip(gradient).map(|(moments, &gradient)| {
            let bound = if is_clipping { CLIP_FACTOR * root_mean_square(moments) } else { f64::INFINITY };
            let gradient = gradient.clamp(-bound, bound);
            moments.first += (1.0 - BETA_1) * (gradient - moments.first);
            moments.second += (1.0 - BETA_2) * (gradient * gradient - moments.second);
            moments.first / first_correction / (root_mean_square(moments) + EPSILON)
        });
        updates.collect()
    }
}
