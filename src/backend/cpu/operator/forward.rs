//! What an operator's forward pass reads and writes.

use anyhow::Result;

use crate::backend::cpu::arena::{self, Place, Readable};
use crate::backend::cpu::operand::{MapId, Operand, Order};
use crate::backend::cpu::overlay::Overlay;
use crate::backend::cpu::weight::ByChannel;
use crate::bundle::Values;
use crate::kernels::{AlignedBuffer, Engine, InputMap, Pool};

/// One step, for one image.
pub struct Forward<'a> {
    pub engine: Engine,
    pub pool: &'a mut Pool,
    pub scratch: &'a mut [f32],
    pub vectors: &'a mut ChannelVectors,
    pub memory: Memory<'a>,
    /// The operator's packed filters or table.
    pub bulk_weight: &'a [f32],
    /// The row-major values that tract has passed to the segment.
    pub imports: &'a [Values<'a>],
    /// The output's order.
    pub order: &'a Order,
    /// The output.
    pub values: &'a mut [f32],
    /// Room for the output's statistics if a norm reads them, and otherwise empty. They are computed after the step,
    /// unless the operator takes this slice away to write them itself.
    pub moments: &'a mut [f32],
}

/// The parts of a [`Forward`] that are only read.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub memory: Memory<'a>,
    pub bulk_weight: &'a [f32],
    pub imports: &'a [Values<'a>],
}

/// The memory that steps use in turn.
pub struct Workspace {
    pub engine: Engine,
    pub scratch: AlignedBuffer,
    pub vectors: ChannelVectors,
}

/// Each has room for a value for every padded channel of a step's inputs, or of its output.
pub struct ChannelVectors {
    pub scale: AlignedBuffer,
    pub shift: AlignedBuffer,
    pub bias: AlignedBuffer,
}

impl Workspace {
    pub fn new(engine: Engine, scratch_len: usize, channels: usize) -> Result<Self> {
        let vector = || arena::allocate(channels);
        let vectors = ChannelVectors { scale: vector()?, shift: vector()?, bias: vector()? };
        Ok(Self { engine, scratch: arena::allocate(scratch_len)?, vectors })
    }
}

/// One image's feature maps, and the weights that have a value for each channel.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub maps: &'a [Operand],
    pub places: &'a [Place],
    pub arena: Readable<'a>,
    pub image: usize,
    /// What the weights' `words` index.
    pub weights: &'a [f32],
    pub overlay: &'a Overlay,
}

impl<'a> Memory<'a> {
    pub fn input_map(self, map: MapId) -> InputMap<'a> {
        let place = self.places[map];
        let (values, moments) = self.arena.get(place.image(self.image)).split_at(place.values_len);
        InputMap { values, channels: place.channels, moments }
    }

    pub fn values(self, map: MapId) -> &'a [f32] {
        self.input_map(map).values
    }

    pub fn by_channel(self, values: &ByChannel) -> &'a [f32] {
        match values {
            ByChannel::Weight(weight) => self.overlay.words(weight, self.weights),
            ByChannel::Map(map) => self.values(*map),
        }
    }
}

pub fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

pub fn multiply_by(products: &mut [f32], factors: &[f32]) {
    products.iter_mut().zip(factors).for_each(|(product, factor)| *product *= factor);
}
