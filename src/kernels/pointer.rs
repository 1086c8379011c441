//! The raw pointers that tasks work through. None carries a length or a lifetime, so making one is safe and every use
//! is unsafe.

/// A pointer to a buffer that several tasks write at once, each to its own elements.
#[derive(Clone, Copy)]
pub struct SharedMut(*mut f32);

// SAFETY: sharing the address does no harm. Only unsafe code can access the elements, and it must keep tasks apart.
unsafe impl Sync for SharedMut {}

impl SharedMut {
    pub fn new(buffer: &mut [f32]) -> Self {
        Self(buffer.as_mut_ptr())
    }

    /// # Safety
    /// `offset` is at most the buffer's length. The buffer is alive, and has not been used through a reference since
    /// [`Self::new`].
    #[inline(always)]
    pub unsafe fn at(self, offset: usize) -> *mut f32 {
        self.0.add(offset)
    }

    /// The rest of the buffer from `offset` on.
    ///
    /// # Safety
    /// As for [`Self::at`].
    #[inline(always)]
    pub unsafe fn skip(self, offset: usize) -> Self {
        Self(self.at(offset))
    }
}

/// Rows that start `stride` floats apart.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *mut f32,
    pub stride: usize,
}

impl Strided {
    /// # Safety
    /// The row starts within the buffer that `start` points into.
    #[inline(always)]
    pub unsafe fn row(self, index: usize) -> *mut f32 {
        self.start.add(index * self.stride)
    }
}
