//! The threads of a pass. Where the images divide well among them, each takes whole images, so no
//! feature map moves between two cores' caches. Otherwise all share each image. No result differs.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::super::arena;
use super::super::program::{MapId, Op, Program};
use super::super::step::Workspace;
use crate::bundle::Weights;
use crate::kernels::gradient::{BLOCKS, InputGradient};
use crate::kernels::{AlignedBuffer, Engine, Filters, Unpacked, padded};

pub struct Worker {
    pub workspace: Workspace,
    /// For one image: a step's input gradients, and its output's gradient spread by a stride.
    pub buffers: [AlignedBuffer; 2],
}

/// A convolution, by the map that it writes, or the one that takes its gradient back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layer {
    Forward(MapId),
    Adjoint(MapId),
}

pub struct Crew {
    pub all: Worker,
    each: Vec<Worker>,
    /// One layer's filters.
    pub packed: AlignedBuffer,
    /// The factors for the input channels of each layer that can keep those of its first weights. The others get
    /// theirs anew each time. Either way a resumed run has the same ones.
    factors: HashMap<Layer, Vec<f32>>,
    /// Ones and zeros, for the most channels.
    pub neutral: [Vec<f32>; 2],
}

fn divides_well(images: usize, threads: usize) -> bool {
    threads > 1 && 5 * images >= 4 * images.next_multiple_of(threads)
}

/// Training can bring a channel's tiny weights up to the others' size within a few steps. Factors that were kept would
/// then make the layer as uneven as they are themselves.
fn are_safe_to_keep(factors: &[f32]) -> bool {
    const WIDEST_SPREAD: f32 = 16.0;
    let largest = factors.iter().copied().fold(0.0, f32::max);
    factors.iter().all(|factor| factor * WIDEST_SPREAD >= largest)
}

impl Crew {
    /// `trained` names the tensors that get gradients.
    pub fn new(
        program: &Program,
        stored: &Weights,
        engine: Engine,
        [threads, images]: [usize; 2],
        trained: &HashSet<&str>,
    ) -> Result<Self> {
        let trains = !trained.is_empty();
        let worker = |threads: usize, least_scratch: usize| -> Result<Worker> {
            let [scratch_len, input_len, spread_len] = image_room(program, engine, threads);
            let workspace = Workspace::new(program, engine, threads, scratch_len.max(least_scratch))?;
            Ok(Worker { workspace, buffers: [arena::allocate(input_len + padded(1))?, arena::allocate(spread_len)?] })
        };
        let (mut scratch_len, mut packed_len, mut depth) = (0, 0, 0);
        let mut factors = HashMap::new();
        for step in &program.steps {
            let Op::Conv(op) = &step.op else { continue };
            scratch_len =
                scratch_len.max(usize::from(trains) * op.conv.weight_gradient_scratch_len(engine, threads, images));
            let is_trained = op.weights.name().is_some_and(|name| trained.contains(name));
            let adjoint = op.conv.adjoint(op.reading.size);
            let backward = adjoint.iter().map(|adjoint| (Layer::Adjoint(step.output), adjoint));
            for (layer, conv) in backward.chain([(Layer::Forward(step.output), &op.conv)]) {
                let first = conv.filters.packed_factors(engine.layout(), op.weights.constant.values(stored));
                if !is_trained || are_safe_to_keep(&first) {
                    factors.insert(layer, first);
                }
                scratch_len = scratch_len.max(conv.filters.packing_scratch_len(threads));
                packed_len = packed_len.max(conv.filters.packed_len(engine.layout()));
                depth = depth.max(conv.filters.depth());
            }
            stored.release();
        }
        let alone = if divides_well(images, threads) { threads } else { 0 };
        Ok(Self {
            all: worker(threads, scratch_len)?,
            each: (0..alone).map(|_| worker(1, 0)).collect::<Result<_>>()?,
            packed: arena::allocate(packed_len)?,
            factors,
            neutral: [vec![1.0; depth], vec![0.0; depth]],
        })
    }

    /// Packs the filters that the next call to [`Self::each`] passes on.
    pub fn pack(&mut self, layer: Layer, filters: &Filters, values: &[f32]) {
        let Workspace { engine, pool, scratch, .. } = &mut self.all.workspace;
        let factors = match self.factors.get(&layer) {
            Some(kept) => kept,
            None => &filters.packed_factors(engine.layout(), values),
        };
        let weights = Unpacked { values, factors };
        filters.pack((*engine, pool), weights, &mut self.packed[..filters.packed_len(engine.layout())], scratch);
    }

    /// Calls `work` on each image's item, with the packed filters and the ones and zeros.
    pub fn each<T: Send>(
        &mut self,
        items: &mut [T],
        work: impl Fn(&mut Worker, &mut T, &[f32], &[Vec<f32>; 2]) + Sync,
    ) {
        let work = |worker: &mut Worker, item: &mut T| work(worker, item, &self.packed, &self.neutral);
        if !self.each.is_empty() && divides_well(items.len(), self.each.len()) {
            self.all.workspace.pool.for_each(&mut self.each, items, work);
        } else {
            items.iter_mut().for_each(|item| work(&mut self.all, item));
        }
    }
}

/// The lengths of the scratch and of the two buffers that the backward pass of one image needs.
fn image_room(program: &Program, engine: Engine, threads: usize) -> [usize; 3] {
    let mut most = [0; 3];
    let mut fit = |lens: [usize; 3]| most = std::array::from_fn(|index| most[index].max(lens[index]));
    let channels = |map: &MapId| padded(program.maps[*map].order.channels());
    for step in &program.steps {
        fit([BLOCKS * channels(&step.output), 0, 0]);
        if let Some(reading) = step.op.reading() {
            let (depth, pixels) =
                (reading.sources.iter().map(channels).sum(), program.maps[reading.sources[0]].order.pixels());
            fit([InputGradient::scratch_len(pixels, depth), reading.size[0] * reading.size[1] * depth, 0]);
        }
        match &step.op {
            Op::Conv(op) => {
                let spread = usize::from(op.conv.stride != [1, 1]) * op.conv.spread_size().iter().product::<usize>();
                let scratch_len =
                    op.conv.adjoint(op.reading.size).map_or(0, |adjoint| adjoint.scratch_len(engine, threads));
                fit([scratch_len, 0, spread * channels(&step.output)]);
            }
            Op::Attention { attention, inputs } => {
                let len = inputs.iter().map(|&map| program.maps[map].stored_len()).sum();
                fit([attention.gradient_scratch_len(engine, threads), len, 0]);
            }
            _ => {}
        }
    }
    most
}
