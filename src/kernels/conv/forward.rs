//! Running a convolution: checking its arguments, and sharing its blocks among threads.

use super::block::{Block, BlockKernel, BlockScratch, Blocking, ConvArgs, Purpose};
use super::branch::{Branch, PackedFilters};
use super::direct::Direct;
use super::epilogue::{Epilogue, Output};
use super::filters::Algorithm;
use super::layer::Conv;
use super::winograd::{UpsampleConv, Winograd2, Winograd4};
use crate::kernels::buffer::{CACHE_LINE, padded};
use crate::kernels::dispatch::dispatch_quantised;
use crate::kernels::engine::Engine;
use crate::kernels::layout::Word;
use crate::kernels::norm::MOMENT_ROWS;
use crate::kernels::pool::Pool;
use crate::kernels::prologue::Input;
use crate::kernels::scratch::Scratch;
use crate::kernels::simd::Arithmetic;

impl Conv {
    /// The engine with the layout that this layer's weights are stored in.
    fn engine(&self, engine: Engine) -> Engine {
        engine.with_layout(self.filters.layout(engine.layout()))
    }

    fn blocking(&self, engine: Engine) -> Blocking {
        let engine = self.engine(engine);
        match self.filters.algorithm {
            Algorithm::Direct => Direct::blocking(self, engine),
            Algorithm::UpsampleConv => UpsampleConv::blocking(self, engine),
            Algorithm::Winograd2 => Winograd2::blocking(self, engine),
            Algorithm::Winograd4 => Winograd4::blocking(self, engine),
        }
    }

    /// The share of the threads' time in which they have products to compute.
    #[cfg(test)]
    pub(in crate::kernels) fn utilisation(&self, engine: Engine, threads: usize) -> f64 {
        let blocks = self.blocking(engine).block_count(self);
        let panels = self.filters.panels(engine.layout());
        let rounds = blocks / threads * panels + (blocks % threads * panels).div_ceil(threads);
        (blocks * panels) as f64 / (rounds * threads) as f64
    }

    pub fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        self.scratch_len_with(None, engine, threads)
    }

    pub fn scratch_len_with(&self, branch: Option<&Branch>, engine: Engine, threads: usize) -> usize {
        let blocking = self.blocking(engine);
        let shared_blocks = blocking.block_count(self) % threads;
        let kept_len = blocking.kept_len(branch);
        Scratch::required_len(threads, blocking.temporary_len + kept_len, shared_blocks * kept_len)
    }

    /// The length of the statistics that this layer writes for a later norm.
    pub fn moments_len(&self, engine: Engine) -> usize {
        self.blocking(engine).block_count(self) * MOMENT_ROWS * padded(self.filters.outputs)
    }

    /// Convolves `input` with the packed `weights`.
    pub fn run(
        &self,
        engine: Engine,
        pool: &mut Pool,
        input: &Input,
        weights: PackedFilters,
        output: Output,
        scratch: &mut [f32],
    ) {
        let filters = &self.filters;
        let PackedFilters { words: weights, branch } = weights;
        input.check_channels(&filters.inputs);
        assert!(filters.algorithm == Algorithm::Direct || self.is_3x3_stride_1());
        assert!(filters.algorithm != Algorithm::UpsampleConv || input.upsample && self.keeps_size(input.size));
        if filters.gated {
            assert!(filters.algorithm == Algorithm::Direct && filters.outputs.is_multiple_of(2 * CACHE_LINE));
        }
        assert_eq!(weights.len(), filters.packed_len(engine.layout()));
        assert_eq!(output.bias.len(), padded(filters.outputs));
        assert!(
            branch.is_none_or(|branch| branch.filters == *filters && branch.layout == filters.layout(engine.layout()))
        );
        assert!(scratch.len() >= self.scratch_len_with(branch, engine, pool.threads()));

        let blocking = self.blocking(engine);
        let written_channels = if filters.gated { filters.outputs / 2 } else { filters.outputs };
        let epilogue = Epilogue::new(output, self.size, written_channels, blocking.block_count(self));
        let (factors, panels) = weights.split_at(filters.factors_len(engine.layout()));
        // Most layers have even channels, and skipping a multiplication by 1 changes no result.
        let factors = factors.iter().any(|&factor| factor != 1.0).then_some(factors);
        let args = ConvArgs { conv: self, input, factors, epilogue, depth: filters.depth() };
        let scratch = Scratch::new(scratch, pool.threads());
        dispatch_quantised!(self.engine(engine), A => {
            let run = match filters.algorithm {
                Algorithm::Direct => run_blocks::<A, Direct>,
                Algorithm::UpsampleConv => run_blocks::<A, UpsampleConv>,
                Algorithm::Winograd2 => run_blocks::<A, Winograd2>,
                Algorithm::Winograd4 => run_blocks::<A, Winograd4>,
            };
            // SAFETY: the CPU supports `A`, whose layout is the one that `blocking` was made for, and the kernel is
            // the layer's algorithm. The branch and the lengths of the weights and the scratch are asserted above.
            unsafe { run(&args, pool, blocking, panels, branch, scratch) }
        });
    }
}

/// Prepares and multiplies every block.
///
/// # Safety
/// The CPU supports `A`, `K` is the layer's algorithm, and `blocking` is `K`'s in `A::LAYOUT`. `weights` holds all the
/// layer's panels in that layout, and any `branch` was packed for the layer in it. `scratch` was made for the pool from at
/// least [`Conv::scratch_len_with`] floats.
unsafe fn run_blocks<A: Arithmetic, K: BlockKernel>(
    args: &ConvArgs,
    pool: &mut Pool,
    blocking: Blocking,
    weights: &[Word],
    branch: Option<&Branch>,
    scratch: Scratch,
) {
    let conv = args.conv;
    let threads = pool.threads();
    let panels = conv.filters.panels(A::LAYOUT);
    let panel_len = conv.filters.panel_len(A::LAYOUT);
    let prepare = |block, units, block_scratch| {
        A::with_features(
            #[inline(always)]
            || K::prepare::<A>(args, block, units, block_scratch),
        );
    };
    let multiply = |block, purpose, weights, block_scratch| {
        A::with_features(
            #[inline(always)]
            || K::multiply::<A>(args, block, purpose, weights, block_scratch),
        );
    };
    let hidden = |branch: &Branch, block, block_scratch: BlockScratch| {
        branch.hidden(block_scratch.rows.add(padded(blocking.rows_len)), K::sum_rows(block))
    };
    let multiply_down = |branch: &Branch, block, panel: usize, block_scratch: BlockScratch| {
        multiply(block, Purpose::Sums, branch.words.as_ptr().add(panel * panel_len), block_scratch);
        branch.keep_down::<A>(hidden(branch, block, block_scratch), panel, block_scratch.temporary);
    };
    let multiply_output = |block, panel: usize, block_scratch| {
        let branch = branch.map(|branch| (branch, hidden(branch, block, block_scratch)));
        multiply(block, Purpose::Output { panel, branch }, weights.as_ptr().add(panel * panel_len), block_scratch);
    };

    // While there is a block for every thread, each works alone and keeps its rows in its own cache.
    let shared_blocks = blocking.block_count(conv) % threads;
    let private_blocks = blocking.block_count(conv) - shared_blocks;
    pool.run(private_blocks, &|index, thread| {
        let block = blocking.block(conv, index);
        let temporary = scratch.private(thread);
        let block_scratch = BlockScratch { rows: temporary.add(blocking.temporary_len), temporary };
        prepare(block, 0..K::unit_count(conv, block), block_scratch);
        if let Some(branch) = branch {
            (0..branch.down_panels()).for_each(|panel| multiply_down(branch, block, panel, block_scratch));
            branch.encode::<A>(hidden(branch, block, block_scratch), 0..K::sum_rows(block));
        }
        (0..panels).for_each(|panel| multiply_output(block, panel, block_scratch));
    });

    // The threads share the remaining blocks. They prepare them by input pixel, and multiply them by output channel.
    let parts = threads.min(K::unit_count(conv, blocking.block(conv, 0)));
    let part_of = |count: usize, part: usize| count * part / parts..count * (part + 1) / parts;
    let mut share = |tasks: usize, work: &(dyn Fn(Block, usize, BlockScratch) + Sync)| {
        pool.run(shared_blocks * tasks, &|task, thread| {
            let index = task / tasks;
            let rows = scratch.shared(index * blocking.kept_len(branch)).at(0);
            let block = blocking.block(conv, private_blocks + index);
            work(block, task % tasks, BlockScratch { rows, temporary: scratch.private(thread) });
        });
    };
    share(parts, &|block, part, block_scratch| {
        prepare(block, part_of(K::unit_count(conv, block), part), block_scratch)
    });
    if let Some(branch) = branch {
        share(branch.down_panels(), &|block, panel, block_scratch| multiply_down(branch, block, panel, block_scratch));
        share(parts, &|block, part, block_scratch| {
            branch.encode::<A>(hidden(branch, block, block_scratch), part_of(K::sum_rows(block), part));
        });
    }
    share(panels, &multiply_output);
}
