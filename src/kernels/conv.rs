//! Convolution: its shape, and its split over threads.
//!
//! The output is cut into blocks. Each block is *prepared* (its input is activated, transformed and
//! encoded as rows) and then *multiplied* by one panel of filters after another.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::arithmetic::Arithmetic;
use super::buffer::{Scratch, padded};
use super::direct::Direct;
use super::engine::{Engine, dispatch};
use super::epilogue::{Epilogue, Output};
use super::filters::{Algorithm, Filters};
use super::norm::MOMENT_ROWS;
use super::pool::Pool;
use super::prologue::Input;
use super::winograd::Winograd;

/// One convolution layer. A linear layer is a 1x1 convolution with a pixel for each token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conv {
    pub filters: Filters,
    pub stride: [usize; 2],
    /// Zeros above and to the left; those below and to the right follow from `size`.
    pub padding: [usize; 2],
    /// The output's height and width.
    pub size: [usize; 2],
}

/// A rectangle of output pixels.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub index: usize,
    pub origin: [usize; 2],
    pub size: [usize; 2],
}

impl Block {
    /// Its pixels in a map of this width, row by row.
    #[inline(always)]
    pub fn pixels(self, width: usize) -> impl Iterator<Item = usize> {
        let starts = (0..self.size[0]).map(move |y| (self.origin[0] + y) * width + self.origin[1]);
        starts.flat_map(move |start| start..start + self.size[1])
    }
}

/// The blocks of a layer and the scratch memory that one thread needs for one of them.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    pub size: [usize; 2],
    pub rows_len: usize,
    pub temporary_len: usize,
}

/// Everything that a block's two phases read.
pub(super) struct Job<'a> {
    pub conv: &'a Conv,
    pub input: &'a Input<'a>,
    /// For a scaled encoding, what evens out the input's channels.
    pub factors: &'a [f32],
    pub epilogue: Epilogue<'a>,
    pub depth: usize,
}

/// The two phases of an [`Algorithm`].
///
/// # Safety
/// `rows` and `temporary` are as long as [`Method::blocking`] says, `weights` is one packed panel,
/// and the CPU has `A`'s instructions.
pub(super) trait Method {
    fn blocking(conv: &Conv, engine: Engine) -> Blocking;
    /// The number of parts of a block that can be prepared independently.
    fn units(conv: &Conv, block: Block) -> usize;
    unsafe fn prepare<A: Arithmetic>(job: &Job, block: Block, units: Range<usize>, rows: *mut f32, temporary: *mut f32);
    unsafe fn multiply<A: Arithmetic>(
        job: &Job,
        block: Block,
        panel: usize,
        weights: *const f32,
        rows: *const f32,
        temporary: *mut f32,
    );
}

/// The size of equal parts of `total`, each at most `most`.
pub(super) fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most.max(1)))
}

impl Conv {
    fn blocking(&self, engine: Engine) -> Blocking {
        let engine = engine.with(self.filters.layout(engine.layout()));
        match self.filters.algorithm {
            Algorithm::Direct => Direct::blocking(self, engine),
            Algorithm::Doubled => Winograd::<3>::blocking(self, engine),
            Algorithm::Winograd2 => Winograd::<4>::blocking(self, engine),
            Algorithm::Winograd4 => Winograd::<6>::blocking(self, engine),
        }
    }

    fn blocks(&self, blocking: Blocking) -> usize {
        self.size[0].div_ceil(blocking.size[0]) * self.size[1].div_ceil(blocking.size[1])
    }

    fn block(&self, blocking: Blocking, index: usize) -> Block {
        let across = self.size[1].div_ceil(blocking.size[1]);
        let origin = [index / across * blocking.size[0], index % across * blocking.size[1]];
        Block { index, origin, size: [0, 1].map(|axis| blocking.size[axis].min(self.size[axis] - origin[axis])) }
    }

    /// The share of the threads' time in which they have products to compute.
    #[cfg(test)]
    pub(super) fn balance(&self, engine: Engine, threads: usize) -> f64 {
        let (blocks, panels) = (self.blocks(self.blocking(engine)), self.filters.panels(engine.layout()));
        let rounds = blocks / threads * panels + (blocks % threads * panels).div_ceil(threads);
        (blocks * panels) as f64 / (rounds * threads) as f64
    }

    pub fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        let blocking = self.blocking(engine);
        let shared = self.blocks(blocking) % threads * padded(blocking.rows_len);
        Scratch::len(threads, blocking.rows_len + blocking.temporary_len, shared)
    }

    /// The length of the statistics that this layer writes for a later norm.
    pub fn moments_len(&self, engine: Engine) -> usize {
        self.blocks(self.blocking(engine)) * MOMENT_ROWS * padded(self.filters.outputs)
    }

    /// The rows that each packed weight is multiplied with: tiles, or pixels.
    pub fn rows(&self) -> usize {
        let side = match self.filters.algorithm {
            Algorithm::Direct => 1,
            Algorithm::Doubled | Algorithm::Winograd2 => 2,
            Algorithm::Winograd4 => 4,
        };
        self.size[0].div_ceil(side) * self.size[1].div_ceil(side)
    }

    /// Whether it is a 3x3 convolution that is centred on each pixel of an input of this size.
    pub fn keeps_size(&self, input_size: [usize; 2]) -> bool {
        [self.filters.kernel, self.stride, self.padding, self.size] == [[3, 3], [1, 1], [1, 1], input_size]
    }

    /// Multiplies and adds of the direct algorithm, which is what peers count.
    pub fn operations(&self) -> usize {
        2 * self.filters.count() * self.size[0] * self.size[1]
    }

    /// Convolves `input` with the packed `weights`.
    pub fn run(
        &self,
        engine: Engine,
        pool: &mut Pool,
        input: &Input,
        weights: &[f32],
        output: Output,
        scratch: &mut [f32],
    ) {
        let (filters, layout) = (&self.filters, engine.layout());
        input.check();
        assert!(input.sources.iter().map(|source| source.channels).eq(filters.inputs.iter().copied()));
        assert!(filters.algorithm == Algorithm::Direct || (filters.kernel, self.stride) == ([3, 3], [1, 1]));
        assert!(filters.algorithm != Algorithm::Doubled || input.upsample && self.keeps_size(input.size));
        assert_eq!(weights.len(), filters.packed_len(layout));
        assert!(scratch.len() >= self.scratch_len(engine, pool.threads()));
        assert!(
            output.bias.len() == padded(filters.outputs)
                && (!filters.gated
                    || filters.algorithm == Algorithm::Direct && filters.outputs.is_multiple_of(padded(1) * 2))
        );
        let blocking = self.blocking(engine);
        let epilogue = Epilogue::new(
            output,
            self.size[0] * self.size[1],
            padded(filters.outputs) >> usize::from(filters.gated),
            self.blocks(blocking),
        );
        let (factors, weights) = weights.split_at(filters.factors_len(layout));
        let job = Job { conv: self, input, factors, epilogue, depth: filters.depth() };
        // SAFETY: every length is checked above, and an engine's instructions exist.
        dispatch!(narrow engine.with(filters.layout(layout)), A => unsafe {
            match filters.algorithm {
                Algorithm::Direct => job.run::<A, Direct>(pool, blocking, weights, scratch),
                Algorithm::Doubled => job.run::<A, Winograd<3>>(pool, blocking, weights, scratch),
                Algorithm::Winograd2 => job.run::<A, Winograd<4>>(pool, blocking, weights, scratch),
                Algorithm::Winograd4 => job.run::<A, Winograd<6>>(pool, blocking, weights, scratch),
            }
        });
    }
}

impl Job<'_> {
    unsafe fn run<A: Arithmetic, M: Method>(
        &self,
        pool: &mut Pool,
        blocking: Blocking,
        weights: &[f32],
        scratch: &mut [f32],
    ) {
        let conv = self.conv;
        let (threads, blocks) = (pool.threads(), conv.blocks(blocking));
        let (panels, panel_len) = (conv.filters.panels(A::LAYOUT), conv.filters.panel_len(A::LAYOUT));
        let scratch = Scratch::new(scratch, threads);
        let prepare = |block, units, rows, thread| {
            A::compile(
                #[inline(always)]
                || M::prepare::<A>(self, block, units, rows, scratch.own(thread)),
            );
        };
        let multiply = |block, panel: usize, rows, thread| {
            let weights = weights.as_ptr().add(panel * panel_len);
            A::compile(
                #[inline(always)]
                || M::multiply::<A>(self, block, panel, weights, rows, scratch.own(thread)),
            );
        };

        // While there is a block for every thread, each keeps its rows in its own cache.
        let whole = blocks - blocks % threads;
        pool.run(whole, &|index, thread| {
            let (block, rows) = (conv.block(blocking, index), scratch.own(thread).add(blocking.temporary_len));
            prepare(block, 0..M::units(conv, block), rows, thread);
            (0..panels).for_each(|panel| multiply(block, panel, rows, thread));
        });

        // The threads share the remaining blocks: first by input pixel, then by output channel.
        let (rest, rows) = (blocks - whole, |number: usize| scratch.shared(0).at(number * padded(blocking.rows_len)));
        let pieces = threads.min(M::units(conv, conv.block(blocking, 0)));
        pool.run(rest * pieces, &|task, thread| {
            let (owner, piece) = (task / pieces, task % pieces);
            let block = conv.block(blocking, whole + owner);
            let units = M::units(conv, block);
            prepare(block, units * piece / pieces..units * (piece + 1) / pieces, rows(owner), thread);
        });
        pool.run(rest * panels, &|task, thread| {
            let owner = task / panels;
            multiply(conv.block(blocking, whole + owner), task % panels, rows(owner), thread);
        });
    }
}
