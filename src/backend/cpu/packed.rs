//! The file that holds packed weights: a header, the weights, and a checksum for each block of those two.

use std::io::Write;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SendError, SyncSender};

use memmap2::Mmap;

use crate::files::{MappedFile, checksum};
use crate::kernels::Pool;

pub const HEADER_BYTES: usize = 64;
/// Small enough that threads can share a layer's blocks.
const BLOCK_BYTES: usize = 1 << 17;
const SUM_BYTES: usize = 8;
/// Linux caches a file in pages as large as the writes that made it. Huge ones are far quicker to map.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The blocks that are checked between two releases, where weights are released.
const BLOCKS_AT_ONCE: usize = 64;

/// Where a word of the weights lies in the file.
fn byte_offset(word: usize) -> usize {
    HEADER_BYTES + size_of::<f32>() * word
}

/// The length of the file for this many words of weights.
pub fn file_len(words: usize) -> usize {
    let contents = byte_offset(words);
    contents + SUM_BYTES * contents.div_ceil(BLOCK_BYTES)
}

/// Cuts a pack's header and weights into huge pages, for [`write_pages`].
pub struct PageSender {
    to: SyncSender<Vec<u8>>,
    page: Vec<u8>,
}

impl PageSender {
    pub fn new(to: SyncSender<Vec<u8>>, header: String) -> Self {
        Self { to, page: header.into() }
    }

    pub fn put(&mut self, words: &[f32]) -> Result<(), SendError<Vec<u8>>> {
        let mut bytes: &[u8] = bytemuck::cast_slice(words);
        while let Some((first, rest)) = bytes.split_at_checked(HUGE_PAGE_BYTES - self.page.len()) {
            self.page.extend(first);
            self.to.send(std::mem::replace(&mut self.page, Vec::with_capacity(HUGE_PAGE_BYTES)))?;
            bytes = rest;
        }
        self.page.extend(bytes);
        Ok(())
    }

    pub fn finish(self) -> Result<(), SendError<Vec<u8>>> {
        self.to.send(self.page)
    }
}

/// Writes the pages as they come, and then their blocks' checksums.
pub fn write_pages(pages: Receiver<Vec<u8>>, to: &mut dyn Write) -> std::io::Result<()> {
    let mut sums = Vec::new();
    for page in pages {
        sums.extend(page.chunks(BLOCK_BYTES).flat_map(checksum::fast));
        to.write_all(&page)?;
    }
    to.write_all(&sums)
}

/// The contents of a pack.
pub enum PackBytes {
    File {
        file: MappedFile,
        /// Whether pages are released behind the running layer. They come back from the file when they are next read.
        releases: bool,
    },
    /// For a machine with no cache to write to. These pages could not come back, so they are never released.
    Memory(Mmap),
}

impl Deref for PackBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::File { file, .. } => file,
            Self::Memory(memory) => memory,
        }
    }
}

/// The first evaluation checks each layer's weights as it reads them. They then come from the memory, or on a small
/// board from the disk, once and not twice.
#[derive(Clone)]
pub struct PackedWeights {
    bytes: Arc<PackBytes>,
    words: usize,
    /// The blocks from the start that are known to be intact.
    checked_blocks: usize,
}

impl PackedWeights {
    /// `bytes` has the [`file_len`] of `words`.
    pub fn new(bytes: PackBytes, words: usize) -> Self {
        assert_eq!(bytes.len(), file_len(words));
        match &bytes {
            PackBytes::File { file, .. } => file.prefer_huge_pages(),
            // It is only advice.
            #[cfg(target_os = "linux")]
            PackBytes::Memory(memory) => _ = memory.advise(memmap2::Advice::HugePage),
            #[cfg(not(target_os = "linux"))]
            PackBytes::Memory(_) => {}
        }
        Self { bytes: bytes.into(), words, checked_blocks: 0 }
    }

    pub fn words(&self) -> &[f32] {
        bytemuck::cast_slice(&self.bytes[HEADER_BYTES..byte_offset(self.words)])
    }

    pub fn is_checked(&self) -> bool {
        self.checked_blocks * BLOCK_BYTES >= byte_offset(self.words)
    }

    /// Whether all the words before `end` are intact.
    pub fn check(&mut self, end: usize, pool: &mut Pool) -> bool {
        let blocks = byte_offset(end).div_ceil(BLOCK_BYTES);
        while self.checked_blocks < blocks {
            let batch = self.checked_blocks..blocks.min(self.checked_blocks + BLOCKS_AT_ONCE);
            if !self.are_intact(batch.clone(), pool) {
                return false;
            }
            self.checked_blocks = batch.end;
            if self.checked_blocks < blocks {
                self.release_and_prefetch(0..0);
            }
        }
        true
    }

    /// Runs `work` while another thread checks blocks from the front, for as long as that takes. Damage is left for
    /// [`Self::check`] to find. Starting a network keeps only one core busy, so this is time that a first evaluation saves.
    pub fn check_during<T>(&mut self, work: impl FnOnce() -> T) -> T {
        if matches!(*self.bytes, PackBytes::File { releases: true, .. }) {
            return work();
        }
        let is_done = AtomicBool::new(false);
        let mut checked_blocks = self.checked_blocks;
        let blocks = byte_offset(self.words).div_ceil(BLOCK_BYTES);
        let result = std::thread::scope(|scope| {
            // Without the thread, the first evaluation checks all.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || {
                while checked_blocks < blocks && !is_done.load(Ordering::Relaxed) && self.is_intact(checked_blocks) {
                    checked_blocks += 1;
                }
            });
            let result = work();
            is_done.store(true, Ordering::Relaxed);
            result
        });
        self.checked_blocks = checked_blocks;
        result
    }

    fn is_intact(&self, block: usize) -> bool {
        let (contents, sums) = self.bytes.split_at(byte_offset(self.words));
        let bytes = &contents[block * BLOCK_BYTES..contents.len().min((block + 1) * BLOCK_BYTES)];
        checksum::fast(bytes) == sums[block * SUM_BYTES..][..SUM_BYTES]
    }

    fn are_intact(&self, blocks: Range<usize>, pool: &mut Pool) -> bool {
        let mut blocks: Vec<usize> = blocks.collect();
        let mut thread_saw_damage = vec![false; pool.threads()];
        pool.for_each(&mut thread_saw_damage, &mut blocks, |saw_damage, &mut block| {
            *saw_damage |= !self.is_intact(block);
        });
        !thread_saw_damage.contains(&true)
    }

    /// Where weights are released, takes all that has been read out of this process's memory, and has the system fetch
    /// the words `ahead` meanwhile. They may run past the end.
    pub fn release_and_prefetch(&self, ahead: Range<usize>) {
        if let PackBytes::File { file, releases: true } = &*self.bytes {
            file.release();
            file.prefetch(byte_offset(ahead.start)..byte_offset(ahead.end.min(self.words)));
        }
    }
}
