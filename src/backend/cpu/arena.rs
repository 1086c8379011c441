//! One block of memory for all feature maps, planned once.

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result};
use tract_onnx::prelude::TVec;

use super::program::{Op, Program};
use crate::bundle::cache;
use crate::kernels::{AlignedBuffer, Engine, measured_len, padded};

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

/// The size of each map, not yet placed.
pub fn sizes(program: &Program, engine: Engine) -> Vec<Place> {
    let mut is_normed = vec![false; program.maps.len()];
    let normed = program.steps.iter().filter_map(|step| step.op.reading()).filter(|reading| reading.norm.is_some());
    normed.flat_map(|reading| &reading.sources).for_each(|&map| is_normed[map] = true);
    let mut places = vec![Place::default(); program.maps.len()];
    for step in &program.steps {
        let map = &program.maps[step.output];
        let moments_len = match &step.op {
            _ if !is_normed[step.output] => 0,
            Op::Conv(op) => op.conv.moments_len(engine),
            _ => measured_len(map.order.pixels(), map.order.channels()),
        };
        places[step.output] =
            Place { start: 0, values_len: map.stored_len(), moments_len, channels: map.order.channels() };
    }
    places
}

/// Floats that are needed from one moment to another.
#[derive(Clone)]
pub struct Need {
    pub len: usize,
    pub during: RangeInclusive<usize>,
}

/// Where each need starts, and the arena's length. The largest go first, each to the lowest place
/// that is free for as long as it lasts.
pub fn plan(needs: &[Need]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..needs.len()).collect();
    order.sort_by_key(|&need| std::cmp::Reverse(needs[need].len));
    let (mut starts, mut placed, mut len) = (vec![0; needs.len()], Vec::<usize>::new(), 0);
    for index in order {
        let (need, mut start) = (&needs[index], 0);
        let overlaps = |&&other: &&usize| {
            needs[other].during.start() <= need.during.end() && need.during.start() <= needs[other].during.end()
        };
        for &other in placed.iter().filter(overlaps) {
            if starts[other] >= start + need.len {
                break;
            }
            start = start.max(starts[other] + padded(needs[other].len));
        }
        starts[index] = start;
        placed.insert(placed.partition_point(|&other| starts[other] < start), index);
        len = len.max(start + need.len);
    }
    (starts, len)
}

pub fn allocate(len: usize) -> Result<AlignedBuffer> {
    AlignedBuffer::new(len).with_context(|| {
        format!("there is no room for {} MB of feature maps; lower --width and --height", len / 250_000)
    })
}

/// An arena in a nameless file in the cache. Norms read whole maps, so no tiling would give the same
/// image; this does, and the system writes it to the disk only as memory runs short.
pub fn spill(len: usize) -> Result<AlignedBuffer> {
    let mapped = || -> Result<AlignedBuffer> {
        let folder = cache::folder()?;
        std::fs::create_dir_all(&folder)?;
        Ok(AlignedBuffer::in_file(&tempfile::tempfile_in(folder)?, len)?)
    };
    mapped().with_context(|| {
        format!(
            "there is no room for {} MB of feature maps in the cache; free some, or lower --width and --height",
            len / 250_000
        )
    })
}

/// The arena without the places that are being written.
#[derive(Clone, Copy)]
pub struct Others<'a>(pub &'a [Piece<'a>]);

/// A run of the arena, and where it starts.
type Piece<'a> = (usize, &'a [f32]);

impl<'a> Others<'a> {
    pub fn get(self, range: Range<usize>) -> &'a [f32] {
        let (start, piece) = self.0[self.0.partition_point(|(start, _)| *start <= range.start) - 1];
        &piece[range.start - start..range.end - start]
    }
}

/// The `ranges`, which do not overlap, and the pieces of [`Others`].
pub fn split<'a>(arena: &'a mut [f32], ranges: &[Range<usize>]) -> (TVec<&'a mut [f32]>, TVec<Piece<'a>>) {
    let mut order: TVec<usize> = (0..ranges.len()).collect();
    order.sort_by_key(|&index| ranges[index].start);
    let mut written: TVec<&mut [f32]> = ranges.iter().map(|_| Default::default()).collect();
    let (mut others, mut rest, mut start) = (TVec::new(), arena, 0);
    for index in order {
        let (before, from) = rest.split_at_mut(ranges[index].start - start);
        others.push((start, &*before));
        (written[index], rest) = from.split_at_mut(ranges[index].len());
        start = ranges[index].end;
    }
    others.push((start, rest));
    (written, others)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn needs_that_overlap_in_time_do_not_in_memory(drawn in prop::collection::vec((1usize..200, 0usize..20, 0usize..6), 1..40)) {
            let needs: Vec<_> = drawn.iter().map(|&(len, first, lasts)| Need { len, during: first..=first + lasts }).collect();
            let (starts, len) = plan(&needs);
            for moment in 0..26 {
                let live = needs.iter().zip(&starts).filter(|(need, _)| need.during.contains(&moment));
                let mut ranges: Vec<_> = live.map(|(need, &start)| start..start + need.len).collect();
                ranges.sort_by_key(|range| range.start);
                prop_assert!(ranges.is_sorted_by(|a, b| a.end <= b.start) && ranges.iter().all(|range| range.end <= len));
            }
        }
    }
}
