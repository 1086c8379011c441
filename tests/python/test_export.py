"""The Rust exporter and the CPU back end against diffusers and ONNX Runtime."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from common import bench, generate, run
from networks import decibels, edit_json, sample, save_pipeline, shape_of, unet

DDIM = ["--sampler", "ddim", "--spacing", "leading", "--steps", 4, "--seed", 3, "--precision", "f32"]
ATTENDING = {"down_block_types": ("AttnDownBlock2D",) * 2, "up_block_types": ("AttnUpBlock2D",) * 2}
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"

ARCHITECTURES = {
    "small": {},
    "grey and oblong": {"in_channels": 1, "out_channels": 1, "sample_size": (12, 22)},
    "ragged and deep": {
        "block_out_channels": (9, 21, 33),
        "norm_num_groups": 3,
        "layers_per_block": 2,
        "down_block_types": ("AttnDownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D"),
        "sample_size": 20,
    },
    "as ddpm": {"downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1, "attention_head_dim": None},
    "scale and shift": {"resnet_time_scale_shift": "scale_shift", "time_embedding_dim": 20},
    "resnet resampling": ATTENDING | {"downsample_type": "resnet", "upsample_type": "resnet"},
    "resnet blocks": {
        "down_block_types": ("ResnetDownsampleBlock2D",) * 2,
        "up_block_types": ("ResnetUpsampleBlock2D",) * 2,
        "add_attention": False,
    },
    "scaled middle": {"mid_block_scale_factor": 1.7, "attn_norm_num_groups": 2, "center_input_sample": True},
    "no middle": {"mid_block_type": None},
    "down to a pixel": {"sample_size": 2},
    "fourier": {"time_embedding_type": "fourier"},
    "learned": {"time_embedding_type": "learned", "num_train_timesteps": 1000},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_pytorch_in_onnx_runtime_and_on_our_kernels(binary, name):
    model = unet(**ARCHITECTURES[name])
    # The offset keeps a Fourier embedding from taking the log of zero.
    scheduler = diffusers.DDIMScheduler(steps_offset=1)
    run(binary, "export", save_pipeline(model, Path("model"), scheduler), "-o", "bundle")

    onnx.checker.check_model("bundle/denoiser.onnx", full_check=True)
    session = onnxruntime.InferenceSession("bundle/denoiser.onnx")
    for times in ([31.5], [998.25, 2.75, 400.5]):
        images, times = torch.randn(len(times), *shape_of(model)), torch.tensor(times)
        times = times.long() if name == "learned" else times
        (actual,) = session.run(None, {"sample": images.numpy(), "timestep": times.float().numpy()})
        expected = model(images, times).sample.detach().numpy()
        assert np.abs(actual - expected).max() < 5e-4 * np.abs(expected).max()

    assert decibels(generate(binary, "-m", "bundle", *DDIM), sample(model, scheduler, 4, 3)) >= 60
    stock = [layer["name"] for layer in bench(binary, "-m", "bundle")["layers"] if layer["kind"] == "stock tract"]
    assert not {"Conv", "Gemm", "MatMul", "InstanceNormalization", "Resize", "AveragePool"} & set(stock[0].split(", "))


def test_another_size_matches_diffusers(binary, tiny):
    expected = sample(unet(), diffusers.DDIMScheduler(), 4, 3, shape=(3, 38, 50))
    assert decibels(generate(binary, "-m", tiny, "-W", 50, "-H", 38, *DDIM), expected) >= 60


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights(binary, tiny, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in safetensors.torch.load_file(tiny / WEIGHTS).items()}
    (tiny / WEIGHTS).unlink()
    safetensors.torch.save_file(tensors, (tiny / WEIGHTS).with_suffix(".fp16.safetensors"))
    model = unet()
    model.load_state_dict(tensors)
    assert decibels(generate(binary, "-m", tiny, *DDIM), sample(model, diffusers.DDIMScheduler(), 4, 3)) >= 60


def test_the_way_that_a_checkpoint_is_saved_changes_nothing(binary, tiny):
    flat = Path("flat földer, too")
    flat.mkdir()
    tensors = safetensors.torch.load_file(tiny / WEIGHTS)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, flat / Path(WEIGHTS).name)
    config = json.loads((tiny / "unet/config.json").read_text()) | {"act_fn": None, "freq_shift": None, "unknown": 1}
    del config["norm_eps"]
    (flat / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    (flat / "scheduler_config.json").write_text(
        (tiny / "scheduler/scheduler_config.json").read_text(), encoding="utf-16"
    )
    (flat / ".DS_Store").write_bytes(b"\0")

    expected = generate(binary, "-m", tiny, *DDIM)
    assert np.array_equal(generate(binary, "-m", flat, *DDIM), expected)
    assert np.array_equal(generate(binary, "-m", tiny / "unet", *DDIM), expected)
    hashes = {
        json.loads(run(binary, "info", "--json", "-m", model))["manifest"]["weights_hash"] for model in (tiny, flat)
    }
    assert len(hashes) == 1


def test_a_changed_checkpoint_is_exported_again(binary, tiny):
    before = generate(binary, "-m", tiny, *DDIM)
    edit_json(tiny / "unet/config.json", flip_sin_to_cos=False)
    assert (
        decibels(
            generate(binary, "-m", tiny, *DDIM), sample(unet(flip_sin_to_cos=False), diffusers.DDIMScheduler(), 4, 3)
        )
        >= 60
    )
    assert decibels(generate(binary, "-m", tiny, *DDIM), before) < 60


@pytest.mark.parametrize("instructions", ["avx2", "neon-fp16"])
def test_weights_can_be_packed_for_any_cpu(binary, tiny, instructions):
    run(binary, "export", tiny, "-o", "bundle", "--pack", instructions, "--precision", "f32,half")
    assert len(list(Path("bundle/packed").glob("*.pack"))) == 2


def test_a_packed_bundle_runs_without_a_cache_or_its_source_weights(binary, tiny, tmp_path):
    run(binary, "export", tiny, "-o", "bundle", "--pack")
    shutil.move("bundle", "moved")
    Path("moved/denoiser.weights").unlink()
    images = generate(binary, "-m", "moved", "--steps", 2)
    assert not (tmp_path / "cache").exists()
    assert np.array_equal(images, generate(binary, "-m", tiny, "--steps", 2))
