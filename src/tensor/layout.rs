//! How a tensor's values lie in its file.

use serde::{Deserialize, Serialize};

use super::dtype::DType;

/// A view may repeat values, as PyTorch's `expand` does, while it has no more than this many. Without a limit, a few
/// bytes could claim to be terabytes.
const MOST_REPEATED: usize = 1 << 16;

/// Cached bundles record it as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub(super) dtype: DType,
    /// The loops that visit the values in order, the slowest first. There are none if the values are contiguous. They
    /// do not follow the tensor's shape, so any tensor can be reshaped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Axis {
    pub len: usize,
    /// In values.
    pub stride: usize,
}

impl Layout {
    pub fn contiguous(dtype: DType) -> Self {
        Self { dtype, axes: Vec::new() }
    }

    /// A view with a stride for each axis, such as a transposed or a channels-last tensor.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize]) -> Self {
        let axes = shape.iter().zip(strides).map(|(&len, &stride)| Axis { len, stride });
        // The stride of an axis of one value is never taken, and PyTorch leaves anything in it.
        let axes: Vec<Axis> = axes.filter(|axis| axis.len != 1).collect();
        let is_contiguous = (axes.iter().rev())
            .try_fold(1usize, |inner_len, axis| inner_len.checked_mul(axis.len).filter(|_| axis.stride == inner_len))
            .is_some();
        if is_contiguous || shape.contains(&0) { Self::contiguous(dtype) } else { Self { dtype, axes } }
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    /// The bytes from the first of `len` values to the end of the last, unless it cannot hold that many.
    pub(super) fn span(&self, len: usize) -> Option<usize> {
        if self.is_contiguous() {
            return len.is_multiple_of(self.dtype.block_len()).then(|| self.dtype.byte_len(len));
        }
        let mut visited: usize = 1;
        let mut spanned: usize = 1;
        for axis in &self.axes {
            visited = visited.checked_mul(axis.len)?;
            spanned = spanned.checked_add(axis.len.checked_sub(1)?.checked_mul(axis.stride)?)?;
        }
        if visited != len || len > spanned.max(MOST_REPEATED) || self.dtype.block_len() != 1 {
            return None;
        }
        spanned.checked_mul(self.dtype.byte_len(1))
    }

    /// Appends the bytes of a strided view's values to `gathered`, for `count` of them from the one at `first`.
    pub(super) fn gather(&self, stored: &[u8], first: usize, count: usize, gathered: &mut Vec<u8>) {
        let size = self.dtype.byte_len(1);
        for index in first..first + count {
            let mut remaining = index;
            let mut position = 0;
            for axis in self.axes.iter().rev() {
                position += remaining % axis.len * axis.stride;
                remaining /= axis.len;
            }
            gathered.extend_from_slice(&stored[position * size..][..size]);
        }
    }
}
