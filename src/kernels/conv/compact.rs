//! Compact weights: a layer's taps as they were trained, in a number of bits that is chosen apart from the arithmetic.
//! They serve every algorithm, and so every image size. `expand.rs` turns them into panels as they are used.
//!
//! A compact panel is rows of one word for each column:
//! - the column's *unit*, which is a fixed share of its largest weight;
//! - for a scaled arithmetic, the reciprocal scale of each product of each algorithm;
//! - and groups of input channels. A group has a header, and then its codes as `[word][tap]`.
//!
//! A header holds the lowest weight and the span up to the highest code, as two 16-bit numbers of units. The codes of a
//! tap follow one another from the lowest bit on, and may straddle two words. At 32 bits they are the floats themselves.

use serde::{Deserialize, Serialize};

use super::algorithm::Algorithm;
use crate::kernels::buffer::CACHE_LINE;
use crate::kernels::layout::{Layout, Word};
use crate::kernels::simd::Vector;

/// A span is at most four times the largest weight, so it fits 16 bits.
pub(super) const UNITS_IN_LARGEST: f32 = 16_000.0;
/// What is added to the lowest weight's units, to make them positive.
pub(super) const LOWEST_BIAS: f32 = 32_768.0;
const WORD_BITS: usize = 32;

/// How compact weights are rounded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compact {
    bits: usize,
    /// The input channels that share a header.
    group: usize,
    /// Whether each group's weights already lie on an even grid of at most 2^`bits` points, which is kept.
    keeps_grid: bool,
}

impl Compact {
    /// For any weights, in 8, 16 or 32 bits. A group has at least 64 weights, so its header costs at most half a bit each.
    pub fn rounded(bits: usize, kernel: [usize; 2]) -> Self {
        let group = match (kernel, bits) {
            ([1, 1], _) => 64,
            (_, 8) => 8,
            _ => CACHE_LINE,
        };
        Self { bits, group, keeps_grid: false }
    }

    /// For a linear layer that was quantised to `bits` in groups of this many inputs. They are not rounded again.
    pub fn on_grid(bits: usize, group: usize) -> Self {
        Self { bits, group, keeps_grid: true }
    }

    pub fn bits(self) -> usize {
        self.bits
    }

    pub fn keeps_grid(self) -> bool {
        self.keeps_grid
    }

    pub(super) fn holds_floats(self) -> bool {
        self.bits == WORD_BITS
    }
}

/// Where the parts of one compact panel lie, in words from its start.
#[derive(Clone, Copy)]
pub(super) struct CompactLayout {
    pub format: Compact,
    /// That of the panels which it expands to.
    pub expanded: Layout,
    pub depth: usize,
    pub taps: usize,
}

/// Where the codes of one input channel lie within their group.
#[derive(Clone, Copy)]
pub(super) struct CodePlace {
    /// That of the first tap, from the group's header on.
    pub word: usize,
    pub shift: u32,
    pub straddles: bool,
}

/// The weights that the codes of one group stand for, in a vector of columns.
#[derive(Clone, Copy)]
pub(super) struct Grid<V> {
    pub lowest: V,
    pub step: V,
}

impl CompactLayout {
    /// Panics unless the format is one whose accesses stay within [`Self::len`].
    pub fn new(format: Compact, expanded: Layout, depth: usize, taps: usize) -> Self {
        let Compact { bits, group, .. } = format;
        assert!(matches!(bits, 1..=16 | WORD_BITS) && matches!(group, 8 | 16 | 32 | 64));
        assert!((group * bits).is_multiple_of(WORD_BITS));
        Self { format, expanded, depth, taps }
    }

    /// The algorithms that it has scales for.
    pub fn algorithms(self) -> &'static [Algorithm] {
        match (self.expanded.encoding.is_scaled(), self.taps) {
            (false, _) => &[],
            (true, 9) => &[Algorithm::Direct, Algorithm::UpsampleConv, Algorithm::Winograd2, Algorithm::Winograd4],
            (true, _) => &[Algorithm::Direct],
        }
    }

    /// The start of an algorithm's reciprocal scales, or with `None` the end of them all.
    pub fn scales_start(self, algorithm: Option<Algorithm>) -> usize {
        let earlier = self.algorithms().iter().take_while(|&&other| Some(other) != algorithm);
        (1 + earlier.map(|other| other.products(self.taps)).sum::<usize>()) * self.expanded.panel
    }

    /// The channels of each group.
    #[inline(always)]
    pub fn groups(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..self.depth).step_by(self.format.group).map(move |first| first..self.depth.min(first + self.format.group))
    }

    #[inline(always)]
    pub fn group_len(self) -> usize {
        (1 + self.format.group * self.format.bits / WORD_BITS * self.taps) * self.expanded.panel
    }

    pub fn len(self) -> usize {
        self.scales_start(None) + self.depth.div_ceil(self.format.group) * self.group_len()
    }

    #[inline(always)]
    pub fn highest_code(self) -> u32 {
        u32::MAX >> (WORD_BITS - self.format.bits)
    }

    /// For the channel at this index within its group.
    #[inline(always)]
    pub fn code_place(self, index: usize) -> CodePlace {
        let bit = index * self.format.bits;
        let shift = bit % WORD_BITS;
        let word = (1 + bit / WORD_BITS * self.taps) * self.expanded.panel;
        CodePlace { word, shift: shift as u32, straddles: shift + self.format.bits > WORD_BITS }
    }

    /// The words from a code's first part to its second.
    #[inline(always)]
    pub fn straddle_stride(self) -> usize {
        self.taps * self.expanded.panel
    }

    #[inline(always)]
    pub fn grid<V: Vector>(self, header: V, unit: V) -> Grid<V> {
        let lowest = header.masked(0xffff).integers_to_floats() - unit.constant(LOWEST_BIAS);
        let span = header.shifted_right(16).integers_to_floats();
        Grid { lowest: lowest * unit, step: span * unit * unit.constant(1.0 / self.highest_code() as f32) }
    }

    /// A vector of weights of one channel and tap.
    ///
    /// # Safety
    /// The CPU supports `V`. `group` points to a vector of columns in a group's header, `place` is that of one of its
    /// channels, and `tap` is below the tap count.
    #[inline(always)]
    pub unsafe fn weights<V: Vector>(self, group: *const Word, grid: Grid<V>, place: CodePlace, tap: usize) -> V {
        let from = group.add(place.word + tap * self.expanded.panel);
        if self.format.holds_floats() {
            return V::load(from);
        }
        let mut codes = V::load(from).shifted_right(place.shift);
        if place.straddles {
            codes = codes.or(V::load(from.add(self.straddle_stride())).shifted_left(WORD_BITS as u32 - place.shift));
        }
        codes.masked(self.highest_code()).integers_to_floats().mul_add(grid.step, grid.lowest)
    }
}
