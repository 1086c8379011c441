//! Norms, SiLU and resampling.

use proptest::prelude::*;

use super::reference::{self, FeatureMap};
use super::support::*;
use crate::kernels::norm::{compute_moments, moments_len};
use crate::kernels::prologue::Input;
use crate::kernels::resample::resample;

proptest! {
    #![proptest_config(fixed_cases(48, 1))]

    #[test]
    fn resampling_matches_its_reference(case in input_cases(1), average: bool) {
        let expected = if average { reference::average(&case.expected()) } else { case.expected() };
        for engine in engines(CACHE_BYTES) {
            let mut out = poisoned(stored(&expected).len());
            case.with_input(engine, &mut pool(3), |pool, input| resample(engine, pool, input, average, &mut out));
            assert_close(engine, &out, &expected);
        }
    }
}

#[test]
fn the_variance_survives_a_large_mean() {
    let map = (random((3, 20, 20), 1) + 300.0).mapv(|value| f64::from(value as f32));
    let values = stored(&map);
    for engine in engines(CACHE_BYTES) {
        let mut moments = poisoned(moments_len(400, 3));
        compute_moments(engine, &mut pool(1), &values, 3, &mut moments);
        let expected = stored(&reference::group_norm(&map, 1, EPSILON.into()));
        let actual = normalised(engine, &values, &moments, 3);
        assert!(actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 2e-4));
    }
}

#[test]
fn silu_is_right_far_into_both_tails() {
    let map = FeatureMap::from_shape_fn((1, 1, 400), |(.., at)| f64::from((at as f32 / 20.0 - 10.0).powi(5)));
    let values = stored(&map);
    for engine in engines(CACHE_BYTES) {
        let mut out = poisoned(values.len());
        with_plain_input(&values, 1, [1, 400], |input| {
            resample(engine, &mut pool(1), &Input { silu: true, ..input }, false, &mut out);
        });
        for (actual, expected) in out.iter().zip(stored(&reference::silu(&map))) {
            assert!((actual - expected).abs() <= 1e-5 * expected.abs() + 1e-20, "{engine:?}: {actual} for {expected}");
        }
    }
}
