//! Attention, and its second pass in `f32`.

use ndarray::Axis;
use proptest::prelude::*;
use proptest::sample::select;

use super::reference::{self, FeatureMap};
use super::support::*;
use crate::kernels::attention::{Attention, Qkv};
use crate::kernels::engine::Engine;

fn random_inputs(attention: &Attention, seed: u32) -> Qkv<FeatureMap> {
    let channels = attention.heads * attention.head_size;
    Qkv {
        query: random((channels, 1, attention.queries), seed),
        key: random((channels, 1, attention.keys), seed + 1),
        value: random((channels, 1, attention.keys), seed + 2),
    }
}

fn run(attention: &Attention, engine: Engine, threads: usize, inputs: &Qkv<FeatureMap>) -> Vec<f32> {
    let query = stored(&inputs.query);
    let mut out = poisoned(query.len());
    let mut scratch = poisoned(attention.scratch_len(engine, threads));
    let maps = Qkv { query: &query[..], key: &stored(&inputs.key), value: &stored(&inputs.value) };
    attention.run(engine, &mut pool(threads), maps, &mut out, &mut scratch);
    out
}

proptest! {
    #![proptest_config(fixed_cases(48, 1))]

    #[test]
    fn attention_matches_its_reference_at_any_thread_count(
        heads in 1usize..4,
        head_size in 1usize..50,
        queries in prop_oneof![3 => 1usize..70, 1 => 120usize..150],
        keys in prop_oneof![1usize..70, 250usize..600],
        sharpness in select(&[1.0f32, 12.0][..]),
        is_causal: bool,
        seed: u16,
    ) {
        let attention = Attention { heads, head_size, queries, keys, scale: sharpness / (head_size as f32).sqrt(), is_causal };
        let inputs = random_inputs(&attention, seed.into());
        let expected = reference::attention(&attention, &inputs.query, &inputs.key, &inputs.value);
        for engine in engines(CACHE_BYTES) {
            let out = run(&attention, engine, 1, &inputs);
            assert_close(engine, &out, &expected);
            prop_assert!(run(&attention, engine, 3, &inputs) == out);
        }
    }
}

#[test]
fn only_a_head_with_uneven_channels_gets_f32_and_it_is_right() {
    let attention = Attention { heads: 3, head_size: 12, queries: 70, keys: 150, scale: 0.3, is_causal: false };
    let mut inputs = random_inputs(&attention, 0);
    let expected = reference::attention(&attention, &inputs.query, &inputs.key, &inputs.value);
    // Channel 17 is in head 1, and the two factors cancel in its scores.
    inputs.query.index_axis_mut(Axis(0), 17).mapv_inplace(|value| value * 8192.0);
    inputs.key.index_axis_mut(Axis(0), 17).mapv_inplace(|value| value / 8192.0);
    let maps: Qkv<&[f32]> =
        Qkv { query: &stored(&inputs.query), key: &stored(&inputs.key), value: &stored(&inputs.value) };
    for engine in engines(CACHE_BYTES) {
        let mut out = poisoned(maps.query.len());
        let mut scratch = poisoned(attention.scratch_len(engine, 2));
        let too_sharp = attention.run_panels(engine, &mut pool(2), None, maps, &mut out, &mut scratch);
        assert!(too_sharp.iter().all(|panel| panel.head == 1));
        assert_eq!(!too_sharp.is_empty(), engine.layout().encoding.is_scaled());
        assert_close(engine, &run(&attention, engine, 2, &inputs), &expected);
    }
}
