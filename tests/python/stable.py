"""What the tests of Stable Diffusion share."""

import json

import numpy as np
from PIL import Image

import pipelines
from common import generate, notes, psnr, run

PROMPT = "The cat's LIGHTHOUSE, at dusk!!"
DDIM = ["--sampler", "ddim", "--spacing", "leading", "--seed", 3, "--precision", "f32", "--steps"]


def saved(name, folder="model", **changes):
    made = pipelines.pipeline(name, **changes)
    made.save_pretrained(folder)
    return made


def theirs(made, steps=3, **options):
    made.set_progress_bar_config(disable=True)
    prompt = {} if "prompt_embeds" in options else {"prompt": PROMPT}
    return pipelines.image(made, 3, num_inference_steps=steps, **prompt | options)


def ours(binary, *options, model="model", prompt=PROMPT, steps=3):
    return generate(binary, "-m", model, "-p", prompt, *DDIM, steps, *options)


def assert_same(images, expected, least=80):
    assert images.shape == expected.shape
    score = psnr(images, expected).min()
    assert score >= least, f"{score:.1f} dB"


def assert_differs(images, other):
    assert psnr(images, other).max() < 70


def photo(name, width=32, height=32):
    picture = Image.fromarray(np.random.default_rng(len(name)).integers(256, size=(height, width, 3), dtype=np.uint8))
    picture.save(name)
    return picture


def assert_is_remade(binary, *options):
    """The command that `info` prints for a picture makes the same pixels, and nothing is said to have changed."""
    run(binary, "generate", *options, "-o", "first.png")
    assert notes(binary, "info", "first.png") == ""
    words = json.loads(run(binary, "info", "--json", "first.png"))["command"]
    run(binary, *words[1:], "-o", "again.png")
    assert np.array_equal(Image.open("first.png"), Image.open("again.png"))
