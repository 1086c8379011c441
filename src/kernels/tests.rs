//! Every kernel against its reference, on random shapes, on every instruction set of this CPU.

use std::sync::atomic::{AtomicUsize, Ordering};

use ndarray::{Array, Axis, Dimension, ShapeBuilder, concatenate, s};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::reference::{self, Map};
use super::*;

const EPSILON: f32 = 1e-5;

fn engines(cache_bytes: usize) -> impl Iterator<Item = Engine> {
    let sets = InstructionSet::available().into_iter();
    sets.flat_map(move |set| [false, true].into_iter().filter_map(move |half| Engine::new(set, half, cache_bytes)))
}

/// Uniform values in [-1, 1] that `f32` holds exactly.
fn random<D: Dimension>(shape: impl ShapeBuilder<Dim = D>, seed: u32) -> Array<f64, D> {
    let mut generator = rand_mt::Mt::new(seed);
    Array::from_shape_simple_fn(shape, || f64::from(generator.next_u32() >> 8) / f64::from(1 << 23) - 1.0)
}

fn stored(map: &Map) -> Vec<f32> {
    let (channels, height, width) = map.dim();
    let mut values = vec![0.0; height * width * padded(channels)];
    for ((channel, y, x), &value) in map.indexed_iter() {
        values[(y * width + x) * padded(channels) + channel] = value as f32;
    }
    values
}

/// Kernels get buffers full of NaN, so that reading anything they did not write shows.
fn poisoned(len: usize) -> Vec<f32> {
    vec![f32::NAN; len]
}

/// Each engine with each encoding of filters that it has.
fn with_narrow(cache_bytes: usize) -> impl Iterator<Item = (Engine, Option<Encoding>)> {
    engines(cache_bytes).flat_map(|engine| {
        let twelve = (engine.layout().encoding == Encoding::I16).then_some(Some(Encoding::I12));
        let eight = (engine.layout().encoding.is_scaled() && engine.instructions().has_byte_products())
            .then_some(Some(Encoding::I8));
        let wide = engine.layout().encoding.is_scaled().then_some(Some(Encoding::F32));
        [None].into_iter().chain(twelve).chain(eight).chain(wide).map(move |narrow| (engine, narrow))
    })
}

fn assert_close(engine: Engine, actual: &[f32], expected: &Map) {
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

/// Random sources and a random prologue over them.
#[derive(Clone, Debug)]
struct Reading {
    channels: Vec<usize>,
    size: [usize; 2],
    norm: bool,
    silu: bool,
    upsample: bool,
    seed: u32,
}

fn readings(most_sources: usize) -> impl Strategy<Value = Reading> {
    let channels = prop::collection::vec(1usize..40, 1..=most_sources);
    (channels, [2usize..20, 2usize..20], any::<([bool; 3], u16)>()).prop_map(
        |(channels, size, ([norm, silu, upsample], seed))| Reading {
            channels,
            size,
            norm,
            silu,
            upsample,
            seed: seed.into(),
        },
    )
}

impl Reading {
    fn maps(&self) -> Vec<Map> {
        let maps = self.channels.iter().zip(self.seed..);
        maps.map(|(&channels, seed)| random((channels, self.size[0], self.size[1]), seed) * 3.0 + 1.0).collect()
    }

    fn groups(&self) -> usize {
        let channels: usize = self.channels.iter().sum();
        (1..=7).rev().find(|&groups| channels.is_multiple_of(groups)).unwrap()
    }

    fn expected(&self) -> Map {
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

    /// A layer on this, with one pixel of padding below and to the right.
    fn conv(&self, outputs: usize, (algorithm, kernel, stride): Method, padding: [usize; 2]) -> Conv {
        let side = |axis: usize| {
            ((self.size[axis] << usize::from(self.upsample)) + padding[axis] + 1 - kernel[axis]) / stride[axis] + 1
        };
        Conv {
            filters: Filters::new(self.channels.clone(), outputs, kernel, false, algorithm),
            stride,
            padding,
            size: [0, 1].map(side),
        }
    }

    fn with_input<R>(&self, engine: Engine, pool: &mut Pool, work: impl FnOnce(&mut Pool, &Input) -> R) -> R {
        let buffers: Vec<_> = (self.maps().iter().zip(&self.channels))
            .map(|(map, &channels)| {
                let (values, mut moments) =
                    (stored(map), poisoned(measured_len(self.size[0] * self.size[1], channels)));
                measure(engine, pool, &values, channels, &mut moments);
                (values, channels, moments)
            })
            .collect();
        let sources: Vec<_> =
            buffers.iter().map(|(values, channels, moments)| Source { values, channels: *channels, moments }).collect();
        let depth = self.channels.iter().copied().map(padded).sum();
        let (mut scale, mut shift) = (vec![1.0; depth], vec![0.0; depth]);
        if self.norm {
            group_norm_affine(&sources, self.groups(), EPSILON, &mut scale, &mut shift);
        }
        let size = self.size.map(|side| side << usize::from(self.upsample));
        work(
            pool,
            &Input { sources: &sources, size, upsample: self.upsample, scale: &scale, shift: &shift, silu: self.silu },
        )
    }
}

/// The values of `map` under the norm that `moments` give.
fn normalised(engine: Engine, values: &[f32], moments: &[f32], channels: usize) -> Vec<f32> {
    let sources = [Source { values, channels, moments }];
    let (mut scale, mut shift) = (vec![0.0; padded(channels)], vec![0.0; padded(channels)]);
    group_norm_affine(&sources, 1, EPSILON, &mut scale, &mut shift);
    let input = Input {
        sources: &sources,
        size: [1, values.len() / padded(channels)],
        upsample: false,
        scale: &scale,
        shift: &shift,
        silu: false,
    };
    let mut out = poisoned(values.len());
    resample(engine, &mut Pool::new(1).unwrap(), &input, false, &mut out);
    out
}

fn packed(filters: &Filters, engine: Engine, weights: &[f32]) -> Vec<f32> {
    let (layout, mut scratch) = (engine.layout(), poisoned(filters.packing_scratch_len(2)));
    let mut packed = poisoned(filters.packed_len(layout));
    let unpacked = Unpacked { values: weights, factors: &filters.packed_factors(layout, weights) };
    filters.pack((engine, &mut Pool::new(2).unwrap()), unpacked, &mut packed, &mut scratch);
    packed
}

/// With its kernel and its stride.
type Method = (Algorithm, [usize; 2], [usize; 2]);

fn methods() -> impl Strategy<Value = Method> {
    prop_oneof![
        Just((Algorithm::Doubled, [3, 3], [1, 1])),
        Just((Algorithm::Winograd2, [3, 3], [1, 1])),
        Just((Algorithm::Winograd4, [3, 3], [1, 1])),
        (Just(Algorithm::Direct), select(&[[1, 1], [3, 3], [2, 3]][..]), [1usize..3, 1usize..3]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn convolution_matches_its_reference_at_any_thread_count(
        reading in readings(2),
        (algorithm, kernel, stride) in methods(),
        padding in [0usize..2, 0usize..2],
        outputs in 1usize..70,
        with_residual: bool,
        threads in 2usize..6,
        cache_bytes in select(&[1usize << 14, 1 << 20][..]),
    ) {
        let (reading, padding) = match algorithm {
            Algorithm::Doubled => (Reading { upsample: true, ..reading }, [1, 1]),
            _ => (reading, padding),
        };
        let (map, conv) = (reading.expected(), reading.conv(outputs, (algorithm, kernel, stride), padding));
        let size = conv.size;
        let weights = random((outputs, map.dim().0, kernel[0], kernel[1]), reading.seed + 2);
        let bias = random((outputs, 1, 1), reading.seed + 3);
        let residual = random((outputs, size[0], size[1]), reading.seed + 4) * f64::from(u8::from(with_residual));
        let expected = (reference::conv(&conv, &map, weights.view()) + &bias + &residual) * 0.5;
        let (bias, residual) = (stored(&bias), stored(&residual));
        let weights: Vec<f32> = weights.iter().map(|&weight| weight as f32).collect();

        for (engine, narrow) in with_narrow(cache_bytes) {
            let conv = Conv { filters: Filters { encoding: narrow, ..conv.filters.clone() }, ..conv.clone() };
            let weights = packed(&conv.filters, engine, &weights);
            let run = |threads| reading.with_input(engine, &mut Pool::new(threads).unwrap(), |pool, input| {
                let (mut values, mut moments) = (poisoned(residual.len()), poisoned(conv.moments_len(engine)));
                let residual = with_residual.then_some(&residual[..]);
                let output = Output { values: &mut values, moments: &mut moments, bias: &bias, residual, gain: 0.5 };
                conv.run(engine, pool, input, &weights, output, &mut poisoned(conv.scratch_len(engine, threads)));
                (values, moments)
            });
            let ((values, moments), narrowed) = (run(1), engine.with(conv.filters.layout(engine.layout())));
            assert_close(narrowed, &values, &expected);
            assert_close(narrowed, &normalised(engine, &values, &moments, outputs), &reference::group_norm(&expected, 1, EPSILON.into()));
            prop_assert!(run(threads) == (values, moments));
        }
    }

    #[test]
    fn resampling_matches_its_reference(reading in readings(1), average: bool) {
        let expected = if average { reference::average(&reading.expected()) } else { reading.expected() };
        for engine in engines(1 << 20) {
            let mut out = poisoned(stored(&expected).len());
            reading.with_input(engine, &mut Pool::new(3).unwrap(), |pool, input| resample(engine, pool, input, average, &mut out));
            assert_close(engine, &out, &expected);
        }
    }

    #[test]
    fn attention_matches_its_reference_at_any_thread_count(
        heads in 1usize..4,
        head_size in 1usize..50,
        queries in 1usize..70,
        keys in prop_oneof![1usize..70, 250usize..600],
        sharpness in select(&[1.0f32, 12.0][..]),
        seed: u16,
    ) {
        let attention = Attention { heads, head_size, queries, keys, scale: sharpness / (head_size as f32).sqrt() };
        let maps = [(queries, 0), (keys, 1), (keys, 2)].map(|(tokens, index)| random((heads * head_size, 1, tokens), u32::from(seed) + index));
        let expected = reference::attention(&attention, maps.each_ref());
        let maps = maps.each_ref().map(stored);
        for engine in engines(1 << 20) {
            let run = |threads| {
                let (mut out, mut scratch) = (poisoned(maps[0].len()), poisoned(attention.scratch_len(engine, threads)));
                attention.run(engine, &mut Pool::new(threads).unwrap(), maps.each_ref().map(Vec::as_slice), &mut out, &mut scratch);
                out
            };
            let out = run(1);
            assert_close(engine, &out, &expected);
            prop_assert!(run(3) == out);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_layer_is_as_accurate_with_uneven_inputs_and_outputs(
        input_powers in prop::collection::vec(prop_oneof![6 => Just(0), 1 => -4..=4], 20..50),
        output_powers in prop::collection::vec(prop_oneof![6 => Just(0), 1 => -4..=4], 8..40),
        (algorithm, kernel) in select(&[(Algorithm::Direct, 1), (Algorithm::Winograd2, 3)][..]),
        transposed: bool,
    ) {
        let [inputs, outputs] = [&input_powers, &output_powers]
            .map(|powers| Map::from_shape_fn((powers.len(), 1, 1), |(channel, ..)| 10f64.powi(powers[channel])));
        let filters = Filters::new(vec![inputs.len()], outputs.len(), [kernel; 2], transposed, algorithm);
        let conv = Conv { filters, stride: [1, 1], padding: [kernel / 2; 2], size: [4, 4] };
        let map = random((inputs.len(), 4, 4), 1);
        let even = random((outputs.len(), inputs.len(), kernel, kernel), 2);
        let expected = reference::conv(&conv, &map, even.view());
        let uneven = &even / &inputs * outputs.view().insert_axis(Axis(3));
        let in_order = if transposed { uneven.slice(s![.., .., ..;-1, ..;-1]).permuted_axes([1, 0, 2, 3]) } else { uneven.view() };
        let weights: Vec<f32> = in_order.iter().map(|&weight| weight as f32).collect();
        let values = stored(&(&map * &inputs));
        let sources = [Source { values: &values, channels: inputs.len(), moments: &[] }];
        let (ones, zeros) = (vec![1.0; conv.filters.depth()], vec![0.0; conv.filters.depth()]);
        let input = Input { sources: &sources, size: [4, 4], upsample: false, scale: &ones, shift: &zeros, silu: false };
        for (engine, encoding) in with_narrow(1 << 20) {
            let conv = Conv { filters: Filters { encoding, ..conv.filters.clone() }, ..conv.clone() };
            let mut out = poisoned(16 * padded(outputs.len()));
            let output = Output { values: &mut out, moments: &mut [], bias: &stored(&(&outputs * 0.0)), residual: None, gain: 1.0 };
            let weights = packed(&conv.filters, engine, &weights);
            conv.run(engine, &mut Pool::new(1).unwrap(), &input, &weights, output, &mut poisoned(conv.scratch_len(engine, 1)));
            for pixel in out.chunks_mut(padded(outputs.len())) {
                pixel.iter_mut().zip(&outputs).for_each(|(value, &size)| *value /= size as f32);
            }
            assert_close(engine.with(conv.filters.layout(engine.layout())), &out, &expected);
        }
    }
}

#[test]
fn only_a_head_with_uneven_channels_is_widened_and_it_is_right() {
    let attention = Attention { heads: 3, head_size: 12, queries: 70, keys: 150, scale: 0.3 };
    let mut maps = [(70, 0), (150, 1), (150, 2)].map(|(tokens, seed)| random((36, 1, tokens), seed));
    let expected = reference::attention(&attention, maps.each_ref());
    maps[0].index_axis_mut(Axis(0), 17).mapv_inplace(|value| value * 8192.0);
    maps[1].index_axis_mut(Axis(0), 17).mapv_inplace(|value| value / 8192.0);
    let maps = maps.each_ref().map(stored);
    for engine in engines(1 << 20) {
        let mut pool = Pool::new(2).unwrap();
        let mut out = poisoned(maps[0].len());
        let mut scratch = poisoned(attention.scratch_len(engine, 2));
        let sharp = attention.pass(engine, &mut pool, None, maps.each_ref().map(Vec::as_slice), &mut out, &mut scratch);
        assert!(sharp.iter().all(|panel| panel.head == 1) && sharp.is_empty() != engine.layout().encoding.is_scaled());
        attention.run(engine, &mut pool, maps.each_ref().map(Vec::as_slice), &mut out, &mut scratch);
        assert_close(engine, &out, &expected);
    }
}

/// A linear layer with one output whose weights all equal one, on one token.
fn sum_by_product((engine, narrow): (Engine, Option<Encoding>), values: &[f32]) -> f32 {
    let depth = values.len();
    let filters = Filters { encoding: narrow, ..Filters::new(vec![depth], 1, [1, 1], true, Algorithm::Direct) };
    let conv = Conv { filters, stride: [1, 1], padding: [0, 0], size: [1, 1] };
    let (ones, zeros, mut out) = (vec![1.0; depth], vec![0.0; depth], poisoned(padded(1)));
    let sources = [Source { values, channels: depth, moments: &[] }];
    let input = Input { sources: &sources, size: [1, 1], upsample: false, scale: &ones, shift: &zeros, silu: false };
    let output = Output { values: &mut out, moments: &mut [], bias: &zeros[..padded(1)], residual: None, gain: 1.0 };
    let weights = packed(&conv.filters, engine, &ones);
    conv.run(engine, &mut Pool::new(1).unwrap(), &input, &weights, output, &mut poisoned(conv.scratch_len(engine, 1)));
    out[0]
}

#[test]
fn parallel_operands_of_any_size_do_not_overflow() {
    for engine in with_narrow(1 << 20) {
        for value in [1e-9, 1.0, 1e12] {
            let sum = sum_by_product(engine, &[value; 4096]);
            assert!((sum / (4096.0 * value) - 1.0).abs() < 1e-2, "{engine:?}: {sum}");
        }
    }
}

#[test]
fn a_nan_survives_every_encoding() {
    let mut values = [1.0; 32];
    values[19] = f32::NAN;
    assert!(with_narrow(1 << 20).all(|engine| sum_by_product(engine, &values).is_nan()));
}

#[test]
fn the_variance_survives_a_large_mean() {
    let map = (random((3, 20, 20), 1) + 300.0).mapv(|value| f64::from(value as f32));
    for engine in engines(1 << 20) {
        let (values, mut moments) = (stored(&map), poisoned(measured_len(400, 3)));
        measure(engine, &mut Pool::new(1).unwrap(), &values, 3, &mut moments);
        let expected = stored(&reference::group_norm(&map, 1, EPSILON.into()));
        let actual = normalised(engine, &values, &moments, 3);
        assert!(actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 2e-4));
    }
}

#[test]
fn silu_is_right_far_into_both_tails() {
    let map = Map::from_shape_fn((1, 1, 400), |(.., at)| f64::from((at as f32 / 20.0 - 10.0).powi(5)));
    let (values, ones, zeros) = (stored(&map), [1.0; padded(1)], [0.0; padded(1)]);
    let sources = [Source { values: &values, channels: 1, moments: &[] }];
    let input = Input { sources: &sources, size: [1, 400], upsample: false, scale: &ones, shift: &zeros, silu: true };
    for engine in engines(1 << 20) {
        let mut out = poisoned(values.len());
        resample(engine, &mut Pool::new(1).unwrap(), &input, false, &mut out);
        for (actual, expected) in out.iter().zip(stored(&reference::silu(&map))) {
            assert!((actual - expected).abs() <= 1e-5 * expected.abs() + 1e-20, "{engine:?}: {actual} for {expected}");
        }
    }
}

#[test]
fn a_task_s_panic_reaches_the_caller_and_the_pool_goes_on() {
    let (mut pool, runs) = (Pool::new(3).unwrap(), AtomicUsize::new(0));
    let failing = std::panic::AssertUnwindSafe(|| pool.run(9, &|task, _| assert_ne!(task, 7)));
    assert!(std::panic::catch_unwind(failing).is_err());
    pool.run(9, &|_, _| _ = runs.fetch_add(1, Ordering::Relaxed));
    assert_eq!(runs.into_inner(), 9);
}

#[test]
fn the_pool_takes_more_tasks_than_a_ticket_counts() {
    const TASKS: usize = (1 << 24) + 2;
    let last_runs = AtomicUsize::new(0);
    Pool::new(2).unwrap().run(TASKS, &|task, _| {
        if task >= TASKS - 4 {
            last_runs.fetch_add(1, Ordering::Relaxed);
        }
    });
    assert_eq!(last_runs.into_inner(), 4);
}

#[test]
fn the_pool_runs_each_task_once_even_after_sleeping() {
    let mut pool = Pool::new(5).unwrap();
    for tasks in (0..2000).map(|round| round % 23) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Ordering::Relaxed));
        assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
        if tasks == 22 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_weights_gradient_matches_its_reference_at_any_thread_count(
        reading in readings(2),
        (_, kernel, stride) in methods(),
        padding in [0usize..2, 0usize..2],
        outputs in 1usize..40,
        images in 1usize..4,
    ) {
        let (map, conv) = (reading.expected(), reading.conv(outputs, (Algorithm::Direct, kernel, stride), padding));
        let size = conv.size;
        let gradients: Vec<Map> = (0..images as u32).map(|image| random((outputs, size[0], size[1]), reading.seed + 2 + image)).collect();
        let expected = reference::weight_gradient(&conv, &map, &gradients.iter().fold(&gradients[0] * 0.0, |sum, gradient| sum + gradient));
        let gradients: Vec<_> = gradients.iter().map(stored).collect();
        for engine in engines(1 << 20) {
            let run = |threads| reading.with_input(engine, &mut Pool::new(threads).unwrap(), |pool, input| {
                let (mut values, mut scratch) = (poisoned(conv.filters.count()), poisoned(conv.weight_gradient_scratch_len(engine, threads, images)));
                let images: Vec<_> = gradients.iter().map(|gradient| (*input, &gradient[..])).collect();
                conv.weight_gradient((engine, pool), &images, gradient::Target { values: &mut values, accumulate: false }, &mut scratch);
                values.resize(padded(values.len()), 0.0);
                values
            });
            let values = run(1);
            assert_close(engine, &values, &expected);
            prop_assert!(run(3) == values);
        }
    }
}

#[test]
fn usual_layers_divide_well_among_the_cores_of_arm_boards() {
    let layers =
        [(128, 32), (256, 16), (256, 8), (256, 4), (96, 64), (224, 16), (320, 64), (640, 32), (1280, 8), (128, 512)];
    for half in [false, true] {
        let engine = Engine::new(InstructionSet::Portable, false, 1 << 18)
            .unwrap()
            .with(InstructionSet::NeonFp16.layout(half).unwrap());
        for threads in [4, 6, 8, 12] {
            let shares =
                layers.into_iter().flat_map(|layer| [(layer, 1), (layer, 3)]).map(|((channels, side), taps)| {
                    let (kernel, size) = ([taps; 2], [side; 2]);
                    let algorithm = Algorithm::choose(kernel, [1, 1], size, channels * channels * taps * taps);
                    let filters = Filters::new(vec![channels], channels, kernel, false, algorithm);
                    Conv { filters, stride: [1, 1], padding: [taps / 2; 2], size }.balance(engine, threads)
                });
            let shares: Vec<f64> = shares.collect();
            assert!(
                shares.iter().all(|&share| share > 0.55) && shares.iter().sum::<f64>() > 0.85 * shares.len() as f64,
                "{threads}: {shares:?}"
            );
        }
    }
}
