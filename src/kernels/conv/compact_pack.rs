//! Rounding a vector of filters to compact weights.

use std::ops::Range;

use super::compact::{CompactLayout, LOWEST_BIAS, UNITS_IN_LARGEST};
use crate::kernels::buffer::CACHE_LINE;
use crate::kernels::layout::{Encoding, Word};
use crate::kernels::pointer::Strided;
use crate::kernels::simd::Vector;

/// Keeps the step of a column of zeros invertible.
const LEAST_LARGEST: f32 = 1e-20;

/// One vector of columns of a compact panel that is being written.
///
/// It is *valid for `V`* if the CPU supports `V`, `start` points to a vector of columns in the first row of a writable
/// panel of that layout, and `filters` is readable and writable for a vector for each channel and tap.
#[derive(Clone, Copy)]
pub(super) struct ColumnPacker {
    pub layout: CompactLayout,
    pub start: *mut Word,
    /// `[channel][stored tap][lane]`.
    pub filters: *mut f32,
    pub has_reversed_taps: bool,
}

/// The least and the greatest of some weights, in each column.
struct Extent<V> {
    least: V,
    greatest: V,
}

impl ColumnPacker {
    /// Writes the unit and the groups. The filters are replaced by what their codes stand for, since the scales must
    /// bound those.
    ///
    /// # Safety
    /// `self` is valid for `V`.
    #[inline(always)]
    pub unsafe fn round<V: Vector>(self) {
        let Extent { least, greatest } = self.extent::<V>(0..self.layout.depth);
        let largest = greatest.max(V::splat(0.0) - least).max(V::splat(LEAST_LARGEST));
        let unit = largest * V::splat(1.0 / UNITS_IN_LARGEST);
        unit.store(self.start);
        let mut group = self.start.add(self.layout.scales_start(None));
        for channels in self.layout.groups() {
            for row in (0..self.layout.group_len()).step_by(self.layout.expanded.panel) {
                V::splat(0.0).store(group.add(row));
            }
            self.header(channels.clone(), unit).store(group);
            self.write_codes(channels, unit, group);
            group = group.wrapping_add(self.layout.group_len());
        }
    }

    /// Writes the reciprocal scale for one product, whose operand is `from`, at `offset` in the panel.
    ///
    /// # Safety
    /// `self` is valid for `V` and has been rounded, `offset` starts a row of scales, and `from` has a readable vector
    /// for each channel.
    #[inline(always)]
    pub unsafe fn write_scale<V: Vector>(self, from: Strided, offset: usize) {
        // A point whose taps cancel holds only rounding errors, which another CPU makes a little differently.
        const LEAST_UNITS: f32 = 16.0;
        let encoding = self.layout.expanded.encoding;
        let least = V::load(self.start) * V::splat(LEAST_UNITS);
        // Two accumulators take turns, which hides their latency.
        let mut norms = [least * least; 2];
        for channel in 0..self.layout.depth {
            let value = V::load(from.row(channel));
            let norm =
                if encoding == Encoding::I8 { norms[0].max(value * value) } else { value.mul_add(value, norms[0]) };
            norms = [norms[1], norm];
        }
        let norms = if encoding == Encoding::I8 { norms[0].max(norms[1]) } else { norms[0] + norms[1] }.to_array();
        for lane in 0..V::LANES {
            *self.start.add(offset + lane) = encoding.scale(norms[lane]).recip();
        }
    }

    /// # Safety
    /// `self` is valid for `V`, and `channels` are some of the layer's, at least one.
    #[inline(always)]
    unsafe fn extent<V: Vector>(self, channels: Range<usize>) -> Extent<V> {
        let first = V::load(self.filters.add(channels.start * self.layout.taps * V::LANES));
        let mut extent = Extent { least: first, greatest: first };
        for index in channels.start * self.layout.taps..channels.end * self.layout.taps {
            let weights = V::load(self.filters.add(index * V::LANES));
            extent = Extent { least: extent.least.min(weights), greatest: extent.greatest.max(weights) };
        }
        extent
    }

    /// # Safety
    /// `self` is valid for `V`, and `channels` are one group's.
    #[inline(always)]
    unsafe fn header<V: Vector>(self, channels: Range<usize>, unit: V) -> V {
        let Extent { least, greatest } = self.extent::<V>(channels.clone());
        let mut lowest = least / unit;
        let mut span = (greatest - least) / unit;
        if self.layout.format.keeps_grid() {
            span = span * self.stretch_to_grid(channels, Extent { least, greatest });
        } else {
            // Both ends then lie outside the weights, however they are rounded.
            lowest = lowest - V::splat(0.5);
            span = span + V::splat(1.5);
        }
        (lowest + V::splat(LOWEST_BIAS))
            .round_to_field(0xffff)
            .or(span.max(V::splat(1.0)).round_to_field(0xffff).shifted_left(16))
    }

    /// What each column's span is multiplied by, for its steps to be those of the grid that its weights lie on. They may
    /// use only a part of that grid.
    ///
    /// # Safety
    /// `self` is valid for `V`, and `channels` are one group's.
    #[inline(always)]
    unsafe fn stretch_to_grid<V: Vector>(self, channels: Range<usize>, extent: Extent<V>) -> V {
        const TOLERANCE: f32 = 0.01;
        let highest = self.layout.highest_code();
        let least = extent.least.to_array();
        let reciprocal_spans = (V::splat(1.0) / (extent.greatest - extent.least)).to_array();
        let mut stretches = [1.0; CACHE_LINE];
        for lane in 0..V::LANES {
            let is_on_grid = |steps: &u32| {
                (channels.start * self.layout.taps..channels.end * self.layout.taps).all(|index| {
                    let share = (*self.filters.add(index * V::LANES + lane) - least[lane]) * reciprocal_spans[lane];
                    let position = share * *steps as f32;
                    (position - (position + 0.5) as u32 as f32).abs() <= TOLERANCE
                })
            };
            // A grid of fewer than half the steps is a part of one with twice as many.
            if let Some(steps) = (highest.div_ceil(2)..=highest).rev().find(is_on_grid) {
                stretches[lane] = highest as f32 / steps as f32;
            }
        }
        V::load(stretches.as_ptr())
    }

    /// # Safety
    /// `self` is valid for `V`. `group` points to its columns in the header of the group of `channels`, whose codes are zero.
    #[inline(always)]
    unsafe fn write_codes<V: Vector>(self, channels: Range<usize>, unit: V, group: *mut Word) {
        let layout = self.layout;
        let grid = layout.grid(V::load(group), unit);
        let steps_in_one = V::splat(1.0) / grid.step;
        let highest = V::splat(layout.highest_code() as f32);
        for channel in channels.clone() {
            let place = layout.code_place(channel - channels.start);
            for tap in 0..layout.taps {
                let stored_tap = if self.has_reversed_taps { layout.taps - 1 - tap } else { tap };
                let weights = self.filters.add((channel * layout.taps + stored_tap) * V::LANES);
                let to = group.add(place.word + tap * layout.expanded.panel);
                if layout.format.holds_floats() {
                    V::load(weights).store(to);
                    continue;
                }
                let position = (V::load(weights) - grid.lowest) * steps_in_one;
                let codes = highest.min(V::splat(0.0).max(position)).round_to_field(layout.highest_code());
                V::load(to).or(codes.shifted_left(place.shift)).store(to);
                if place.straddles {
                    codes.shifted_right(u32::BITS - place.shift).store(to.add(layout.straddle_stride()));
                }
                codes.integers_to_floats().mul_add(grid.step, grid.lowest).store(weights);
            }
        }
    }
}
