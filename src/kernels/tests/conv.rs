//! Convolutions in every algorithm and encoding, and the gradient of their weights.

use ndarray::{Array2, Array4, Axis, s};
use proptest::prelude::*;
use proptest::sample::select;

use super::reference::{self, FeatureMap};
use super::support::*;
use crate::kernels::buffer::padded;
use crate::kernels::conv::{
    Algorithm, Branch, Compact, Conv, Filters, LowRankChange, Output, PackedFilters, UnpackedWeights,
};
use crate::kernels::engine::{Engine, InstructionSet};
use crate::kernels::gradient::{ConvImage, GradientTarget};
use crate::kernels::layout::{Encoding, Word};

/// An engine, and the encoding of a layer's weights if that is not the engine's own.
#[derive(Clone, Copy, Debug)]
struct Precision {
    engine: Engine,
    encoding: Option<Encoding>,
    /// The bits of compact weights.
    stored_bits: Option<usize>,
}

/// Each engine with each encoding of weights that it has, as panels and in one compact form.
fn precisions(cache_bytes: usize) -> Vec<Precision> {
    let mut precisions = Vec::new();
    for engine in engines(cache_bytes) {
        let mut add = |encoding| {
            precisions.push(Precision { engine, encoding, stored_bits: None });
            let stored_bits = match encoding {
                None => Some(16),
                Some(Encoding::I8) => Some(8),
                Some(Encoding::F32) => Some(32),
                _ => return,
            };
            precisions.push(Precision { engine, encoding, stored_bits });
        };
        add(None);
        if engine.layout().encoding == Encoding::I16 {
            add(Some(Encoding::I12));
        }
        if engine.layout().encoding.is_scaled() {
            if engine.instructions().has_int8() {
                add(Some(Encoding::I8));
            }
            add(Some(Encoding::F32));
        }
    }
    precisions
}

impl Precision {
    fn apply(self, conv: &Conv) -> Conv {
        let compact = self.stored_bits.map(|bits| Compact::rounded(bits, conv.filters.kernel));
        Conv { filters: Filters { encoding: self.encoding, compact, ..conv.filters.clone() }, ..conv.clone() }
    }

    /// The engine with the coarser of the layer's products and its storage, which sets the tolerance.
    fn product_engine(self, conv: &Conv) -> Engine {
        let mut layout = self.apply(conv).filters.layout(self.engine.layout());
        if layout.encoding == Encoding::F32 && self.stored_bits == Some(16) {
            layout.encoding = Encoding::I16;
        }
        self.engine.with_layout(layout)
    }
}

fn packed(filters: &Filters, engine: Engine, weights: &[f32]) -> Vec<Word> {
    let mut scratch = poisoned(filters.packing_scratch_len(2));
    let mut packed = poisoned(filters.packed_len(engine.layout()));
    let unpacked = UnpackedWeights { values: weights, factors: &filters.packed_factors(engine.layout(), weights) };
    filters.pack(engine, &mut pool(2), unpacked, &mut packed, &mut scratch);
    packed
}

/// Runs a layer that keeps the size of its one source, with no prologue and no epilogue.
fn run_plain(conv: &Conv, precision: Precision, values: &[f32], weights: &[f32]) -> Vec<f32> {
    run_as_stored(&precision.apply(conv), precision.engine, values, weights)
}

fn run_as_stored(conv: &Conv, engine: Engine, values: &[f32], weights: &[f32]) -> Vec<f32> {
    let weights = packed(&conv.filters, engine, weights);
    let bias = vec![0.0; padded(conv.filters.outputs)];
    let mut out = poisoned(conv.size[0] * conv.size[1] * bias.len());
    let output = Output::plain(&mut out, &bias);
    with_plain_input(values, conv.filters.inputs[0], conv.size, |input| {
        conv.run(
            engine,
            &mut pool(1),
            &input,
            PackedFilters::plain(&weights),
            output,
            &mut poisoned(conv.scratch_len(engine, 1)),
        );
    });
    out
}

/// An algorithm, with a kernel and a stride that it can compute.
#[derive(Clone, Copy, Debug)]
struct ConvCase {
    algorithm: Algorithm,
    kernel: [usize; 2],
    stride: [usize; 2],
}

fn conv_cases() -> impl Strategy<Value = ConvCase> {
    let winograd = |algorithm| Just(ConvCase { algorithm, kernel: [3, 3], stride: [1, 1] });
    let direct = (select(&[[1, 1], [3, 3], [2, 3]][..]), [1usize..3, 1usize..3])
        .prop_map(|(kernel, stride)| ConvCase { algorithm: Algorithm::Direct, kernel, stride });
    prop_oneof![
        winograd(Algorithm::UpsampleConv),
        winograd(Algorithm::Winograd2),
        winograd(Algorithm::Winograd4),
        direct
    ]
}

impl ConvCase {
    /// A layer on this input, with one pixel of padding below and to the right.
    fn layer(self, input: &InputCase, outputs: usize, padding: [usize; 2]) -> Conv {
        let Self { algorithm, kernel, stride } = self;
        let side = |axis: usize| (input.size()[axis] + padding[axis] + 1 - kernel[axis]) / stride[axis] + 1;
        let filters = Filters::new(input.channels.clone(), outputs, kernel, false, algorithm);
        Conv { filters, stride, padding, size: [side(0), side(1)] }
    }
}

/// A map of one pixel, with 10 to each of these powers as its channels.
fn powers_of_ten(powers: &[i32]) -> FeatureMap {
    FeatureMap::from_shape_fn((powers.len(), 1, 1), |(channel, ..)| 10f64.powi(powers[channel]))
}

proptest! {
    #![proptest_config(fixed_cases(48, 1))]

    #[test]
    fn convolution_matches_its_reference_at_any_thread_count(
        mut input_case in input_cases(2),
        conv_case in conv_cases(),
        mut padding in [0usize..2, 0usize..2],
        outputs in 1usize..70,
        with_residual: bool,
        relu: bool,
        threads in 2usize..6,
        cache_bytes in select(&[1usize << 14, 1 << 20][..]),
    ) {
        if conv_case.algorithm == Algorithm::UpsampleConv {
            input_case.upsample = true;
            padding = [1, 1];
        }
        let map = input_case.expected();
        let conv = conv_case.layer(&input_case, outputs, padding);
        let seed = input_case.seed;
        let weights = random((outputs, map.dim().0, conv_case.kernel[0], conv_case.kernel[1]), seed + 2);
        let bias = random((outputs, 1, 1), seed + 3);
        let residual = random((outputs, conv.size[0], conv.size[1]), seed + 4) * if with_residual { 1.0 } else { 0.0 };
        let expected = (reference::conv(&conv, &map, weights.view()) + &bias + &residual) * 0.5;
        let expected = expected.mapv(|value| if relu { value.max(0.0) } else { value });
        let expected_normalised = reference::group_norm(&expected, 1, EPSILON.into());
        let bias = stored(&bias);
        let residual = stored(&residual);
        let weights: Vec<f32> = weights.iter().map(|&weight| weight as f32).collect();

        for precision in precisions(cache_bytes) {
            let engine = precision.engine;
            let conv = precision.apply(&conv);
            let weights = packed(&conv.filters, engine, &weights);
            let run = |threads| input_case.with_input(engine, &mut pool(threads), |pool, input| {
                let mut values = poisoned(residual.len());
                let mut moments = poisoned(conv.moments_len(engine));
                let residual = with_residual.then_some(&residual[..]);
                let output = Output { values: &mut values, moments: &mut moments, bias: &bias, residual, gain: 0.5, relu };
                conv.run(engine, pool, input, PackedFilters::plain(&weights), output, &mut poisoned(conv.scratch_len(engine, threads)));
                (values, moments)
            });
            let (values, moments) = run(1);
            let product_engine = precision.product_engine(&conv);
            assert_close(product_engine, &values, &expected);
            assert_close(product_engine, &normalised(engine, &values, &moments, outputs), &expected_normalised);
            prop_assert!(run(threads) == (values, moments));
        }
    }
}

proptest! {
    #![proptest_config(fixed_cases(12, 3))]

    #[test]
    fn a_layer_is_as_accurate_with_uneven_inputs_and_outputs(
        input_powers in prop::collection::vec(prop_oneof![6 => Just(0), 1 => -4..=4], 20..50),
        output_powers in prop::collection::vec(prop_oneof![6 => Just(0), 1 => -4..=4], 8..40),
        (algorithm, kernel) in select(&[(Algorithm::Direct, 1), (Algorithm::Winograd2, 3)][..]),
        transposed: bool,
    ) {
        let input_sizes = powers_of_ten(&input_powers);
        let output_sizes = powers_of_ten(&output_powers);
        let filters = Filters::new(vec![input_sizes.len()], output_sizes.len(), [kernel; 2], transposed, algorithm);
        let conv = Conv { filters, stride: [1, 1], padding: [kernel / 2; 2], size: [4, 4] };
        let map = random((input_sizes.len(), 4, 4), 1);
        let even = random((output_sizes.len(), input_sizes.len(), kernel, kernel), 2);
        let expected = reference::conv(&conv, &map, even.view());
        let uneven = &even / &input_sizes * output_sizes.view().insert_axis(Axis(3));
        let in_stored_order =
            if transposed { uneven.slice(s![.., .., ..;-1, ..;-1]).permuted_axes([1, 0, 2, 3]) } else { uneven.view() };
        let weights: Vec<f32> = in_stored_order.iter().map(|&weight| weight as f32).collect();
        let values = stored(&(&map * &input_sizes));
        for precision in precisions(CACHE_BYTES) {
            let mut out = run_plain(&conv, precision, &values, &weights);
            for pixel in out.chunks_mut(padded(output_sizes.len())) {
                pixel.iter_mut().zip(&output_sizes).for_each(|(value, &size)| *value /= size as f32);
            }
            assert_close(precision.product_engine(&conv), &out, &expected);
        }
    }
}

proptest! {
    #![proptest_config(fixed_cases(24, 5))]

    #[test]
    fn weights_on_a_grid_are_not_rounded_again(
        (bits, group) in select(&[(2, 16), (4, 16), (4, 32), (5, 32), (6, 16), (8, 32)][..]),
        groups in 1usize..5,
        outputs in 1usize..40,
        used_share in 0.1f64..1.0,
        seed in 0u32..1000,
    ) {
        let inputs = groups * group;
        let highest = f64::from((1 << bits) - 1) * used_share;
        let codes = random((outputs, groups, group), seed).mapv(|value| (value.abs() * highest).round());
        let on_grid = (codes + random((outputs, groups, 1), seed + 1) * highest) * random((outputs, groups, 1), seed + 2);
        let weights = on_grid.into_shape_with_order((outputs, inputs, 1, 1)).unwrap();
        let filters = Filters::new(vec![inputs], outputs, [1, 1], false, Algorithm::Direct);
        let filters = Filters { compact: Some(Compact::on_grid(bits, group)), ..filters };
        let conv = Conv { filters, stride: [1, 1], padding: [0, 0], size: [1, 5] };
        let map = random((inputs, 1, 5), seed + 3);
        let expected = reference::conv(&conv, &map, weights.view());
        for engine in engines(CACHE_BYTES) {
            let out = run_as_stored(&conv, engine, &stored(&map), &floats(&weights));
            assert_close(Precision { engine, encoding: None, stored_bits: Some(16) }.product_engine(&conv), &out, &expected);
        }
    }
}

#[test]
fn a_wide_layer_in_8_bits_is_right_in_several_bands_and_packs_alike_for_every_algorithm() {
    let map = random((48, 40, 36), 1);
    let weights = random((400, 48, 3, 3), 2);
    let layer = |algorithm| {
        let filters = Filters::new(vec![48], 400, [3, 3], false, algorithm);
        let filters = Filters { compact: Some(Compact::rounded(8, [3, 3])), ..filters };
        Conv { filters, stride: [1, 1], padding: [1, 1], size: [40, 36] }
    };
    let expected = stored(&reference::conv(&layer(Algorithm::Direct), &map, weights.view()));
    let energy: f32 = expected.iter().map(|value| value * value).sum();
    let weights = floats(&weights);
    for engine in engines(1 << 12) {
        let bits =
            |algorithm| bytemuck::cast_slice::<_, u32>(&packed(&layer(algorithm).filters, engine, &weights)).to_vec();
        assert!(bits(Algorithm::Direct) == bits(Algorithm::Winograd4));
        let out = run_as_stored(&layer(Algorithm::Winograd2), engine, &stored(&map), &weights);
        let error: f32 = out.iter().zip(&expected).map(|(out, expected)| (out - expected).powi(2)).sum();
        // Rounding uniform weights to 255 steps leaves 48 dB.
        assert!(10.0 * (energy / error).log10() > 46.0, "{engine:?}");
    }
}

fn floats<'a>(values: impl IntoIterator<Item = &'a f64>) -> Vec<f32> {
    values.into_iter().map(|&value| value as f32).collect()
}

/// A layer's weights, and an adapter's change to them.
struct AdaptedCase {
    weights: Array4<f64>,
    down: Array2<f64>,
    up: Array2<f64>,
    gains: Option<Array2<f64>>,
}

impl AdaptedCase {
    /// Each component of the rank is 10 to one of `powers` times larger in `down`, and as much smaller in `up`.
    fn new(filters: &Filters, powers: &[i32], with_gains: bool, seed: u32) -> Self {
        let Filters { outputs, kernel, .. } = *filters;
        let sizes = Array2::from_shape_fn((powers.len(), 1), |(component, _)| 10f64.powi(powers[component]));
        Self {
            weights: random((outputs, filters.inputs.iter().sum(), kernel[0], kernel[1]), seed + 2),
            down: random((powers.len(), filters.count() / outputs), seed + 3) * &sizes,
            up: random((outputs, powers.len()), seed + 4) / sizes.t() / (powers.len() as f64).sqrt(),
            gains: with_gains.then(|| random((outputs, 1), seed + 5) + 0.5),
        }
    }

    fn merged(&self) -> Array4<f64> {
        let mut matrix = self.weights.to_shape((self.up.nrows(), self.down.ncols())).unwrap().to_owned();
        if let Some(gains) = &self.gains {
            matrix *= gains;
        }
        (matrix + self.up.dot(&self.down)).to_shape(self.weights.dim()).unwrap().to_owned()
    }

    fn branch(&self, filters: &Filters, engine: Engine, packed: &[Word]) -> Option<Branch> {
        let gains = self.gains.as_ref().map(floats);
        let change = LowRankChange { down: floats(&self.down), up: floats(&self.up), rank: self.down.nrows(), gains };
        Branch::pack(filters, packed, change, engine, &mut pool(1), &mut Vec::new())
    }

    /// The output with no bias, which is the same on one thread as on `threads`.
    fn run(&self, conv: &Conv, engine: Engine, input_case: &InputCase, threads: usize) -> Vec<f32> {
        let words = packed(&conv.filters, engine, &floats(&self.weights));
        let branch = self.branch(&conv.filters, engine, &words).unwrap();
        let weights = PackedFilters { words: &words, branch: Some(&branch) };
        let bias = vec![0.0; padded(conv.filters.outputs)];
        let channels = if conv.filters.gated { bias.len() / 2 } else { bias.len() };
        let [alone, shared] = [1, threads].map(|threads| {
            let mut values = poisoned(conv.size[0] * conv.size[1] * channels);
            let output = Output::plain(&mut values, &bias);
            let mut scratch = poisoned(conv.scratch_len_with(Some(&branch), engine, threads));
            input_case.with_input(engine, &mut pool(threads), |pool, input| {
                conv.run(engine, pool, input, weights, output, &mut scratch);
            });
            values
        });
        assert!(alone == shared);
        alone
    }
}

fn component_powers() -> impl Strategy<Value = Vec<i32>> {
    prop::collection::vec(prop_oneof![3 => Just(0), 1 => -6..=6], 1..50)
}

proptest! {
    #![proptest_config(fixed_cases(32, 4))]

    #[test]
    fn a_branch_gives_the_merged_layer_at_any_thread_count(
        mut input_case in input_cases(2),
        conv_case in conv_cases(),
        outputs in 1usize..70,
        powers in component_powers(),
        with_gains: bool,
        threads in 2usize..6,
        cache_bytes in select(&[1usize << 14, 1 << 20][..]),
    ) {
        input_case.upsample |= conv_case.algorithm == Algorithm::UpsampleConv;
        let conv = conv_case.layer(&input_case, outputs, [1, 1]);
        let case = AdaptedCase::new(&conv.filters, &powers, with_gains, input_case.seed);
        let expected = reference::conv(&conv, &input_case.expected(), case.merged().view());
        for precision in precisions(cache_bytes) {
            let values = case.run(&precision.apply(&conv), precision.engine, &input_case, threads);
            assert_close(precision.product_engine(&conv), &values, &expected);
        }
    }

    #[test]
    fn a_branch_comes_before_a_layer_s_gate(
        input_case in input_cases(1),
        half_lines in 1usize..4,
        powers in component_powers(),
        with_gains: bool,
    ) {
        let half = padded(1) * half_lines;
        let filters = Filters::new(input_case.channels.clone(), 2 * half, [1, 1], false, Algorithm::Direct);
        let conv = Conv { filters: Filters { gated: true, ..filters }, stride: [1, 1], padding: [0, 0], size: input_case.size() };
        let case = AdaptedCase::new(&conv.filters, &powers, with_gains, input_case.seed);
        let both = reference::conv(&conv, &input_case.expected(), case.merged().view());
        let (values, gates) = both.view().split_at(Axis(0), half);
        let expected = &values * &gates.mapv(reference::gelu);
        for precision in precisions(CACHE_BYTES) {
            let values = case.run(&precision.apply(&conv), precision.engine, &input_case, 3);
            assert_close(precision.product_engine(&conv), &values, &expected);
        }
    }
}

#[test]
fn a_branch_follows_the_layer_s_balance_unless_it_reads_a_channel_that_the_layer_rounds_away() {
    let input_case =
        InputCase { channels: vec![24], source_size: [3, 3], norm: false, silu: false, upsample: false, seed: 1 };
    let filters = Filters::new(vec![24], 24, [1, 1], false, Algorithm::Direct);
    let conv = Conv { filters, stride: [1, 1], padding: [0, 0], size: [3, 3] };
    let mut case = AdaptedCase::new(&conv.filters, &[0; 4], false, 1);
    case.weights.index_axis_mut(Axis(1), 2).mapv_inplace(|weight| 8.0 * weight);
    case.weights.index_axis_mut(Axis(1), 5).mapv_inplace(|weight| weight / 8.0);
    // A component that was never trained.
    case.up.column_mut(1).fill(0.0);
    case.down.row_mut(1).fill(1e6);
    let expected = reference::conv(&conv, &input_case.expected(), case.merged().view());
    for engine in engines(CACHE_BYTES) {
        assert_close(engine, &case.run(&conv, engine, &input_case, 2), &expected);
    }

    case.weights.index_axis_mut(Axis(1), 5).fill(0.0);
    for engine in engines(CACHE_BYTES) {
        let branch = case.branch(&conv.filters, engine, &packed(&conv.filters, engine, &floats(&case.weights)));
        assert_eq!(branch.is_none(), engine.layout().encoding.is_scaled());
    }
}

/// Sums `values` with a linear layer that has one output and weights of one.
fn sum_by_product(precision: Precision, values: &[f32]) -> f32 {
    let filters = Filters::new(vec![values.len()], 1, [1, 1], true, Algorithm::Direct);
    let conv = Conv { filters, stride: [1, 1], padding: [0, 0], size: [1, 1] };
    run_plain(&conv, precision, values, &vec![1.0; values.len()])[0]
}

#[test]
fn parallel_operands_of_any_size_do_not_overflow() {
    for precision in precisions(CACHE_BYTES) {
        for value in [1e-9, 1.0, 1e12] {
            let sum = sum_by_product(precision, &[value; 4096]);
            assert!((sum / (4096.0 * value) - 1.0).abs() < 1e-2, "{precision:?}: {sum}");
        }
    }
}

#[test]
fn a_nan_survives_every_encoding() {
    let mut values = [1.0; 32];
    values[19] = f32::NAN;
    assert!(precisions(CACHE_BYTES).into_iter().all(|precision| sum_by_product(precision, &values).is_nan()));
}

proptest! {
    #![proptest_config(fixed_cases(32, 2))]

    #[test]
    fn the_weights_gradient_matches_its_reference_at_any_thread_count(
        input_case in input_cases(2),
        conv_case in conv_cases(),
        padding in [0usize..2, 0usize..2],
        outputs in 1usize..40,
        images in 1usize..4,
    ) {
        let conv = ConvCase { algorithm: Algorithm::Direct, ..conv_case }.layer(&input_case, outputs, padding);
        let shape = (outputs, conv.size[0], conv.size[1]);
        let gradients: Vec<_> = (0..images as u32).map(|image| random(shape, input_case.seed + 2 + image)).collect();
        // Every image has the same input, so their gradients can be summed first.
        let gradient_sum = gradients.iter().fold(FeatureMap::zeros(shape), |sum, gradient| sum + gradient);
        let expected = reference::weight_gradient(&conv, &input_case.expected(), &gradient_sum);
        let gradients: Vec<_> = gradients.iter().map(stored).collect();
        for engine in engines(CACHE_BYTES) {
            let run = |threads| input_case.with_input(engine, &mut pool(threads), |pool, input| {
                let mut values = poisoned(conv.filters.count());
                let mut scratch = poisoned(conv.weight_gradient_scratch_len(engine, threads, images));
                let images: Vec<_> = gradients.iter().map(|values| ConvImage { input: *input, output_gradient: values }).collect();
                let target = GradientTarget { values: &mut values, accumulate: false };
                conv.weight_gradient(engine, pool, &images, target, &mut scratch);
                values.resize(padded(values.len()), 0.0);
                values
            });
            let values = run(1);
            assert_close(engine, &values, &expected);
            prop_assert!(run(3) == values);
        }
    }
}

/// A square layer with as many outputs as inputs, in the algorithm that would be chosen for it.
fn square_layer(channels: usize, side: usize, kernel_side: usize) -> Conv {
    let kernel = [kernel_side; 2];
    let size = [side; 2];
    let algorithm = Algorithm::choose(kernel, [1, 1], size, (channels * kernel_side).pow(2));
    let filters = Filters::new(vec![channels], channels, kernel, false, algorithm);
    Conv { filters, stride: [1, 1], padding: [kernel_side / 2; 2], size }
}

#[test]
fn usual_layers_divide_well_among_the_cores_of_arm_boards() {
    let channels_and_sides =
        [(128, 32), (256, 16), (256, 8), (256, 4), (96, 64), (224, 16), (320, 64), (640, 32), (1280, 8), (128, 512)];
    let layers: Vec<Conv> = channels_and_sides
        .into_iter()
        .flat_map(|(channels, side)| [square_layer(channels, side, 1), square_layer(channels, side, 3)])
        .collect();
    for half in [false, true] {
        let layout = InstructionSet::NeonFp16.layout(half).unwrap();
        let engine = Engine::new(InstructionSet::Portable, false, 1 << 18).unwrap().with_layout(layout);
        for threads in [4, 6, 8, 12] {
            let shares: Vec<f64> = layers.iter().map(|conv| conv.utilisation(engine, threads)).collect();
            assert!(shares.iter().all(|&share| share > 0.55), "{threads}: {shares:?}");
            assert!(shares.iter().sum::<f64>() > 0.85 * shares.len() as f64, "{threads}: {shares:?}");
        }
    }
}
