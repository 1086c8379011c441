//! Winograd's 3x3 convolution (Lavin and Gray 2016) on tiles of `N` x `N` inputs.
//!
//! `N = 4` interpolates at 0, ±1 and ∞. `N = 6` uses 0, ±2/3, ±3/2 and ∞, which amplify rounding
//! errors less than the usual ±1, ±2.

use std::ops::Range;

use super::arithmetic::{Arithmetic, encode_measured_row, measure, measured};
use super::buffer::LINE;
use super::conv::{Block, Blocking, Conv, Job, Method, even_part};
use super::engine::Engine;
use super::gemm::Product;
use super::vector::Vector;

const NEAR: f32 = 2.0 / 3.0;
const FAR: f32 = 1.5;

/// G, the matrix that takes three taps to the interpolation points.
pub fn filter_matrix<const N: usize>() -> [[f32; 3]; N] {
    let points: &[f32] = if N == 4 { &[0.0, 1.0, -1.0] } else { &[0.0, NEAR, -NEAR, FAR, -FAR] };
    std::array::from_fn(|point| {
        let Some(&at) = points.get(point) else { return [0.0, 0.0, 1.0] };
        let divisor: f32 = points.iter().filter(|&&other| other != at).map(|other| at - other).product();
        [1.0, at, at * at].map(|power| power / divisor)
    })
}

/// Bᵀ d, along one axis.
#[inline(always)]
pub fn transform_input<V: Vector, const N: usize>(d: [V; N]) -> [V; N] {
    let mut out = d;
    if N == 4 {
        (out[0], out[1], out[2], out[3]) = (d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]);
        return out;
    }
    const BOTH: f32 = -(NEAR * NEAR + FAR * FAR);
    out[0] = d[2].scaled_add(BOTH, d[0] + d[4]);
    out[5] = d[3].scaled_add(BOTH, d[1] + d[5]);
    for (index, point, other) in [(1, NEAR, FAR), (3, FAR, NEAR)] {
        let even = d[2].scaled_add(-other * other, d[4]);
        let odd = d[1].scaled_add(-other * other, d[3]);
        out[index] = odd.scaled_add(point, even);
        out[index + 1] = odd.scaled_add(-point, even);
    }
    out
}

/// Aᵀ m, along one axis. The first `N - 2` values are the result.
#[inline(always)]
fn transform_output<V: Vector, const N: usize>(m: [V; N]) -> [V; N] {
    let mut out = m;
    let (near_sum, near_difference) = (m[1] + m[2], m[1] - m[2]);
    if N == 4 {
        (out[0], out[1]) = (m[0] + near_sum, near_difference + m[3]);
        return out;
    }
    let (far_sum, far_difference) = (m[3] + m[4], m[3] - m[4]);
    out[0] = m[0] + near_sum + far_sum;
    out[1] = near_difference.scaled_add(NEAR, far_difference * m[0].constant(FAR));
    out[2] = near_sum.scaled_add(NEAR * NEAR, far_sum * m[0].constant(FAR * FAR));
    out[3] = near_difference.scaled_add(NEAR * NEAR * NEAR, far_difference.scaled_add(FAR * FAR * FAR, m[5]));
    out
}

/// A y, along one axis, for the first `N - 2` values: the transpose of [`transform_output`].
#[inline(always)]
pub fn transform_output_gradient<V: Vector, const N: usize>(y: [V; N]) -> [V; N] {
    let mut out = y;
    if N == 4 {
        (out[1], out[2], out[3]) = (y[0] + y[1], y[0] - y[1], y[1]);
    } else if N == 6 {
        for (index, point) in [(1, NEAR), (3, FAR)] {
            let (even, odd) = (y[2].scaled_add(point * point, y[0]), y[3].scaled_add(point * point, y[1]));
            (out[index], out[index + 1]) = (odd.scaled_add(point, even), odd.scaled_add(-point, even));
        }
        out[5] = y[3];
    }
    out
}

/// A block's rows are `[position][tile]`, and its products `[tile][position][panel]`.
pub struct Winograd<const N: usize>;

impl<const N: usize> Winograd<N> {
    /// Output pixels along a tile's side.
    const SIDE: usize = N - 2;

    fn tiles(size: [usize; 2]) -> [usize; 2] {
        size.map(|side| side.div_ceil(Self::SIDE))
    }

    /// Words from one position's rows to the next's. The extra line spreads them over cache sets.
    fn position_stride(tiles: usize, row_stride: usize) -> usize {
        tiles * row_stride + LINE
    }
}

impl<const N: usize> Method for Winograd<N> {
    fn blocking(conv: &Conv, engine: Engine) -> Blocking {
        let (layout, depth) = (engine.layout(), conv.filters.depth());
        let row_stride = layout.encoding.row_stride(depth);
        // More tiles use each weight more often, until their rows no longer stay in the cache.
        let fitting = engine.cache_bytes() / (4 * N * N * (row_stride + layout.panel));
        let most = if fitting >= 32 { 32 } else { 16 };
        let [down, across] = Self::tiles(conv.size);
        let across = even_part(across, 8);
        let down = even_part(down, most / across);
        Blocking {
            size: [down * Self::SIDE, across * Self::SIDE],
            rows_len: N * N * Self::position_stride(down * across, row_stride),
            temporary_len: ((N + 1) * N * (depth + LINE)).max(down * across * N * N * layout.panel),
        }
    }

    fn units(_conv: &Conv, block: Block) -> usize {
        Self::tiles(block.size).iter().product()
    }

    #[inline(always)]
    unsafe fn prepare<A: Arithmetic>(
        job: &Job,
        block: Block,
        units: Range<usize>,
        rows: *mut f32,
        temporary: *mut f32,
    ) {
        let [down, across] = Self::tiles(block.size);
        let (depth, row_stride) = (job.depth, A::ENCODING.row_stride(job.depth));
        let position_stride = Self::position_stride(down * across, row_stride);
        let [top, left] = [0, 1].map(|axis| block.origin[axis].wrapping_sub(job.conv.padding[axis]));
        // A ring of N columns, each transformed vertically; a tile shares two with its neighbour.
        let line = depth + LINE;
        let column = |x: usize| temporary.add(x % N * N * line);
        let unscaled = temporary.add(N * N * line);

        for tile in units.clone() {
            let (y, x) = (tile / across * Self::SIDE, tile % across * Self::SIDE);
            let shared = if x > 0 && tile > units.start { 2 } else { 0 };
            for x in x + shared..x + N {
                let mut pixels = [None; N];
                for row in 0..N {
                    pixels[row] = job.input.pixel(top.wrapping_add(y + row), left.wrapping_add(x));
                }
                let to = column(x);
                job.input.read::<A::Vector, N>(
                    pixels,
                    #[inline(always)]
                    |channel, values| {
                        let values = transform_input(values);
                        for row in 0..N {
                            values[row].store(to.add(row * line + channel));
                        }
                    },
                );
            }

            let columns: [*mut f32; N] = std::array::from_fn(|index| column(x + index));
            for row in 0..N {
                let encoded = rows.add(row * N * position_stride + tile * row_stride);
                let (to, to_stride) =
                    if A::ENCODING.is_scaled() { (unscaled, line) } else { (encoded, position_stride) };
                let mut squares = [A::Vector::splat(0.0); N];
                for channel in (0..depth).step_by(A::Vector::LANES) {
                    let mut values = squares;
                    for index in 0..N {
                        values[index] = A::Vector::load(columns[index].add(row * line + channel));
                    }
                    let values = transform_input(values);
                    for index in 0..N {
                        values[index].store(to.add(index * to_stride + channel));
                        squares[index] = measure::<A>(squares[index], values[index]);
                    }
                }
                if A::ENCODING.is_scaled() {
                    let mut sums = [0.0; N];
                    for index in 0..N {
                        sums[index] = measured::<A>([squares[index], A::Vector::splat(0.0)]);
                    }
                    for index in 0..N {
                        encode_measured_row::<A>(
                            to.add(index * line),
                            depth,
                            sums[index],
                            encoded.add(index * position_stride),
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<A: Arithmetic>(
        job: &Job,
        block: Block,
        panel: usize,
        weights: *const f32,
        rows: *const f32,
        products: *mut f32,
    ) {
        let [down, across] = Self::tiles(block.size);
        let (panel_width, row_stride) = (A::LAYOUT.panel, A::ENCODING.row_stride(job.depth));
        for position in 0..N * N {
            let rows = rows.add(position * Self::position_stride(down * across, row_stride));
            let product = Product {
                rows: down * across,
                depth: job.depth,
                panel: weights.add(position * A::LAYOUT.panel_len(job.depth)),
                out: products.add(position * panel_width),
                out_stride: N * N * panel_width,
                accumulate: false,
                prefetches: true,
            };
            product.run::<A>(
                #[inline(always)]
                |tile| rows.add(tile * row_stride),
            );
        }

        let (first, width) = (panel * panel_width, job.conv.size[1]);
        for channel in (first..job.epilogue.stride().min(first + panel_width)).step_by(A::Vector::LANES) {
            let mut writer = job.epilogue.writer::<A::Vector>(channel);
            let mut from = products.add(channel - first);
            for y in (0..block.size[0]).step_by(Self::SIDE) {
                for x in (0..block.size[1]).step_by(Self::SIDE) {
                    let mut halfway = [[A::Vector::splat(0.0); N]; N];
                    for column in 0..N {
                        let mut values = halfway[0];
                        for row in 0..N {
                            values[row] = A::Vector::load(from.add((row * N + column) * panel_width));
                        }
                        let values = transform_output(values);
                        for row in 0..Self::SIDE {
                            halfway[row][column] = values[row];
                        }
                    }
                    for row in 0..Self::SIDE.min(block.size[0] - y) {
                        let values = transform_output(halfway[row]);
                        let start = (block.origin[0] + y + row) * width + block.origin[1] + x;
                        for column in 0..Self::SIDE {
                            if x + column < block.size[1] {
                                writer.put(start + column, values[column]);
                            }
                        }
                    }
                    from = from.wrapping_add(N * N * panel_width);
                }
            }
            writer.finish(block.index);
        }
    }
}
