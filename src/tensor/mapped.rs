//! One tensor in a mapped file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::dtype::{CHUNK, DType};
use crate::files::MappedFile;

#[derive(Clone, Debug)]
pub struct MappedTensor {
    file: Arc<MappedFile>,
    bytes: Range<usize>,
    dtype: DType,
    shape: Vec<usize>,
    summary: OnceLock<Summary>,
}

/// What one pass over a tensor's values finds.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The BLAKE3 of the values as `f32`.
    pub hash: blake3::Hash,
    pub is_finite: bool,
}

impl MappedTensor {
    /// The tensor at `offset` in `file`, unless it runs past the end.
    pub fn new(file: &Arc<MappedFile>, offset: usize, dtype: DType, shape: Vec<usize>) -> Option<Self> {
        let len = count_values(&shape)?;
        let bytes = offset..offset.checked_add(dtype.byte_len(len))?;
        file.get(bytes.clone())?;
        Some(Self { file: Arc::clone(file), bytes, dtype, shape, summary: OnceLock::new() })
    }

    /// A part of it along the first axis, unless that is out of range.
    pub fn rows(&self, range: Range<usize>) -> Option<Self> {
        let rows = *self.shape.first()?;
        if range.start > range.end || range.end > rows {
            return None;
        }
        let skipped = range.start * (self.len() / rows.max(1));
        let mut shape = self.shape.clone();
        shape[0] = range.len();
        Self::new(&self.file, self.offset() + self.dtype.byte_len(skipped), self.dtype, shape)
    }

    /// The same values in the same order, unless `shape` holds another number of them.
    pub fn reshaped(&self, shape: Vec<usize>) -> Option<Self> {
        (count_values(&shape)? == self.len()).then(|| Self { shape, ..self.clone() })
    }

    pub fn file(&self) -> &Arc<MappedFile> {
        &self.file
    }

    /// Where it starts in its file.
    pub fn offset(&self) -> usize {
        self.bytes.start
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The values as they are stored.
    pub fn bytes(&self) -> &[u8] {
        &self.file[self.bytes.clone()]
    }

    /// The values where they lie, if they are aligned `f32`.
    fn in_place(&self) -> Option<&[f32]> {
        bytemuck::try_cast_slice(self.bytes()).ok().filter(|_| self.dtype == DType::F32)
    }

    /// The values as `f32`, copied only if they must be converted.
    pub fn values(&self) -> Cow<'_, [f32]> {
        if let Some(values) = self.in_place() {
            return values.into();
        }
        let mut values = vec![0.0; self.len()];
        self.dtype.decode(self.bytes(), &mut values);
        values.into()
    }

    /// [`Self::values`] for a loop, which converts each tensor into the same `scratch`.
    pub fn values_in<'a>(&'a self, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        self.in_place().unwrap_or_else(|| self.copy_to(scratch))
    }

    /// Copies the values to the start of `scratch`, which only ever grows.
    pub fn copy_to<'a>(&self, scratch: &'a mut Vec<f32>) -> &'a mut [f32] {
        if scratch.len() < self.len() {
            scratch.resize(self.len(), 0.0);
        }
        let values = &mut scratch[..self.len()];
        self.dtype.decode(self.bytes(), values);
        values
    }

    /// Reads all the values on the first call, in little memory.
    pub fn summary(&self) -> Summary {
        *self.summary.get_or_init(|| {
            let mut hasher = blake3::Hasher::new();
            let mut is_finite = true;
            let mut buffer = [0.0; CHUNK];
            let mut remaining = self.len();
            for bytes in self.bytes().chunks(self.dtype.byte_len(CHUNK)) {
                let values = &mut buffer[..remaining.min(CHUNK)];
                remaining -= values.len();
                self.dtype.decode(bytes, values);
                hasher.update(bytemuck::cast_slice(values));
                is_finite &= all_finite(values);
            }
            self.file.release();
            Summary { hash: hasher.finalize(), is_finite }
        })
    }
}

/// The product of a shape, unless the length in bytes could overflow.
fn count_values(shape: &[usize]) -> Option<usize> {
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
    (len <= isize::MAX as usize / 8).then_some(len)
}

/// Unlike `Iterator::all`, it has no early exit, so the compiler vectorises it.
pub fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_tensor_has_the_same_values_and_hash_in_any_type_at_any_offset(len in 1..3 * CHUNK, offset in 0..8usize) {
            // Every type holds these exactly.
            let expected: Vec<f32> = (0..len).map(|at| (at % 201) as f32 - 100.0).collect();
            for dtype in [DType::F32, DType::F16, DType::Bf16] {
                let mut bytes = vec![0; offset];
                for &value in &expected {
                    match dtype {
                        DType::F32 => bytes.extend(value.to_le_bytes()),
                        DType::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
                        DType::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
                    }
                }
                let stored = tempfile::NamedTempFile::new().unwrap();
                std::fs::write(&stored, bytes).unwrap();
                let file = Arc::new(crate::files::map(stored.path()).unwrap());
                let tensor = MappedTensor::new(&file, offset, dtype, vec![len]).unwrap();
                prop_assert!(tensor.values() == expected && tensor.values_in(&mut vec![7.0; 100]) == expected);
                prop_assert_eq!(tensor.summary().hash, blake3::hash(bytemuck::cast_slice(&expected)));
                prop_assert!(MappedTensor::new(&file, offset + 1, dtype, vec![len]).is_none());
            }
        }
    }
}
