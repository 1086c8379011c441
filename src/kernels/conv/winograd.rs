//! Winograd's 3x3 convolution (Lavin and Gray 2016) on tiles of `N` x `N` inputs.
//!
//! Each tile is transformed to `N` x `N` *points*. At each point there is one matrix product over the input channels,
//! and the products are transformed back to output pixels.

use std::ops::Range;

use super::block::{Block, BlockKernel, BlockScratch, Blocking, ConvArgs, Purpose};
use super::layer::Conv;
use super::transforms::{transform_input, transform_output};
use crate::kernels::buffer::CACHE_LINE;
use crate::kernels::encode::{encode_row_with_norm, reduce_squared_norm, update_squared_norm};
use crate::kernels::engine::Engine;
use crate::kernels::gemm::Gemm;
use crate::kernels::layout::Word;
use crate::kernels::pointer::Strided;
use crate::kernels::prologue::Input;
use crate::kernels::simd::{Accuracy, Arithmetic, Vector};
use crate::kernels::split::even_part_size;

/// A block's rows are `[point][tile]`, and its products are `[tile][point][panel column]`.
pub struct Winograd<const N: usize>;

/// A 3x3 convolution of an input that is upsampled by 2, which reads the input before the upsampling.
pub type UpsampleConv = Winograd<3>;
/// F(2x2, 3x3).
pub type Winograd2 = Winograd<4>;
/// F(4x4, 3x3).
pub type Winograd4 = Winograd<6>;

/// The tiles of a block or of a whole map.
#[derive(Clone, Copy)]
struct TileGrid {
    down: usize,
    across: usize,
}

impl TileGrid {
    #[inline(always)]
    fn count(self) -> usize {
        self.down * self.across
    }

    /// The words from one point's rows to the next point's. The extra line spreads the points over the cache's sets.
    #[inline(always)]
    fn point_stride(self, row_stride: usize) -> usize {
        self.count() * row_stride + CACHE_LINE
    }
}

/// The temporary memory of `prepare`, which is `N + 1` groups of `N` rows of channels.
///
/// The first `N` groups are a ring buffer of input columns that have been transformed vertically, because a tile shares
/// two columns with its left neighbour. The last group holds points that have yet to be encoded.
#[derive(Clone, Copy)]
struct TileBuffer<const N: usize> {
    start: *mut f32,
    depth: usize,
}

impl<const N: usize> TileBuffer<N> {
    /// The extra line keeps the rows out of each other's cache sets.
    #[inline(always)]
    fn stride(depth: usize) -> usize {
        depth + CACHE_LINE
    }

    fn required_len(depth: usize) -> usize {
        (N + 1) * N * Self::stride(depth)
    }

    #[inline(always)]
    fn group(self, index: usize) -> Strided {
        let stride = Self::stride(self.depth);
        Strided { start: self.start.wrapping_add(index * N * stride), stride }
    }

    /// The place of the block's input column `x`.
    #[inline(always)]
    fn column(self, x: usize) -> Strided {
        self.group(x % N)
    }

    #[inline(always)]
    fn unencoded_points(self) -> Strided {
        self.group(N)
    }
}

// SAFETY: a unit is a tile, and has a row of its own at each of the `N * N` points in `rows_len`. `temporary_len`
// covers a `TileBuffer` in `prepare`, and the products of a whole block in `multiply`.
unsafe impl<const N: usize> BlockKernel for Winograd<N> {
    fn blocking(conv: &Conv, engine: Engine) -> Blocking {
        let layout = engine.layout();
        let depth = conv.filters.depth();
        let row_stride = layout.encoding.row_stride(depth);
        // More tiles use each weight more often, until their rows and products no longer stay in the cache.
        let tiles_in_cache = engine.cache_bytes() / (4 * N * N * (row_stride + layout.panel));
        let max_tiles = if tiles_in_cache >= 32 { 32 } else { 16 };
        let map_tiles = Self::tiles(conv.size[0], conv.size[1]);
        let across = even_part_size(map_tiles.across, 8);
        let tiles = TileGrid { down: even_part_size(map_tiles.down, max_tiles / across), across };
        Blocking {
            height: tiles.down * Self::OUTPUT_SIDE,
            width: tiles.across * Self::OUTPUT_SIDE,
            rows_len: N * N * tiles.point_stride(row_stride),
            sum_rows: tiles.count() * N * N,
            temporary_len: TileBuffer::<N>::required_len(depth).max(tiles.count() * N * N * layout.panel),
        }
    }

    fn unit_count(_conv: &Conv, block: Block) -> usize {
        Self::tiles(block.height, block.width).count()
    }

    fn sum_rows(block: Block) -> usize {
        Self::tiles(block.height, block.width).count() * N * N
    }

    #[inline(always)]
    unsafe fn prepare<A: Arithmetic>(args: &ConvArgs, block: Block, units: Range<usize>, scratch: BlockScratch) {
        let tiles = Self::tiles(block.height, block.width);
        let row_stride = A::ENCODING.row_stride(args.depth);
        let point_stride = tiles.point_stride(row_stride);
        let top = (block.top / Self::OUTPUT_SIDE * Self::INPUT_STEP).wrapping_sub(args.conv.padding[0]);
        let left = (block.left / Self::OUTPUT_SIDE * Self::INPUT_STEP).wrapping_sub(args.conv.padding[1]);
        let input = if N == 3 { args.input.before_upsampling() } else { *args.input };
        let buffer = TileBuffer::<N> { start: scratch.temporary, depth: args.depth };
        let is_shared_block = units.len() < tiles.count();

        for tile in units.clone() {
            let y = tile / tiles.across * Self::INPUT_STEP;
            let x = tile % tiles.across * Self::INPUT_STEP;
            let reused_columns = if x > 0 && tile > units.start { 2 } else { 0 };
            for x in x + reused_columns..x + N {
                let column = buffer.column(x);
                Self::transform_column::<A>(&input, args.factors, top.wrapping_add(y), left.wrapping_add(x), column);
            }

            let columns: [*mut f32; N] = std::array::from_fn(|index| buffer.column(x + index).start);
            for row in 0..N {
                let start = scratch.rows.add(row * N * point_stride + tile * row_stride);
                let encoded = Strided { start, stride: point_stride };
                // Other cores still hold a shared block's rows from the last layer, and a store would wait for them.
                // So the next tile's rows are prefetched for writing.
                if is_shared_block && tile + 1 < units.end {
                    for point in 0..N {
                        for at in (0..row_stride).step_by(CACHE_LINE) {
                            A::Vector::prefetch_for_write(encoded.row(point).add(row_stride + at).cast());
                        }
                    }
                }
                Self::transform_row::<A>(buffer, &columns, row, encoded);
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<A: Arithmetic>(
        args: &ConvArgs,
        block: Block,
        purpose: Purpose,
        weights: *const Word,
        scratch: BlockScratch,
    ) {
        let tiles = Self::tiles(block.height, block.width);
        let panel_width = A::LAYOUT.panel;
        let first_channel = purpose.next_output_panel() * panel_width;
        let row_stride = A::ENCODING.row_stride(args.depth);
        let point_stride = tiles.point_stride(row_stride);
        let panel_len = A::LAYOUT.panel_len(args.depth);
        let products = scratch.temporary;

        // Each point prefetches an equal share of the output, which spreads the memory traffic over the products.
        let mut pixels = block.pixels(args.conv.size[1]);
        let pixels_per_point = (block.height * block.width).div_ceil(N * N);
        for point in 0..N * N {
            for pixel in pixels.by_ref().take(pixels_per_point) {
                args.epilogue.prefetch::<A::Vector>(pixel, first_channel, panel_width);
            }
            let rows = scratch.rows.add(point * point_stride);
            let gemm = Gemm {
                rows: tiles.count(),
                depth: args.depth,
                panel: weights.add(point * panel_len),
                out: Strided { start: products.add(point * panel_width), stride: N * N * panel_width },
                accumulate: false,
                prefetch_next_panel: true,
            };
            gemm.run::<A>(
                #[inline(always)]
                |tile| rows.add(tile * row_stride),
            );
        }

        if !purpose.complete::<A>(products) {
            return;
        }
        let end_channel = args.epilogue.stride().min(first_channel + panel_width);
        for channel in (first_channel..end_channel).step_by(A::Vector::LANES) {
            Self::write_tiles::<A>(args, block, channel, products.add(channel - first_channel));
        }
    }
}

impl<const N: usize> Winograd<N> {
    /// The output pixels along a tile's side.
    const OUTPUT_SIDE: usize = if N == 3 { 2 } else { N - 2 };
    /// The input pixels from one tile to the next.
    const INPUT_STEP: usize = N - 2;

    #[inline(always)]
    fn tiles(height: usize, width: usize) -> TileGrid {
        TileGrid { down: height.div_ceil(Self::OUTPUT_SIDE), across: width.div_ceil(Self::OUTPUT_SIDE) }
    }

    /// Reads the `N` pixels from `(y, x)` downwards, and writes their vertical transform to `to`.
    ///
    /// # Safety
    /// The CPU supports `A`, `input` has passed its check, and `factors` has the input's depth. Each of the `N` rows of
    /// `to` is writable for that depth.
    #[inline(always)]
    unsafe fn transform_column<A: Arithmetic>(input: &Input, factors: Option<&[f32]>, y: usize, x: usize, to: Strided) {
        let mut pixels = [None; N];
        for row in 0..N {
            pixels[row] = input.pixel(y.wrapping_add(row), x);
        }
        input.read::<A::Vector, N>(
            pixels,
            Accuracy::for_encoding(A::ENCODING),
            factors,
            #[inline(always)]
            |channel, values| {
                let values = transform_input(values);
                for row in 0..N {
                    values[row].store(to.row(row).add(channel));
                }
            },
        );
    }

    /// Transforms one row of a tile horizontally, and encodes the `N` points that result.
    ///
    /// # Safety
    /// The CPU supports `A`, `buffer` has its required length, `columns` are the starts of columns in it, and `row` is
    /// below `N`. Each of the `N` rows of `encoded` is writable for an encoded row of the buffer's depth.
    #[inline(always)]
    unsafe fn transform_row<A: Arithmetic>(
        buffer: TileBuffer<N>,
        columns: &[*mut f32; N],
        row: usize,
        encoded: Strided,
    ) {
        // Points in `f32` need no encoding, so they go straight into the rows.
        let points = if A::ENCODING.is_scaled() { buffer.unencoded_points() } else { encoded };
        let row_start = row * TileBuffer::<N>::stride(buffer.depth);
        let zero = A::Vector::splat(0.0);
        let mut partial_norms = [zero; N];
        for channel in (0..buffer.depth).step_by(A::Vector::LANES) {
            let mut values = [zero; N];
            for column in 0..N {
                values[column] = A::Vector::load(columns[column].add(row_start + channel));
            }
            let values = transform_input(values);
            for point in 0..N {
                values[point].store(points.row(point).add(channel));
                partial_norms[point] = update_squared_norm::<A>(partial_norms[point], values[point]);
            }
        }
        if A::ENCODING.is_scaled() {
            let mut squared_norms = [0.0; N];
            for point in 0..N {
                squared_norms[point] = reduce_squared_norm::<A>(partial_norms[point], zero);
            }
            for point in 0..N {
                encode_row_with_norm::<A>(points.row(point), buffer.depth, squared_norms[point], encoded.row(point));
            }
        }
    }

    /// Transforms a vector of channels of every tile back to pixels, and passes them through the epilogue.
    ///
    /// # Safety
    /// The CPU supports `A`, and `block` is one of the layer's. `channel` starts a vector below the epilogue's stride,
    /// and no other thread writes it in this block. `products` points to that channel in the block's products.
    #[inline(always)]
    unsafe fn write_tiles<A: Arithmetic>(args: &ConvArgs, block: Block, channel: usize, mut products: *const f32) {
        let map_width = args.conv.size[1];
        let mut writer = args.epilogue.writer::<A::Vector>(channel);
        for y in (0..block.height).step_by(Self::OUTPUT_SIDE) {
            for x in (0..block.width).step_by(Self::OUTPUT_SIDE) {
                let mut transformed_vertically = [[A::Vector::splat(0.0); N]; N];
                for column in 0..N {
                    let mut values = [A::Vector::splat(0.0); N];
                    for row in 0..N {
                        values[row] = A::Vector::load(products.add((row * N + column) * A::LAYOUT.panel));
                    }
                    let values = transform_output(values);
                    for row in 0..Self::OUTPUT_SIDE {
                        transformed_vertically[row][column] = values[row];
                    }
                }
                for row in 0..Self::OUTPUT_SIDE.min(block.height - y) {
                    let values = transform_output(transformed_vertically[row]);
                    let first_pixel = (block.top + y + row) * map_width + block.left + x;
                    for column in 0..Self::OUTPUT_SIDE {
                        if x + column < block.width {
                            writer.write(first_pixel + column, values[column]);
                        }
                    }
                }
                products = products.wrapping_add(N * N * A::LAYOUT.panel);
            }
        }
        writer.finish(block.index);
    }
}
