"""Graphs that PyTorch exported: tools/export.py, and bare ONNX files."""

import json
import sys
from pathlib import Path

import diffusers
import onnx
import pytest
import safetensors.torch
import torch

import export
from common import bench, generate, run
from networks import decibels, sample, unet

DDIM = ["--sampler", "ddim", "--spacing", "leading", "--steps", 4, "--seed", 3, "--precision", "f32"]

CUSTOM = """
import torch
from torch import nn

class Net(nn.Module):
    '''Fused layers between operators that only tract has.'''
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(1, 12)
        self.first, self.norm = nn.Conv2d(2, 12, 5, padding=2), nn.GroupNorm(3, 12)
        self.grouped = nn.Conv2d(12, 12, 3, padding=2, dilation=2, groups=4)
        self.down, self.up = nn.Conv2d(12, 20, 4, 2, 1), nn.ConvTranspose2d(20, 12, 2, 2)
        self.across, self.last = nn.Linear(12, 12), nn.Conv2d(12, 2, 3, padding=1, bias=False)

    def forward(self, x, t):
        h = self.first(x) + self.time(t[:, None] / 1000).tanh()[:, :, None, None]
        h = h + self.grouped(nn.functional.gelu(self.norm(h)))
        h = self.across(self.up(self.down(h).relu())) * 0.5 + h
        return x + self.last(nn.functional.silu(h))
"""


def stock_operators(binary, model):
    layers = bench(binary, "-m", model)["layers"]
    return {name for layer in layers if layer["kind"] == "stock tract" for name in layer["name"].split(", ")}


def write_onnx(model, timestep, dynamo=False):
    torch.onnx.export(
        export.Denoiser(model).eval(), (torch.randn(1, 3, 16, 16), timestep), "model.onnx", dynamo=dynamo, verbose=False
    )


@pytest.mark.parametrize(
    ("dynamo", "timestep", "changes"),
    [
        (False, torch.tensor([1.5]), {}),
        (False, torch.tensor(1), {"downsample_padding": 0, "attention_head_dim": None}),
        (True, torch.tensor([1]), {"downsample_padding": 0, "attention_head_dim": None}),
        (True, torch.tensor([1.5]), {"resnet_time_scale_shift": "scale_shift"}),
    ],
)
def test_either_exporter_s_graph_is_fused_and_right(binary, dynamo, timestep, changes):
    model = unet(**changes)
    write_onnx(model, timestep, dynamo)
    expected = sample(model, diffusers.DDIMScheduler(beta_end=0.01), 4, 3)
    for backend in ("cpu", "ort"):
        assert (
            decibels(generate(binary, "-m", "model.onnx", "--beta-end", 0.01, "--backend", backend, *DDIM), expected)
            >= 60
        )
    assert not {"Conv", "Gemm", "MatMul", "Softmax", "InstanceNormalization", "Resize", "Pad"} & stock_operators(
        binary, "model.onnx"
    )
    layers = [layer["name"] for layer in bench(binary, "-m", "model.onnx")["layers"] if "upsampling" in layer["kind"]]
    assert len(layers) == 1


def test_one_head_needs_half_the_projections(binary):
    counts = []
    for head_size in (8, None):
        write_onnx(unet(attention_head_dim=head_size), torch.tensor([1.5]))
        kinds = [layer["kind"] for layer in bench(binary, "-m", "model.onnx")["layers"]]
        counts.append(kinds.count("direct 1x1 24>24 at 1x64"))
    assert counts == [16, 8]


def test_weights_outside_the_model_s_folder_are_not_read(binary, refused):
    write_onnx(unet(), torch.tensor([1.5]))
    Path("inner").mkdir()
    model = onnx.load("model.onnx")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.data")
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entry.value.replace("model.data", "../model.data")
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    refused(["generate", "-m", "inner/model.onnx"], ["../model.data", "outside"])
    Path("inner/model.onnx").write_bytes(Path("model.onnx").read_bytes())
    Path("inner/model.data").symlink_to("../model.data")
    refused(["generate", "-m", "inner/model.onnx"], ["model.data", "link to outside"])
    # The hub's cache makes both of them links.
    Path("inner/model.onnx").unlink()
    Path("inner/model.onnx").symlink_to("../model.onnx")
    assert generate(binary, "-m", "inner/model.onnx", "--steps", 1).shape == (1, 3, 16, 16)


def test_any_module_becomes_a_bundle(binary):
    Path("net.py").write_text(CUSTOM)
    names = {}
    exec(CUSTOM, names)
    network = names["Net"]()
    torch.save(network.state_dict(), "net.pt")
    run(
        sys.executable,
        export.__file__,
        "net.py:Net",
        "--weights",
        "net.pt",
        "--shape",
        2,
        10,
        12,
        "-o",
        "bundle",
        "--prediction",
        "v",
    )

    def model(image, time):
        return diffusers.models.unets.unet_2d.UNet2DOutput(network(image, time[None].float()))

    expected = sample(model, diffusers.DDIMScheduler(prediction_type="v_prediction"), 4, 3, shape=(2, 10, 12))
    assert decibels(generate(binary, "-m", "bundle", *DDIM), expected) >= 60
    assert "ConvTranspose" in stock_operators(binary, "bundle")


def test_an_export_that_differs_from_pytorch_is_not_kept():
    class Drifting(torch.nn.Module):
        def forward(self, x, t):
            return x * (1.0 if torch.onnx.is_in_onnx_export() else 1.1) + t[:, None, None, None] / 1000

    with pytest.raises(ValueError, match="differs from PyTorch"):
        export.export_module(Drifting(), (1, 4, 4), Path("bundle"))
    assert list(Path.cwd().iterdir()) == []


def test_a_pickled_checkpoint_becomes_the_bundle_of_its_safetensors(binary, tiny):
    run(binary, "export", tiny, "-o", "direct")
    weights = tiny / "unet/diffusion_pytorch_model.safetensors"
    torch.save(safetensors.torch.load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    export.export_checkpoint(str(tiny), Path("converted"), [])
    assert json.loads(Path("converted/fewstep.json").read_text()) == json.loads(Path("direct/fewstep.json").read_text())
