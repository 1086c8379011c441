//! Adam (Kingma and Ba 2015) on a solver's few numbers, with outliers clipped.

#[derive(Default)]
pub struct Adam {
    moments: Vec<[f64; 2]>,
    steps: i32,
}

impl Adam {
    pub fn moves(&mut self, gradient: &[f64]) -> Vec<f64> {
        const DECAYS: [f64; 2] = [0.9, 0.98];
        self.moments.resize(gradient.len(), [0.0; 2]);
        self.steps += 1;
        let [first_bias, second_bias] = DECAYS.map(|decay| 1.0 - decay.powi(self.steps));
        let moves = self.moments.iter_mut().zip(gradient).map(|([first, second], &gradient)| {
            // An image near the border between two others has a huge gradient that says nothing of the rest.
            let bound = if self.steps > 5 { 3.0 * (*second / second_bias).sqrt() } else { f64::INFINITY };
            let gradient = gradient.clamp(-bound, bound);
            *first += (1.0 - DECAYS[0]) * (gradient - *first);
            *second += (1.0 - DECAYS[1]) * (gradient * gradient - *second);
            *first / first_bias / ((*second / second_bias).sqrt() + 1e-30)
        });
        moves.collect()
    }
}
