//! Writes out an [`Input`] that no convolution reads, optionally halved by averaging.

use super::buffer::Disjoint;
use super::engine::{Engine, dispatch_vector};
use super::pool::Pool;
use super::prologue::Input;
use super::vector::Vector;

/// Pixels in one task.
const PIXELS: usize = 32;

/// Evaluates `input` into `out`. With `average`, each 2x2 square of pixels becomes its mean.
pub fn resample(engine: Engine, pool: &mut Pool, input: &Input, average: bool, out: &mut [f32]) {
    input.check();
    let [height, width] = input.size.map(|side| side >> usize::from(average));
    let depth = input.depth();
    assert_eq!(out.len(), height * width * depth);
    let out = Disjoint::new(out);
    // SAFETY: the engine's instructions exist, the lengths are checked, and a task has its own pixels.
    dispatch_vector!(engine, V => pool.run((height * width).div_ceil(PIXELS), &|task, _| unsafe {
        V::compile(#[inline(always)] || {
            for pixel in task * PIXELS..(height * width).min((task + 1) * PIXELS) {
                let (y, x, to) = (pixel / width, pixel % width, out.at(pixel * depth));
                if average {
                    let square = [0, 1, 2, 3].map(|corner| input.pixel(2 * y + corner / 2, 2 * x + corner % 2));
                    input.read::<V, 4>(square, None, #[inline(always)] |channel, [a, b, c, d]| {
                        ((a + b + c + d) * V::splat(0.25)).store(to.add(channel));
                    });
                } else {
                    input.read::<V, 1>([input.pixel(y, x)], None, #[inline(always)] |channel, [value]| value.store(to.add(channel)));
                }
            }
        })
    }));
}
