//! How matrix operands are stored. This is portable code, so one machine can pack for another.

use half::f16;
use serde::{Deserialize, Serialize};

use super::buffer::LINE;

/// The number format of both operands of a matrix product.
///
/// A 16-bit row or column is scaled to a fixed Euclidean length. By Cauchy–Schwarz no partial sum
/// can then overflow, whatever the data, and nothing needs calibrating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    F32,
    /// Integers, summed in 32 bits.
    I16,
    /// IEEE halves, summed in short runs that are added up in `f32`.
    F16,
}

impl Encoding {
    #[inline(always)]
    pub const fn is_scaled(self) -> bool {
        !matches!(self, Self::F32)
    }

    /// 32-bit words that hold `len` values.
    #[inline(always)]
    pub const fn words(self, len: usize) -> usize {
        if self.is_scaled() { len / 2 } else { len }
    }

    /// Words from one row operand to the next. The extra line holds the scale, and keeps rows of a
    /// power-of-two length out of each other's cache sets.
    #[inline(always)]
    pub const fn row_stride(self, len: usize) -> usize {
        self.words(len).next_multiple_of(LINE) + LINE
    }

    /// What one stored unit is worth, in a row with this sum of squares. A NaN stays a NaN.
    #[inline(always)]
    pub fn scale(self, squares: f32) -> f32 {
        let length = (squares + 1e-30).sqrt();
        match self {
            Self::F32 => 1.0,
            Self::I16 => length * (1.0 / 32_000.0),
            Self::F16 => length * (1.0 / 180.0),
        }
    }

    /// Encodes `values` as a row operand: its words, then its scale.
    pub fn encode(self, values: &[f32], row: &mut [f32]) {
        let scale = self.scale(values.iter().map(|value| value * value).sum());
        let factor = 1.0 / scale;
        row[self.words(values.len())] = scale;
        if self == Self::F32 {
            return row[..values.len()].copy_from_slice(values);
        }
        for (bits, value) in bytemuck::cast_slice_mut::<f32, u16>(row).iter_mut().zip(values) {
            let value = value * factor;
            *bits = match self {
                Self::F16 => f16::from_f32(value).to_bits(),
                _ => (value + 0.5f32.copysign(value)) as i16 as u16,
            };
        }
    }
}

/// The storage of a right-hand operand: panels of `panel` columns, each `[depth][panel]` and then,
/// if the encoding is scaled, a scale for each column. `I16` interleaves pairs of depths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub encoding: Encoding,
    pub panel: usize,
}

impl Layout {
    /// Words in one panel.
    #[inline(always)]
    pub const fn panel_len(self, depth: usize) -> usize {
        (self.encoding.words(depth) + self.encoding.is_scaled() as usize) * self.panel
    }

    /// Makes an encoded row of `depth` values the panel's column number `column`.
    #[inline(always)]
    pub fn set_column(self, panel: &mut [f32], column: usize, row: &[f32], depth: usize) {
        #[inline(always)]
        fn scatter<T: Copy>(from: &[T], to: &mut [T], width: usize, column: usize) {
            assert!(column < width);
            for (value, line) in from.iter().zip(to.chunks_exact_mut(width)) {
                line[column] = *value;
            }
        }
        let words = self.encoding.words(depth);
        if self.encoding == Encoding::F16 {
            let halves = bytemuck::cast_slice::<f32, u16>(&row[..words]);
            scatter(halves, bytemuck::cast_slice_mut(panel), self.panel, column);
        } else {
            scatter(&row[..words], panel, self.panel, column);
        }
        if self.encoding.is_scaled() {
            panel[words * self.panel + column] = row[words];
        }
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let encoding = match self.encoding {
            Encoding::F32 => "f32",
            Encoding::I16 => "i16",
            Encoding::F16 => "f16",
        };
        write!(formatter, "{encoding}x{}", self.panel)
    }
}
