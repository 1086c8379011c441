//! Evens out a layer's input channels, so that one scale can serve them all.
//!
//! A scaled product rounds each row of inputs, and each filter, relative to its norm. Its error is therefore
//! proportional to |x| |w|, which is far above x · w if a channel is large in one operand and small in the other.
//! Trained networks have such channels. Multiplying a channel's inputs by a factor and dividing its weights by the same
//! factor leaves the result unchanged. Once the weights of all channels have the typical size, |x| |w| is proportional
//! to what the channels contribute, whatever the inputs are. So this needs only the weights, and no calibration.

use super::filters::Filters;

/// A channel within this factor of the median one is left alone.
const TOLERANCE: f32 = 2.0;
/// The factors stay within 2 to this power either way, so that no square of a value leaves `f32`'s range.
const MAX_EXPONENT: f32 = 24.0;
const SINKHORN_ITERATIONS: usize = 3;

impl Filters {
    /// What to multiply each padded input channel by. The factors are powers of 2, so they add no rounding error.
    pub fn input_factors(&self, weights: &[f32]) -> Vec<f32> {
        assert_eq!(weights.len(), self.count());
        let energies = self.input_energies(weights);
        let mut sorted: Vec<f32> = energies.iter().copied().filter(|energy| energy.is_normal()).collect();
        sorted.sort_by(f32::total_cmp);
        let mut factors = vec![1.0; self.depth()];
        let Some(median) = sorted.get(sorted.len() / 2) else { return factors };
        for source in self.source_channels() {
            let energies = &energies[source.start..][..source.count];
            for (factor, energy) in factors[source.padded_start..].iter_mut().zip(energies) {
                let exponent = 0.5 * (energy / median).log2();
                if exponent.abs() >= TOLERANCE.log2() {
                    *factor = exponent.round().clamp(-MAX_EXPONENT, MAX_EXPONENT).exp2();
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
        for _ in 0..SINKHORN_ITERATIONS {
            let normalisers: Vec<f32> =
                column_energies.iter().flat_map(|&energy| std::iter::repeat_n(reciprocal(energy), taps)).collect();
            sums.fill(0.0);
            for (row, energy) in weights.chunks_exact(row_len).zip(&mut row_energies) {
                *energy = weighted_squares(row, &normalisers);
                let row_normaliser = reciprocal(*energy);
                sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight * weight * row_normaliser);
            }
            column_energies = sums.chunks_exact(taps).map(|taps| taps.iter().sum()).collect();
        }
        if self.transposed { row_energies } else { column_energies }
    }
}

/// The reciprocal, or zero for a channel whose weights are all zero.
fn reciprocal(energy: f32) -> f32 {
    if energy.is_normal() { energy.recip() } else { 0.0 }
}

/// The sum of each square times its normaliser. It has a fixed number of partial sums, so that it is vectorised and yet
/// gives the same bits on every CPU.
pub(super) fn weighted_squares(values: &[f32], normalisers: &[f32]) -> f32 {
    const LANES: usize = 16;
    let mut sums = [0.0; LANES];
    let (groups, rest) = values.as_chunks::<LANES>();
    let (normaliser_groups, normaliser_rest) = normalisers.as_chunks::<LANES>();
    for (values, normalisers) in groups.iter().zip(normaliser_groups) {
        sums = std::array::from_fn(|lane| sums[lane] + values[lane] * values[lane] * normalisers[lane]);
    }
    let rest = rest.iter().zip(normaliser_rest).map(|(value, normaliser)| value * value * normaliser);
    sums.into_iter().chain(rest).sum()
}
