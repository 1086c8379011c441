//! Memory for feature maps.
//!
//! A feature map is stored as `[height][width][padded(channels)]`, with zeros in the padding.

use bytemuck::{Pod, Zeroable};

/// Floats in a cache line, and in the widest vector.
pub const LINE: usize = 16;

/// `count` rounded up to whole cache lines of floats.
pub const fn padded(count: usize) -> usize {
    count.next_multiple_of(LINE)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

/// Zeroed floats that start on a cache line.
pub struct AlignedBuffer(Vec<Line>);

impl AlignedBuffer {
    /// `None` if there is not enough memory.
    pub fn new(len: usize) -> Option<Self> {
        let mut lines = Vec::new();
        lines.try_reserve_exact(len.div_ceil(LINE)).ok()?;
        lines.resize(len.div_ceil(LINE), Line::zeroed());
        Some(Self(lines))
    }
}

impl std::ops::Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl std::ops::DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// A buffer that several tasks write at once, each to its own elements.
#[derive(Clone, Copy)]
pub(super) struct Disjoint(*mut f32);

// SAFETY: the pointer is only dereferenced in unsafe code, which keeps the tasks' elements apart.
unsafe impl Sync for Disjoint {}

impl Disjoint {
    pub fn new(buffer: &mut [f32]) -> Self {
        Self(buffer.as_mut_ptr())
    }

    /// # Safety
    /// `offset` lies within the buffer, which is still borrowed.
    #[inline(always)]
    pub unsafe fn at(self, offset: usize) -> *mut f32 {
        self.0.add(offset)
    }
}
