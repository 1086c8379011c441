//! Evens out a layer's input channels, so that one scale can serve them all.
//!
//! A scaled product rounds each row of inputs, and each filter, relative to its length. Its error is so in
//! proportion to |x| |w|, which is far above x · w where a channel is large in one operand and small in the other.
//! Trained networks have such channels. Multiplying a channel's inputs by a factor and dividing its weights by that
//! leaves the result as it is. Once all channels have weights of one size, |x| |w| is in proportion to what the
//! channels contribute, whatever the inputs are, so nothing needs calibrating.

use super::filters::Filters;

/// A channel within this factor of the typical one is left alone.
const TOLERANCE: f32 = 2.0;
/// The factors stay within 2 to this power either way, so that no square of a value leaves `f32`'s range.
const LARGEST_POWER: f32 = 24.0;
const SWEEPS: usize = 3;

impl Filters {
    /// What to multiply each padded input channel by. They are powers of 2, and so round nothing.
    pub fn input_factors(&self, weights: &[f32]) -> Vec<f32> {
        assert_eq!(weights.len(), self.count());
        let energies = self.input_energies(weights);
        let mut sorted: Vec<f32> = energies.iter().copied().filter(|energy| energy.is_normal()).collect();
        sorted.sort_by(f32::total_cmp);
        let mut factors = vec![1.0; self.depth()];
        let Some(typical) = sorted.get(sorted.len() / 2) else { return factors };
        for [channels, start, padded_start] in self.sources() {
            for (factor, energy) in factors[padded_start..].iter_mut().zip(&energies[start..start + channels]) {
                let power = 0.5 * (energy / typical).log2();
                if power.abs() >= TOLERANCE.log2() {
                    *factor = power.round().clamp(-LARGEST_POWER, LARGEST_POWER).exp2();
                }
            }
        }
        factors
    }

    /// The sum of squares of each input channel's weights, with every output counting equally. Outputs may be uneven
    /// too, and each hides the other's sizes, so the two are normalised in turn (Sinkhorn's iteration).
    fn input_energies(&self, weights: &[f32]) -> Vec<f32> {
        let inputs: usize = self.inputs.iter().sum();
        let taps = self.taps();
        let columns = if self.transposed { self.outputs } else { inputs };
        let row_len = columns * taps;
        let mut row_energies = vec![0.0; weights.len() / row_len];
        let mut column_energies = vec![1.0; columns];
        let mut sums = vec![0.0; row_len];
        for _ in 0..SWEEPS {
            let importance: Vec<f32> =
                column_energies.iter().flat_map(|&energy| std::iter::repeat_n(reciprocal(energy), taps)).collect();
            sums.fill(0.0);
            for (row, energy) in weights.chunks_exact(row_len).zip(&mut row_energies) {
                *energy = weighted_squares(row, &importance);
                let share = reciprocal(*energy);
                sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight * weight * share);
            }
            column_energies = sums.chunks_exact(taps).map(|taps| taps.iter().sum()).collect();
        }
        if self.transposed { row_energies } else { column_energies }
    }
}

/// Zero for a channel that has no weights.
fn reciprocal(energy: f32) -> f32 {
    if energy.is_normal() { energy.recip() } else { 0.0 }
}

/// Summed in lanes, so that it is vectorised and yet the same on every CPU.
fn weighted_squares(values: &[f32], importance: &[f32]) -> f32 {
    const LANES: usize = 16;
    let mut sums = [0.0; LANES];
    let (groups, rest) = values.as_chunks::<LANES>();
    let (importance_groups, importance_rest) = importance.as_chunks::<LANES>();
    for (values, importance) in groups.iter().zip(importance_groups) {
        sums = std::array::from_fn(|lane| sums[lane] + values[lane] * values[lane] * importance[lane]);
    }
    let rest = rest.iter().zip(importance_rest).map(|(value, importance)| value * value * importance);
    sums.into_iter().chain(rest).sum()
}
