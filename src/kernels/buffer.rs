//! Memory for feature maps.
//!
//! A feature map is stored as `[height][width][padded(channels)]`, with zeros in the padding.

use memmap2::MmapMut;

/// Floats in a cache line, and in the widest vector.
pub const LINE: usize = 16;

/// `count` rounded up to whole cache lines of floats.
pub const fn padded(count: usize) -> usize {
    count.next_multiple_of(LINE)
}

/// Zeroed floats that start on a page, and take no memory until they are touched.
pub struct AlignedBuffer(MmapMut);

impl AlignedBuffer {
    /// `None` if there is not enough memory.
    pub fn new(len: usize) -> Option<Self> {
        let pages = MmapMut::map_anon(padded(len.max(1)).checked_mul(4)?).ok()?;
        // Feature maps are read in strides that would miss the TLB on small pages. It is only advice.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Some(Self(pages))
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
