//! One block of memory for all feature maps, planned once.

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result};
use tract_onnx::prelude::TVec;

use crate::bundle::cache;
use crate::error::{Field, Message, message};
use crate::kernels::{AlignedBuffer, padded};

/// Where a map lies: for each image its values, and then its statistics if a norm reads them.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub start: usize,
    pub values_len: usize,
    pub moments_len: usize,
    /// Kept here because the weights push the map's own description out of the cache.
    pub channels: usize,
}

impl Place {
    /// Floats for one image.
    pub fn len(self) -> usize {
        self.values_len + self.moments_len
    }

    pub fn image(self, image: usize) -> Range<usize> {
        self.start + image * self.len()..self.start + (image + 1) * self.len()
    }
}

/// Floats that are needed from one step to another.
pub struct LiveRange {
    pub len: usize,
    pub steps: RangeInclusive<usize>,
}

impl LiveRange {
    fn overlaps(&self, other: &Self) -> bool {
        other.steps.start() <= self.steps.end() && self.steps.start() <= other.steps.end()
    }
}

pub struct ArenaPlan {
    /// Where the floats of each live range start.
    pub starts: Vec<usize>,
    /// The arena's length.
    pub len: usize,
}

/// The largest go first, each to the lowest place that is free for as long as it lives.
pub fn plan(ranges: &[LiveRange]) -> ArenaPlan {
    let mut largest_first: Vec<usize> = (0..ranges.len()).collect();
    largest_first.sort_by_key(|&index| std::cmp::Reverse(ranges[index].len));
    let mut starts = vec![0; ranges.len()];
    let mut len = 0;
    // Those that have a start, in the order of their starts.
    let mut placed: Vec<usize> = Vec::new();
    for index in largest_first {
        let range = &ranges[index];
        let mut start = 0;
        for &other in placed.iter().filter(|&&other| range.overlaps(&ranges[other])) {
            if starts[other] >= start + range.len {
                break;
            }
            start = start.max(starts[other] + padded(ranges[other].len));
        }
        starts[index] = start;
        placed.insert(placed.partition_point(|&other| starts[other] < start), index);
        len = len.max(start + range.len);
    }
    ArenaPlan { starts, len }
}

fn no_room(len: usize) -> String {
    format!("there is no room for {} MB of feature maps", len / 250_000)
}

fn lower_the_size() -> Message {
    message!("lower ", Field::Width, " and ", Field::Height)
}

pub fn allocate(len: usize) -> Result<AlignedBuffer> {
    AlignedBuffer::new(len).with_context(|| message!(no_room(len), "; ", lower_the_size()))
}

/// An arena in a nameless file in the cache, which the system writes to the disk only as memory runs short. A decoder's
/// norms read whole maps, so tiles would give another image or seams. This gives the same bits.
pub fn allocate_in_file(len: usize) -> Result<AlignedBuffer> {
    let mapped = || -> Result<AlignedBuffer> {
        let folder = cache::folder()?;
        std::fs::create_dir_all(&folder)?;
        Ok(AlignedBuffer::in_file(tempfile::tempfile_in(folder)?, len)?)
    };
    mapped().with_context(|| message!(no_room(len), " in the cache; free some, or ", lower_the_size()))
}

/// The arena without the ranges that are being written.
#[derive(Clone, Copy)]
pub struct Readable<'a>(pub &'a [Piece<'a>]);

/// A run of the arena that may be read.
pub struct Piece<'a> {
    start: usize,
    values: &'a [f32],
}

impl<'a> Readable<'a> {
    pub fn get(self, range: Range<usize>) -> &'a [f32] {
        let piece = &self.0[self.0.partition_point(|piece| piece.start <= range.start) - 1];
        &piece.values[range.start - piece.start..range.end - piece.start]
    }
}

/// The `ranges` for writing, which must not overlap, and the rest of the arena for a [`Readable`].
pub fn split<'a>(arena: &'a mut [f32], ranges: &[Range<usize>]) -> (TVec<&'a mut [f32]>, TVec<Piece<'a>>) {
    let mut by_start: TVec<usize> = (0..ranges.len()).collect();
    by_start.sort_by_key(|&index| ranges[index].start);
    let mut writable: TVec<&mut [f32]> = ranges.iter().map(|_| Default::default()).collect();
    let mut pieces = TVec::new();
    let mut rest = arena;
    let mut start = 0;
    for index in by_start {
        let range = &ranges[index];
        let (before, from_range) = rest.split_at_mut(range.start - start);
        pieces.push(Piece { start, values: before });
        (writable[index], rest) = from_range.split_at_mut(range.len());
        start = range.end;
    }
    pieces.push(Piece { start, values: rest });
    (writable, pieces)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn live_ranges_that_overlap_in_time_do_not_in_memory(drawn in prop::collection::vec((1usize..200, 0usize..20, 0usize..6), 1..40)) {
            let lives: Vec<_> = drawn.iter().map(|&(len, first, lasts)| LiveRange { len, steps: first..=first + lasts }).collect();
            let ArenaPlan { starts, len } = plan(&lives);
            for moment in 0..26 {
                let live = lives.iter().zip(&starts).filter(|(life, _)| life.steps.contains(&moment));
                let mut ranges: Vec<_> = live.map(|(life, &start)| start..start + life.len).collect();
                ranges.sort_by_key(|range| range.start);
                prop_assert!(ranges.is_sorted_by(|a, b| a.end <= b.start) && ranges.iter().all(|range| range.end <= len));
            }
        }
    }
}
