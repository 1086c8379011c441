"""Bad input gets one clear error, and leaves nothing half-written."""

import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from common import generate, run
from networks import edit_json, pictures

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def files_of_at_most(size):
    """Makes larger writes fail, as on a full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--steps", 0], ["--steps"]),
        (["--steps", 1001], ["--steps", 1000]),
        (["--sampler", "deis-rho-rk", "--steps", 10], ["--steps 9"]),
        (["--sampler", "deis", "--eta", 0.5], ["--eta", "deis"]),
        (["--sampler", "ddim", "--eta", "nan"], ["--eta", "NaN"]),
        (["--sampler", "ddim", "--degree", 2], ["--degree"]),
        (["-b", 0], ["--batch-count"]),
        (["-b", 900_000, "-o", "all.npy"], ["--batch-count", "pattern"]),
        (["-W", 15], ["--width", "multiple of 2"]),
        (["-H", 100_000], ["--height", 4096]),
        (["-t", 0], ["--threads"]),
        (["--animation", "out.mp4"], ["--animation", ".gif"]),
        (["--enlarge", 2, "-o", "out.npy"], ["--enlarge"]),
        (["-o", "out.tiff"], ["--output", ".png"]),
        (["--beta-end", 2], ["beta_end"]),
    ],
)
def test_a_wrong_call(refused, tiny, options, words):
    refused(["generate", "-m", tiny, *options], words, code=2)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("unet/config.json", {"_class_name": "UNet1DModel"}, ["UNet1DModel"]),
        ("unet/config.json", {"act_fn": "mish"}, ["act_fn", "mish"]),
        ("unet/config.json", {"down_block_types": ["SkipDownBlock2D"] * 2}, ["down_block_types", "SkipDownBlock2D"]),
        ("unet/config.json", {"num_class_embeds": 10}, ["num_class_embeds"]),
        ("unet/config.json", {"out_channels": 6}, ["out_channels"]),
        ("unet/config.json", {"block_out_channels": [16, 32]}, ["shape", "config.json"]),
        ("unet/config.json", {"layers_per_block": 10**12}, ["layers_per_block"]),
        ("unet/config.json", {"add_attention": False}, ["mid_block.attentions.0"]),
        ("unet/config.json", {"norm_num_groups": 5}, ["norm_num_groups"]),
        ("unet/config.json", {"attention_head_dim": 0}, ["attention_head_dim"]),
        ("unet/config.json", {"sample_size": None}, ["sample_size"]),
        ("unet/config.json", {"sample_size": 15}, ["multiple of 2"]),
        ("scheduler/scheduler_config.json", {"beta_schedule": "sigmoid"}, ["beta_schedule", "sigmoid"]),
        ("scheduler/scheduler_config.json", {"trained_betas": [0.1]}, ["trained_betas"]),
        ("scheduler/scheduler_config.json", {"thresholding": True}, ["thresholding"]),
        ("scheduler/scheduler_config.json", {"_class_name": "ScoreSdeVeScheduler"}, ["ScoreSdeVeScheduler"]),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, ["vqvae"]),
    ],
)
def test_a_config_that_cannot_be_honoured(refused, tiny, file, changes, words):
    edit_json(tiny / file, **changes)
    refused(["export", tiny, "-o", "bundle"], words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[: len(whole) // 2], ["cut short"]),
        (lambda whole: b"", ["cut short"]),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", ["git lfs pull"]),
    ],
)
def test_damaged_weights(refused, tiny, damage, words):
    (tiny / WEIGHTS).write_bytes(damage((tiny / WEIGHTS).read_bytes()))
    refused(["generate", "-m", tiny], [WEIGHTS, *words])


@pytest.mark.parametrize(("value", "words"), [(np.nan, ["NaN", "conv_in.weight"]), (3e38, ["step 1 of", "precision"])])
def test_weights_that_give_no_number(refused, tiny, value, words):
    tensors = safetensors.torch.load_file(tiny / WEIGHTS)
    tensors["conv_in.weight"][0] = value
    safetensors.torch.save_file(tensors, tiny / WEIGHTS)
    refused(["generate", "-m", tiny], words)


def test_paths_that_do_not_fit(refused, tiny):
    refused(["generate", "-m", "./absent"], ["./absent", "does not exist"])
    refused(["generate", "-m", "."], ["config.json"])
    refused(["generate", "-m", tiny / WEIGHTS], ["a U-Net alone", "whole pipeline"])
    refused(["generate", "-m", tiny, "-o", tiny / WEIGHTS / "out.png"], ["is not a folder"])
    refused(["export", tiny, "-o", tiny], ["already exists"], code=2)


def test_a_damaged_or_newer_bundle(binary, refused, tiny, tmp_path):
    bundle = tmp_path / "bundle"
    run(binary, "export", tiny, "-o", bundle)
    weights = (bundle / "denoiser.weights").read_bytes()
    for damaged in (weights[:1000], bytes(len(weights))):
        (bundle / "denoiser.weights").write_bytes(damaged)
        refused(["generate", "-m", bundle], ["denoiser.weights", "damaged"])
    (bundle / "denoiser.onnx").write_bytes((bundle / "denoiser.onnx").read_bytes()[:999])
    refused(["generate", "-m", bundle], ["denoiser.onnx", "damaged"])
    edit_json(bundle / "fewstep.json", format_version=5)
    refused(["generate", "-m", bundle], ["format_version 5", "update"])


def test_a_full_disk(binary, refused, tiny):
    refused(["export", tiny, "-o", "bundle"], ["bundle", "free space"], preexec_fn=files_of_at_most(4096))
    refused(["generate", "-m", tiny], ["free space"], preexec_fn=files_of_at_most(4096))
    run(binary, "generate", "-m", tiny, "-o", "kept.png")
    kept = Path("kept.png").read_bytes()
    for name in ("kept.png", "new.npy"):
        refused(["generate", "-m", tiny, "-b", 9, "-o", name], [name, "free space"], preexec_fn=files_of_at_most(100))
    assert Path("kept.png").read_bytes() == kept


def test_a_damaged_cache_is_made_again(binary, tiny, tmp_path):
    expected = generate(binary, "-m", tiny, "--steps", 2)
    packed = tmp_path / "cache/fewstep/packed"
    for file in packed.glob("*.p*"):
        file.write_bytes(file.read_bytes()[:-4])
    (packed / ".fewstep-partial-of-a-killed-run").write_text("")
    assert np.array_equal(generate(binary, "-m", tiny, "--steps", 2), expected)
    assert not list(packed.glob(".fewstep-partial-*"))


def test_without_a_cache_the_weights_are_packed_in_memory(binary, tiny, monkeypatch):
    run(binary, "export", tiny, "-o", "bundle")
    expected = generate(binary, "-m", "bundle", "--steps", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("bundle/fewstep.json").resolve()))
    result = subprocess.run(
        [binary, "generate", "-m", "bundle", "--steps", "2", "-o", "out.npy"], capture_output=True, text=True
    )
    assert "export --pack" in result.stderr and np.array_equal(np.load("out.npy"), expected)


def test_two_processes_can_fill_one_cache(binary, tiny):
    processes = [subprocess.Popen([binary, "generate", "-m", tiny, "-o", f"{n}.npy"]) for n in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert np.array_equal(np.load("0.npy"), np.load("2.npy"))


def test_a_full_disk_loses_no_checkpoint(binary, tiny):
    train = [binary, "finetune", "-m", tiny, "--data", pictures("data", 1), "-o", "run", "--iterations", "4"]
    run(*train, "--stop-at", 1)
    saved = Path("run/training/checkpoint.bin").read_bytes()
    result = subprocess.run(
        [*train, "--stop-at", "2"], capture_output=True, preexec_fn=files_of_at_most(len(saved) // 2)
    )
    assert result.returncode == 1 and b"free space" in result.stderr
    assert Path("run/training/checkpoint.bin").read_bytes() == saved
    run(*train)
