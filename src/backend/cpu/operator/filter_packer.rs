//! Packs each layer's weights as a differentiated pass reaches it, once for all the images of the pass. So the weights
//! may change between passes, and no packed copy of the network is held.

use std::collections::HashMap;

use anyhow::Result;

use super::parameters::{self, Parameters};
use super::workers::Worker;
use crate::backend::cpu::arena;
use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::weight::Weight;
use crate::kernels::{AlignedBuffer, Filters, Layout, UnpackedWeights};

/// A layer in one direction, known by the map that its forward pass writes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layer {
    Forward(MapId),
    Adjoint(MapId),
}

/// The balancing factors of each layer that can keep those of its first weights. The other layers get theirs anew each
/// time. Either way a resumed run has the same ones.
#[derive(Default)]
pub struct KeptFactors(HashMap<Layer, Vec<f32>>);

impl KeptFactors {
    /// Training can bring a channel's tiny weights up to the others' size within a few steps. Factors that were kept
    /// would then make the layer as uneven as they are themselves, so a trained layer keeps only mild ones.
    pub fn offer(&mut self, layer: Layer, factors: Vec<f32>, is_trained: bool) {
        const LARGEST_RATIO: f32 = 16.0;
        let largest = factors.iter().copied().fold(0.0, f32::max);
        if !is_trained || factors.iter().all(|factor| factor * LARGEST_RATIO >= largest) {
            self.0.insert(layer, factors);
        }
    }
}

pub struct FilterPacker {
    layout: Layout,
    factors: KeptFactors,
    packed: AlignedBuffer,
    /// Room for a tensor that must be converted, or merged with an adapter.
    converted: Vec<f32>,
}

impl FilterPacker {
    /// For layers that pack to at most `packed_len` words.
    pub fn new(layout: Layout, factors: KeptFactors, packed_len: usize) -> Result<Self> {
        Ok(Self { layout, factors, packed: arena::allocate(packed_len)?, converted: Vec::new() })
    }

    /// The current values of `weight`, packed as `filters`.
    pub fn pack(
        &mut self,
        worker: &mut Worker,
        layer: Layer,
        filters: &Filters,
        weight: &Weight,
        parameters: &dyn Parameters,
    ) -> &[f32] {
        let values = parameters::current_values(weight, parameters, &mut self.converted);
        let factors = match self.factors.0.get(&layer) {
            Some(kept) => kept,
            None => &filters.packed_factors(self.layout, values),
        };
        let packed = &mut self.packed[..filters.packed_len(self.layout)];
        let Worker { workspace, pool, .. } = worker;
        filters.pack(workspace.engine, pool, UnpackedWeights { values, factors }, packed, &mut workspace.scratch);
        packed
    }
}
