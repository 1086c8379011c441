//! Winograd's 3x3 convolution (Lavin and Gray 2016) on tiles of `N` x `N` inputs.
//!
//! `N = 4` interpolates at 0, ±1 and ∞. `N = 6` uses 0, ±2/3, ±3/2 and ∞, which amplify rounding
//! errors less than the usual ±1, ±2.
//!
//! `N = 3` convolves an input whose pixels are doubled, and reads it before that. Along an axis, pixels
//! a, b, c give the outputs g₀(a − b) + s b and s b + g₂(c − b), where s is the sum of the taps.

use std::ops::Range;

use super::arithmetic::{Arithmetic, encode_measured_row, measure, measured};
use super::buffer::LINE;
use super::conv::{Block, Blocking, Conv, Job, Method, even_part};
use super::engine::Engine;
use super::gemm::Product;
use super::prologue::Input;
use super::vector::Vector;

const NEAR: f32 = 2.0 / 3.0;
const FAR: f32 = 1.5;

/// G, the matrix that takes three taps to the interpolation points.
pub fn filter_matrix<const N: usize>() -> [[f32; 3]; N] {
    if N == 3 {
        return std::array::from_fn(|point| [[1.0, 0.0, 0.0], [1.0; 3], [0.0, 0.0, 1.0]][point]);
    }
    let points: &[f32] = if N == 4 { &[0.0, 1.0, -1.0] } else { &[0.0, NEAR, -NEAR, FAR, -FAR] };
    std::array::from_fn(|point| {
        let Some(&at) = points.get(point) else { return [0.0, 0.0, 1.0] };
        let divisor: f32 = points.iter().filter(|&&other| other != at).map(|other| at - other).product();
        [1.0, at, at * at].map(|power| power / divisor)
    })
}

/// One row of G g Gᵀ, for a vector of filters whose nine taps lie `stride` floats apart.
#[inline(always)]
pub unsafe fn transform_filter<V: Vector, const N: usize>(
    (taps, stride): (*const f32, isize),
    matrix: &[[f32; 3]; N],
    row: usize,
) -> [V; N] {
    let (mut mixed, [top, middle, bottom]) = ([V::splat(0.0); 3], matrix[row]);
    for column in 0..3 {
        let tap = |y: usize| taps.offset((3 * y + column) as isize * stride);
        mixed[column] = match row {
            0 => V::load(tap(0)) * V::splat(top),
            _ if row == N - 1 => V::load(tap(2)),
            _ => {
                V::load(tap(2)).scaled_add(bottom, V::load(tap(1)).scaled_add(middle, V::load(tap(0)) * V::splat(top)))
            }
        };
    }
    let mut out = [mixed[2]; N];
    out[0] = mixed[0] * V::splat(matrix[0][0]);
    for index in (1..N - 1).step_by(2) {
        let [left, middle, right] = matrix[index];
        let even = mixed[2].scaled_add(right, mixed[0] * V::splat(left));
        out[index] = mixed[1].scaled_add(middle, even);
        if N > 3 {
            out[index + 1] = mixed[1].scaled_add(-middle, even);
        }
    }
    out
}

/// Bᵀ d, along one axis.
#[inline(always)]
pub fn transform_input<V: Vector, const N: usize>(d: [V; N]) -> [V; N] {
    let mut out = d;
    if N == 3 {
        (out[0], out[2]) = (d[0] - d[1], d[2] - d[1]);
        return out;
    }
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

/// Aᵀ m, along one axis. The first values are the result.
#[inline(always)]
fn transform_output<V: Vector, const N: usize>(m: [V; N]) -> [V; N] {
    let mut out = m;
    if N == 3 {
        (out[0], out[1]) = (m[0] + m[1], m[2] + m[1]);
        return out;
    }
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
    const SIDE: usize = if N == 3 { 2 } else { N - 2 };
    /// Input pixels from one tile to the next.
    const STEP: usize = N - 2;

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
        let [top, left] =
            [0, 1].map(|axis| (block.origin[axis] / Self::SIDE * Self::STEP).wrapping_sub(job.conv.padding[axis]));
        let input =
            if N == 3 { Input { size: job.input.source_size(), upsample: false, ..*job.input } } else { *job.input };
        // A ring of N columns, each transformed vertically; a tile shares two with its neighbour.
        let line = depth + LINE;
        let column = |x: usize| temporary.add(x % N * N * line);
        let unscaled = temporary.add(N * N * line);

        for tile in units.clone() {
            let (y, x) = (tile / across * Self::STEP, tile % across * Self::STEP);
            let shared = if x > 0 && tile > units.start { 2 } else { 0 };
            for x in x + shared..x + N {
                let mut pixels = [None; N];
                for row in 0..N {
                    pixels[row] = input.pixel(top.wrapping_add(y + row), left.wrapping_add(x));
                }
                let to = column(x);
                input.read::<A::Vector, N>(
                    pixels,
                    A::ENCODING.is_scaled().then_some(job.factors),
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
                // In a block that threads share, other cores still hold the last layer's rows.
                if units.len() < down * across && tile + 1 < units.end {
                    for index in 0..N {
                        for at in (0..row_stride).step_by(LINE) {
                            A::Vector::prefetch_to_write(encoded.add(index * position_stride + row_stride + at).cast());
                        }
                    }
                }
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
        let position_stride = Self::position_stride(down * across, row_stride);
        let (mut pixels, share) = (block.pixels(job.conv.size[1]), (block.size[0] * block.size[1]).div_ceil(N * N));
        let len = A::LAYOUT.panel_len(job.depth);
        for position in 0..N * N {
            for pixel in pixels.by_ref().take(share) {
                job.epilogue.prefetch::<A::Vector>(pixel, panel * panel_width, panel_width);
            }
            let rows = rows.add(position * position_stride);
            let product = Product {
                rows: down * across,
                depth: job.depth,
                panel: weights.add(position * len),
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
