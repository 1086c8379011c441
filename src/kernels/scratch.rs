//! How a kernel's scratch buffer is divided among threads.

use super::buffer::{CACHE_LINE, padded};
use super::pointer::SharedMut;

/// A scratch buffer. Its first half is a private region for each thread, and its second half is shared.
///
/// Overwriting a cache line that another core holds is slow. So the split depends only on the buffer's length and not
/// on the layer: a private region stays in place from layer to layer, and no other core ever reads its lines.
#[derive(Clone, Copy)]
pub struct Scratch {
    buffer: SharedMut,
    private_len: usize,
    threads: usize,
}

impl Scratch {
    /// The shortest buffer that gives each thread `private_len` floats, and has `shared_len` for all of them.
    pub fn required_len(threads: usize, private_len: usize, shared_len: usize) -> usize {
        2 * threads * padded(private_len.max(shared_len.div_ceil(threads)))
    }

    pub fn new(buffer: &mut [f32], threads: usize) -> Self {
        let private_len = buffer.len() / 2 / threads / CACHE_LINE * CACHE_LINE;
        Self { buffer: SharedMut::new(buffer), private_len, threads }
    }

    /// # Safety
    /// `thread` is below the thread count. The buffer is alive, and has not been used through a reference since
    /// [`Self::new`].
    #[inline(always)]
    pub unsafe fn private(self, thread: usize) -> *mut f32 {
        self.buffer.at(thread * self.private_len)
    }

    /// The shared region from `offset` on.
    ///
    /// # Safety
    /// `offset` is at most the shared length. The buffer is alive, and has not been used through a reference since
    /// [`Self::new`].
    #[inline(always)]
    pub unsafe fn shared(self, offset: usize) -> SharedMut {
        self.buffer.skip(self.threads * self.private_len + offset)
    }
}
