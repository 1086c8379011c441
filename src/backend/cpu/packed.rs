//! The file that holds packed weights: a header, the weights, and a checksum for each block of those two.

use std::io::Write;
use std::ops::Range;

use memmap2::Mmap;

use crate::bundle::{checksum, files};
use crate::kernels::Pool;

pub const HEADER_BYTES: usize = 64;
/// Small enough that threads can share a layer's blocks.
const BLOCK_BYTES: usize = 1 << 17;
const SUM_BYTES: usize = 8;
/// Linux caches a file in pages as large as the writes that made it. Huge ones are far quicker to map.
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// With little memory: the blocks that are checked between two releases.
const BLOCKS_AT_ONCE: usize = 64;

/// The length of the file for this many words of weights.
pub fn file_len(words: usize) -> usize {
    let contents = HEADER_BYTES + 4 * words;
    contents + SUM_BYTES * contents.div_ceil(BLOCK_BYTES)
}

pub struct PackWriter<'a> {
    to: &'a mut dyn Write,
    pending: Vec<u8>,
    sums: Vec<u8>,
}

impl<'a> PackWriter<'a> {
    pub fn new(to: &'a mut dyn Write, header: String) -> Self {
        Self { to, pending: header.into(), sums: Vec::new() }
    }

    pub fn put(&mut self, words: &[f32]) -> std::io::Result<()> {
        let mut bytes: &[u8] = bytemuck::cast_slice(words);
        while let Some((first, rest)) = bytes.split_at_checked(HUGE_PAGE_BYTES - self.pending.len()) {
            self.pending.extend(first);
            self.write_pending()?;
            bytes = rest;
        }
        self.pending.extend(bytes);
        Ok(())
    }

    fn write_pending(&mut self) -> std::io::Result<()> {
        self.sums.extend(self.pending.chunks(BLOCK_BYTES).flat_map(checksum::fast));
        self.to.write_all(&self.pending)?;
        self.pending.clear();
        Ok(())
    }

    pub fn finish(mut self) -> std::io::Result<()> {
        self.write_pending()?;
        self.to.write_all(&self.sums)
    }
}

/// The first evaluation checks each layer's weights as it reads them. They then come from the memory, or on
/// a small board from the disk, once and not twice.
pub struct PackedWeights {
    file: Mmap,
    words: usize,
    /// The blocks from the start that are known to be intact.
    checked: usize,
    /// Whether pages are released behind the running layer. It must then map a file, from which they come back.
    pub releases: bool,
}

impl PackedWeights {
    /// `file` has the [`file_len`] of `words`.
    pub fn new(file: Mmap, words: usize, releases: bool) -> Self {
        assert_eq!(file.len(), file_len(words));
        // It is only advice.
        #[cfg(target_os = "linux")]
        let _ = file.advise(memmap2::Advice::HugePage);
        Self { file, words, checked: 0, releases }
    }

    pub fn words(&self) -> &[f32] {
        bytemuck::cast_slice(&self.file[HEADER_BYTES..][..4 * self.words])
    }

    pub fn is_checked(&self) -> bool {
        self.checked * BLOCK_BYTES >= HEADER_BYTES + 4 * self.words
    }

    /// Whether all the words before `end` are intact.
    pub fn check(&mut self, end: usize, pool: &mut Pool) -> bool {
        let (contents, sums) = self.file.split_at(HEADER_BYTES + 4 * self.words);
        let blocks = (HEADER_BYTES + 4 * end).div_ceil(BLOCK_BYTES);
        while self.checked < blocks {
            let batch = self.checked..blocks.min(self.checked + BLOCKS_AT_ONCE);
            let mut verdicts: Vec<_> = batch.clone().map(|block| (block, false)).collect();
            pool.for_each(&mut vec![(); pool.threads()], &mut verdicts, |(), (block, is_intact)| {
                let bytes = &contents[*block * BLOCK_BYTES..contents.len().min((*block + 1) * BLOCK_BYTES)];
                *is_intact = checksum::fast(bytes) == sums[*block * SUM_BYTES..][..SUM_BYTES];
            });
            if !verdicts.iter().all(|&(_, is_intact)| is_intact) {
                return false;
            }
            self.checked = batch.end;
            if self.checked < blocks {
                self.move_on(0..0);
            }
        }
        true
    }

    /// Takes all that has been read out of this process's memory, and has the system fetch these words meanwhile.
    pub fn move_on(&self, ahead: Range<usize>) {
        if self.releases {
            files::release(&self.file, 0..self.file.len());
            // It is only advice.
            #[cfg(unix)]
            let _ = self.file.advise_range(memmap2::Advice::WillNeed, HEADER_BYTES + 4 * ahead.start, 4 * ahead.len());
        }
    }
}
