//! Memory for feature maps.
//!
//! A feature map is stored as `[height][width][padded(channels)]`, with zeros in the padding.

use std::fs::File;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

/// Floats in a cache line, and in the widest vector.
pub const LINE: usize = 16;

/// `count` rounded up to whole cache lines of floats.
pub const fn padded(count: usize) -> usize {
    count.next_multiple_of(LINE)
}

/// Zeroed floats that start on a page, and take no memory until they are touched.
pub struct AlignedBuffer {
    pages: Arc<MmapRaw>,
    is_in_file: bool,
}

impl AlignedBuffer {
    /// `None` if there is not enough memory.
    pub fn new(len: usize) -> Option<Self> {
        let pages = MmapMut::map_anon(padded(len.max(1)).checked_mul(4)?).ok()?;
        // Feature maps are read in strides that would miss the TLB on small pages. It is only advice.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Some(Self { pages: Arc::new(pages.into()), is_in_file: false })
    }

    /// In an empty file that nothing else can reach.
    pub fn in_file(file: &File, len: usize) -> std::io::Result<Self> {
        // Without its blocks, a write to the mapping of a full disk would end the process.
        #[cfg(target_os = "linux")]
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, 4 * padded(len) as u64)?;
        file.set_len(4 * padded(len) as u64)?;
        Ok(Self { pages: Arc::new(MmapRaw::map_raw(file)?), is_in_file: true })
    }

    /// For a buffer in a file: what takes its pages out of this process's memory, at any time.
    pub fn releaser(&self) -> Option<impl Fn() + Send + use<>> {
        let pages = self.is_in_file.then(|| Arc::clone(&self.pages))?;
        Some(move || {
            // SAFETY: the mapping is shared, so its pages come back with what was written to them.
            #[cfg(unix)]
            let _ = unsafe { pages.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        })
    }
}

impl std::ops::Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the pages are aligned, and only this buffer reads or writes them.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr().cast(), self.pages.len() / 4) }
    }
}

impl std::ops::DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.pages.as_mut_ptr().cast(), self.pages.len() / 4) }
    }
}

/// A kernel's scratch. Each thread's own part stays put from layer to layer, and apart from what the
/// threads exchange, so that no other core ever has its lines.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    words: Disjoint,
    part: usize,
    threads: usize,
}

impl Scratch {
    /// The length that gives each thread `own` floats, and `shared` to them all.
    pub fn len(threads: usize, own: usize, shared: usize) -> usize {
        2 * threads * padded(own.max(shared.div_ceil(threads)))
    }

    pub fn new(buffer: &mut [f32], threads: usize) -> Self {
        Self { part: buffer.len() / 2 / threads / LINE * LINE, words: Disjoint::new(buffer), threads }
    }

    /// # Safety
    /// `thread` is one of the threads, and the buffer is still borrowed.
    #[inline(always)]
    pub unsafe fn own(self, thread: usize) -> *mut f32 {
        self.words.at(thread * self.part)
    }

    /// # Safety
    /// `offset` lies within what is shared, and the buffer is still borrowed.
    #[inline(always)]
    pub unsafe fn shared(self, offset: usize) -> Disjoint {
        Disjoint(self.own(self.threads).add(offset))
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
