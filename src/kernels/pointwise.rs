//! Activations, sums and products that are not fused into a convolution, and their gradients.

use serde::{Deserialize, Serialize};

use super::activation::{Activated, Nonlinearity};
use super::buffer::{map_len, padded};
use super::dispatch::dispatch_vector;
use super::engine::Engine;
use super::pointer::SharedMut;
use super::pool::Pool;
use super::simd::Vector;
use super::split::part_range;

const VALUES_PER_TASK: usize = 1 << 13;

/// Where an operand's channels lie in its feature map.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChannelSlice {
    pub start: usize,
    /// The channels of the whole map.
    pub map_channels: usize,
}

impl ChannelSlice {
    /// The index of its first channel at this pixel.
    #[inline(always)]
    fn index_at(self, pixel: usize) -> usize {
        pixel * padded(self.map_channels) + self.start
    }
}

/// An activation of one operand, and then optionally its sum or product with a second one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pointwise {
    pub channels: usize,
    pub activation: Nonlinearity,
    /// One operand or two.
    pub parts: Vec<ChannelSlice>,
    /// Whether the second operand is multiplied, and not added.
    pub multiplies: bool,
}

#[derive(Clone, Copy)]
enum Pass<'a> {
    Forward,
    /// From the gradient of the output to that of operand number `part`.
    Backward {
        part: usize,
        gradient: &'a [f32],
    },
}

impl Pointwise {
    /// `maps` has the feature map of each operand.
    pub fn run(&self, engine: Engine, pool: &mut Pool, maps: &[&[f32]], out: &mut [f32]) {
        self.run_pass(engine, pool, maps, Pass::Forward, out);
    }

    /// Adds the gradient of operand number `part` to `target`, which is the gradient of that operand's whole map.
    pub fn add_gradient(
        &self,
        engine: Engine,
        pool: &mut Pool,
        maps: &[&[f32]],
        part: usize,
        gradient: &[f32],
        target: &mut [f32],
    ) {
        self.run_pass(engine, pool, maps, Pass::Backward { part, gradient }, target);
    }

    fn run_pass(&self, engine: Engine, pool: &mut Pool, maps: &[&[f32]], pass: Pass, out: &mut [f32]) {
        let stride = padded(self.channels);
        let pixels = maps[0].len() / padded(self.parts[0].map_channels);
        assert_eq!(maps.len(), self.parts.len());
        for (part, map) in self.parts.iter().zip(maps) {
            assert!(part.start <= part.map_channels && self.channels <= part.map_channels - part.start);
            assert_eq!(map.len(), map_len([1, pixels], part.map_channels));
        }
        match pass {
            Pass::Forward => assert_eq!(out.len(), pixels * stride),
            Pass::Backward { part, gradient } => {
                assert_eq!(gradient.len(), pixels * stride);
                assert_eq!(out.len(), maps[part].len());
            }
        }
        let out = SharedMut::new(out);
        let pixels_per_task = VALUES_PER_TASK.div_ceil(stride);
        // SAFETY: the CPU supports `V`, every map is asserted to have `pixels` pixels, and each task has its own.
        dispatch_vector!(engine, V => unsafe {
            pool.run(pixels.div_ceil(pixels_per_task), &|task, _| V::with_features(#[inline(always)] || {
                for pixel in part_range(task, pixels_per_task, pixels) {
                    self.run_pixel::<V>(maps, pass, pixel, out);
                }
            }));
        });
    }

    /// # Safety
    /// The CPU supports `V`, and each operand's channels lie within its map's. `pixel` is within every map, the
    /// gradient and `out`, and no other thread writes it. `out` is shaped as the output, or going backward as the
    /// operand's map.
    #[inline(always)]
    unsafe fn run_pixel<V: Vector>(&self, maps: &[&[f32]], pass: Pass, pixel: usize, out: SharedMut) {
        let channels = self.channels;
        let output_start = pixel * padded(channels);
        let last = self.parts.len() - 1;
        let first_operand = maps[0].as_ptr().add(self.parts[0].index_at(pixel));
        let second_operand = maps[last].as_ptr().add(self.parts[last].index_at(pixel));
        for at in (0..channels).step_by(V::LANES) {
            let lanes = channels - at;
            let Activated { value, derivative } =
                self.activation.evaluate(V::load_partial(first_operand.add(at), lanes));
            let second = if last == 0 { V::splat(0.0) } else { V::load_partial(second_operand.add(at), lanes) };
            match pass {
                Pass::Forward => {
                    let result = if self.multiplies { value * second } else { value + second };
                    result.store_partial(out.at(output_start + at), lanes);
                }
                Pass::Backward { part, gradient } => {
                    let partial_derivative = match (part, self.multiplies) {
                        (0, true) => derivative * second,
                        (0, false) => derivative,
                        (_, true) => value,
                        (_, false) => V::splat(1.0),
                    };
                    let result = V::load(gradient.as_ptr().add(output_start + at)) * partial_derivative;
                    result.store_or_add(out.at(self.parts[part].index_at(pixel) + at), lanes, true);
                }
            }
        }
        if matches!(pass, Pass::Forward) {
            out.at(output_start + channels).write_bytes(0, padded(channels) - channels);
        }
    }
}
