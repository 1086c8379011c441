//! Normalisation of each token over its channels, and its gradient. The affine map that follows it is applied by the
//! prologue of whatever reads it.

use super::buffer::{CACHE_LINE, padded};
use super::dispatch::dispatch_vector;
use super::engine::Engine;
use super::gradient::GradientTarget;
use super::pointer::SharedMut;
use super::pool::Pool;
use super::simd::Vector;
use super::split::part_range;

const TOKENS_PER_TASK: usize = 32;

/// Writes the normalised `values` to `out`.
pub fn layer_norm(engine: Engine, pool: &mut Pool, values: &[f32], channels: usize, epsilon: f32, out: &mut [f32]) {
    run_pass(engine, pool, values, channels, epsilon, None, GradientTarget { values: out, accumulate: false });
}

/// Takes the `gradient` of the normalised `values` to that of the values themselves.
pub fn layer_norm_gradient(
    engine: Engine,
    pool: &mut Pool,
    values: &[f32],
    channels: usize,
    epsilon: f32,
    gradient: &[f32],
    target: GradientTarget,
) {
    run_pass(engine, pool, values, channels, epsilon, Some(gradient), target);
}

/// Both passes start from the same statistics. It is the backward one if there is a `gradient`.
fn run_pass(
    engine: Engine,
    pool: &mut Pool,
    values: &[f32],
    channels: usize,
    epsilon: f32,
    gradient: Option<&[f32]>,
    target: GradientTarget,
) {
    assert_eq!(target.values.len(), values.len());
    assert!(gradient.is_none_or(|gradient| gradient.len() == values.len()));
    let tokens = values.len() / padded(channels);
    let out = SharedMut::new(target.values);
    let args = LayerNormArgs { values, channels, epsilon, gradient, out, accumulate: target.accumulate };
    // SAFETY: the CPU supports `V`, all three maps are asserted to have `tokens` tokens, and each task has its own.
    dispatch_vector!(engine, V => unsafe {
        pool.run(tokens.div_ceil(TOKENS_PER_TASK), &|task, _| V::with_features(#[inline(always)] || {
            for token in part_range(task, TOKENS_PER_TASK, tokens) {
                args.run_token::<V>(token);
            }
        }));
    });
}

struct LayerNormArgs<'a> {
    values: &'a [f32],
    channels: usize,
    epsilon: f32,
    gradient: Option<&'a [f32]>,
    out: SharedMut,
    accumulate: bool,
}

impl LayerNormArgs<'_> {
    /// With d = x − mean(x) and r = 1 / √(mean(d²) + ε), the output is r d. For its gradient g, that of x is
    /// r (g − mean(g) − r² mean(g d) d).
    ///
    /// # Safety
    /// The CPU supports `V`. `token` is within the values, the gradient and the output, and no other thread writes it.
    #[inline(always)]
    unsafe fn run_token<V: Vector>(&self, token: usize) {
        const ONES: [f32; CACHE_LINE] = [1.0; CACHE_LINE];
        let Self { channels, gradient, .. } = *self;
        let stride = padded(channels);
        let start = token * stride;
        let values = self.values.as_ptr().add(start);
        let inverse_count = 1.0 / channels as f32;

        let mut sum = V::splat(0.0);
        for at in (0..stride).step_by(V::LANES) {
            sum = sum + V::load(values.add(at));
        }
        let mean = V::splat(sum.reduce_sum() * inverse_count);

        let mut squares = V::splat(0.0);
        let mut gradient_sum = V::splat(0.0);
        let mut gradient_dot_deviation = V::splat(0.0);
        for at in (0..channels).step_by(V::LANES) {
            // The mask keeps the padding out of the variance.
            let mask = V::load_partial(ONES.as_ptr(), channels - at);
            let deviation = (V::load(values.add(at)) - mean) * mask;
            squares = deviation.mul_add(deviation, squares);
            if let Some(gradient) = gradient {
                let gradient = V::load(gradient.as_ptr().add(start + at));
                gradient_sum = gradient_sum + gradient;
                gradient_dot_deviation = gradient.mul_add(deviation, gradient_dot_deviation);
            }
        }
        let inverse_std = 1.0 / (squares.reduce_sum() * inverse_count + self.epsilon).sqrt();
        let gradient_mean = V::splat(gradient_sum.reduce_sum() * inverse_count);
        let deviation_factor = -gradient_dot_deviation.reduce_sum() * inverse_count * inverse_std * inverse_std;

        for at in (0..channels).step_by(V::LANES) {
            let mut value = V::load(values.add(at)) - mean;
            if let Some(gradient) = gradient {
                value = value.scaled_add(deviation_factor, V::load(gradient.as_ptr().add(start + at)) - gradient_mean);
            }
            (value * V::splat(inverse_std)).store_or_add(self.out.at(start + at), channels - at, self.accumulate);
        }
        self.out.at(start + channels).write_bytes(0, stride - channels);
    }
}
