//! Writing out an [`Input`] that no convolution reads, optionally through a 2x2 average pool.

use super::buffer::map_len;
use super::dispatch::dispatch_vector;
use super::engine::Engine;
use super::pointer::SharedMut;
use super::pool::Pool;
use super::prologue::Input;
use super::simd::{Accuracy, Vector};
use super::split::part_range;

const PIXELS_PER_TASK: usize = 32;

/// Evaluates `input` into `out`. With `average`, each 2x2 square of pixels becomes its mean.
pub fn resample(engine: Engine, pool: &mut Pool, input: &Input, average: bool, out: &mut [f32]) {
    input.check();
    let [height, width] = input.pooled_size(average);
    let depth = input.depth();
    assert_eq!(out.len(), map_len([height, width], depth));
    let pixels = height * width;
    let out = SharedMut::new(out);
    // SAFETY: the CPU supports `V`, the input is checked, `out` has `depth` floats for each pixel, and each task has
    // its own pixels.
    dispatch_vector!(engine, V => unsafe {
        pool.run(pixels.div_ceil(PIXELS_PER_TASK), &|task, _| V::with_features(#[inline(always)] || {
            for pixel in part_range(task, PIXELS_PER_TASK, pixels) {
                write_pixel::<V>(input, pixel / width, pixel % width, average, out.at(pixel * depth));
            }
        }));
    });
}

/// Writes the output's pixel at `(y, x)`.
///
/// # Safety
/// The CPU supports `V`, `input` has passed its check, and `to` is writable for the input's depth.
#[inline(always)]
unsafe fn write_pixel<V: Vector>(input: &Input, y: usize, x: usize, average: bool, to: *mut f32) {
    if average {
        input.read::<V, 4>(
            std::array::from_fn(|corner| input.pixel(2 * y + corner / 2, 2 * x + corner % 2)),
            Accuracy::Full,
            None,
            #[inline(always)]
            |channel, [a, b, c, d]| ((a + b + c + d) * V::splat(0.25)).store(to.add(channel)),
        );
    } else {
        input.read::<V, 1>(
            [input.pixel(y, x)],
            Accuracy::Full,
            None,
            #[inline(always)]
            |channel, [value]| value.store(to.add(channel)),
        );
    }
}
