//! Plain loops in `f64` that say what each kernel computes. Maps are `[channel][y][x]`.

use ndarray::{Array2, Array3, ArrayView4, Axis, s};

use super::{Attention, Conv};

pub type Map = Array3<f64>;

pub fn group_norm(map: &Map, groups: usize, epsilon: f64) -> Map {
    let mut out = map.clone();
    for mut group in out.axis_chunks_iter_mut(Axis(0), map.dim().0 / groups) {
        let (mean, variance) = (group.mean().unwrap(), group.var(0.0));
        group.mapv_inplace(|value| (value - mean) / (variance + epsilon).sqrt());
    }
    out
}

pub fn silu(map: &Map) -> Map {
    map.mapv(|value| value / (1.0 + (-value).exp()))
}

pub fn upsample(map: &Map) -> Map {
    let (channels, height, width) = map.dim();
    Map::from_shape_fn((channels, 2 * height, 2 * width), |(c, y, x)| map[[c, y / 2, x / 2]])
}

pub fn average(map: &Map) -> Map {
    let (channels, height, width) = map.dim();
    Map::from_shape_fn((channels, height / 2, width / 2), |(c, y, x)| {
        map.slice(s![c, 2 * y..2 * y + 2, 2 * x..2 * x + 2]).sum() / 4.0
    })
}

pub fn conv(conv: &Conv, map: &Map, weights: ArrayView4<f64>) -> Map {
    Map::from_shape_fn((conv.filters.outputs, conv.size[0], conv.size[1]), |(output, y, x)| {
        let filter = weights.index_axis(Axis(0), output);
        filter
            .indexed_iter()
            .map(|((channel, dy, dx), weight)| weight * tap(conv, map, channel, [y, x], [dy, dx]))
            .sum()
    })
}

/// The weights' gradient, in their stored order, as the channels of one pixel.
pub fn weight_gradient(conv: &Conv, map: &Map, gradient: &Map) -> Map {
    let shape = (conv.filters.outputs, map.dim().0, conv.filters.kernel[0], conv.filters.kernel[1]);
    let weights = ndarray::Array4::from_shape_fn(shape, |(output, channel, dy, dx)| {
        let terms = gradient.index_axis(Axis(0), output);
        let terms = terms.indexed_iter().map(|((y, x), gradient)| gradient * tap(conv, map, channel, [y, x], [dy, dx]));
        terms.sum()
    });
    weights.into_shape_with_order((conv.filters.count(), 1, 1)).unwrap()
}

/// What one tap of the filter reads for one output pixel.
fn tap(conv: &Conv, map: &Map, channel: usize, pixel: [usize; 2], tap: [usize; 2]) -> f64 {
    let [y, x] = [0, 1].map(|axis| (pixel[axis] * conv.stride[axis] + tap[axis]).wrapping_sub(conv.padding[axis]));
    map.get([channel, y, x]).copied().unwrap_or(0.0)
}

/// Tokens lie along the last axis.
pub fn attention(attention: &Attention, [query, key, value]: [&Map; 3]) -> Map {
    let mut out = query.clone();
    for head in 0..attention.heads {
        let head = s![head * attention.head_size..(head + 1) * attention.head_size, 0, ..];
        let of = |map: &Map| -> Array2<f64> { map.slice(head).to_owned() };
        let mut weights = of(query).t().dot(&of(key)) * f64::from(attention.scale);
        for mut row in weights.rows_mut() {
            let peak = row.fold(f64::MIN, |peak, &score| peak.max(score));
            row.mapv_inplace(|score| (score - peak).exp());
            row /= row.sum();
        }
        out.slice_mut(head).assign(&of(value).dot(&weights.t()));
    }
    out
}
