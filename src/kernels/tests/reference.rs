//! Plain loops in `f64` that say what each kernel computes. Maps are `[channel][y][x]`.

use ndarray::{Array2, Array3, ArrayView4, Axis, s};

use crate::kernels::attention::Attention;
use crate::kernels::conv::Conv;

pub type FeatureMap = Array3<f64>;

pub fn group_norm(map: &FeatureMap, groups: usize, epsilon: f64) -> FeatureMap {
    let mut out = map.clone();
    for mut group in out.axis_chunks_iter_mut(Axis(0), map.dim().0 / groups) {
        let mean = group.mean().unwrap();
        let variance = group.var(0.0);
        group.mapv_inplace(|value| (value - mean) / (variance + epsilon).sqrt());
    }
    out
}

pub fn silu(map: &FeatureMap) -> FeatureMap {
    map.mapv(|value| value / (1.0 + (-value).exp()))
}

/// The value times the normal distribution's integral up to it, by the midpoint rule.
pub fn gelu(value: f64) -> f64 {
    const INTERVALS: u32 = 200;
    let width = value.clamp(-7.0, 7.0) / f64::from(INTERVALS);
    let densities = (0..INTERVALS).map(|at| (-0.5 * ((f64::from(at) + 0.5) * width).powi(2)).exp());
    value * (0.5 + width * densities.sum::<f64>() / std::f64::consts::TAU.sqrt())
}

pub fn upsample(map: &FeatureMap) -> FeatureMap {
    let (channels, height, width) = map.dim();
    FeatureMap::from_shape_fn((channels, 2 * height, 2 * width), |(c, y, x)| map[[c, y / 2, x / 2]])
}

pub fn average(map: &FeatureMap) -> FeatureMap {
    let (channels, height, width) = map.dim();
    FeatureMap::from_shape_fn((channels, height / 2, width / 2), |(c, y, x)| {
        map.slice(s![c, 2 * y..2 * y + 2, 2 * x..2 * x + 2]).sum() / 4.0
    })
}

pub fn conv(conv: &Conv, map: &FeatureMap, weights: ArrayView4<f64>) -> FeatureMap {
    FeatureMap::from_shape_fn((conv.filters.outputs, conv.size[0], conv.size[1]), |(output, y, x)| {
        let filter = weights.index_axis(Axis(0), output);
        filter
            .indexed_iter()
            .map(|((channel, dy, dx), weight)| weight * tap(conv, map, channel, [y, x], [dy, dx]))
            .sum()
    })
}

/// The weights' gradient, in their stored order, as the channels of one pixel.
pub fn weight_gradient(conv: &Conv, map: &FeatureMap, gradient: &FeatureMap) -> FeatureMap {
    let shape = (conv.filters.outputs, map.dim().0, conv.filters.kernel[0], conv.filters.kernel[1]);
    let weights = ndarray::Array4::from_shape_fn(shape, |(output, channel, dy, dx)| {
        let terms = gradient.index_axis(Axis(0), output);
        let terms = terms.indexed_iter().map(|((y, x), gradient)| gradient * tap(conv, map, channel, [y, x], [dy, dx]));
        terms.sum()
    });
    weights.into_shape_with_order((conv.filters.count(), 1, 1)).unwrap()
}

/// What one tap of the filter reads for one output pixel.
fn tap(conv: &Conv, map: &FeatureMap, channel: usize, pixel: [usize; 2], tap: [usize; 2]) -> f64 {
    let position = |axis: usize| (pixel[axis] * conv.stride[axis] + tap[axis]).wrapping_sub(conv.padding[axis]);
    map.get([channel, position(0), position(1)]).copied().unwrap_or(0.0)
}

/// Tokens lie along the last axis.
pub fn attention(attention: &Attention, query: &FeatureMap, key: &FeatureMap, value: &FeatureMap) -> FeatureMap {
    let mut out = query.clone();
    for head in 0..attention.heads {
        let head = s![head * attention.head_size..(head + 1) * attention.head_size, 0, ..];
        let head_of = |map: &FeatureMap| -> Array2<f64> { map.slice(head).to_owned() };
        let mut weights = head_of(query).t().dot(&head_of(key)) * f64::from(attention.scale);
        for (query, mut row) in weights.rows_mut().into_iter().enumerate() {
            if attention.is_causal {
                row.iter_mut().skip(query + 1).for_each(|score| *score = f64::NEG_INFINITY);
            }
            let maximum = row.fold(f64::MIN, |maximum, &score| maximum.max(score));
            row.mapv_inplace(|score| (score - maximum).exp());
            row /= row.sum();
        }
        out.slice_mut(head).assign(&head_of(value).dot(&weights.t()));
    }
    out
}
