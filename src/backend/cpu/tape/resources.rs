//! Sizes and makes a tape's workers and its packer.

use anyhow::Result;

use super::trained::{self, Trained};
use crate::backend::cpu::operator::backward::BackwardSizing;
use crate::backend::cpu::operator::filter_packer::{FilterPacker, KeptFactors, Layer};
use crate::backend::cpu::operator::parameters::current_values;
use crate::backend::cpu::operator::workers::{BackwardScratch, Worker, Workers, divides_well};
use crate::backend::cpu::program::Program;
use crate::backend::cpu::step::Step;
use crate::backend::cpu::weight::Weight;
use crate::kernels::gradient::BLOCKS;
use crate::kernels::{Filters, Layout};
use crate::tensor::TensorMap;

/// The ways that a step's bulk weight is packed.
fn packed_layers(step: &Step) -> impl Iterator<Item = (Layer, Filters)> {
    let forward = step.op.bulk_weight().and_then(Weight::filters);
    let forward = forward.map(|filters| (Layer::Forward(step.output), filters.clone()));
    let adjoint = step.op.adjoint_filters().map(|filters| (Layer::Adjoint(step.output), filters));
    forward.into_iter().chain(adjoint)
}

pub fn filter_packer(program: &Program, stored: &TensorMap, trained: &Trained, layout: Layout) -> Result<FilterPacker> {
    let mut factors = KeptFactors::default();
    let mut packed_len = 0;
    let mut converted = Vec::new();
    for step in &program.steps {
        let Some(weight) = step.op.bulk_weight() else { continue };
        // `f32` has no balancing factors, so it need not read the weights for them.
        let values = if layout.encoding.is_scaled() { current_values(weight, stored, &mut converted) } else { &[] };
        for (layer, filters) in packed_layers(step) {
            factors.offer(layer, filters.packed_factors(layout, values), trained::is_trained(weight, trained));
            packed_len = packed_len.max(filters.packed_len(layout));
        }
        stored.release();
    }
    FilterPacker::new(layout, factors, packed_len)
}

pub fn workers(program: &Program, sizing: &BackwardSizing, trains_weights: bool) -> Result<Workers> {
    let BackwardSizing { engine, threads, images, .. } = *sizing;

    // Only the worker with all the threads packs filters and sums their gradients.
    let lens = backward_scratch(program, sizing);
    let layers = program.steps.iter().flat_map(packed_layers);
    let packing_len = layers.map(|(_, filters)| filters.packing_scratch_len(threads)).max().unwrap_or(0);
    let weight_gradient_len = if trains_weights { lens.weight_gradient_scratch } else { 0 };
    let scratch_len = lens.scratch.max(packing_len).max(weight_gradient_len);
    let team = Worker::new(program.workspace(engine, threads, scratch_len)?, threads, lens)?;

    let mut singles = Vec::new();
    if divides_well(images, threads) {
        let lens = backward_scratch(program, &BackwardSizing { threads: 1, ..*sizing });
        for _ in 0..threads {
            singles.push(Worker::new(program.workspace(engine, 1, lens.scratch)?, 1, lens)?);
        }
    }
    Ok(Workers { team, singles })
}

/// Enough for any step.
fn backward_scratch(program: &Program, sizing: &BackwardSizing) -> BackwardScratch {
    let of_step = |step: &Step| {
        let mut lens = step.op.backward_scratch(sizing);
        // Any operator may sum its output's gradient over the pixels.
        lens.scratch = lens.scratch.max(BLOCKS * program.maps[step.output].padded_channels());
        lens
    };
    program.steps.iter().map(of_step).fold(BackwardScratch::default(), BackwardScratch::max)
}
