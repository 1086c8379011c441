//! One block of memory for all feature maps, planned once.

use std::ops::Range;

use super::program::{MapId, Op, Program};
use crate::kernels::{Engine, measured_len};

/// Where a map's values lie, and right after them its statistics, if a norm reads them.
#[derive(Clone, Default)]
pub struct Place {
    pub values: Range<usize>,
    pub moments: Range<usize>,
}

/// Gives each map the lowest place that is free for as long as it lives.
pub fn plan(program: &Program, engine: Engine) -> Vec<Place> {
    let mut last_read = vec![0; program.maps.len()];
    let mut is_normed = vec![false; program.maps.len()];
    for (index, step) in program.steps.iter().enumerate() {
        step.op.inputs().into_iter().for_each(|map| last_read[map] = index);
        let normed = step.op.reading().filter(|reading| reading.norm.is_some());
        normed.into_iter().flat_map(|reading| &reading.sources).for_each(|&map| is_normed[map] = true);
    }
    for segment in &program.segments {
        segment.exports.iter().for_each(|&(map, _)| last_read[map] = last_read[map].max(segment.steps.end - 1));
    }

    let mut places = vec![Place::default(); program.maps.len()];
    let mut live: Vec<MapId> = Vec::new();
    // Maps that are kept from image to image come first, and are never freed.
    let (kept, varying): (Vec<_>, Vec<_>) = program.steps.iter().enumerate().partition(|(_, step)| !step.varies);
    kept.iter().for_each(|(_, step)| last_read[step.output] = usize::MAX);
    for (index, step) in kept.into_iter().chain(varying) {
        let map = &program.maps[step.output];
        let moments_len = match &step.op {
            _ if !is_normed[step.output] => 0,
            Op::Conv(op) => op.conv.moments_len(engine),
            _ => measured_len(map.order.pixels(), map.order.channels()),
        };
        live.retain(|&other| last_read[other] >= index);
        let (mut start, mut position) = (0, 0);
        while position < live.len() && places[live[position]].values.start < start + map.stored_len() + moments_len {
            start = places[live[position]].moments.end;
            position += 1;
        }
        let middle = start + map.stored_len();
        places[step.output] = Place { values: start..middle, moments: middle..middle + moments_len };
        live.insert(position, step.output);
    }
    places
}

/// The arena without the place that is being written.
#[derive(Clone, Copy)]
pub struct Others<'a> {
    below: &'a [f32],
    above: &'a [f32],
    above_start: usize,
}

impl<'a> Others<'a> {
    pub fn get(self, range: &Range<usize>) -> &'a [f32] {
        match range.start.checked_sub(self.above_start) {
            Some(start) => &self.above[start..][..range.len()],
            None => &self.below[range.clone()],
        }
    }
}

/// The values and statistics at `place`, and everything else.
pub fn split<'a>(arena: &'a mut [f32], place: &Place) -> (&'a mut [f32], &'a mut [f32], Others<'a>) {
    let (below, rest) = arena.split_at_mut(place.values.start);
    let (values, rest) = rest.split_at_mut(place.values.len());
    let (moments, above) = rest.split_at_mut(place.moments.len());
    (values, moments, Others { below, above, above_start: place.moments.end })
}
