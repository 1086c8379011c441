//! One tensor in a mapped file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::dtype::{CHUNK, DType};
use super::layout::Layout;
use super::summaries::{self, Summary};
use crate::files::MappedFile;

#[derive(Clone, Debug)]
pub struct MappedTensor {
    file: Arc<MappedFile>,
    bytes: Range<usize>,
    layout: Layout,
    shape: Vec<usize>,
    summary: OnceLock<Summary>,
}

impl MappedTensor {
    /// The contiguous tensor at `offset` in `file`, unless it runs past the end or ends within a block.
    pub fn new(file: &Arc<MappedFile>, offset: usize, dtype: DType, shape: Vec<usize>) -> Option<Self> {
        Self::with_layout(file, offset, Layout::contiguous(dtype), shape)
    }

    /// The tensor whose first value is at `offset`, unless it runs past the end or `layout` does not fit `shape`.
    pub fn with_layout(file: &Arc<MappedFile>, offset: usize, layout: Layout, shape: Vec<usize>) -> Option<Self> {
        let bytes = offset..offset.checked_add(layout.span(count_values(&shape)?)?)?;
        file.get(bytes.clone())?;
        Some(Self { file: Arc::clone(file), bytes, layout, shape, summary: OnceLock::new() })
    }

    /// A part of it along the first axis. There is none out of range, within a quantised block, or in a strided view
    /// whose first axis has been reshaped.
    pub fn rows(&self, range: Range<usize>) -> Option<Self> {
        let rows = *self.shape.first()?;
        if range.start > range.end || range.end > rows {
            return None;
        }
        let mut shape = self.shape.clone();
        shape[0] = range.len();
        if range.is_empty() {
            return Self::new(&self.file, self.offset(), self.dtype(), shape);
        }
        let mut layout = self.layout.clone();
        let row_stride = match layout.axes.first_mut() {
            Some(axis) if axis.len == rows => {
                axis.len = range.len();
                axis.stride
            }
            Some(_) if range.len() < rows => return None,
            _ => self.len() / rows,
        };
        let skipped = range.start * row_stride;
        if !skipped.is_multiple_of(self.dtype().block_len()) {
            return None;
        }
        Self::with_layout(&self.file, self.offset() + self.dtype().byte_len(skipped), layout, shape)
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
        self.layout.dtype
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether it is contiguous f32, fp16 or bf16, so that ONNX and other programs take its bytes as they are.
    pub fn is_plain(&self) -> bool {
        self.layout.is_contiguous() && matches!(self.dtype(), DType::F32 | DType::F16 | DType::Bf16)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The part of the file that it lies in. Only a [plain](Self::is_plain) tensor's can be handed on as its values.
    pub fn bytes(&self) -> &[u8] {
        &self.file[self.bytes.clone()]
    }

    /// The values where they lie, if they are contiguous and aligned `f32`.
    fn in_place(&self) -> Option<&[f32]> {
        bytemuck::try_cast_slice(self.bytes()).ok().filter(|_| self.is_plain() && self.dtype() == DType::F32)
    }

    /// The values as `f32`, copied only if they must be converted.
    pub fn values(&self) -> Cow<'_, [f32]> {
        if let Some(values) = self.in_place() {
            return values.into();
        }
        let mut values = vec![0.0; self.len()];
        self.decode_to(&mut values);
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
        self.decode_to(values);
        values
    }

    fn decode_to(&self, values: &mut [f32]) {
        if self.layout.is_contiguous() {
            return self.dtype().decode(self.bytes(), values);
        }
        for (index, chunk) in values.chunks_mut(CHUNK).enumerate() {
            self.decode_part(index * CHUNK, chunk);
        }
    }

    /// Fills `values` with those from the one at `first` on. They must be whole blocks; 256 values are, in every type.
    pub fn decode_part(&self, first: usize, values: &mut [f32]) {
        let dtype = self.dtype();
        let byte_len = dtype.byte_len(values.len());
        if self.layout.is_contiguous() {
            return dtype.decode(&self.bytes()[dtype.byte_len(first)..][..byte_len], values);
        }
        let mut gathered = Vec::with_capacity(byte_len);
        self.layout.gather(self.bytes(), first, values.len(), &mut gathered);
        dtype.decode(&gathered, values);
    }

    /// Reads all the values on the first call, in little memory.
    pub fn summary(&self) -> Summary {
        *self.summary.get_or_init(|| summaries::recall_or(&self.file, &self.bytes, &self.layout, || self.summarise()))
    }

    fn summarise(&self) -> Summary {
        let mut hasher = blake3::Hasher::new();
        let mut is_finite = true;
        let mut buffer = [0.0; CHUNK];
        for first in (0..self.len()).step_by(CHUNK) {
            let values = &mut buffer[..CHUNK.min(self.len() - first)];
            self.decode_part(first, values);
            hasher.update(bytemuck::cast_slice(values));
            is_finite &= all_finite(values);
        }
        self.file.release();
        Summary { hash: hasher.finalize(), is_finite }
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
                        _ => bytes.extend(bf16::from_f32(value).to_le_bytes()),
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
