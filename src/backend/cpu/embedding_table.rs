//! How a token embedding's table is packed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EmbeddingTable {
    pub rows: usize,
    pub channels: usize,
    /// Whether a row is a scale and then 16-bit integers, and not floats.
    pub has_16_bits: bool,
}

impl EmbeddingTable {
    /// The words of one packed row.
    pub fn row_len(self) -> usize {
        if self.has_16_bits { 1 + self.channels.div_ceil(2) } else { self.channels }
    }

    /// Packs whole rows.
    pub fn pack(self, values: &[f32], words: &mut [f32]) {
        if !self.has_16_bits {
            return words.copy_from_slice(values);
        }
        for (values, words) in values.chunks_exact(self.channels).zip(words.chunks_exact_mut(self.row_len())) {
            let scale = values.iter().fold(1e-30, |largest: f32, value| largest.max(value.abs())) / f32::from(i16::MAX);
            words.fill(0.0);
            words[0] = scale;
            for (code, value) in bytemuck::cast_slice_mut::<f32, i16>(&mut words[1..]).iter_mut().zip(values) {
                *code = (value / scale + 0.5f32.copysign(*value)) as i16;
            }
        }
    }

    /// Unpacks one row.
    pub fn read(self, words: &[f32], values: &mut [f32]) {
        if !self.has_16_bits {
            return values.copy_from_slice(words);
        }
        for (value, &code) in values.iter_mut().zip(bytemuck::cast_slice::<f32, i16>(&words[1..])) {
            *value = f32::from(code) * words[0];
        }
    }
}
