//! What an operator's backward pass works with.

use super::filter_packer::FilterPacker;
use super::parameters::Parameters;
use super::tape_memory::{Image, TapeMemory};
use super::workers::{Worker, Workers};
use crate::backend::cpu::operand::{MapId, Operand};
use crate::kernels::Engine;

/// One step, for all the images of a pass.
pub struct Backward<'a> {
    /// The map that the step's forward pass wrote, whose gradient is now complete.
    pub output: MapId,
    pub memory: &'a mut TapeMemory,
    pub workers: &'a mut Workers,
    pub packer: &'a mut FilterPacker,
    pub parameters: &'a mut dyn Parameters,
}

impl Backward<'_> {
    /// The whole backward pass of an operator without weights: `work` writes one image's gradients of `inputs`.
    pub fn for_each_image(&mut self, inputs: &[MapId], work: impl Fn(&mut Worker, &mut Image) + Sync) {
        self.memory.with_images(self.output, inputs, None, |mut images, _| self.workers.for_each(&mut images, work));
    }
}

/// What the scratch of a backward pass depends on.
pub struct BackwardSizing<'a> {
    pub engine: Engine,
    pub threads: usize,
    /// The most images in a pass.
    pub images: usize,
    pub maps: &'a [Operand],
}
