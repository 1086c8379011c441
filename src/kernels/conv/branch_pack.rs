//! Packing an adapter's factors as a [`Branch`].

use super::algorithm::Algorithm;
use super::balance::weighted_squares;
use super::branch::Branch;
use super::filters::Filters;
use super::pack::{Panels, UnpackedWeights};
use crate::kernels::buffer::{AlignedBuffer, padded};
use crate::kernels::engine::Engine;
use crate::kernels::layout::Word;
use crate::kernels::pool::Pool;

/// `down` reads rows that are balanced for the layer's own weights. Where a channel's own weights are tiny and `down`'s
/// are not, the rows' rounding errors grow by the factor that `down`'s norm does. This much costs the branch five bits.
const MOST_AMPLIFICATION: f32 = 32.0;

/// Adapted weights as `diag(gains) · W + up · down`, where W is the layer's own.
pub struct LowRankChange {
    /// `[rank][inputs][taps]`.
    pub down: Vec<f32>,
    /// `[outputs][rank]`.
    pub up: Vec<f32>,
    pub rank: usize,
    /// One for each output, unless they are all 1.
    pub gains: Option<Vec<f32>>,
}

impl Branch {
    /// Packs a change to a layer whose own weights are `packed`. `None` if a branch would not be accurate there, if the
    /// change is not for weights of that shape and order, or if there is not enough memory.
    pub fn pack(
        filters: &Filters,
        packed: &[Word],
        mut change: LowRankChange,
        engine: Engine,
        pool: &mut Pool,
        scratch: &mut Vec<f32>,
    ) -> Option<Self> {
        let rank = change.rank;
        let down = Filters { outputs: rank, gated: false, compact: None, ..filters.clone() };
        let up = Filters {
            inputs: vec![rank],
            kernel: [1, 1],
            algorithm: Algorithm::Direct,
            compact: None,
            ..filters.clone()
        };
        if filters.transposed || rank == 0 || change.down.len() != down.count() || change.up.len() != up.count() {
            return None;
        }
        let layout = engine.layout();
        let factors = &packed[..filters.factors_len(layout)];
        if !factors.is_empty() && !change.balance(filters, factors) {
            return None;
        }

        let panels_len = |filters: &Filters| filters.panels(layout) * filters.panel_len(layout);
        let up_start = padded(panels_len(&down));
        let mut words = AlignedBuffer::new(up_start + panels_len(&up))?;
        let mut pack = |filters: &Filters, weights: UnpackedWeights, start: usize| {
            scratch.resize(scratch.len().max(filters.packing_scratch_len(pool.threads())), 0.0);
            let panels = Panels { layout, range: 0..filters.panels(layout) };
            filters.pack_panels(engine, pool, weights, panels, &mut words[start..][..panels_len(filters)], scratch);
        };
        pack(&down, UnpackedWeights { values: &change.down, factors }, 0);
        pack(&up, UnpackedWeights { values: &change.up, factors: &vec![1.0; up.factors_len(layout)] }, up_start);

        let width = filters.layout(layout).panel;
        let in_panel_order = |gains: Vec<f32>| {
            let gain = |at: usize| gains.get(filters.output_channel(width, at / width, at % width)).copied();
            (0..filters.panels(layout) * width).map(|at| gain(at).unwrap_or(1.0)).collect()
        };
        let gains = change.gains.map(in_panel_order);
        Some(Self {
            filters: filters.clone(),
            layout: filters.layout(layout),
            depth: padded(rank),
            words,
            up_start,
            gains,
        })
    }
}

impl LowRankChange {
    /// Gives each component of the rank the same size in `down` as in `up`, by powers of 2. The error of a scaled
    /// product is proportional to the norms of its operands, and that makes theirs least. Says whether `down` suits the
    /// layer's balancing `factors`.
    fn balance(&mut self, filters: &Filters, factors: &[f32]) -> bool {
        let of_sources = filters.source_channels().flat_map(|source| &factors[source.padded_start..][..source.count]);
        let normalisers: Vec<f32> =
            of_sources.flat_map(|factor| std::iter::repeat_n(factor.powi(-2), filters.taps())).collect();
        let ones = vec![1.0; normalisers.len()];
        let mut up_energies = vec![0.0; self.rank];
        for row in self.up.chunks_exact(self.rank) {
            up_energies.iter_mut().zip(row).for_each(|(energy, weight)| *energy += f64::from(*weight).powi(2));
        }

        let mut own_energy = 0.0;
        let mut balanced_energy = 0.0;
        let mut up_factors = Vec::new();
        for (row, up_energy) in self.down.chunks_exact_mut(normalisers.len()).zip(up_energies) {
            let down_energy = f64::from(weighted_squares(row, &normalisers));
            own_energy += up_energy * f64::from(weighted_squares(row, &ones));
            balanced_energy += up_energy * down_energy;
            let factor = (0.25 * (up_energy / down_energy).log2()).round().exp2() as f32;
            // A component that is zero on one side must not take up the range on the other.
            let down_factor = if factor.is_normal() { factor } else { 0.0 };
            row.iter_mut().for_each(|weight| *weight *= down_factor);
            up_factors.push(if factor.is_normal() { factor.recip() } else { 0.0 });
        }
        for row in self.up.chunks_exact_mut(self.rank) {
            row.iter_mut().zip(&up_factors).for_each(|(weight, factor)| *weight *= factor);
        }
        balanced_energy.is_finite() && balanced_energy <= own_energy * f64::from(MOST_AMPLIFICATION).powi(2)
    }
}
