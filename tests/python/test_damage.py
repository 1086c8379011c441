"""A worn card or a power cut. What is derived is made again, the rest is refused by name, and no image is wrong."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import diffusers
import numpy as np
import pytest

import pipelines
from common import generate, notes, run, with_onnx_runtime
from networks import edit_json, pictures, save_pipeline, unet

PROMPTED = ["-p", "the cat", "--steps", 2]


def flip(path, choose):
    """Flips one bit, and returns what the file held."""
    whole = path.read_bytes()
    damaged = bytearray(whole)
    damaged[choose.randrange(len(whole))] ^= 1 << choose.randrange(8)
    path.write_bytes(damaged)
    return whole


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(256))


@pytest.fixture
def latent():
    pipelines.pipeline("small-1").save_pretrained("model")
    return "model"


def test_a_flipped_bit_anywhere_in_a_bundle_gives_the_image_or_names_the_file(binary, latent, tmp_path):
    run(binary, "export", latent, "-o", "bundle", "--pack")
    expected, choose, refusals = generate(binary, "-m", "bundle", *PROMPTED), random.Random(0), set()
    for path in sorted(path for path in Path("bundle").rglob("*") if path.is_file()):
        for _ in range(40 if path.name == "fewstep.json" else 4):
            whole = flip(path, choose)
            try:
                assert np.array_equal(generate(binary, "-m", "bundle", *PROMPTED), expected), path
            except RuntimeError as error:
                assert path.name in str(error) and "packed" not in path.parts
                refusals.add(path.name)
            path.write_bytes(whole)
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert refusals >= {"fewstep.json", "denoiser.onnx", "decoder.onnx", "text.onnx", "tokenizer.json"}


def test_a_flipped_bit_anywhere_in_the_cache_is_mended(binary, latent, tmp_path):
    options = ["-m", latent, *PROMPTED, "-i", pictures("data", 1, 32) / "0.png"]
    expected, choose, cache = generate(binary, *options), random.Random(1), tmp_path / "cache/fewstep"
    for path in sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size):
        zero_the_middle(path) if path.suffix == ".weights" else flip(path, choose)
        # Weights are read only to be packed.
        if path.suffix == ".weights":
            shutil.rmtree(cache / "packed")
        assert np.array_equal(generate(binary, *options), expected), path
    assert "damaged" not in notes(binary, "generate", *options, "-o", "out.npy")


def test_damage_that_a_derived_model_shares_with_its_base_is_mended_in_both(binary, tmp_path):
    """For training, the adapted weights lie in the cache, and the model with a variance head refers to them."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    train = ["finetune", "-m", fixtures / "bundle-v1", "--lora", fixtures / "adapter-v1.safetensors"]
    train += ["--data", pictures("data", 1), "--variance", "npr", "--iterations", 1]
    run(binary, *train, "-o", "first")
    zero_the_middle(max(tmp_path.glob("cache/*/bundles/*/denoiser.weights"), key=lambda path: path.stat().st_size))
    run(binary, *train, "-o", "second")
    assert Path("second/denoiser.weights").read_bytes() == Path("first/denoiser.weights").read_bytes()


@pytest.mark.parametrize("options", [["--backend", "ort"], ["--precision", "half"]])
def test_weights_are_checked_whoever_reads_them(binary, refused, options):
    """A learned time embedding is read by tract, and not packed."""
    model = unet(time_embedding_type="learned", num_train_timesteps=1000)
    run(binary, "export", save_pipeline(model, Path("model"), diffusers.DDIMScheduler()), "-o", "bundle", "--pack")
    expected = generate(binary, "-m", "bundle", "--steps", 2, *options)
    weights = Path("bundle/denoiser.weights")
    weights.write_bytes(bytes(weights.stat().st_size))
    if "ort" in options:
        refused(["generate", "-m", "bundle", *options], ["denoiser.weights", "damaged"], env=with_onnx_runtime())
    else:
        assert np.array_equal(generate(binary, "-m", "bundle", "--steps", 2, *options), expected)


def test_a_manifest_may_be_saved_anew_and_edited_without_its_checksum(binary, refused, tiny):
    run(binary, "export", tiny, "-o", "bundle")
    path, expected = Path("bundle/fewstep.json"), generate(binary, "-m", tiny, "--steps", 2)
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, sort_keys=True, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert np.array_equal(generate(binary, "-m", "bundle", "--steps", 2), expected)
    manifest["schedule"]["beta_end"] = 0.01
    path.write_text(json.dumps(manifest))
    refused(["generate", "-m", "bundle"], ["fewstep.json", "checksum", "delete that field"])
    del manifest["checksum"]
    path.write_text(json.dumps(manifest))
    edited = generate(binary, "-m", "bundle", "--steps", 2)
    assert np.array_equal(edited, generate(binary, "-m", tiny, "--steps", 2, "--beta-end", 0.01))


def test_a_damaged_table_or_adapter_is_refused_and_trajectories_are_solved_again(binary, refused, tiny, tmp_path):
    edit_json(tiny / "scheduler/scheduler_config.json", beta_end=0.002)
    tune = [binary, "tune", "-m", tiny, "--steps", "2", "--trajectories", "16", "--grids", "2", "--json"]
    first = json.loads(run(*tune))
    table = Path(first["path"])
    stored = json.loads(table.read_text())
    stored["table"]["weights"][1][0][0] *= 2
    table.write_text(json.dumps(stored))
    refused(["generate", "-m", tiny], [table.name, "damaged"])
    table.unlink()
    zero_the_middle(next(tmp_path.glob("cache/fewstep/trajectories/*-2.f32")))
    again = subprocess.run(tune, capture_output=True, text=True, check=True)
    assert "solving" in again.stderr and json.loads(again.stdout) == first

    run(binary, "finetune", "-m", tiny, "--data", pictures("data", 1), "-o", "out", "--lora-rank", 2, "--iterations", 1)
    adapter = Path("out/adapter.safetensors")
    adapter.write_bytes(adapter.read_bytes()[:-3] + b"\1\2\3")
    refused(["generate", "-m", tiny, "--lora", adapter], [adapter, "damaged"])
