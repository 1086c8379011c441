//! The number types that weights are stored in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::quantised::Quantisation;

/// Values that are converted at a time, so that they stay in the level-1 cache. They are whole blocks of every type.
pub(super) const CHUNK: usize = 1 << 12;

/// Cached bundles record these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DType {
    F32,
    F16,
    Bf16,
    F64,
    /// PyTorch's `float8_e4m3fn`, which has no infinity.
    F8E4M3,
    F8E5M2,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    Quantised(Quantisation),
}

impl DType {
    /// How many values are stored together. A tensor can be cut only between such blocks.
    pub fn block_len(self) -> usize {
        if let Self::Quantised(quantisation) = self { quantisation.block_len() } else { 1 }
    }

    /// The bytes that `count` values take.
    pub fn byte_len(self, count: usize) -> usize {
        let block_bytes = match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::Quantised(quantisation) => quantisation.block_bytes(),
        };
        count.div_ceil(self.block_len()) * block_bytes
    }

    /// Converts whole blocks of little-endian values, which need not be aligned, to as many `f32`. Wider types are
    /// rounded to the nearest.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::F16 => widen::<f16>(bytes, values),
            Self::Bf16 => widen::<bf16>(bytes, values),
            Self::F64 => convert(bytes, values, |value| f64::from_le_bytes(value) as f32),
            Self::F8E4M3 => convert(bytes, values, |[byte]| from_e4m3(byte)),
            Self::F8E5M2 => convert(bytes, values, |[byte]| from_e5m2(byte)),
            Self::I8 => convert(bytes, values, |value| i8::from_le_bytes(value).into()),
            Self::I16 => convert(bytes, values, |value| i16::from_le_bytes(value).into()),
            Self::I32 => convert(bytes, values, |value| i32::from_le_bytes(value) as f32),
            Self::I64 => convert(bytes, values, |value| i64::from_le_bytes(value) as f32),
            Self::U8 => convert(bytes, values, |[byte]| byte.into()),
            Self::U16 => convert(bytes, values, |value| u16::from_le_bytes(value).into()),
            Self::U32 => convert(bytes, values, |value| u32::from_le_bytes(value) as f32),
            Self::U64 => convert(bytes, values, |value| u64::from_le_bytes(value) as f32),
            Self::Bool => convert(bytes, values, |[byte]| (byte != 0).into()),
            Self::Quantised(quantisation) => quantisation.decode(bytes, values),
        }
    }
}

fn convert<const SIZE: usize>(bytes: &[u8], values: &mut [f32], decode: impl Fn([u8; SIZE]) -> f32) {
    assert_eq!(bytes.len(), SIZE * values.len());
    for (value, &stored) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = decode(stored);
    }
}

fn from_e4m3(byte: u8) -> f32 {
    if byte & 0x7F == 0x7F { f32::NAN } else { from_finite_f8(byte, 3, 7) }
}

fn from_e5m2(byte: u8) -> f32 {
    match byte & 0x7F {
        0x7C => f32::INFINITY.copysign(byte.cast_signed().into()),
        0x7D.. => f32::NAN,
        _ => from_finite_f8(byte, 2, 15),
    }
}

/// It computes both cases and then chooses, which the compiler vectorises.
fn from_finite_f8(byte: u8, mantissa_bits: u32, exponent_bias: u32) -> f32 {
    let magnitude = byte & 0x7F;
    let normal = f32::from_bits((u32::from(magnitude) << (23 - mantissa_bits)) + ((127 - exponent_bias) << 23));
    let smallest = f32::from_bits((127 + 1 - exponent_bias - mantissa_bits) << 23);
    let subnormal = f32::from(magnitude) * smallest;
    let value = if magnitude >> mantissa_bits == 0 { subnormal } else { normal };
    value.copysign(byte.cast_signed().into())
}

fn widen<Half: bytemuck::Pod>(bytes: &[u8], values: &mut [f32])
where
    [Half]: HalfFloatSliceExt,
{
    if let Ok(aligned) = bytemuck::try_cast_slice::<u8, Half>(bytes) {
        return aligned.convert_to_f32_slice(values);
    }
    for (bytes, values) in bytes.chunks(2 * CHUNK).zip(values.chunks_mut(CHUNK)) {
        bytemuck::pod_collect_to_vec::<u8, Half>(bytes).convert_to_f32_slice(values);
    }
}
