"""Small random networks, and what diffusers makes with them."""

import json
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

SMALL = {
    "sample_size": 16,
    "block_out_channels": (16, 24),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


@torch.no_grad()
def unet(**changes):
    torch.manual_seed(0)
    model = diffusers.UNet2DModel(**SMALL | changes).eval()
    for name, parameter in model.named_parameters():
        # A norm starts as the identity, which would hide a mistake in its weights.
        if "norm" in name:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_pipeline(model, folder, scheduler=None):
    diffusers.DDPMPipeline(model, scheduler or diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shape_of(model):
    return (model.config.in_channels, *np.broadcast_to(model.config.sample_size, 2).tolist())


@torch.no_grad()
def sample(model, scheduler, steps, seed, shape=None, stochastic=False, **options):
    """diffusers' unclipped image."""
    generator = torch.Generator().manual_seed(seed)
    image = torch.randn(1, *(shape or shape_of(model)), generator=generator)
    scheduler.set_timesteps(steps)
    for time in scheduler.timesteps:
        extra = {"generator": generator} if stochastic else {}
        image = scheduler.step(model(image, time).sample, time, image, **extra, **options).prev_sample
    return image.numpy()


def decibels(image, reference):
    """PSNR over the reference's own range, unclipped, since a random network's images are large."""
    peak = 2 * max(1.0, float(np.sqrt(np.mean(reference**2))))
    return 10 * np.log10(peak**2 / max(np.mean((image.astype(np.float64) - reference) ** 2), 1e-20))


def pictures(folder, count, side=16):
    """A folder of random pictures."""
    Path(folder).mkdir()
    for number, pixels in enumerate(np.random.default_rng(count).integers(256, size=(count, side, side, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder) / f"{number}.png")
    return Path(folder)


def read_checkpoint(folder):
    """Each tensor's values, two moments and moving average."""
    with Path(folder, "training/checkpoint.bin").open("rb") as file:
        tensors = json.loads(file.readline())["tensors"]
        return {name: np.frombuffer(file.read(16 * size), "<f4").reshape(4, size) for name, size in tensors}
