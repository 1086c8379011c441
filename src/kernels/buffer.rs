//! Memory for feature maps.
//!
//! A feature map is stored as `[height][width][padded(channels)]`, with zeros in the padding.

use std::fs::File;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

/// The floats in a cache line, which is also the widest vector.
pub const CACHE_LINE: usize = 16;

/// `count` rounded up to whole cache lines of floats.
pub const fn padded(count: usize) -> usize {
    count.next_multiple_of(CACHE_LINE)
}

/// The length of a feature map of this height and width.
///
/// # Panics
/// If it overflows. A product that wrapped around could pass a length check that unsafe code relies on.
pub fn map_len([height, width]: [usize; 2], channels: usize) -> usize {
    let len = || height.checked_mul(width)?.checked_mul(channels.checked_next_multiple_of(CACHE_LINE)?);
    len().expect("a feature map's length overflows")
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

    /// A buffer backed by `file`, which must be empty and have no name, so that nothing else maps or resizes it.
    pub fn in_file(file: File, len: usize) -> std::io::Result<Self> {
        // A handle can be cloned. But a file that already backs a buffer is not empty, so it cannot be aliased.
        if file.metadata()?.len() > 0 {
            return Err(std::io::Error::new(std::io::ErrorKind::InvalidInput, "a buffer's file must be empty"));
        }
        // The blocks are reserved now, because a write to a mapping on a full disk would kill the process.
        #[cfg(target_os = "linux")]
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, 4 * padded(len) as u64)?;
        file.set_len(4 * padded(len) as u64)?;
        Ok(Self { pages: Arc::new(MmapRaw::map_raw(&file)?), is_in_file: true })
    }

    /// For a buffer in a file, a function that drops its pages from this process's memory. It may run at any time.
    pub fn releaser(&self) -> Option<impl Fn() + Send + use<>> {
        let pages = self.is_in_file.then(|| Arc::clone(&self.pages))?;
        Some(move || {
            #[cfg(unix)]
            // SAFETY: this is a shared mapping of a file, so a dropped page comes back with the same contents, and no
            // reference to the buffer sees a change. The `Arc` keeps the mapping alive.
            let _ = unsafe { pages.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        })
    }
}

impl std::ops::Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and any bits are a valid `f32`. It is
        // written only through `deref_mut`, which the borrow of `self` excludes.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr().cast(), self.pages.len() / 4) }
    }
}

impl std::ops::DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: the mapping is page-aligned and writable, and lives as long as `self`. Its contents are reached only
        // through `self`, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.pages.as_mut_ptr().cast(), self.pages.len() / 4) }
    }
}
