"""The default model, with its real weights."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import memory
from common import generate, psnr, run
from environment import DEFAULT_MODEL


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def shared_cache(own_folders, cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))


def test_the_bare_command_makes_a_grid_and_then_needs_no_network(binary, monkeypatch, tmp_path):
    assert run(binary, "generate").strip() == "fewstep-0001.png"
    monkeypatch.setenv("HF_ENDPOINT", "not a URL")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    second = memory.measure(binary, "generate")
    assert second.output.strip() == "fewstep-0002.png"
    assert 0 < second.private_mb <= 64
    first = np.asarray(Image.open("fewstep-0001.png"))
    assert first.shape == (768, 768, 3) and first.std() > 30
    assert np.array_equal(first, np.asarray(Image.open("fewstep-0002.png")))
    assert Path(json.loads(run(binary, "info", "--json"))["bundle"]["path"], "denoiser.onnx").exists()


def test_ddim_leading_gives_the_image_of_diffusers_pipeline(binary):
    unet = diffusers.UNet2DModel.from_pretrained(DEFAULT_MODEL, low_cpu_mem_usage=False)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler.from_pretrained(DEFAULT_MODEL))
    generators = [torch.Generator().manual_seed(seed) for seed in (8, 9)]
    images = pipeline(batch_size=2, generator=generators, num_inference_steps=20, output_type="np").images
    options = ["--sampler", "ddim", "--spacing", "leading", "--steps", 20, "-b", 2, "-s", 8, "--precision", "f32"]
    scores = psnr(generate(binary, *options), 2 * images.transpose(0, 3, 1, 2) - 1)
    print("against DDIMPipeline:", scores)
    assert scores.min() >= 60


@pytest.mark.parametrize(
    ("options", "least"),
    [(["--precision", "half"], 45), (["--backend", "ort"], 60), (["--backend", "ort", "--precision", "half"], 40)],
)
def test_other_arithmetic_gives_the_image_of_f32(binary, options, least):
    shared = ["--sampler", "unipc", "--steps", 10, "-b", 2]
    scores = psnr(generate(binary, *shared, *options), generate(binary, *shared, "--precision", "f32"))
    print(options, scores)
    assert scores.min() >= least


def test_the_shipped_solvers_need_half_the_evaluations(binary):
    def images(*options):
        return generate(binary, "-b", 4, "-s", 77, *options)

    converged = images("--sampler", "deis", "--steps", 60)
    scores = {
        steps: psnr(images("--sampler", "fitted", "--steps", steps), converged).mean()
        for steps in (3, 4, 5, 6, 8, 10, 15, 20)
    }
    assert min(scores.values()) > 25 and scores[20] > scores[10] > scores[5] > scores[3]
    assert scores[5] > psnr(images("--sampler", "unipc", "--steps", 10), converged).mean()
    assert scores[10] > psnr(images("--sampler", "dpm++3m", "--spacing", "karras", "--steps", 20), converged).mean()
