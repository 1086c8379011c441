//! How matrix operands are stored. This is portable code, so one machine can pack for another.

use serde::{Deserialize, Serialize};

use super::buffer::CACHE_LINE;

/// 32 bits of an encoded operand: one `f32`, two 16-bit values or four bytes, depending on the [`Encoding`].
///
/// It is an alias of `f32` so that operands share buffers and vector registers with floats. Unless the encoding is
/// `F32`, a word of values is only ever copied or passed to the arithmetic that knows its format. A word that holds a
/// scale is a real `f32`.
pub type Word = f32;

/// The number format of both operands of a matrix product. Feature maps between layers are always `f32`.
///
/// A 16-bit row or column is scaled to a fixed Euclidean norm. By Cauchy–Schwarz no partial sum can then overflow,
/// whatever the data, so nothing needs calibrating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    F32,
    /// Integers, summed in 32 bits. x86 uses them and not bf16, because they multiply at the same rate, exist on every
    /// AVX2 CPU, and keep about 12 bits of a typical value where bf16 keeps 8.
    I16,
    /// IEEE half floats, summed in short runs that are added up in `f32`.
    F16,
    /// `I16` rows with 12-bit weights: three of every four words are stored, and their low bits hold the fourth. A
    /// layer whose weights each serve at most about 24 rows waits for memory, so it gains more than the unpacking
    /// costs.
    I12,
    /// Bytes, summed in 32 bits. Each row is scaled by its largest magnitude at run time, and each column when packed.
    I8,
}

impl Encoding {
    /// Whether each row and each column has a scale that its stored values are multiplied by.
    #[inline(always)]
    pub const fn is_scaled(self) -> bool {
        !matches!(self, Self::F32)
    }

    /// The bits of one value of a row.
    pub const fn bits(self) -> usize {
        self.words(32)
    }

    /// The words that hold `len` values of a row.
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
        self.words(len).next_multiple_of(CACHE_LINE) + CACHE_LINE
    }

    /// The value of one stored unit in a row with this squared norm, which is the maximum norm for `I8` and otherwise
    /// the Euclidean one. A NaN stays a NaN.
    #[inline(always)]
    pub fn scale(self, squared_norm: f32) -> f32 {
        // The tiny term keeps the scale of a row of zeros invertible.
        let norm = (squared_norm + 1e-30).sqrt();
        match self {
            Self::F32 => 1.0,
            // The norm stays below `i16::MAX`, and the product of two norms below 2³¹.
            Self::I16 | Self::I12 => norm * (1.0 / 32_000.0),
            Self::I8 => norm * (1.0 / 127.0),
            // The product of two norms is half of the largest fp16 value.
            Self::F16 => norm * (1.0 / 180.0),
        }
    }
}

/// How a right-hand operand is stored: as panels of `panel` columns.
///
/// A panel starts with its values as `[depth][column]`, where the integer encodings put consecutive depths of a column
/// into one word. A scaled encoding follows them with each column's scale. `I8` then has 128 times each column's sum,
/// which corrects for rows that are stored unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub encoding: Encoding,
    pub panel: usize,
}

impl Layout {
    /// Words in one panel.
    #[inline(always)]
    pub const fn panel_len(self, depth: usize) -> usize {
        let trailing_rows = match self.encoding {
            Encoding::F32 => 0,
            Encoding::I16 | Encoding::F16 | Encoding::I12 => 1,
            Encoding::I8 => 2,
        };
        self.values_len(depth) + trailing_rows * self.panel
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
