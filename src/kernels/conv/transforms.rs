//! Winograd's transforms for tiles of `N` x `N` inputs, in the notation of Lavin and Gray (2016).
//!
//! `N = 4` interpolates at 0, ±1 and ∞. `N = 6` uses 0, ±2/3, ±3/2 and ∞, which amplify rounding errors less than the
//! usual ±1 and ±2.
//!
//! `N = 3` convolves an input that is upsampled by repeating each pixel, and reads it before the upsampling. Along an
//! axis, the pixels a, b, c give the two outputs g₀(a − b) + s b and s b + g₂(c − b), where s is the sum of the taps.

use crate::kernels::simd::Vector;

/// The two positive interpolation points of `N = 6`.
const INNER: f32 = 2.0 / 3.0;
const OUTER: f32 = 1.5;

/// G, the matrix that takes three taps to the interpolation points.
#[inline(always)]
pub fn filter_matrix<const N: usize>() -> [[f32; 3]; N] {
    const { constant_filter_matrix() }
}

const fn constant_filter_matrix<const N: usize>() -> [[f32; 3]; N] {
    let points: &[f32] = if N == 4 { &[0.0, 1.0, -1.0] } else { &[0.0, INNER, -INNER, OUTER, -OUTER] };
    // The last point is infinity, where only the highest tap counts.
    let mut matrix = [[0.0, 0.0, 1.0]; N];
    let mut point = 0;
    while point + 1 < N {
        let at = points[point];
        let mut divisor = 1.0;
        let mut other = 0;
        while other < points.len() {
            divisor *= if other == point { 1.0 } else { at - points[other] };
            other += 1;
        }
        matrix[point] = match N {
            3 => [[1.0, 0.0, 0.0], [1.0; 3]][point],
            _ => [1.0 / divisor, at / divisor, at * at / divisor],
        };
        point += 1;
    }
    matrix
}

/// One row of G g Gᵀ, for a vector of filters whose nine taps are `stride` floats apart.
///
/// # Safety
/// The CPU supports `V`, and `taps.offset(tap * stride)` is readable for a vector for each `tap` below 9.
#[inline(always)]
pub unsafe fn transform_filter<V: Vector, const N: usize>(
    taps: *const f32,
    stride: isize,
    matrix: &[[f32; 3]; N],
    row: usize,
) -> [V; N] {
    let [top, middle, bottom] = matrix[row];
    let mut vertical = [V::splat(0.0); 3];
    for column in 0..3 {
        let tap = |y: usize| taps.offset((3 * y + column) as isize * stride);
        // The first and the last row of G each have only one entry that is not zero.
        vertical[column] = match row {
            0 => V::load(tap(0)) * V::splat(top),
            _ if row == N - 1 => V::load(tap(2)),
            _ => {
                V::load(tap(2)).scaled_add(bottom, V::load(tap(1)).scaled_add(middle, V::load(tap(0)) * V::splat(top)))
            }
        };
    }
    let mut out = [vertical[2]; N];
    out[0] = vertical[0] * V::splat(matrix[0][0]);
    // The points in between come in pairs of opposite sign, which share their even terms.
    for point in (1..N - 1).step_by(2) {
        let [left, middle, right] = matrix[point];
        let even = vertical[2].scaled_add(right, vertical[0] * V::splat(left));
        out[point] = vertical[1].scaled_add(middle, even);
        if N > 3 {
            out[point + 1] = vertical[1].scaled_add(-middle, even);
        }
    }
    out
}

/// Bᵀ d, along one axis.
#[inline(always)]
pub fn transform_input<V: Vector, const N: usize>(d: [V; N]) -> [V; N] {
    let mut out = d;
    if N == 3 {
        out[0] = d[0] - d[1];
        out[2] = d[2] - d[1];
        return out;
    }
    if N == 4 {
        out[0] = d[2] - d[0];
        out[1] = d[2] + d[1];
        out[2] = d[2] - d[1];
        out[3] = d[3] - d[1];
        return out;
    }
    const SUM_OF_SQUARES: f32 = INNER * INNER + OUTER * OUTER;
    out[0] = d[2].scaled_add(-SUM_OF_SQUARES, d[0] + d[4]);
    out[5] = d[3].scaled_add(-SUM_OF_SQUARES, d[1] + d[5]);
    for (index, point, other_point) in [(1, INNER, OUTER), (3, OUTER, INNER)] {
        let even = d[2].scaled_add(-other_point * other_point, d[4]);
        let odd = d[1].scaled_add(-other_point * other_point, d[3]);
        out[index] = odd.scaled_add(point, even);
        out[index + 1] = odd.scaled_add(-point, even);
    }
    out
}

/// Aᵀ m, along one axis. The result is in the first two values, or the first four for `N = 6`.
#[inline(always)]
pub fn transform_output<V: Vector, const N: usize>(m: [V; N]) -> [V; N] {
    let mut out = m;
    if N == 3 {
        out[0] = m[0] + m[1];
        out[1] = m[2] + m[1];
        return out;
    }
    let inner_sum = m[1] + m[2];
    let inner_difference = m[1] - m[2];
    if N == 4 {
        out[0] = m[0] + inner_sum;
        out[1] = inner_difference + m[3];
        return out;
    }
    let outer_sum = m[3] + m[4];
    let outer_difference = m[3] - m[4];
    out[0] = m[0] + inner_sum + outer_sum;
    out[1] = inner_difference.scaled_add(INNER, outer_difference * m[0].constant(OUTER));
    out[2] = inner_sum.scaled_add(INNER * INNER, outer_sum * m[0].constant(OUTER * OUTER));
    out[3] =
        inner_difference.scaled_add(INNER * INNER * INNER, outer_difference.scaled_add(OUTER * OUTER * OUTER, m[5]));
    out
}

/// A y, along one axis, of the first `N - 2` values. It is the transpose of [`transform_output`].
#[inline(always)]
pub fn transform_output_gradient<V: Vector, const N: usize>(y: [V; N]) -> [V; N] {
    let mut out = y;
    if N == 4 {
        out[1] = y[0] + y[1];
        out[2] = y[0] - y[1];
        out[3] = y[1];
    } else if N == 6 {
        for (index, point) in [(1, INNER), (3, OUTER)] {
            let even = y[2].scaled_add(point * point, y[0]);
            let odd = y[3].scaled_add(point * point, y[1]);
            out[index] = odd.scaled_add(point, even);
            out[index + 1] = odd.scaled_add(-point, even);
        }
        out[5] = y[3];
    }
    out
}
