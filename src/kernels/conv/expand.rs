//! Turning compact weights into a panel for the matrix kernel, just before it is used.
//!
//! The taps are decoded, go through any Winograd transform, and are encoded with the scales that were found when they
//! were packed. That is one pass, which costs about as much as multiplying the panel by six tiles.

use super::algorithm::Algorithm;
use super::compact::{CompactLayout, Grid};
use super::transforms::{filter_matrix, transform_filter};
use crate::kernels::layout::{Encoding, Word};
use crate::kernels::simd::{Arithmetic, LHS_WORDS, Vector};

/// The most channels in one word of a panel, and the most vectors in a panel's width.
const MOST_IN_A_WORD: usize = 4;
const MOST_VECTORS: usize = 4;
/// The tile side that stands for no transform.
const DIRECT: usize = 1;

/// One panel's expansion.
///
/// It is *valid for `A`* if the CPU supports `A`, and `layout` expands to `A::LAYOUT`, whose encoding is not 12 bits. The
/// layout has nine taps unless the algorithm is the direct one. `compact` is readable for the layout's length, and
/// `expanded` is writable for a panel for each of the algorithm's products.
#[derive(Clone, Copy)]
pub(super) struct Expansion {
    pub layout: CompactLayout,
    pub algorithm: Algorithm,
    pub compact: *const Word,
    pub expanded: *mut Word,
}

impl Expansion {
    /// # Safety
    /// `self` is valid for `A`.
    // One copy serves all the algorithms' loops.
    #[inline(never)]
    pub unsafe fn run<A: Arithmetic>(self) {
        if const { matches!(A::ENCODING, Encoding::I12) } {
            unreachable!("12 bits are a way to store weights, which no compact layer uses");
        }
        match self.algorithm {
            Algorithm::Direct => self.expand::<A, DIRECT>(),
            Algorithm::UpsampleConv => self.expand::<A, 3>(),
            Algorithm::Winograd2 => self.expand::<A, 4>(),
            Algorithm::Winograd4 => self.expand::<A, 6>(),
        }
    }

    /// # Safety
    /// `self` is valid for `A`, and `N` is the side of the algorithm's input tile.
    #[inline(always)]
    unsafe fn expand<A: Arithmetic, const N: usize>(self) {
        let reciprocal_scales = self.compact.add(self.layout.scales_start(Some(self.algorithm)));
        let first_group = self.compact.add(self.layout.scales_start(None));
        A::with_features(
            #[inline(always)]
            move || {
                self.write_values::<A, N>(first_group, reciprocal_scales);
                if A::ENCODING.is_scaled() {
                    self.write_scales::<A>(reciprocal_scales);
                }
            },
        );
    }

    /// # Safety
    /// As for [`Self::expand`], with the compact panel's first group and the algorithm's scales.
    #[inline(always)]
    unsafe fn write_values<A: Arithmetic, const N: usize>(self, mut group: *const Word, reciprocal_scales: *const f32) {
        let layout =
            CompactLayout { expanded: A::LAYOUT, taps: if N == DIRECT { self.layout.taps } else { 9 }, ..self.layout };
        let lanes = A::Vector::LANES;
        let vectors = A::LAYOUT.panel / lanes;
        let zero = A::Vector::splat(0.0);
        let matrix = filter_matrix::<N>();
        let product_stride = A::LAYOUT.panel_len(layout.depth);
        for channels in layout.groups() {
            let mut grids = [Grid { lowest: zero, step: zero }; MOST_VECTORS];
            for vector in 0..vectors {
                let load = |row: *const Word| row.add(vector * lanes);
                grids[vector] = layout.grid(A::Vector::load(load(group)), A::Vector::load(load(self.compact)));
            }
            for channel in channels.clone().step_by(channels_in_a_word::<A>()) {
                let mut places = [layout.code_place(0); MOST_IN_A_WORD];
                for index in 0..channels_in_a_word::<A>() {
                    places[index] = layout.code_place(channel - channels.start + index);
                }
                for vector in 0..vectors {
                    let column = vector * lanes;
                    let writer = WordWriter {
                        to: self.expanded.add(word_offset::<A>(channel, column)),
                        product_stride,
                        reciprocal_scales: reciprocal_scales.add(column),
                    };
                    if N == DIRECT {
                        for tap in 0..layout.taps {
                            let mut values = [zero; MOST_IN_A_WORD];
                            for index in 0..channels_in_a_word::<A>() {
                                values[index] = layout.weights(group.add(column), grids[vector], places[index], tap);
                            }
                            writer.write::<A>(tap, values);
                        }
                        continue;
                    }
                    let mut taps = [[zero; 9]; MOST_IN_A_WORD];
                    for index in 0..channels_in_a_word::<A>() {
                        for tap in 0..9 {
                            taps[index][tap] = layout.weights(group.add(column), grids[vector], places[index], tap);
                        }
                    }
                    // Each row has its own constants, so a macro unrolls the loop over them.
                    macro_rules! rows {
                        ($($row:literal)*) => {$(
                            if $row < N {
                                writer.write_points::<A, N>(&taps, &matrix, $row);
                            }
                        )*};
                    }
                    rows!(0 1 2 3 4 5);
                }
            }
            group = group.wrapping_add(layout.group_len());
        }
    }

    /// Writes what follows the values of each product's panel.
    ///
    /// # Safety
    /// As for [`Self::write_values`], which has run. The encoding is scaled.
    #[inline(always)]
    unsafe fn write_scales<A: Arithmetic>(self, reciprocal_scales: *const f32) {
        let width = A::LAYOUT.panel;
        let depth = self.layout.depth;
        let zero_points = [Word::from_bits(0x8080_8080); LHS_WORDS];
        for product in 0..self.algorithm.products(self.layout.taps) {
            let panel = self.expanded.add(product * A::LAYOUT.panel_len(depth));
            for column in (0..width).step_by(A::Vector::LANES) {
                let scales = panel.add(A::LAYOUT.values_len(depth) + column);
                let reciprocals = A::Vector::load(reciprocal_scales.add(product * width + column));
                (A::Vector::splat(1.0) / reciprocals).store(scales);
                if A::HAS_ZERO_POINT {
                    let mut sums = A::Vector::splat(0.0);
                    for word in 0..A::ENCODING.words(depth) {
                        let weights = A::Vector::load(panel.add(word * width + column));
                        sums = A::accumulate::<0>(sums, A::load_lhs(zero_points.as_ptr()), weights);
                    }
                    A::widen(sums, 0).store(scales.add(width));
                }
            }
        }
    }
}

/// Half floats lie side by side in the columns, and the integers in the depth.
#[inline(always)]
const fn channels_in_a_word<A: Arithmetic>() -> usize {
    match A::ENCODING {
        Encoding::F32 | Encoding::F16 => 1,
        Encoding::I16 | Encoding::I12 => 2,
        Encoding::I8 => 4,
    }
}

/// Where a column's value for a channel lies in a panel.
#[inline(always)]
fn word_offset<A: Arithmetic>(channel: usize, column: usize) -> usize {
    match A::ENCODING {
        Encoding::F16 => (channel * A::LAYOUT.panel + column) / 2,
        _ => channel / channels_in_a_word::<A>() * A::LAYOUT.panel + column,
    }
}

/// Writes the same vector of words in the panel of each product.
#[derive(Clone, Copy)]
struct WordWriter {
    to: *mut Word,
    product_stride: usize,
    reciprocal_scales: *const f32,
}

impl WordWriter {
    /// Transforms the taps of each of a word's channels, and writes one row of the points.
    ///
    /// # Safety
    /// As for [`Self::write`], for each point of that row.
    #[inline(always)]
    unsafe fn write_points<A: Arithmetic, const N: usize>(
        self,
        taps: &[[A::Vector; 9]; MOST_IN_A_WORD],
        matrix: &[[f32; 3]; N],
        row: usize,
    ) {
        let zero = A::Vector::splat(0.0);
        let mut points = [[zero; N]; MOST_IN_A_WORD];
        for index in 0..channels_in_a_word::<A>() {
            points[index] = transform_filter(taps[index].as_ptr().cast(), A::Vector::LANES as isize, matrix, row);
        }
        for point in 0..N {
            self.write::<A>(row * N + point, [points[0][point], points[1][point], points[2][point], points[3][point]]);
        }
    }

    /// Encodes a value for each of a word's channels.
    ///
    /// # Safety
    /// The CPU supports `A`, and `product` is one of those of the valid expansion that this was made for.
    #[inline(always)]
    unsafe fn write<A: Arithmetic>(self, product: usize, values: [A::Vector; MOST_IN_A_WORD]) {
        let to = self.to.add(product * self.product_stride);
        if !A::ENCODING.is_scaled() {
            return values[0].store(to);
        }
        let factor = A::Vector::load(self.reciprocal_scales.add(product * A::LAYOUT.panel));
        if A::ENCODING == Encoding::F16 {
            return (values[0] * factor).store_f16(to);
        }
        if A::ENCODING == Encoding::I16 {
            return (values[0] * factor).pack_i16_pairs(values[1] * factor).store(to);
        }
        let mut words = A::Vector::splat(0.0);
        for byte in 0..MOST_IN_A_WORD {
            words = words.or((values[byte] * factor).round_to_field(0xff).shifted_left(8 * byte as u32));
        }
        words.store(to);
    }
}
