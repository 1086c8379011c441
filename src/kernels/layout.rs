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
    /// `I16` rows, and filters of 12 bits: of each four words, three are stored, and carry the fourth.
    I12,
    /// Bytes, summed in 32 bits. Rows and columns are scaled by their largest value.
    I8,
}

impl Encoding {
    #[inline(always)]
    pub const fn is_scaled(self) -> bool {
        !matches!(self, Self::F32)
    }

    /// 32-bit words that hold `len` values.
    #[inline(always)]
    pub const fn words(self, len: usize) -> usize {
        match self {
            Self::F32 => len,
            Self::I8 => len / 4,
            _ => len / 2,
        }
    }

    /// Words from one row operand to the next. The extra line holds the scale, and keeps rows of a
    /// power-of-two length out of each other's cache sets.
    #[inline(always)]
    pub const fn row_stride(self, len: usize) -> usize {
        self.words(len).next_multiple_of(LINE) + LINE
    }

    /// What one stored unit is worth, in a row with this sum of squares, or for bytes this largest square. A NaN stays a NaN.
    #[inline(always)]
    pub fn scale(self, squares: f32) -> f32 {
        let length = (squares + 1e-30).sqrt();
        match self {
            Self::F32 => 1.0,
            Self::I16 | Self::I12 => length * (1.0 / 32_000.0),
            Self::I8 => length * (1.0 / 127.0),
            Self::F16 => length * (1.0 / 180.0),
        }
    }
}

/// The storage of a right-hand operand: panels of `panel` columns, each `[depth][panel]` and then,
/// if the encoding is scaled, a scale for each column. Integers interleave the depths that share a word, and
/// `I8` ends with 128 times each column's sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub encoding: Encoding,
    pub panel: usize,
}

impl Layout {
    /// Words in one panel.
    #[inline(always)]
    pub const fn panel_len(self, depth: usize) -> usize {
        self.values_len(depth)
            + (self.encoding.is_scaled() as usize + matches!(self.encoding, Encoding::I8) as usize) * self.panel
    }

    /// Words of a panel before its scales.
    #[inline(always)]
    pub const fn values_len(self, depth: usize) -> usize {
        let words = self.encoding.words(depth);
        self.panel * if matches!(self.encoding, Encoding::I12) { words / 4 * 3 } else { words }
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let encoding = match self.encoding {
            Encoding::F32 => "f32",
            Encoding::I16 => "i16",
            Encoding::F16 => "f16",
            Encoding::I12 => "i12",
            Encoding::I8 => "i8",
        };
        write!(formatter, "{encoding}x{}", self.panel)
    }
}
