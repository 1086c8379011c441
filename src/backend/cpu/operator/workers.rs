//! The threads of a differentiated pass. Where the images divide well among them, each takes whole images, so no
//! feature map moves between two cores' caches. Otherwise all share each image. The results are the same.

use anyhow::Result;

use super::forward::Workspace;
use crate::backend::cpu::arena;
use crate::backend::threads::start_pool;
use crate::kernels::{AlignedBuffer, Pool, padded};

/// The floats that a backward pass needs in each of a [`Worker`]'s buffers.
#[derive(Clone, Copy, Default)]
pub struct BackwardScratch {
    /// In the workspace's scratch, for one image.
    pub scratch: usize,
    /// In the same scratch, for a weight's gradient over all the images.
    pub weight_gradient_scratch: usize,
    pub input_gradient: usize,
    pub output_gradient: usize,
}

impl BackwardScratch {
    /// Enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            scratch: self.scratch.max(other.scratch),
            weight_gradient_scratch: self.weight_gradient_scratch.max(other.weight_gradient_scratch),
            input_gradient: self.input_gradient.max(other.input_gradient),
            output_gradient: self.output_gradient.max(other.output_gradient),
        }
    }
}

/// The threads and the memory for one image at a time.
pub struct Worker {
    pub workspace: Workspace,
    pub pool: Pool,
    /// Room for the gradients of a step's inputs, before they go to their maps.
    pub input_gradient: AlignedBuffer,
    /// Room for a rearranged copy of the gradient of a step's output.
    pub output_gradient: AlignedBuffer,
}

impl Worker {
    pub fn new(workspace: Workspace, threads: usize, lens: BackwardScratch) -> Result<Self> {
        Ok(Self {
            workspace,
            pool: start_pool(threads)?,
            // A prologue's backward pass reads up to a cache line past the end.
            input_gradient: arena::allocate(lens.input_gradient + padded(1))?,
            output_gradient: arena::allocate(lens.output_gradient)?,
        })
    }
}

pub struct Workers {
    /// The one with all the threads.
    pub team: Worker,
    /// One for each thread, or none if a full pass does not divide well among them.
    pub singles: Vec<Worker>,
}

/// Whether the threads are busy for at least four fifths of the time if each takes whole images.
pub fn divides_well(images: usize, threads: usize) -> bool {
    threads > 1 && 5 * images >= 4 * images.next_multiple_of(threads)
}

impl Workers {
    /// Calls `work` on each of `images`.
    pub fn for_each<T: Send>(&mut self, images: &mut [T], work: impl Fn(&mut Worker, &mut T) + Sync) {
        if divides_well(images.len(), self.singles.len()) {
            self.team.pool.for_each(&mut self.singles, images, work);
        } else {
            images.iter_mut().for_each(|image| work(&mut self.team, image));
        }
    }
}
