//! Running a convolution: checking its arguments, and sharing its blocks among threads.

use super::algorithm::Algorithm;
use super::block::{Block, BlockKernel, BlockScratch, Blocking, ConvArgs, Purpose};
use super::branch::{Branch, PackedFilters};
use super::direct::Direct;
use super::epilogue::{Epilogue, Output};
use super::expand::Expansion;
use super::layer::Conv;
use super::sharing::{Expanding, Sharing};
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
        Sharing::new(self, self.blocking(engine), branch, engine, threads).scratch_len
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
        let blocking = self.blocking(engine);
        let sharing = Sharing::new(self, blocking, branch, engine, pool.threads());
        assert!(scratch.len() >= sharing.scratch_len);

        let written_channels = if filters.gated { filters.outputs / 2 } else { filters.outputs };
        let epilogue = Epilogue::new(output, self.size, written_channels, blocking.block_count(self));
        let (factors, panels) = weights.split_at(filters.factors_len(engine.layout()));
        // Most layers have even channels, and skipping a multiplication by 1 changes no result.
        let factors = factors.iter().any(|&factor| factor != 1.0).then_some(factors);
        let args = ConvArgs { conv: self, input, factors, epilogue, depth: filters.depth() };
        let scratch = Scratch::new(scratch, pool.threads());
        let work = Work { args: &args, blocking, sharing, panels, branch, scratch };
        dispatch_quantised!(self.engine(engine), A => {
            let run = match filters.algorithm {
                Algorithm::Direct => run_blocks::<A, Direct>,
                Algorithm::UpsampleConv => run_blocks::<A, UpsampleConv>,
                Algorithm::Winograd2 => run_blocks::<A, Winograd2>,
                Algorithm::Winograd4 => run_blocks::<A, Winograd4>,
            };
            // SAFETY: the CPU supports `A`, whose layout is the one that `blocking` was made for, and the kernel is
            // the layer's algorithm. The branch and the lengths of the weights and the scratch are asserted above.
            unsafe { run(work, pool) }
        });
    }
}

/// One run of a layer, with all that its tasks share.
struct Work<'a> {
    args: &'a ConvArgs<'a>,
    blocking: Blocking,
    sharing: Sharing,
    /// As they are stored.
    panels: &'a [Word],
    branch: Option<&'a Branch>,
    scratch: Scratch,
}

/// Prepares and multiplies every block.
///
/// # Safety
/// The CPU supports `A`, `K` is the layer's algorithm, and the blocking is `K`'s in `A::LAYOUT`. The work has all the
/// layer's panels for that layout, and any branch was packed for the layer in it. The sharing was made for these and
/// the pool, and the scratch from at least the length that it names.
unsafe fn run_blocks<A: Arithmetic, K: BlockKernel>(work: Work, pool: &mut Pool) {
    let Work { args, blocking, sharing, panels: stored, branch, scratch } = work;
    let conv = args.conv;
    let panels = conv.filters.panels(A::LAYOUT);
    let panel_len = conv.filters.panel_len(A::LAYOUT);
    let expand = |panel: usize, expanded| {
        let Some(layout) = conv.filters.compact_layout(A::LAYOUT) else { return };
        let compact = stored.as_ptr().add(panel * layout.len());
        Expansion { layout, algorithm: conv.filters.algorithm, compact, expanded }.run::<A>();
    };
    // A panel that is ready to be multiplied.
    let weights = |panel: usize, thread: usize| match sharing.expanding {
        Expanding::Never => stored.as_ptr().add(panel * panel_len),
        Expanding::AtOnce => scratch.shared(panel * panel_len).at(0),
        Expanding::ByPanel => {
            let expanded = scratch.private(thread).add(blocking.temporary_len);
            expand(panel, expanded);
            expanded
        }
    };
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
    let multiply_output = |block, panel: usize, weights, block_scratch| {
        let branch = branch.map(|branch| (branch, hidden(branch, block, block_scratch)));
        multiply(block, Purpose::Output { panel, branch }, weights, block_scratch);
    };

    if sharing.expanding == Expanding::AtOnce {
        pool.run(panels, &|panel, _| expand(panel, scratch.shared(panel * panel_len).at(0)));
    }
    pool.run(sharing.private_blocks, &|index, thread| {
        let block = blocking.block(conv, index);
        let temporary = scratch.private(thread);
        let block_scratch = BlockScratch { rows: temporary.add(blocking.temporary_len), temporary };
        prepare(block, 0..K::unit_count(conv, block), block_scratch);
        if let Some(branch) = branch {
            (0..branch.down_panels()).for_each(|panel| multiply_down(branch, block, panel, block_scratch));
            branch.encode::<A>(hidden(branch, block, block_scratch), 0..K::sum_rows(block));
        }
        for panel in 0..panels {
            multiply_output(block, panel, weights(panel, thread), block_scratch);
        }
    });

    // The threads prepare a band's blocks by input pixel, and multiply them by output channel.
    let parts = pool.threads().min(K::unit_count(conv, blocking.block(conv, 0)));
    let part_of = |count: usize, part: usize| count * part / parts..count * (part + 1) / parts;
    let block_count = blocking.block_count(conv);
    for first in (sharing.private_blocks..block_count).step_by(sharing.band_blocks.max(1)) {
        let band_blocks = sharing.band_blocks.min(block_count - first);
        let block_scratch = |index: usize, thread: usize| BlockScratch {
            rows: scratch.shared(sharing.expanded_len + index * sharing.kept_len).at(0),
            temporary: scratch.private(thread),
        };
        let mut share = |tasks: usize, work: &(dyn Fn(Block, usize, BlockScratch) + Sync)| {
            pool.run(band_blocks * tasks, &|task, thread| {
                work(blocking.block(conv, first + task / tasks), task % tasks, block_scratch(task / tasks, thread));
            });
        };
        share(parts, &|block, part, block_scratch| {
            prepare(block, part_of(K::unit_count(conv, block), part), block_scratch)
        });
        if let Some(branch) = branch {
            share(branch.down_panels(), &|block, panel, block_scratch| {
                multiply_down(branch, block, panel, block_scratch)
            });
            share(parts, &|block, part, block_scratch| {
                branch.encode::<A>(hidden(branch, block, block_scratch), part_of(K::sum_rows(block), part));
            });
        }
        // A panel that a thread has expanded serves the whole band.
        let blocks_in_task = if sharing.expanding == Expanding::ByPanel { band_blocks } else { 1 };
        pool.run(band_blocks / blocks_in_task * panels, &|task, thread| {
            let panel = task % panels;
            let weights = weights(panel, thread);
            for index in (task / panels..).take(blocks_in_task) {
                multiply_output(blocking.block(conv, first + index), panel, weights, block_scratch(index, thread));
            }
        });
    }
}
