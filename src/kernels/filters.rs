//! A bank of filters: how it is multiplied, and how it is packed for that.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::buffer::{Disjoint, LINE, padded};
use super::columns::{encode_columns, gather_rows};
use super::engine::{Engine, dispatch_vector};
use super::layout::{Encoding, Layout};
use super::pool::Pool;
use super::vector::Vector;
use super::winograd::{filter_matrix, transform_filter};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Direct,
    /// F(2x2, 3x3): 4/9 of the multiplies, 16/9 of the weights.
    Winograd2,
    /// F(4x4, 3x3): a quarter of the multiplies, four times the weights.
    Winograd4,
    /// After an upsampling: a quarter of the multiplies, with as many weights.
    Doubled,
}

impl Algorithm {
    /// Winograd trades multiplies for weights, which pays only while each weight that comes from
    /// memory serves enough tiles.
    pub fn choose(kernel: [usize; 2], stride: [usize; 2], size: [usize; 2], weights: usize) -> Self {
        const FEWEST_TILES: usize = 12;
        // Layers this wide hold most of a large model, whose packed size four times their weights would double.
        let fewest_large_tiles = if weights > 1 << 22 { 4 * FEWEST_TILES } else { FEWEST_TILES };
        let tiles = |side: usize| size[0].div_ceil(side) * size[1].div_ceil(side);
        match (kernel, stride) {
            ([3, 3], [1, 1]) if tiles(4) >= fewest_large_tiles => Self::Winograd4,
            ([3, 3], [1, 1]) if tiles(2) >= FEWEST_TILES => Self::Winograd2,
            _ => Self::Direct,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filters {
    /// The channel count of each source that is joined into the input.
    pub inputs: Vec<usize>,
    pub outputs: usize,
    pub kernel: [usize; 2],
    /// Whether the weights are `[inputs][outputs][taps in reverse]`, not `[outputs][inputs][taps]`.
    pub transposed: bool,
    pub algorithm: Algorithm,
    /// An encoding of fewer or more bits than the engine's own.
    pub encoding: Option<Encoding>,
    /// Whether the first half of the outputs is multiplied by the GELU of the second. Each panel then
    /// holds a run of both halves, which are whole lines.
    pub gated: bool,
}

/// A layer's weights as the graph holds them, and the factors that its input channels get.
#[derive(Clone, Copy)]
pub struct Unpacked<'a> {
    pub values: &'a [f32],
    pub factors: &'a [f32],
}

impl Filters {
    /// At the engine's own precision, with no gate.
    pub fn new(inputs: Vec<usize>, outputs: usize, kernel: [usize; 2], transposed: bool, algorithm: Algorithm) -> Self {
        Self { inputs, outputs, kernel, transposed, algorithm, encoding: None, gated: false }
    }

    /// Input channels, with their padding.
    pub fn depth(&self) -> usize {
        self.inputs.iter().copied().map(padded).sum()
    }

    pub(super) fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The number of weights.
    pub fn count(&self) -> usize {
        self.inputs.iter().sum::<usize>() * self.outputs * self.taps()
    }

    /// How it is stored for an engine of this layout.
    pub(super) fn layout(&self, usual: Layout) -> Layout {
        match self.encoding {
            // A register holds half as many 32-bit sums as it does fp16 ones.
            Some(encoding) if usual.encoding == Encoding::F16 => Layout { encoding, panel: usual.panel / 2 },
            Some(encoding) => Layout { encoding, ..usual },
            None => usual,
        }
    }

    pub fn panels(&self, layout: Layout) -> usize {
        padded(self.outputs).div_ceil(self.layout(layout).panel)
    }

    /// Matrix products for each panel: the kernel's taps, or a Winograd tile's positions.
    fn products(&self) -> usize {
        match self.algorithm {
            Algorithm::Direct | Algorithm::Doubled => self.taps(),
            Algorithm::Winograd2 => 16,
            Algorithm::Winograd4 => 36,
        }
    }

    /// Words that one panel of output channels packs to.
    pub fn panel_len(&self, layout: Layout) -> usize {
        self.products() * self.layout(layout).panel_len(self.depth())
    }

    /// Words before the first panel. In a scaled layout they hold the [`Self::input_factors`].
    pub fn factors_len(&self, layout: Layout) -> usize {
        if self.layout(layout).encoding.is_scaled() { self.depth() } else { 0 }
    }

    pub fn packed_len(&self, layout: Layout) -> usize {
        self.factors_len(layout) + self.panels(layout) * self.panel_len(layout)
    }

    /// Each source's channel count, and where it starts without padding and with it.
    pub(super) fn sources(&self) -> impl Iterator<Item = [usize; 3]> {
        self.inputs.iter().scan([0, 0], |starts, &channels| {
            let [start, padded_start] = *starts;
            *starts = [start + channels, padded_start + padded(channels)];
            Some([channels, start, padded_start])
        })
    }

    pub fn packing_scratch_len(&self, threads: usize) -> usize {
        threads * (self.depth() + 1) * (self.taps() + 6) * LINE
    }

    /// The words before the first panel.
    pub fn packed_factors(&self, layout: Layout, weights: &[f32]) -> Vec<f32> {
        if self.factors_len(layout) > 0 { self.input_factors(weights) } else { Vec::new() }
    }

    /// Packs the whole layer for the engine, with [`Self::packed_factors`] of these weights or of ones like them.
    pub fn pack(
        &self,
        (engine, pool): (Engine, &mut Pool),
        weights: Unpacked,
        packed: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (factors, panels) = packed.split_at_mut(weights.factors.len());
        factors.copy_from_slice(weights.factors);
        self.pack_panels((engine, pool), engine.layout(), weights, 0..self.panels(engine.layout()), panels, scratch);
    }

    /// Packs these `panels` in the order that they are multiplied in. The layout is the engine's own,
    /// or any if the engine is the portable one.
    pub fn pack_panels(
        &self,
        (engine, pool): (Engine, &mut Pool),
        layout: Layout,
        Unpacked { values: weights, factors }: Unpacked,
        panels: Range<usize>,
        packed: &mut [f32],
        scratch: &mut [f32],
    ) {
        assert_eq!(factors.len(), self.factors_len(layout));
        let (layout, panel_len, part) = (self.layout(layout), self.panel_len(layout), self.packing_scratch_len(1));
        assert!(weights.len() == self.count() && packed.len() == panels.len() * panel_len);
        assert!(scratch.len() >= pool.threads() * part && (self.algorithm == Algorithm::Direct || self.taps() == 9));
        let (packed, scratch) = (Disjoint::new(packed), Disjoint::new(scratch));
        // SAFETY: the lengths are checked, an engine's instructions exist, and a task is one panel.
        dispatch_vector!(engine, V => pool.run(panels.len(), &|task, thread| unsafe {
            assert!(layout.panel.is_multiple_of(V::LANES));
            V::compile(#[inline(always)] || {
                let (gathered, panel) = (scratch.at(thread * part), packed.at(task * panel_len));
                for column in (0..layout.panel).step_by(V::LANES) {
                    let (number, half) = (panels.start + task, layout.panel / 2);
                    let first = match self.gated {
                        true => column / half * self.outputs / 2 + number * half + column % half,
                        false => number * layout.panel + column,
                    };
                    self.gather::<V>(weights, first, gathered);
                    self.divide::<V>(factors, gathered);
                    match self.algorithm {
                        Algorithm::Direct => self.pack_taps::<V>(layout, gathered, panel, column),
                        Algorithm::Doubled => self.pack_points::<V, 3>(layout, gathered, panel, column),
                        Algorithm::Winograd2 => self.pack_points::<V, 4>(layout, gathered, panel, column),
                        Algorithm::Winograd4 => self.pack_points::<V, 6>(layout, gathered, panel, column),
                    }
                }
            })
        }));
    }

    /// Writes a vector of filters, from output `first` on, as `[padded input][stored tap][lane]`.
    #[inline(always)]
    unsafe fn gather<V: Vector>(&self, weights: &[f32], first: usize, to: *mut f32) {
        const AHEAD: usize = 8;
        let (taps, rows) = (self.taps(), self.outputs.saturating_sub(first).min(V::LANES));
        let stride = self.inputs.iter().sum::<usize>() * taps;
        for [channels, start, padded_start] in self.sources() {
            let to = |channel: usize| to.add((padded_start + channel) * taps * V::LANES);
            let filled = if rows == 0 { 0 } else { channels };
            to(filled).write_bytes(0, (padded(channels) - filled) * taps * V::LANES);
            if rows > 0 && !self.transposed {
                gather_rows::<V>(&weights[first * stride + start * taps..], stride, rows, channels * taps, to(0));
            }
            for channel in 0..if self.transposed { filled } else { 0 } {
                let from = &weights[((start + channel) * self.outputs + first) * taps..];
                for at in (0..taps * V::LANES).step_by(LINE) {
                    V::prefetch(from.as_ptr().wrapping_add(AHEAD * self.outputs * taps + at).cast());
                }
                match taps {
                    1 => V::load_first(from.as_ptr(), rows).store(to(channel)),
                    _ => gather_rows::<V>(from, taps, rows, taps, to(channel)),
                }
            }
        }
    }

    /// Divides each input channel of the gathered filters by its factor.
    #[inline(always)]
    unsafe fn divide<V: Vector>(&self, factors: &[f32], gathered: *mut f32) {
        for (channel, &factor) in factors.iter().enumerate().filter(|&(_, &factor)| factor != 1.0) {
            for tap in 0..self.taps() {
                let weights = gathered.add((channel * self.taps() + tap) * V::LANES);
                (V::load(weights) / V::splat(factor)).store(weights);
            }
        }
    }

    #[inline(always)]
    unsafe fn pack_taps<V: Vector>(&self, layout: Layout, gathered: *const f32, panel: *mut f32, column: usize) {
        let (depth, taps) = (self.depth(), self.taps());
        for tap in 0..taps {
            let from = gathered.add(if self.transposed { taps - 1 - tap } else { tap } * V::LANES);
            encode_columns::<V>(
                layout,
                (from, taps * V::LANES),
                depth,
                panel.add(tap * layout.panel_len(depth)),
                column,
            );
        }
    }

    /// G g Gᵀ, a row of positions at a time.
    #[inline(always)]
    unsafe fn pack_points<V: Vector, const N: usize>(
        &self,
        layout: Layout,
        gathered: *mut f32,
        panel: *mut f32,
        column: usize,
    ) {
        let (depth, matrix) = (self.depth(), filter_matrix::<N>());
        let (first, stride) = if self.transposed { (8, -(V::LANES as isize)) } else { (0, V::LANES as isize) };
        let point = |index: usize| gathered.add((9 * depth + index * (depth + 1)) * V::LANES);
        for row in 0..N {
            for channel in 0..depth {
                let values =
                    transform_filter::<V, N>((gathered.add((9 * channel + first) * V::LANES), stride), &matrix, row);
                for index in 0..N {
                    values[index].store(point(index).add(channel * V::LANES));
                }
            }
            for index in 0..N {
                let to = panel.add((row * N + index) * layout.panel_len(depth));
                encode_columns::<V>(layout, (point(index), V::LANES), depth, to, column);
            }
        }
    }
}
