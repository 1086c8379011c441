//! The gradient of a convolution's weights: a product of its input and its output's gradient, whose
//! depth runs over the tiles of a whole batch.
//!
//! Both are taken to Winograd's points, where the product needs as few multiplies as the forward
//! one, and the sums come back through Gᵀ. Without Winograd a tile is a pixel and a point is a tap.

use std::ops::Range;

use super::Target;
use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::buffer::{Disjoint, LINE, padded};
use crate::kernels::columns::{encode_columns, scatter_rows};
use crate::kernels::engine::dispatch;
use crate::kernels::gemm::outer_product;
use crate::kernels::vector::Vector;
use crate::kernels::winograd::{filter_matrix, transform_input, transform_output_gradient};
use crate::kernels::{Conv, Engine, Input, Layout, Pool};

/// Tiles times points in one chunk of the depth. A vector of channels of it stays in the cache.
const CHUNK: usize = 36 * 128;
/// A longer sum would leave a 16-bit operand too few bits.
const DEEPEST: usize = 512;

#[derive(Clone, Copy)]
struct Sizes {
    /// Output pixels along a tile's side: 4, 2 or 1.
    side: usize,
    across: usize,
    /// Tiles in an image, and in a chunk.
    tiles: usize,
    chunk: usize,
    /// Points, and then panels, of the input and of the output's gradient.
    points: [usize; 2],
    panels: [usize; 2],
    shared_len: usize,
    thread_len: usize,
}

impl Sizes {
    fn new(conv: &Conv, layout: Layout, images: usize) -> Self {
        // With fewer tiles, bringing the sums back costs more than the multiplies that are saved.
        const FEWEST_TILES: usize = 32;
        let (filters, tiles) = (&conv.filters, |side: usize| conv.size[0].div_ceil(side) * conv.size[1].div_ceil(side));
        let fits =
            |&side: &usize| (filters.kernel, conv.stride) == ([3, 3], [1, 1]) && images * tiles(side) >= FEWEST_TILES;
        let side = [4, 2].into_iter().filter(|&side| conv.size[0] > side / 2).find(fits).unwrap_or(1);
        let points = if side == 1 { [filters.taps(), 1] } else { [(side + 2).pow(2); 2] };
        let total = images * tiles(side);
        let chunk = total.div_ceil(total.div_ceil((CHUNK / points[0]).clamp(2, DEEPEST))).next_multiple_of(2);
        let panels = [filters.depth().div_ceil(layout.panel), filters.panels(layout)];
        let sums_len = points[0] * (layout.panel.pow(2) + LINE) + (layout.panel * filters.taps() + LINE) * LINE;
        Self {
            side,
            across: conv.size[1].div_ceil(side),
            tiles: tiles(side),
            chunk,
            points,
            panels,
            shared_len: padded((points[0] * panels[0] + points[1] * panels[1]) * layout.panel_len(chunk)),
            thread_len: sums_len.max(points[0] * (chunk + 1) * LINE),
        }
    }
}

impl Conv {
    pub fn weight_gradient_scratch_len(&self, engine: Engine, threads: usize, images: usize) -> usize {
        let sizes = Sizes::new(self, engine.layout(), images);
        sizes.shared_len + threads * sizes.thread_len
    }

    /// Sums the weights' gradient over images, each an input and its output's gradient.
    pub fn weight_gradient(
        &self,
        (engine, pool): (Engine, &mut Pool),
        images: &[(Input, &[f32])],
        target: Target,
        scratch: &mut [f32],
    ) {
        let (filters, sizes) = (&self.filters, Sizes::new(self, engine.layout(), images.len()));
        for (input, gradient) in images {
            input.check();
            assert!(input.sources.iter().map(|source| source.channels).eq(filters.inputs.iter().copied()));
            assert_eq!(gradient.len(), self.size[0] * self.size[1] * padded(filters.outputs));
        }
        assert!(target.values.len() == filters.count() && (!filters.transposed || filters.taps() == 1));
        assert!(scratch.len() >= self.weight_gradient_scratch_len(engine, pool.threads(), images.len()));
        let (shared, private) = scratch.split_at_mut(sizes.shared_len);
        let (shared, private, out) = (Disjoint::new(shared), Disjoint::new(private), Disjoint::new(target.values));
        let total = images.len() * sizes.tiles;
        for first in (0..total).step_by(sizes.chunk) {
            let (tiles, accumulate) = (first..total.min(first + sizes.chunk), target.accumulate || first > 0);
            let job = Job { conv: self, images, sizes, tiles, shared, out, accumulate };
            // SAFETY: the lengths are checked, and an engine's instructions exist.
            dispatch!(engine, A => unsafe {
                match sizes.side {
                    4 => job.run::<A, 6>(pool, private),
                    2 => job.run::<A, 4>(pool, private),
                    _ => job.run::<A, 1>(pool, private),
                }
            });
        }
    }
}

/// One chunk of tiles. `N` is the side of Winograd's input tile, or 1.
struct Job<'a> {
    conv: &'a Conv,
    images: &'a [(Input<'a>, &'a [f32])],
    sizes: Sizes,
    tiles: Range<usize>,
    shared: Disjoint,
    out: Disjoint,
    accumulate: bool,
}

impl Job<'_> {
    /// A task writes one panel of one operand, and then the weights between two panels.
    unsafe fn run<A: Arithmetic, const N: usize>(&self, pool: &mut Pool, private: Disjoint) {
        let Sizes { panels: [inputs, outputs], thread_len, .. } = self.sizes;
        pool.run(inputs + outputs, &|task, thread| {
            let (operand, panel) = if task < inputs { (0, task) } else { (1, task - inputs) };
            A::compile(
                #[inline(always)]
                || self.prepare::<A, N>(operand, panel, private.at(thread * thread_len)),
            );
        });
        pool.run(inputs * outputs, &|task, thread| {
            A::compile(
                #[inline(always)]
                || self.multiply::<A, N>([task % inputs, task / inputs], private.at(thread * thread_len)),
            );
        });
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        self.tiles.len().next_multiple_of(2)
    }

    /// Operands lie as `[operand][panel][point]`.
    #[inline(always)]
    unsafe fn panel(&self, layout: Layout, operand: usize, panel: usize, point: usize) -> *mut f32 {
        let Sizes { points, panels, .. } = self.sizes;
        let index = operand * panels[0] * points[0] + panel * points[operand] + point;
        self.shared.at(index * layout.panel_len(self.depth()))
    }

    #[inline(always)]
    unsafe fn prepare<A: Arithmetic, const N: usize>(&self, operand: usize, panel: usize, points: *mut f32) {
        let (lanes, filters) = (A::Vector::LANES, &self.conv.filters);
        let (count, stride) = (self.sizes.points[operand], (self.depth() + 1) * lanes);
        for column in (0..A::LAYOUT.panel).step_by(lanes) {
            let channel = panel * A::LAYOUT.panel + column;
            let exists = channel < [filters.depth(), padded(filters.outputs)][operand];
            match operand {
                0 if exists => self.transform_inputs::<A::Vector, N>(channel, points, stride),
                _ if exists => self.transform_gradients::<A::Vector, N>(channel, points, stride),
                _ => {}
            }
            let filled = if exists { self.tiles.len() } else { 0 };
            for point in 0..count {
                let from = points.add(point * stride);
                from.add(filled * lanes).write_bytes(0, (self.depth() - filled) * lanes);
                let to = self.panel(A::LAYOUT, operand, panel, point);
                encode_columns::<A::Vector>(A::LAYOUT, (from, lanes), self.depth(), to, column);
            }
        }
    }

    /// The chunk as runs of tiles along one row: the image, the row, the columns, and the first one's depth.
    #[inline(always)]
    fn runs(&self) -> impl Iterator<Item = (usize, usize, Range<usize>, usize)> {
        let (Sizes { tiles, across, .. }, Range { start, end }) = (self.sizes, self.tiles.clone());
        (start / across..end.div_ceil(across)).map(move |row| {
            let (first, last) = (start.max(row * across), end.min((row + 1) * across));
            (first / tiles, first % tiles / across, first - row * across..last - row * across, first - start)
        })
    }

    /// Writes a vector of the input's channels as `[point][tile][lane]`.
    #[inline(always)]
    unsafe fn transform_inputs<V: Vector, const N: usize>(&self, channel: usize, points: *mut f32, stride: usize) {
        let (conv, side) = (self.conv, self.sizes.side);
        for (image, row, columns, depth) in self.runs() {
            let input = &self.images[image].0;
            let (lane, top) = (input.lane::<V>(channel), (row * side * conv.stride[0]).wrapping_sub(conv.padding[0]));
            // Columns that are transformed vertically; a tile shares two with its neighbour.
            let mut halfway = [[V::splat(0.0); N]; N];
            for (index, column) in columns.enumerate() {
                let left = (column * side * conv.stride[1]).wrapping_sub(conv.padding[1]);
                let to = points.add((depth + index) * V::LANES);
                if N == 1 {
                    let [height, width] = conv.filters.kernel;
                    for y in 0..height {
                        for x in 0..width {
                            let pixel = input.pixel(top.wrapping_add(y), left.wrapping_add(x));
                            lane.at(pixel, false).store(to.add((y * width + x) * stride));
                        }
                    }
                    continue;
                }
                for x in 0..N {
                    if x < 2 && index > 0 {
                        halfway[x] = halfway[x + N - 2];
                        continue;
                    }
                    for y in 0..N {
                        halfway[x][y] = lane.at(input.pixel(top.wrapping_add(y), left.wrapping_add(x)), false);
                    }
                    halfway[x] = transform_input(halfway[x]);
                }
                for y in 0..N {
                    let mut values = halfway[0];
                    for x in 0..N {
                        values[x] = halfway[x][y];
                    }
                    let values = transform_input(values);
                    for x in 0..N {
                        values[x].store(to.add((y * N + x) * stride));
                    }
                }
            }
        }
    }

    /// Writes a vector of the output gradient's channels likewise.
    #[inline(always)]
    unsafe fn transform_gradients<V: Vector, const N: usize>(&self, channel: usize, points: *mut f32, stride: usize) {
        let ([height, width], channels) = (self.conv.size, padded(self.conv.filters.outputs));
        let side = if N == 1 { 1 } else { N - 2 };
        for (image, row, columns, depth) in self.runs() {
            let from = self.images[image].1.as_ptr().add(channel);
            for (index, column) in columns.enumerate() {
                let mut halfway = [[V::splat(0.0); N]; N];
                for y in 0..side {
                    for x in 0..side {
                        let (down, across) = (row * side + y, column * side + x);
                        if down < height && across < width {
                            halfway[y][x] = V::load(from.add((down * width + across) * channels));
                        }
                    }
                    halfway[y] = transform_output_gradient(halfway[y]);
                }
                for x in 0..N {
                    let mut values = halfway[0];
                    for y in 0..N {
                        values[y] = halfway[y][x];
                    }
                    let values = transform_output_gradient(values);
                    for y in 0..N {
                        values[y].store(points.add((y * N + x) * stride + (depth + index) * V::LANES));
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<A: Arithmetic, const N: usize>(&self, [input, output]: [usize; 2], sums: *mut f32) {
        let (filters, lanes, width) = (&self.conv.filters, A::Vector::LANES, A::LAYOUT.panel);
        let (points, taps, stride) = (self.sizes.points[0], filters.taps(), width * width + LINE);
        for point in 0..points {
            let rhs = self.panel(A::LAYOUT, 1, output, if N == 1 { 0 } else { point });
            outer_product::<A>(self.panel(A::LAYOUT, 0, input, point), rhs, self.depth(), sums.add(point * stride));
        }
        let (gathered, matrix) = (sums.add(points * stride), filter_matrix::<N>());
        let filter_len = filters.inputs.iter().sum::<usize>() * taps;
        for first in (output * width..filters.outputs.min((output + 1) * width)).step_by(lanes) {
            for [channels, start, padded_start] in filters.sources() {
                let rows = (input * width).max(padded_start)..((input + 1) * width).min(padded_start + channels);
                if rows.is_empty() {
                    continue;
                }
                let (channel, outputs) = (start + rows.start - padded_start, lanes.min(filters.outputs - first));
                for (index, row) in rows.clone().enumerate() {
                    let from = sums.add(row % width * width + first % width);
                    if filters.transposed {
                        let to = self.out.at((channel + index) * filters.outputs + first);
                        A::Vector::load(from).put(to, outputs, self.accumulate);
                    } else {
                        to_taps::<A::Vector, N>((from, stride), &matrix, taps, gathered.add(index * taps * lanes));
                    }
                }
                if !filters.transposed {
                    let to = (self.out.at(first * filter_len + channel * taps), filter_len);
                    scatter_rows::<A::Vector>(gathered, to, [outputs, rows.len() * taps], self.accumulate);
                }
            }
        }
    }
}

/// Gᵀ u G, from a vector at each point to one at each tap.
#[inline(always)]
unsafe fn to_taps<V: Vector, const N: usize>(
    (from, stride): (*const f32, usize),
    matrix: &[[f32; 3]; N],
    taps: usize,
    to: *mut f32,
) {
    if N == 1 {
        for tap in 0..taps {
            V::load(from.add(tap * stride)).store(to.add(tap * V::LANES));
        }
        return;
    }
    let mut filter = [V::splat(0.0); 9];
    for y in 0..N {
        let mut mixed = [V::splat(0.0); 3];
        for x in 0..N {
            let value = V::load(from.add((y * N + x) * stride));
            for tap in 0..3 {
                mixed[tap] = value.scaled_add(matrix[x][tap], mixed[tap]);
            }
        }
        for tap in 0..9 {
            filter[tap] = mixed[tap % 3].scaled_add(matrix[y][tap / 3], filter[tap]);
        }
    }
    for tap in 0..9 {
        filter[tap].store(to.add(tap * V::LANES));
    }
}
