//! The number types that weights are stored in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Values that are converted at a time, so that they stay in the level-1 cache.
pub(super) const CHUNK: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    F32,
    F16,
    Bf16,
}

impl DType {
    /// The bytes that `count` values take.
    pub fn byte_len(self, count: usize) -> usize {
        match self {
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
        }
    }

    /// Converts little-endian values, which need not be aligned, to as many `f32`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::F16 => widen::<f16>(bytes, values),
            Self::Bf16 => widen::<bf16>(bytes, values),
        }
    }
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
