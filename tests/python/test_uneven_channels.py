"""The same function with channels of very different sizes, as trained networks have, gives the same image."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest

import pipelines
import uneven
from common import bench, generate, psnr, run
from networks import decibels, pictures, read_checkpoint, save_pipeline, unet

DDIM = ["--sampler", "ddim", "--spacing", "leading", "--steps", 4]


def instruction_sets(binary):
    available = json.loads(run(binary, "info", "--json"))["cpu"]["available"]
    return [name for name in available if name not in ("portable", "neon")]


@pytest.mark.parametrize("factor", [10_000, 1 / 10_000])
@pytest.mark.parametrize("place", uneven.PLACES)
def test_half_stays_near_f32_wherever_the_outliers_lie(binary, place, factor):
    made = pipelines.pipeline("small-1")
    for network in (made.unet, made.vae, made.text_encoder):
        uneven.PLACES[place](network, factor)
    made.save_pretrained("model")
    options = ["-m", "model", "-p", "the cat", *DDIM]
    expected = generate(binary, *options, "--precision", "f32")
    for instructions in instruction_sets(binary):
        assert psnr(generate(binary, *options, "--instructions", instructions), expected) >= 45, instructions


@pytest.mark.parametrize(("factor", "is_widened"), [(1, False), (15, False), (100, True), (1000, True)])
def test_the_layers_before_a_sharp_attention_are_widened(binary, factor, is_widened):
    made = pipelines.pipeline("small-1")
    made.unet.up_blocks[1].attentions[0].transformer_blocks[0].attn1.to_k.weight.data *= factor
    made.save_pretrained("model")
    options = ["-m", "model", "-p", "the cat", *DDIM]
    assert psnr(generate(binary, *options), generate(binary, *options, "--precision", "f32")) >= 50
    wide = {layer["name"].split("/")[0] for layer in bench(binary, "-m", "model")["layers"] if ", f32" in layer["kind"]}
    assert ("conv_in" in wide) == is_widened and "conv_out" not in wide


@pytest.mark.parametrize(("factor", "precision"), [(10, "half"), (1000, "f32"), (10_000, "f32")])
def test_outliers_in_the_prompt_s_context_that_reach_the_keys(binary, factor, precision):
    made = pipelines.pipeline("small-1")
    (encoder,) = uneven.having(made.text_encoder, "final_layer_norm")
    values = [block.attn2.to_v for block in uneven.having(made.unet, "attn2")]
    uneven.shift(encoder.final_layer_norm, values, factor)
    made.save_pretrained("model")
    options = ["-m", "model", "-p", "the cat", *DDIM]
    assert psnr(generate(binary, *options), generate(binary, *options, "--precision", "f32")) >= 45
    run(binary, "generate", *options, "-o", "out.png")
    assert f"--precision={precision}" in run(binary, "info", "out.png")


@pytest.mark.parametrize("head_size", [8, None])
def test_int8_and_half_lose_little_to_outliers_everywhere_at_once(binary, head_size):
    scores = {}
    for factor in (1, 10_000):
        model = unet(attention_head_dim=head_size)
        for change in uneven.PLACES.values():
            change(model, factor)
        options = ["-m", save_pipeline(model, Path(f"by-{factor}"), diffusers.DDIMScheduler(clip_sample=False)), *DDIM]
        expected = generate(binary, *options, "--precision", "f32")
        precisions = ["half", "int8"]
        scores[factor] = [decibels(generate(binary, *options, "--precision", name), expected) for name in precisions]
    assert np.all(np.array(scores[10_000]) > np.array(scores[1]) - 6), scores


@pytest.mark.parametrize("size", [0, 1e-6])
def test_a_channel_that_training_brings_to_life_does_not_starve_the_others(binary, size):
    model = unet()
    for block in uneven.having(model, "conv2"):
        block.conv2.weight.data[:, 3] *= size
    train = ["finetune", "-m", save_pipeline(model, Path("model")), "--data", pictures("data", 2), "--stop-at", 4]
    for precision in ("f32", "half"):
        run(binary, *train, "-o", precision, "--precision", precision, "--learning-rate", 1e-3, "--iterations", 8)
    expected, actual = (read_checkpoint(name)["conv_in.weight"][1] for name in ("f32", "half"))
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_gradients_in_half_survive_them_too(binary):
    model = unet()
    uneven.PLACES["norms"](model, 10_000)
    train = ["finetune", "-m", save_pipeline(model, Path("model")), "--data", pictures("data", 2), "--stop-at", 1]
    for precision in ("f32", "half"):
        run(binary, *train, "-o", precision, "--precision", precision)
    expected, actual = (read_checkpoint(name)["conv_in.weight"][1] for name in ("f32", "half"))
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
