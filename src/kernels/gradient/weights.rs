//! The gradient of a convolution's weights. It is a matrix product of the input and the output's gradient, whose depth
//! runs over the tiles of a whole batch.
//!
//! Both operands are transformed to Winograd's points, where the product needs as few multiplies as the forward one,
//! and the sums come back to taps through Gᵀ. Without Winograd a tile is a pixel, and a point of the input is a tap.

use std::ops::Range;

use super::target::GradientTarget;
use crate::kernels::buffer::{CACHE_LINE, map_len, padded};
use crate::kernels::conv::transforms::{filter_matrix, transform_input, transform_output_gradient};
use crate::kernels::conv::{Conv, tile_count};
use crate::kernels::dispatch::dispatch;
use crate::kernels::encode::encode_columns;
use crate::kernels::engine::Engine;
use crate::kernels::gemm::outer_product;
use crate::kernels::layout::{Layout, Word};
use crate::kernels::pointer::{SharedMut, Strided};
use crate::kernels::pool::Pool;
use crate::kernels::prologue::Input;
use crate::kernels::simd::{Accuracy, Arithmetic, Vector};
use crate::kernels::split::{even_part_size, part_range};
use crate::kernels::transpose::scatter_rows;

/// The most tiles times points in one chunk of the depth, so that a vector of channels of it stays in the cache.
const MAX_CHUNK_POINTS: usize = 36 * 128;
/// The most tiles in a chunk. A 16-bit operand is scaled by its norm, so a longer one would keep too few bits.
const MAX_CHUNK_TILES: usize = 512;
/// With fewer tiles, transforming the sums back costs more than Winograd saves.
const MIN_WINOGRAD_TILES: usize = 32;

#[derive(Clone, Copy)]
enum Operand {
    Input,
    OutputGradient,
}

/// An operand is stored as `[panel of channels][point]`.
#[derive(Clone, Copy)]
struct OperandShape {
    panels: usize,
    points: usize,
}

/// How a layer's gradient is cut into tiles and chunks, and the scratch that this needs.
#[derive(Clone, Copy)]
struct Tiling {
    /// The output pixels along a tile's side, which are 4, 2 or 1.
    side: usize,
    tiles_across: usize,
    tiles_per_image: usize,
    /// This is even, because 16-bit operands hold their depth in pairs.
    tiles_per_chunk: usize,
    input: OperandShape,
    gradient: OperandShape,
    /// The words of both operands of a chunk.
    operands_len: usize,
    /// The floats that each thread needs.
    private_len: usize,
}

impl Tiling {
    fn new(conv: &Conv, layout: Layout, images: usize) -> Self {
        let filters = &conv.filters;
        let suits_winograd = |&side: &usize| {
            conv.is_3x3_stride_1()
                && conv.size[0] > side / 2
                && images * tile_count(conv.size, side) >= MIN_WINOGRAD_TILES
        };
        let side = [4, 2].into_iter().find(suits_winograd).unwrap_or(1);
        let input = OperandShape {
            panels: filters.depth().div_ceil(layout.panel),
            points: if side == 1 { filters.taps() } else { (side + 2).pow(2) },
        };
        let gradient =
            OperandShape { panels: filters.panels(layout), points: if side == 1 { 1 } else { input.points } };
        let tiles_per_image = tile_count(conv.size, side);
        let max_tiles = (MAX_CHUNK_POINTS / input.points).clamp(2, MAX_CHUNK_TILES);
        let tiles_per_chunk = even_part_size(images * tiles_per_image, max_tiles).next_multiple_of(2);

        let operand_panels = input.points * input.panels + gradient.points * gradient.panels;
        let encoding_len = input.points * (tiles_per_chunk + 1) * CACHE_LINE;
        let products_len = input.points * product_stride(layout);
        let taps_len = (layout.panel * filters.taps() + CACHE_LINE) * CACHE_LINE;
        Self {
            side,
            tiles_across: conv.size[1].div_ceil(side),
            tiles_per_image,
            tiles_per_chunk,
            input,
            gradient,
            operands_len: padded(operand_panels * layout.panel_len(tiles_per_chunk)),
            private_len: encoding_len.max(products_len + taps_len),
        }
    }

    #[inline(always)]
    fn shape(&self, operand: Operand) -> OperandShape {
        match operand {
            Operand::Input => self.input,
            Operand::OutputGradient => self.gradient,
        }
    }
}

/// The floats from one point's square of products to the next. The extra line spreads them over the cache's sets.
#[inline(always)]
fn product_stride(layout: Layout) -> usize {
    layout.panel * layout.panel + CACHE_LINE
}

/// One image's part in the gradient of a convolution's weights.
pub struct ConvImage<'a> {
    pub input: Input<'a>,
    pub output_gradient: &'a [f32],
}

impl Conv {
    pub fn weight_gradient_scratch_len(&self, engine: Engine, threads: usize, images: usize) -> usize {
        let tiling = Tiling::new(self, engine.layout(), images);
        tiling.operands_len + threads * tiling.private_len
    }

    /// Sums the weights' gradient over images.
    pub fn weight_gradient(
        &self,
        engine: Engine,
        pool: &mut Pool,
        images: &[ConvImage],
        target: GradientTarget,
        scratch: &mut [f32],
    ) {
        let filters = &self.filters;
        for ConvImage { input, output_gradient } in images {
            input.check_channels(&filters.inputs);
            assert_eq!(output_gradient.len(), map_len(self.size, filters.outputs));
        }
        assert_eq!(target.values.len(), filters.count());
        assert!(!filters.transposed || filters.taps() == 1);
        assert!(scratch.len() >= self.weight_gradient_scratch_len(engine, pool.threads(), images.len()));

        let tiling = Tiling::new(self, engine.layout(), images.len());
        let (operands, private) = scratch.split_at_mut(tiling.operands_len);
        let operands = SharedMut::new(operands);
        let private = SharedMut::new(private);
        let out = SharedMut::new(target.values);
        let total_tiles = images.len() * tiling.tiles_per_image;
        for index in 0..total_tiles.div_ceil(tiling.tiles_per_chunk) {
            let tiles = part_range(index, tiling.tiles_per_chunk, total_tiles);
            let accumulate = target.accumulate || index > 0;
            let chunk = Chunk { conv: self, images, tiling, tiles, operands, out, accumulate };
            // SAFETY: the CPU supports `A`, whose layout the tiling was made for, and `N` follows the tiling's side.
            // The images, the target and the scratch have the lengths asserted above.
            dispatch!(engine, A => unsafe {
                match tiling.side {
                    4 => chunk.run::<A, 6>(pool, private),
                    2 => chunk.run::<A, 4>(pool, private),
                    _ => chunk.run::<A, 1>(pool, private),
                }
            });
        }
    }
}

/// The tiles that are summed in one product.
///
/// It is *valid for `A` and `N`* if the tiling has `A`'s layout, and `N` is the side of Winograd's input tile or 1
/// without Winograd. The images must have passed the checks of [`Conv::weight_gradient`], `tiles` must be at most a
/// chunk of theirs, and `operands` and `out` must be writable for the tiling's length and for all the weights.
struct Chunk<'a> {
    conv: &'a Conv,
    images: &'a [ConvImage<'a>],
    tiling: Tiling,
    /// Tiles are numbered through the whole batch.
    tiles: Range<usize>,
    operands: SharedMut,
    out: SharedMut,
    accumulate: bool,
}

/// The tiles of a chunk that lie in one row of one image.
struct TileRun {
    image: usize,
    row: usize,
    columns: Range<usize>,
    /// The index of its first tile within the chunk.
    start: usize,
}

impl Chunk<'_> {
    /// Encodes both operands with a task for each panel, and multiplies them with a task for each pair of panels.
    ///
    /// # Safety
    /// The CPU supports `A`, `self` is valid for `A` and `N`, and `private` has the tiling's private length for each of
    /// the pool's threads.
    unsafe fn run<A: Arithmetic, const N: usize>(&self, pool: &mut Pool, private: SharedMut) {
        let Tiling { input, gradient, private_len, .. } = self.tiling;
        pool.run(input.panels + gradient.panels, &|task, thread| {
            let operand = if task < input.panels { Operand::Input } else { Operand::OutputGradient };
            let panel = task.checked_sub(input.panels).unwrap_or(task);
            A::with_features(
                #[inline(always)]
                || self.encode_panel::<A, N>(operand, panel, private.at(thread * private_len)),
            );
        });
        pool.run(input.panels * gradient.panels, &|task, thread| {
            A::with_features(
                #[inline(always)]
                || self.multiply::<A, N>(task % input.panels, task / input.panels, private.at(thread * private_len)),
            );
        });
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        self.tiles.len().next_multiple_of(2)
    }

    /// The encoded panel of an operand at one point. The input's panels come before the gradient's.
    ///
    /// # Safety
    /// `self` is valid, `layout` is the tiling's, and `panel` and `point` are within the operand's shape.
    #[inline(always)]
    unsafe fn panel(&self, layout: Layout, operand: Operand, panel: usize, point: usize) -> *mut Word {
        let first = match operand {
            Operand::Input => 0,
            Operand::OutputGradient => self.tiling.input.panels * self.tiling.input.points,
        };
        let index = first + panel * self.tiling.shape(operand).points + point;
        self.operands.at(index * layout.panel_len(self.depth()))
    }

    /// Transforms one panel of an operand's channels, and encodes it at every point.
    ///
    /// # Safety
    /// The CPU supports `A`, and `self` is valid for `A` and `N`. `panel` is one of the operand's that no other thread
    /// has, and `temporary` is writable for the tiling's private length.
    #[inline(always)]
    unsafe fn encode_panel<A: Arithmetic, const N: usize>(&self, operand: Operand, panel: usize, temporary: *mut f32) {
        let lanes = A::Vector::LANES;
        let points = Strided { start: temporary, stride: (self.depth() + 1) * lanes };
        let channels = match operand {
            Operand::Input => self.conv.filters.depth(),
            Operand::OutputGradient => padded(self.conv.filters.outputs),
        };
        for column in (0..A::LAYOUT.panel).step_by(lanes) {
            let channel = panel * A::LAYOUT.panel + column;
            if channel < channels {
                match operand {
                    Operand::Input => self.transform_inputs::<A::Vector, N>(channel, points),
                    Operand::OutputGradient => self.transform_gradients::<A::Vector, N>(channel, points),
                }
            }
            let filled = if channel < channels { self.tiles.len() } else { 0 };
            for point in 0..self.tiling.shape(operand).points {
                let tiles = Strided { start: points.row(point), stride: lanes };
                tiles.row(filled).write_bytes(0, (self.depth() - filled) * lanes);
                let to = self.panel(A::LAYOUT, operand, panel, point);
                encode_columns::<A::Vector>(A::LAYOUT, tiles, self.depth(), to, column);
            }
        }
    }

    #[inline(always)]
    fn tile_runs(&self) -> impl Iterator<Item = TileRun> {
        let Tiling { tiles_per_image, tiles_across, .. } = self.tiling;
        let Range { start, end } = self.tiles;
        (start / tiles_across..end.div_ceil(tiles_across)).map(move |batch_row| {
            let row_start = batch_row * tiles_across;
            let first = start.max(row_start);
            TileRun {
                image: first / tiles_per_image,
                row: first % tiles_per_image / tiles_across,
                columns: first - row_start..end.min(row_start + tiles_across) - row_start,
                start: first - start,
            }
        })
    }

    /// Writes the transform of a vector of the input's channels as `[point][tile][lane]`.
    ///
    /// # Safety
    /// The CPU supports `V`, `self` is valid for `N`, and `channel` starts a vector of the input's padded channels.
    /// `points` has a row for each of the input's points, writable for a vector for each tile.
    #[inline(always)]
    unsafe fn transform_inputs<V: Vector, const N: usize>(&self, channel: usize, points: Strided) {
        let conv = self.conv;
        let side = self.tiling.side;
        for run in self.tile_runs() {
            let input = &self.images[run.image].input;
            let reader = input.reader::<V>(channel);
            let top = (run.row * side * conv.stride[0]).wrapping_sub(conv.padding[0]);
            // These are the tile's columns, transformed vertically. A tile shares two with its left neighbour.
            let mut columns = [[V::splat(0.0); N]; N];
            for (index, tile_column) in run.columns.enumerate() {
                let left = (tile_column * side * conv.stride[1]).wrapping_sub(conv.padding[1]);
                let to = Strided { start: points.start.add((run.start + index) * V::LANES), ..points };
                if N == 1 {
                    let [height, width] = conv.filters.kernel;
                    for y in 0..height {
                        for x in 0..width {
                            let pixel = input.pixel(top.wrapping_add(y), left.wrapping_add(x));
                            reader.read(pixel, Accuracy::Full).store(to.row(y * width + x));
                        }
                    }
                    continue;
                }
                for x in 0..N {
                    if x < 2 && index > 0 {
                        columns[x] = columns[x + N - 2];
                        continue;
                    }
                    for y in 0..N {
                        let pixel = input.pixel(top.wrapping_add(y), left.wrapping_add(x));
                        columns[x][y] = reader.read(pixel, Accuracy::Full);
                    }
                    columns[x] = transform_input(columns[x]);
                }
                for y in 0..N {
                    let mut values = [V::splat(0.0); N];
                    for x in 0..N {
                        values[x] = columns[x][y];
                    }
                    let values = transform_input(values);
                    for x in 0..N {
                        values[x].store(to.row(y * N + x));
                    }
                }
            }
        }
    }

    /// Writes the transform of a vector of the output gradient's channels as `[point][tile][lane]`.
    ///
    /// # Safety
    /// The CPU supports `V`, `self` is valid for `N`, and `channel` starts a vector of the output's padded channels.
    /// `points` has `N * N` rows, each writable for a vector for each tile.
    #[inline(always)]
    unsafe fn transform_gradients<V: Vector, const N: usize>(&self, channel: usize, points: Strided) {
        let [height, width] = self.conv.size;
        let stride = padded(self.conv.filters.outputs);
        let side = if N == 1 { 1 } else { N - 2 };
        for run in self.tile_runs() {
            let gradient = self.images[run.image].output_gradient;
            let gradient = gradient.as_ptr().add(channel);
            for (index, tile_column) in run.columns.enumerate() {
                // These are the tile's rows, transformed horizontally.
                let mut rows = [[V::splat(0.0); N]; N];
                for y in 0..side {
                    for x in 0..side {
                        let map_y = run.row * side + y;
                        let map_x = tile_column * side + x;
                        if map_y < height && map_x < width {
                            rows[y][x] = V::load(gradient.add((map_y * width + map_x) * stride));
                        }
                    }
                    rows[y] = transform_output_gradient(rows[y]);
                }
                for x in 0..N {
                    let mut values = [V::splat(0.0); N];
                    for y in 0..N {
                        values[y] = rows[y][x];
                    }
                    let values = transform_output_gradient(values);
                    for y in 0..N {
                        values[y].store(points.row(y * N + x).add((run.start + index) * V::LANES));
                    }
                }
            }
        }
    }

    /// Computes the gradient of the weights between a panel of input channels and a panel of output channels.
    ///
    /// # Safety
    /// The CPU supports `A`, and `self` is valid for `A` and `N`. The panels are within their operands, which no thread
    /// is writing, and no other thread has this pair. `temporary` is writable for the tiling's private length.
    #[inline(always)]
    unsafe fn multiply<A: Arithmetic, const N: usize>(
        &self,
        input_panel: usize,
        output_panel: usize,
        temporary: *mut f32,
    ) {
        // A point's products are `[input channel][output channel]`.
        let products = Strided { start: temporary, stride: product_stride(A::LAYOUT) };
        for point in 0..self.tiling.input.points {
            let inputs = self.panel(A::LAYOUT, Operand::Input, input_panel, point);
            let gradients =
                self.panel(A::LAYOUT, Operand::OutputGradient, output_panel, if N == 1 { 0 } else { point });
            outer_product::<A>(inputs, gradients, self.depth(), products.row(point));
        }
        self.write_weights::<A, N>(input_panel, output_panel, products);
    }

    /// Transforms the products of a pair of panels to taps, and writes them in the order of the stored weights.
    ///
    /// # Safety
    /// As for [`Self::multiply`], with `products` at the start of its `temporary`.
    #[inline(always)]
    unsafe fn write_weights<A: Arithmetic, const N: usize>(
        &self,
        input_panel: usize,
        output_panel: usize,
        products: Strided,
    ) {
        let filters = &self.conv.filters;
        let lanes = A::Vector::LANES;
        let width = A::LAYOUT.panel;
        let taps = filters.taps();
        let filter_len = filters.inputs.iter().sum::<usize>() * taps;
        let matrix = filter_matrix::<N>();
        // A vector of filters is gathered after the products, as `[input channel][tap][lane]`.
        let gathered = products.row(self.tiling.input.points);
        for first_output in part_range(output_panel, width, filters.outputs).step_by(lanes) {
            let outputs = lanes.min(filters.outputs - first_output);
            for source in filters.source_channels() {
                // These are the padded input channels that are both in this panel and in this source.
                let first_row = (input_panel * width).max(source.padded_start);
                let rows = first_row..((input_panel + 1) * width).min(source.padded_start + source.count);
                if rows.is_empty() {
                    continue;
                }
                let first_input = source.start + first_row - source.padded_start;
                for (index, row) in rows.clone().enumerate() {
                    let start = products.start.add(row % width * width + first_output % width);
                    if filters.transposed {
                        let to = self.out.at((first_input + index) * filters.outputs + first_output);
                        A::Vector::load(start).store_or_add(to, outputs, self.accumulate);
                    } else {
                        let to = gathered.add(index * taps * lanes);
                        points_to_taps::<A::Vector, N>(Strided { start, ..products }, &matrix, taps, to);
                    }
                }
                if !filters.transposed {
                    let start = self.out.at(first_output * filter_len + first_input * taps);
                    let to = Strided { start, stride: filter_len };
                    scatter_rows::<A::Vector>(gathered, to, outputs, rows.len() * taps, self.accumulate);
                }
            }
        }
    }
}

/// Gᵀ u G, from a vector at each point to a vector at each tap. Without Winograd it is a copy.
///
/// # Safety
/// The CPU supports `V`, and `taps` is 9 unless `N` is 1. `points` has a readable vector in each of `N * N` rows, or of
/// `taps` rows if `N` is 1. `to` is writable for `taps` vectors.
#[inline(always)]
unsafe fn points_to_taps<V: Vector, const N: usize>(
    points: Strided,
    matrix: &[[f32; 3]; N],
    taps: usize,
    to: *mut f32,
) {
    if N == 1 {
        for tap in 0..taps {
            V::load(points.row(tap)).store(to.add(tap * V::LANES));
        }
        return;
    }
    let mut filter = [V::splat(0.0); 9];
    for y in 0..N {
        let mut horizontal = [V::splat(0.0); 3];
        for x in 0..N {
            let value = V::load(points.row(y * N + x));
            for tap in 0..3 {
                horizontal[tap] = value.scaled_add(matrix[x][tap], horizontal[tap]);
            }
        }
        for tap in 0..9 {
            filter[tap] = horizontal[tap % 3].scaled_add(matrix[y][tap / 3], filter[tap]);
        }
    }
    for tap in 0..9 {
        filter[tap].store(to.add(tap * V::LANES));
    }
}
