//! How matrix operands are stored. This is portable code, so one machine can pack for another.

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
