//! Engines, random inputs and comparisons that the tests share.

use ndarray::{Array, Axis, Dimension, ShapeBuilder, concatenate};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::reference::{self, FeatureMap};
use crate::kernels::buffer::padded;
use crate::kernels::engine::{Engine, InstructionSet};
use crate::kernels::layout::Encoding;
use crate::kernels::norm::{compute_moments, group_norm_affine, moments_len};
use crate::kernels::pool::Pool;
use crate::kernels::prologue::{Input, InputMap};
use crate::kernels::resample::resample;

pub const EPSILON: f32 = 1e-5;
pub const CACHE_BYTES: usize = 1 << 20;

/// The same cases on every run. An emulator is some fifty times slower, and gets the first third of them.
pub fn fixed_cases(cases: u32, seed: u64) -> ProptestConfig {
    let cases = if std::env::var_os("EMULATED").is_some() { cases.div_ceil(3) } else { cases };
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Default::default() }
}

/// Each instruction set of this CPU at each precision that it has.
pub fn engines(cache_bytes: usize) -> impl Iterator<Item = Engine> {
    let sets = InstructionSet::available().into_iter();
    sets.flat_map(move |set| [false, true].into_iter().filter_map(move |half| Engine::new(set, half, cache_bytes)))
}

pub fn pool(threads: usize) -> Pool {
    Pool::new(threads).unwrap()
}

/// Uniform values in [-1, 1] that `f32` holds exactly.
pub fn random<D: Dimension>(shape: impl ShapeBuilder<Dim = D>, seed: u32) -> Array<f64, D> {
    let mut generator = rand_mt::Mt::new(seed);
    Array::from_shape_simple_fn(shape, || f64::from(generator.next_u32() >> 8) / f64::from(1 << 23) - 1.0)
}

/// A reference map as the kernels store it.
pub fn stored(map: &FeatureMap) -> Vec<f32> {
    let (channels, height, width) = map.dim();
    let mut values = vec![0.0; height * width * padded(channels)];
    for ((channel, y, x), &value) in map.indexed_iter() {
        values[(y * width + x) * padded(channels) + channel] = value as f32;
    }
    values
}

/// Kernels get buffers full of NaN, so that the result shows if they read anything that they did not write.
pub fn poisoned(len: usize) -> Vec<f32> {
    vec![f32::NAN; len]
}

/// The tolerance depends on the engine's encoding, and is relative to the largest expected value.
pub fn assert_close(engine: Engine, actual: &[f32], expected: &FeatureMap) {
    let tolerance = match engine.layout().encoding {
        Encoding::I12 => 6e-3,
        Encoding::I8 => 0.15,
        Encoding::F32 => 2e-5,
        Encoding::I16 => 3e-3,
        Encoding::F16 => 3e-2,
    };
    let expected = stored(expected);
    let peak = expected.iter().fold(1e-3f32, |peak, value| peak.max(value.abs()));
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance * peak, "{engine:?}: {actual} for {expected} at {at}");
    }
}

/// Calls `work` with an input that reads one stored map as it is.
pub fn with_plain_input<R>(values: &[f32], channels: usize, size: [usize; 2], work: impl FnOnce(Input) -> R) -> R {
    let sources = [InputMap { values, channels, moments: &[] }];
    let ones = vec![1.0; padded(channels)];
    let zeros = vec![0.0; padded(channels)];
    work(Input { sources: &sources, size, upsample: false, scale: &ones, shift: &zeros, silu: false })
}

/// A stored map after a norm of one group, with the statistics in `moments`.
pub fn normalised(engine: Engine, values: &[f32], moments: &[f32], channels: usize) -> Vec<f32> {
    let mut scale = vec![0.0; padded(channels)];
    let mut shift = vec![0.0; padded(channels)];
    group_norm_affine(&[InputMap { values, channels, moments }], 1, EPSILON, &mut scale, &mut shift);
    let mut out = poisoned(values.len());
    with_plain_input(values, channels, [1, values.len() / padded(channels)], |input| {
        resample(engine, &mut pool(1), &Input { scale: &scale, shift: &shift, ..input }, false, &mut out);
    });
    out
}

/// Random sources and a random prologue over them.
#[derive(Clone, Debug)]
pub struct InputCase {
    pub channels: Vec<usize>,
    pub source_size: [usize; 2],
    pub norm: bool,
    pub silu: bool,
    pub upsample: bool,
    pub seed: u32,
}

pub fn input_cases(max_sources: usize) -> impl Strategy<Value = InputCase> {
    let channels = prop::collection::vec(1usize..40, 1..=max_sources);
    (channels, [2usize..20, 2usize..20], any::<([bool; 3], u16)>()).prop_map(
        |(channels, source_size, ([norm, silu, upsample], seed))| InputCase {
            channels,
            source_size,
            norm,
            silu,
            upsample,
            seed: seed.into(),
        },
    )
}

impl InputCase {
    /// The height and width after upsampling.
    pub fn size(&self) -> [usize; 2] {
        if self.upsample { self.source_size.map(|side| 2 * side) } else { self.source_size }
    }

    fn maps(&self) -> Vec<FeatureMap> {
        let [height, width] = self.source_size;
        let maps = self.channels.iter().zip(self.seed..);
        maps.map(|(&channels, seed)| random((channels, height, width), seed) * 3.0 + 1.0).collect()
    }

    fn groups(&self) -> usize {
        let channels: usize = self.channels.iter().sum();
        (1..=7).rev().find(|&groups| channels.is_multiple_of(groups)).unwrap()
    }

    /// What the prologue should give.
    pub fn expected(&self) -> FeatureMap {
        let maps = self.maps();
        let mut map = concatenate(Axis(0), &maps.iter().map(|map| map.view()).collect::<Vec<_>>()).unwrap();
        if self.norm {
            map = reference::group_norm(&map, self.groups(), EPSILON.into());
        }
        if self.silu {
            map = reference::silu(&map);
        }
        if self.upsample { reference::upsample(&map) } else { map }
    }

    /// Calls `work` with this case as the kernels take it.
    pub fn with_input<R>(&self, engine: Engine, pool: &mut Pool, work: impl FnOnce(&mut Pool, &Input) -> R) -> R {
        let values: Vec<_> = self.maps().iter().map(stored).collect();
        let pixels = self.source_size[0] * self.source_size[1];
        let mut moments: Vec<_> =
            self.channels.iter().map(|&channels| poisoned(moments_len(pixels, channels))).collect();
        let mut sources = Vec::new();
        for ((values, moments), &channels) in values.iter().zip(&mut moments).zip(&self.channels) {
            compute_moments(engine, pool, values, channels, moments);
            sources.push(InputMap { values, channels, moments });
        }
        let depth = self.channels.iter().copied().map(padded).sum();
        let mut scale = vec![1.0; depth];
        let mut shift = vec![0.0; depth];
        if self.norm {
            group_norm_affine(&sources, self.groups(), EPSILON, &mut scale, &mut shift);
        }
        let Self { upsample, silu, .. } = *self;
        work(pool, &Input { sources: &sources, size: self.size(), upsample, scale: &scale, shift: &shift, silu })
    }
}
