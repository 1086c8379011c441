//! Packing a layer's weights: balancing them, and then either transforming them for Winograd and encoding them as
//! panels, or rounding them to a compact form.

use std::ops::Range;

use super::algorithm::Algorithm;
use super::compact::Compact;
use super::compact_pack::ColumnPacker;
use super::filters::Filters;
use super::transforms::{filter_matrix, transform_filter};
use crate::kernels::buffer::{CACHE_LINE, padded};
use crate::kernels::dispatch::dispatch_vector;
use crate::kernels::encode::encode_columns;
use crate::kernels::engine::Engine;
use crate::kernels::layout::{Layout, Word};
use crate::kernels::pointer::{SharedMut, Strided};
use crate::kernels::pool::Pool;
use crate::kernels::simd::Vector;
use crate::kernels::transpose::gather_rows;

/// The side of the largest Winograd tile.
const MAX_TILE_SIDE: usize = 6;

/// A layer's weights as the graph holds them, and the balancing factors of its input channels.
#[derive(Clone, Copy)]
pub struct UnpackedWeights<'a> {
    pub values: &'a [f32],
    pub factors: &'a [f32],
}

/// Some of a layer's panels, and the layout to pack them in.
pub struct Panels {
    /// The engine's own, or any layout if the engine is the portable one.
    pub layout: Layout,
    pub range: Range<usize>,
}

impl Filters {
    /// Each thread needs a vector of filters, and one row of their Winograd points.
    pub fn packing_scratch_len(&self, threads: usize) -> usize {
        threads * (self.depth() + 1) * (self.taps() + MAX_TILE_SIDE) * CACHE_LINE
    }

    /// The words before the first panel, which are the balancing factors if anything is rounded.
    pub fn packed_factors(&self, layout: Layout, weights: &[f32]) -> Vec<f32> {
        // Balancing would take weights off their grid, whose own rounding is far coarser than what it saves.
        if self.factors_len(layout) == 0 || self.compact.is_some_and(Compact::keeps_grid) {
            return vec![1.0; self.factors_len(layout)];
        }
        self.input_factors(weights)
    }

    /// Packs the whole layer for the engine, with [`Self::packed_factors`] of these weights or of ones like them.
    pub fn pack(
        &self,
        engine: Engine,
        pool: &mut Pool,
        weights: UnpackedWeights,
        packed: &mut [Word],
        scratch: &mut [f32],
    ) {
        let (factors, words) = packed.split_at_mut(weights.factors.len());
        factors.copy_from_slice(weights.factors);
        let panels = Panels { layout: engine.layout(), range: 0..self.panels(engine.layout()) };
        self.pack_panels(engine, pool, weights, panels, words, scratch);
    }

    /// Packs these `panels` in the order that they are multiplied in.
    pub fn pack_panels(
        &self,
        engine: Engine,
        pool: &mut Pool,
        weights: UnpackedWeights,
        panels: Panels,
        packed: &mut [Word],
        scratch: &mut [f32],
    ) {
        let Panels { layout, range: panels } = panels;
        let panel_len = self.packed_panel_len(layout);
        let private_len = self.packing_scratch_len(1);
        assert_eq!(weights.values.len(), self.count());
        assert!(weights.factors.len() <= self.depth());
        assert_eq!(Some(packed.len()), panels.len().checked_mul(panel_len));
        assert!(scratch.len() >= pool.threads() * private_len);
        assert!(self.algorithm == Algorithm::Direct || self.taps() == 9);
        let layout = self.layout(layout);
        let packed = SharedMut::new(packed);
        let scratch = SharedMut::new(scratch);
        dispatch_vector!(engine, V => {
            assert!(layout.panel.is_multiple_of(V::LANES));
            // SAFETY: the CPU supports `V`, and the assertions above are the rest of `pack_panel`'s contract. Each
            // task has its own panel of `packed`, and each thread its own part of `scratch`.
            let pack_panel = |task: usize, thread: usize| unsafe {
                let packer = PanelPacker {
                    filters: self,
                    weights,
                    layout,
                    gathered: scratch.at(thread * private_len),
                    panel: packed.at(task * panel_len),
                };
                V::with_features(#[inline(always)] || packer.pack_panel::<V>(panels.start + task));
            };
            pool.run(panels.len(), &pack_panel);
        });
    }
}

/// One task of packing. It handles a vector of filters at a time, with a lane for each output channel.
struct PanelPacker<'a> {
    filters: &'a Filters,
    weights: UnpackedWeights<'a>,
    /// The layout that the weights are stored in.
    layout: Layout,
    /// The vector of filters as `[padded input][stored tap][lane]`, followed by room for a row of Winograd points.
    gathered: *mut f32,
    panel: *mut Word,
}

impl PanelPacker<'_> {
    /// Packs the output channels of panel number `index`.
    ///
    /// # Safety
    /// - The CPU supports `V`, and the layout's panel is a whole number of vectors wide.
    /// - `weights` has all the filters' values, and at most a factor for each padded input channel.
    /// - `gathered` is writable for one thread's packing scratch, and `panel` for the filters' `packed_panel_len`.
    /// - The filters have nine taps unless their algorithm is the direct one.
    #[inline(always)]
    unsafe fn pack_panel<V: Vector>(&self, index: usize) {
        for column in (0..self.layout.panel).step_by(V::LANES) {
            self.gather::<V>(self.filters.output_channel(self.layout.panel, index, column));
            self.divide_by_factors::<V>();
            let Some(layout) = self.filters.compact_layout(self.layout) else {
                let depth = self.filters.depth();
                self.for_each_product::<V>(
                    self.filters.algorithm,
                    #[inline(always)]
                    |product, from| {
                        let to = self.panel.add(product * self.layout.panel_len(depth));
                        encode_columns::<V>(self.layout, from, depth, to, column);
                    },
                );
                continue;
            };
            let has_reversed_taps = self.filters.transposed;
            let packer =
                ColumnPacker { layout, start: self.panel.add(column), filters: self.gathered, has_reversed_taps };
            packer.round::<V>();
            for &algorithm in layout.algorithms() {
                let start = layout.scales_start(Some(algorithm));
                self.for_each_product::<V>(
                    algorithm,
                    #[inline(always)]
                    |product, from| packer.write_scale::<V>(from, start + product * self.layout.panel),
                );
            }
        }
    }

    /// Fills `gathered` with the filters from `first_output` on. Channels that do not exist are zero.
    ///
    /// # Safety
    /// As for [`Self::pack_panel`].
    #[inline(always)]
    unsafe fn gather<V: Vector>(&self, first_output: usize) {
        // Transposed weights are read in strides that are too long for the hardware prefetcher.
        const PREFETCH_CHANNELS: usize = 8;
        let filters = self.filters;
        let taps = filters.taps();
        let outputs = filters.outputs.saturating_sub(first_output).min(V::LANES);
        let filter_len = filters.inputs.iter().sum::<usize>() * taps;
        for source in filters.source_channels() {
            let to = |channel: usize| self.gathered.add((source.padded_start + channel) * taps * V::LANES);
            let filled = if outputs == 0 { 0 } else { source.count };
            to(filled).write_bytes(0, (padded(source.count) - filled) * taps * V::LANES);
            if outputs == 0 {
                continue;
            }
            if !filters.transposed {
                let from = &self.weights.values[first_output * filter_len + source.start * taps..];
                gather_rows::<V>(from, filter_len, outputs, source.count * taps, to(0));
                continue;
            }
            for channel in 0..source.count {
                let from = &self.weights.values[((source.start + channel) * filters.outputs + first_output) * taps..];
                for at in (0..taps * V::LANES).step_by(CACHE_LINE) {
                    V::prefetch(from.as_ptr().wrapping_add(PREFETCH_CHANNELS * filters.outputs * taps + at).cast());
                }
                match taps {
                    1 => V::load_partial(from.as_ptr(), outputs).store(to(channel)),
                    _ => gather_rows::<V>(from, taps, outputs, taps, to(channel)),
                }
            }
        }
    }

    /// Divides each input channel of the gathered filters by its balancing factor.
    ///
    /// # Safety
    /// As for [`Self::pack_panel`].
    #[inline(always)]
    unsafe fn divide_by_factors<V: Vector>(&self) {
        let taps = self.filters.taps();
        for (channel, &factor) in self.weights.factors.iter().enumerate().filter(|&(_, &factor)| factor != 1.0) {
            for tap in 0..taps {
                let weights = self.gathered.add((channel * taps + tap) * V::LANES);
                (V::load(weights) / V::splat(factor)).store(weights);
            }
        }
    }

    /// Calls `consume` with the number of each of an algorithm's products, and its vector of columns for each channel.
    ///
    /// # Safety
    /// As for [`Self::pack_panel`], and the filters have nine taps unless this algorithm is the direct one.
    #[inline(always)]
    unsafe fn for_each_product<V: Vector>(&self, algorithm: Algorithm, mut consume: impl FnMut(usize, Strided)) {
        match algorithm {
            Algorithm::Direct => {
                let taps = self.filters.taps();
                for tap in 0..taps {
                    let stored_tap = if self.filters.transposed { taps - 1 - tap } else { tap };
                    consume(tap, Strided { start: self.gathered.add(stored_tap * V::LANES), stride: taps * V::LANES });
                }
            }
            Algorithm::UpsampleConv => self.for_each_point::<V, 3>(consume),
            Algorithm::Winograd2 => self.for_each_point::<V, 4>(consume),
            Algorithm::Winograd4 => self.for_each_point::<V, 6>(consume),
        }
    }

    /// Transforms the gathered filters a row of Winograd points at a time.
    ///
    /// # Safety
    /// As for [`Self::for_each_product`], and `N` is the side of the algorithm's input tile.
    #[inline(always)]
    unsafe fn for_each_point<V: Vector, const N: usize>(&self, mut consume: impl FnMut(usize, Strided)) {
        let depth = self.filters.depth();
        let matrix = filter_matrix::<N>();
        // Transposed filters have their taps in reverse.
        let first_tap = if self.filters.transposed { 8 } else { 0 };
        let tap_stride = if self.filters.transposed { -(V::LANES as isize) } else { V::LANES as isize };
        let points = Strided { start: self.gathered.add(9 * depth * V::LANES), stride: (depth + 1) * V::LANES };
        for row in 0..N {
            for channel in 0..depth {
                let taps = self.gathered.add((9 * channel + first_tap) * V::LANES);
                let values = transform_filter::<V, N>(taps, tap_stride, &matrix, row);
                for point in 0..N {
                    values[point].store(points.row(point).add(channel * V::LANES));
                }
            }
            for point in 0..N {
                consume(row * N + point, Strided { start: points.row(point), stride: V::LANES });
            }
        }
    }
}
