"""SDXL, the distilled U-Nets, inpainting, ControlNet and sizes against diffusers, on small random networks."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import pipelines
from common import bench, generate, notes, psnr, run
from networks import edit_json, pictures
from stable import DDIM, PROMPT, assert_differs, assert_is_remade, assert_same, ours, photo, saved, theirs

CROSS = {"down_block_types": (pipelines.CROSS_DOWN,) * 2, "up_block_types": (pipelines.CROSS_UP,) * 2}


def test_sdxl_is_diffusers(binary):
    made = saved("small-xl")
    expected = theirs(made, width=48, height=24)
    assert_same(ours(binary, "-W", 48, "-H", 24, "-b", 2)[:1], expected)
    assert_same(ours(binary, "-W", 48, "-H", 24, "--backend", "ort"), expected)
    assert (
        psnr(generate(binary, "-m", "model", "-p", PROMPT, "-W", 48, "-H", 24, *DDIM[:-3], "--steps", 3), expected)
        >= 50
    )
    assert_same(ours(binary, "-n", "fog", "--cfg-scale", 3), theirs(made, negative_prompt="fog", guidance_scale=3))
    assert_same(ours(binary, "--clip-skip", 3, "--cfg-scale", 1), theirs(made, clip_skip=1, guidance_scale=1))
    assert_same(ours(binary, "--clip-skip", 1, "--cfg-scale", 1), theirs(made, clip_skip=-1, guidance_scale=1))
    painter = diffusers.StableDiffusionXLImg2ImgPipeline(**made.components)
    expected = theirs(painter, steps=4, image=photo("start.png"), strength=0.5)
    assert_same(ours(binary, "-i", "start.png", "--strength", 0.5, steps=2), expected)

    with_zeros = theirs(made)
    made.register_to_config(force_zeros_for_empty_prompt=False)
    made.save_pretrained("model")
    assert_differs(theirs(made), with_zeros)
    assert_same(ours(binary), theirs(made))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        # As Segmind's distillations of SDXL are.
        (
            "small-xl",
            {"transformer_layers_per_block": [1, [2, 1], [1, 3]], "mid_block_type": "UNetMidBlock2D"}
            | {"reverse_transformer_layers_per_block": [[1, 1, 2], [2, 1, 1], 1]},
        ),
        ("small-1", CROSS | {"only_cross_attention": [True, False], "layers_per_block": [2, 1]}),
    ],
)
def test_pruned_u_nets_are_diffusers(binary, name, changes):
    made = saved(name, **changes)
    assert_same(ours(binary), theirs(made))


@pytest.mark.parametrize("name", ["small-1", "small-xl"])
def test_embedded_guidance_is_diffusers(binary, refused, name):
    made = pipelines.pipeline(name, time_cond_proj_dim=256)
    made.scheduler = diffusers.LCMScheduler(beta_start=0.00085, beta_end=0.012)
    made.save_pretrained("model")
    options = ["-m", "model", "-p", PROMPT, "-s", 3, "--precision", "f32"]
    assert_same(generate(binary, *options), theirs(made, steps=4, guidance_scale=8))
    assert_same(generate(binary, *options, "--cfg-scale", 2.5), theirs(made, steps=4, guidance_scale=2.5))
    refused(["generate", *options, "-n", "fog"], ["--negative-prompt", "built in"], code=2)


@pytest.mark.parametrize("name", ["small-1", "small-xl"])
def test_nine_channel_inpainting_is_diffusers(binary, refused, name):
    made = saved(name, in_channels=9)
    painter = diffusers.AutoPipelineForInpainting.from_pipe(made)
    start = photo("start.png")
    mask = np.zeros((32, 32), bool)
    mask[5:22, 9:30] = True
    Image.fromarray(mask).save("mask.png")
    original = np.asarray(start).transpose(2, 0, 1) / 127.5 - 1
    call = {"image": start, "mask_image": Image.open("mask.png"), "guidance_scale": 5, "width": 32, "height": 32}
    options = ["-i", "start.png", "--mask", "mask.png", "--cfg-scale", 5]
    # The noise that `eta` adds shows that all draws come in diffusers' order.
    expected = np.where(mask, theirs(painter, strength=1, eta=0.5, **call), original)
    assert_same(ours(binary, *options, "--eta", 0.5, "-b", 2)[:1], expected)
    assert_same(ours(binary, *options, "--eta", 0.5, "--backend", "ort"), expected)
    expected = np.where(mask, theirs(painter, steps=4, strength=0.5, **call), original)
    assert_same(ours(binary, *options, "--strength", 0.5, steps=2), expected)
    everything = call | {"mask_image": Image.new("L", (32, 32), 255)}
    assert_same(ours(binary, "--cfg-scale", 5), theirs(painter, strength=1, **everything))
    assert_is_remade(binary, "-m", "model", "-p", PROMPT, "--steps", 2, *options)
    refused(["finetune", "-m", "model", "--data", ".", "-o", "out", "-p", ""], ["inpainting"], code=2)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("small-1", {}),
        ("small-1", {"controlnet_conditioning_channel_order": "bgr"}),
        ("small-xl", {}),
        # As the smallest ones for SDXL are.
        ("small-xl", {"down_block_types": ["DownBlock2D"] * 3, "mid_block_type": "UNetMidBlock2D"}),
    ],
)
def test_a_control_net_is_diffusers(binary, name, changes):
    made = saved(name)
    network = pipelines.control_net(made, **changes)
    network.save_pretrained("control")
    controlled = diffusers.AutoPipelineForText2Image.from_pipe(made, controlnet=network)
    edges = photo("edges.png", 40, 24)
    options = ["--control-net", "control", "--control-image", "edges.png", "-W", 40]
    expected = theirs(controlled, image=edges)
    assert_differs(expected, theirs(controlled, image=edges.transpose(Image.Transpose.ROTATE_180)))
    assert_same(ours(binary, *options), expected)
    weaker = theirs(controlled, image=edges, controlnet_conditioning_scale=0.4)
    assert_same(ours(binary, *options, "--control-strength", 0.4, "--backend", "ort"), weaker)
    assert_is_remade(binary, "-m", "model", "-p", PROMPT, "--steps", 2, *options, "--control-strength", 0.4)


def test_a_control_net_that_does_not_fit_is_refused(refused, tiny):
    pipelines.control_net(saved("small-xl", "xl")).save_pretrained("control")
    saved("small-1")
    photo("edges.png")
    control = ["--control-net", "control", "--control-image", "edges.png"]
    refused(["generate", "-m", "model", "-p", "", *control], ["--control-net", "ControlNet for SDXL"])
    refused(["generate", "-m", tiny, *control], ["only Stable Diffusion"])
    refused(["generate", "-m", "control", "-p", ""], ["ControlNet", "--control-net"])
    refused(["generate", "-m", "xl", "-p", "", *control[:2]], ["--control-image"], code=2)
    refused(["generate", "-m", "xl", "-p", "", *control, "--control-strength", "nan"], ["--control-strength"], code=2)
    edit_json(Path("control/config.json"), global_pool_conditions=True)
    refused(["generate", "-m", "xl", "-p", "", *control], ["global_pool_conditions"])


def test_any_size_is_made_and_cropped(binary):
    made = saved("small-xl")
    expected = theirs(made, width=56, height=40)
    assert_same(ours(binary, "-W", 56, "-H", 40), expected)
    assert_same(ours(binary, "-W", 53, "-H", 39), expected[..., :39, :53])
    layers = bench(binary, "-m", "model", "-W", 56, "-H", 40)["layers"]
    assert "Resize" not in next(layer["name"] for layer in layers if layer["kind"] == "stock tract")

    start = photo("start.png", 53, 39)
    mask = np.zeros((39, 53), bool)
    mask[30:, 40:] = True
    Image.fromarray(mask).save("mask.png")
    options = ["-m", "model", "-p", PROMPT, "--steps", 2, "-W", 53, "-H", 39, "-i", "start.png", "--mask", "mask.png"]
    said = notes(binary, "generate", *options, "-o", "out.png", "--animation", "out.gif")
    assert "56x40 and cropped to 53x39" in said and Image.open("out.gif").size == (53, 39)
    changed = (np.asarray(Image.open("out.png")) != np.asarray(start)).any(2)
    assert not changed[~mask].any() and changed[mask].mean() > 0.9
    assert ours(binary, "-W", 1, "-H", 1).shape == (1, 3, 1, 1)
    saved("small-ldm", "ldm")
    assert generate(binary, "-m", "ldm", "-W", 35, "--steps", 1).shape == (1, 3, 32, 35)


def test_sdxl_trains_at_a_size_with_odd_levels(binary):
    made = saved("small-xl")
    options = ["-p", PROMPT, "-W", 40, "-H", 24, "--iterations", 20, "--learning-rate", 0.01]
    run(binary, "finetune", "-m", "model", "--data", pictures("data", 2, 40), "-o", "out", *options)
    held_out = np.genfromtxt("out/training/loss.csv", delimiter=",", names=True)["held_out_loss"]
    assert held_out[-1] < held_out[0]
    made.load_lora_weights("out", weight_name="adapter.safetensors")
    assert_same(ours(binary, "-W", 32, "-H", 32, model="out"), theirs(made))


def test_a_solver_is_fitted_under_all_conditioning(binary):
    saved("small-xl", in_channels=9)
    pipelines.control_net(pipelines.pipeline("small-xl")).save_pretrained("control")
    photo("edges.png")
    # With little noise, even a random network has smooth trajectories.
    edit_json(Path("model/scheduler/scheduler_config.json"), beta_start=1e-4, beta_end=1e-3)
    safetensors.torch.save_file({"clip_l": torch.ones(2, 20), "clip_g": torch.ones(2, 24)}, "ink.safetensors")
    model = ["-m", "model", "--control-net", "control", "--control-image", "edges.png", "--cfg-scale", 1]
    model += ["--embedding", "ink.safetensors", "--clip-skip", 3, "-W", 16, "-H", 16]
    prompts = ["-p", "(ink:1.2)", "-p", "a " * 80]
    assert "kept as" in run(binary, "tune", *model, *prompts, "--steps", 3, "--grids", 2)
    assert json.loads(run(binary, "generate", *model, "-p", "ink", "--steps", 3, "--json"))["sampler"] == "fitted"
