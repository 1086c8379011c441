//! Running a convolution: checking its arguments, and sharing its blocks among threads.

use super::block::{BlockKernel, BlockScratch, Blocking, ConvArgs};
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
        let blocking = self.blocking(engine);
        let shared_blocks = blocking.block_count(self) % threads;
        let private_len = blocking.temporary_len + blocking.rows_len;
        Scratch::required_len(threads, private_len, shared_blocks * padded(blocking.rows_len))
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
        weights: &[Word],
        output: Output,
        scratch: &mut [f32],
    ) {
        let filters = &self.filters;
        input.check_channels(&filters.inputs);
        assert!(filters.algorithm == Algorithm::Direct || self.is_3x3_stride_1());
        assert!(filters.algorithm != Algorithm::UpsampleConv || input.upsample && self.keeps_size(input.size));
        if filters.gated {
            assert!(filters.algorithm == Algorithm::Direct && filters.outputs.is_multiple_of(2 * CACHE_LINE));
        }
        assert_eq!(weights.len(), filters.packed_len(engine.layout()));
        assert_eq!(output.bias.len(), padded(filters.outputs));
        assert!(scratch.len() >= self.scratch_len(engine, pool.threads()));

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
            // the layer's algorithm. The lengths of the weights and of the scratch are asserted above.
            unsafe { run(&args, pool, blocking, panels, scratch) }
        });
    }
}

/// Prepares and multiplies every block.
///
/// # Safety
/// The CPU supports `A`, `K` is the layer's algorithm, and `blocking` is `K`'s in `A::LAYOUT`. `weights` holds all the
/// layer's panels in that layout, and `scratch` was made for the pool from at least [`Conv::scratch_len`] floats.
unsafe fn run_blocks<A: Arithmetic, K: BlockKernel>(
    args: &ConvArgs,
    pool: &mut Pool,
    blocking: Blocking,
    weights: &[Word],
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
    let multiply = |block, panel: usize, block_scratch| {
        let weights = weights.as_ptr().add(panel * panel_len);
        A::with_features(
            #[inline(always)]
            || K::multiply::<A>(args, block, panel, weights, block_scratch),
        );
    };

    // While there is a block for every thread, each works alone and keeps its rows in its own cache.
    let shared_blocks = blocking.block_count(conv) % threads;
    let private_blocks = blocking.block_count(conv) - shared_blocks;
    pool.run(private_blocks, &|index, thread| {
        let block = blocking.block(conv, index);
        let temporary = scratch.private(thread);
        let block_scratch = BlockScratch { rows: temporary.add(blocking.temporary_len), temporary };
        prepare(block, 0..K::unit_count(conv, block), block_scratch);
        (0..panels).for_each(|panel| multiply(block, panel, block_scratch));
    });

    // The threads share the remaining blocks. They prepare them by input pixel, and multiply them by output channel.
    let shared_block = |index: usize| blocking.block(conv, private_blocks + index);
    let shared_scratch = |index: usize, thread: usize| BlockScratch {
        rows: scratch.shared(index * padded(blocking.rows_len)).at(0),
        temporary: scratch.private(thread),
    };
    let parts = threads.min(K::unit_count(conv, blocking.block(conv, 0)));
    pool.run(shared_blocks * parts, &|task, thread| {
        let index = task / parts;
        let part = task % parts;
        let block = shared_block(index);
        let units = K::unit_count(conv, block);
        prepare(block, units * part / parts..units * (part + 1) / parts, shared_scratch(index, thread));
    });
    pool.run(shared_blocks * panels, &|task, thread| {
        let index = task / panels;
        multiply(shared_block(index), task % panels, shared_scratch(index, thread));
    });
}
