//! The fused part of a graph at one image size, in a form that is the same for every CPU.

use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::arena::Place;
use super::operand::{MapId, Operand};
use super::operator::forward::Workspace;
use super::step::Step;
use super::weight::Weight;
use crate::kernels::Engine;

/// The operator that stands for a [`Segment`] in the graph that tract gets.
pub const SEGMENT_OPERATOR: &str = "FewstepSegment";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// The feature maps, by their [`MapId`].
    pub maps: Vec<Operand>,
    pub steps: Vec<Step>,
    pub segments: Vec<Segment>,
}

/// Steps that run with no stock operator between them, as one node of tract's graph. With a node for each step, tract
/// would allocate every feature map. Maps stay in our arena from one segment to the next, and only those that tract
/// reads or writes are copied.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    pub steps: Range<usize>,
    pub exports: Vec<Export>,
}

/// A map that tract reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    pub map: MapId,
    /// That of its value in the graph.
    pub shape: Vec<usize>,
}

impl Program {
    /// The index of the step that computes `map`.
    pub fn writer(&self, map: MapId) -> Option<usize> {
        self.steps.iter().position(|step| step.output == map)
    }

    /// Whether only one step reads `map`, and tract does not.
    pub fn is_read_once(&self, map: MapId) -> bool {
        let readers = self.steps.iter().filter(|step| step.op.inputs().contains(&map));
        let mut exports = self.segments.iter().flat_map(|segment| &segment.exports);
        readers.count() == 1 && exports.all(|export| export.map != map)
    }

    /// The maps whose statistics a group norm reads.
    pub fn normalised_maps(&self) -> impl Iterator<Item = MapId> {
        let prologues = self.steps.iter().filter_map(|step| step.op.prologue());
        prologues.filter(|prologue| prologue.norm.is_some()).flat_map(|prologue| prologue.sources.iter().copied())
    }

    pub fn remove_step(&mut self, index: usize) -> Step {
        for segment in &mut self.segments {
            for bound in [&mut segment.steps.start, &mut segment.steps.end] {
                if *bound > index {
                    *bound -= 1;
                }
            }
        }
        self.steps.remove(index)
    }

    /// Every weight, in the order that it is read.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.steps.iter().flat_map(|step| step.op.weights())
    }

    /// The size of each map, with no start in the arena yet.
    pub fn map_sizes(&self, engine: Engine) -> Vec<Place> {
        let mut is_normalised = vec![false; self.maps.len()];
        self.normalised_maps().for_each(|map| is_normalised[map] = true);
        let mut places = vec![Place::default(); self.maps.len()];
        for step in &self.steps {
            let map = &self.maps[step.output];
            places[step.output] = Place {
                start: 0,
                values_len: map.stored_len(),
                moments_len: if is_normalised[step.output] { step.op.moments_len(engine, &map.order) } else { 0 },
                channels: map.order.channels(),
            };
        }
        places
    }

    /// Room for any step's forward pass on this many threads, with at least `least_scratch` floats of scratch.
    pub fn workspace(&self, engine: Engine, threads: usize, least_scratch: usize) -> Result<Workspace> {
        let mut scratch_len = least_scratch;
        let mut most_channels = 0;
        for step in &self.steps {
            scratch_len = scratch_len.max(step.op.scratch_len(engine, threads));
            let input_channels = step.op.inputs().iter().map(|&map| self.maps[map].padded_channels()).sum();
            // A gated layer has a bias for twice the channels that it writes.
            let bias_channels = 2 * self.maps[step.output].padded_channels();
            most_channels = most_channels.max(input_channels).max(bias_channels);
        }
        Workspace::new(engine, scratch_len, most_channels)
    }
}
