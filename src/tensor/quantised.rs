//! ggml's quantised types, which GGUF files hold.
//!
//! Values come in blocks of 32, or in the K types' super-blocks of 256. A block has small integer codes and an fp16
//! scale, and some types add a minimum. A super-block is cut into groups whose own scales are quantised too.

use std::array::from_fn;

use half::f16;
use serde::{Deserialize, Serialize};

const BLOCK: usize = 32;
const SUPER_BLOCK: usize = 256;
/// What the 16 codes of the IQ4 types stand for. They lie closer together near zero, where most weights are.
const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Cached bundles record these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantisation {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
}

/// In each group of this many values, all lie on one even grid that this many bits can count.
pub struct EvenGrid {
    pub bits: usize,
    pub group: usize,
}

impl Quantisation {
    /// A group's bits are whole words of 32, for which `Q3K` is given one more.
    pub fn even_grid(self) -> EvenGrid {
        match self {
            Self::Q2K => EvenGrid { bits: 2, group: BLOCK / 2 },
            Self::Q3K => EvenGrid { bits: 4, group: BLOCK / 2 },
            Self::Q4_0 | Self::Q4_1 | Self::Q4K => EvenGrid { bits: 4, group: BLOCK },
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => EvenGrid { bits: 5, group: BLOCK },
            Self::Q6K => EvenGrid { bits: 6, group: BLOCK / 2 },
            // The uneven levels of the IQ4 types are bytes too.
            Self::Q8_0 | Self::Iq4Nl | Self::Iq4Xs => EvenGrid { bits: 8, group: BLOCK },
        }
    }

    pub(super) fn block_len(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::Iq4Nl => BLOCK,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K | Self::Iq4Xs => SUPER_BLOCK,
        }
    }

    pub(super) fn block_bytes(self) -> usize {
        match self {
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Iq4Xs => 136,
        }
    }

    pub(super) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::Q4_0 => each_block(bytes, values, q4_0),
            Self::Q4_1 => each_block(bytes, values, q4_1),
            Self::Q5_0 => each_block(bytes, values, q5_0),
            Self::Q5_1 => each_block(bytes, values, q5_1),
            Self::Q8_0 => each_block(bytes, values, q8_0),
            Self::Q2K => each_block(bytes, values, q2_k),
            Self::Q3K => each_block(bytes, values, q3_k),
            Self::Q4K => each_block(bytes, values, q4_k),
            Self::Q5K => each_block(bytes, values, q5_k),
            Self::Q6K => each_block(bytes, values, q6_k),
            Self::Iq4Nl => each_block(bytes, values, iq4_nl),
            Self::Iq4Xs => each_block(bytes, values, iq4_xs),
        }
    }
}

/// With the sizes in the types, the compiler drops the bounds checks and vectorises each block's loops.
fn each_block<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
) {
    assert_eq!(bytes.len() * LEN, values.len() * BYTES);
    for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode(block, values);
    }
}

/// The fp16 that `bytes` start with.
fn read_half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// `width` bits of a byte, from the bit `first` up.
fn bits(byte: u8, first: usize, width: usize) -> u8 {
    (byte >> first) & ((1 << width) - 1)
}

/// The 4-bit codes in 16 bytes: all their low halves, and then all their high halves.
fn nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    let mut codes = [0; BLOCK];
    for (at, &byte) in bytes[..16].iter().enumerate() {
        codes[at] = byte & 0xF;
        codes[at + 16] = byte >> 4;
    }
    codes
}

/// 5-bit codes, from a word of their top bits and then the [`nibbles`] of the rest.
fn five_bit_codes(bytes: &[u8]) -> [u8; BLOCK] {
    let top = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    let low = nibbles(&bytes[4..]);
    from_fn(|at| if top & (1 << at) == 0 { low[at] } else { low[at] | 16 })
}

/// Scale, codes.
fn q4_0(block: &[u8; 18], values: &mut [f32; BLOCK]) {
    let scale = read_half(block);
    *values = nibbles(&block[2..]).map(|code| scale * (f32::from(code) - 8.0));
}

/// Scale, minimum, codes.
fn q4_1(block: &[u8; 20], values: &mut [f32; BLOCK]) {
    let scale = read_half(block);
    let minimum = read_half(&block[2..]);
    *values = nibbles(&block[4..]).map(|code| scale * f32::from(code) + minimum);
}

/// Scale, codes.
fn q5_0(block: &[u8; 22], values: &mut [f32; BLOCK]) {
    let scale = read_half(block);
    *values = five_bit_codes(&block[2..]).map(|code| scale * (f32::from(code) - 16.0));
}

/// Scale, minimum, codes.
fn q5_1(block: &[u8; 24], values: &mut [f32; BLOCK]) {
    let scale = read_half(block);
    let minimum = read_half(&block[2..]);
    *values = five_bit_codes(&block[4..]).map(|code| scale * f32::from(code) + minimum);
}

/// Scale, signed codes.
fn q8_0(block: &[u8; 34], values: &mut [f32; BLOCK]) {
    let scale = read_half(block);
    *values = from_fn(|at| scale * f32::from(block[2 + at].cast_signed()));
}

/// Scale, codes.
fn iq4_nl(block: &[u8; 18], values: &mut [f32; BLOCK]) {
    *values = iq4_values(read_half(block), &block[2..]);
}

fn iq4_values(scale: f32, codes: &[u8]) -> [f32; BLOCK] {
    nibbles(codes).map(|code| scale * f32::from(IQ4_LEVELS[usize::from(code)]))
}

/// Scale, the top 2 bits of 8 groups' scales, their low 4 bits, codes.
fn iq4_xs(block: &[u8; 136], values: &mut [f32; SUPER_BLOCK]) {
    let scale = read_half(block);
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let top = bits(block[2 + group / 4], group % 4 * 2, 2);
        let low = bits(block[4 + group / 2], group % 2 * 4, 4);
        *values = iq4_values(scale * (f32::from(top << 4 | low) - 32.0), &block[8 + 16 * group..]);
    }
}

/// The `width`-bit fields of one group of 16 values. Each `run` bytes hold `run` values in their lowest field, the
/// next `run` values in the field above, and so on.
#[inline(always)]
fn fields(bytes: &[u8], run: usize, width: usize, group: usize) -> [u8; 16] {
    let first = 16 * group;
    let fields_in_byte = 8 / width;
    let bytes = &bytes[first / (run * fields_in_byte) * run + first % run..][..16];
    from_fn(|at| bits(bytes[at], first / run % fields_in_byte * width, width))
}

/// 16 groups' scales and minima in 4 bits each, codes, the scale of the scales, the scale of the minima.
fn q2_k(block: &[u8; 84], values: &mut [f32; SUPER_BLOCK]) {
    let scale_unit = read_half(&block[80..]);
    let minimum_unit = read_half(&block[82..]);
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = scale_unit * f32::from(block[group] & 0xF);
        let minimum = minimum_unit * f32::from(block[group] >> 4);
        *values = fields(&block[16..], 32, 2, group).map(|code| scale * f32::from(code) - minimum);
    }
}

/// The codes' top bits, their low 2 bits, the low 4 bits of 16 groups' scales, their top 2 bits, the scales' scale.
fn q3_k(block: &[u8; 110], values: &mut [f32; SUPER_BLOCK]) {
    let scale_unit = read_half(&block[108..]);
    for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale_low = bits(block[96 + group % 8], group / 8 * 4, 4);
        let scale_top = bits(block[104 + group % 4], group / 4 * 2, 2);
        let scale = scale_unit * (f32::from(scale_top << 4 | scale_low) - 32.0);
        let top = fields(block, 32, 1, group);
        let low = fields(&block[32..], 32, 2, group);
        *values = from_fn(|at| scale * (f32::from(top[at] << 2 | low[at]) - 4.0));
    }
}

/// How 32 codes of Q4_K or Q5_K become values.
struct Affine {
    scale: f32,
    minimum: f32,
}

impl Affine {
    /// A super-block starts with the scale of the scales, that of the minima, and 8 of each in 6 bits. The first four
    /// have a byte each, whose two spare bits are the top bits of the last four.
    fn read(block: &[u8], index: usize) -> Self {
        let six_bits = |first_bytes: &[u8], nibble: usize| match index.checked_sub(4) {
            None => bits(first_bytes[index], 0, 6),
            Some(at) => bits(first_bytes[at], 6, 2) << 4 | bits(block[12 + at], 4 * nibble, 4),
        };
        Self {
            scale: read_half(block) * f32::from(six_bits(&block[4..], 0)),
            minimum: read_half(&block[2..]) * f32::from(six_bits(&block[8..], 1)),
        }
    }

    fn apply(&self, code: u8) -> f32 {
        self.scale * f32::from(code) - self.minimum
    }
}

/// The scales and minima, codes.
fn q4_k(block: &[u8; 144], values: &mut [f32; SUPER_BLOCK]) {
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let affine = Affine::read(block, group / 2);
        *values = fields(&block[16..], 32, 4, group).map(|code| affine.apply(code));
    }
}

/// The scales and minima, the codes' top bits, their low 4 bits.
fn q5_k(block: &[u8; 176], values: &mut [f32; SUPER_BLOCK]) {
    for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let affine = Affine::read(block, group / 2);
        let top = fields(&block[16..], 32, 1, group);
        let low = fields(&block[48..], 32, 4, group);
        *values = from_fn(|at| affine.apply(top[at] << 4 | low[at]));
    }
}

/// The codes' low 4 bits, their top 2 bits, 16 groups' signed scales, the scales' scale.
fn q6_k(block: &[u8; 210], values: &mut [f32; SUPER_BLOCK]) {
    let scale_unit = read_half(&block[208..]);
    for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = scale_unit * f32::from(block[192 + group].cast_signed());
        let low = fields(block, 64, 4, group);
        let top = fields(&block[128..], 32, 2, group);
        *values = from_fn(|at| scale * (f32::from(top[at] << 4 | low[at]) - 32.0));
    }
}
