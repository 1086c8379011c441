"""Image-to-image and inpainting."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import pipelines
from common import generate, notes, run
from networks import decibels, unet


@pytest.fixture
def pixels(own_folders):
    """The pixels of start.png, beside a mask.png that repaints the right half."""
    values = (np.random.default_rng(0).integers(0, 4, (16, 16, 3)) * 85).astype(np.uint8)
    Image.fromarray(values).save("start.png")
    Image.fromarray(np.tile(np.arange(16) >= 8, (16, 1))).save("mask.png")
    return values


@torch.no_grad()
def test_it_follows_the_tail_of_diffusers_ddim(binary, tiny, pixels):
    model, scheduler = unet(), diffusers.DDIMScheduler()
    scheduler.set_timesteps(10)
    clean = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    noise = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(42))
    image = scheduler.add_noise(clean, noise, scheduler.timesteps[4])
    for time in scheduler.timesteps[4:]:
        image = scheduler.step(model(image, time).sample, time, image).prev_sample
    options = ["--sampler", "ddim", "--spacing", "leading", "--steps", 6, "--precision", "f32"]
    assert decibels(generate(binary, "-m", tiny, "-i", "start.png", "--strength", 0.6, *options), image.numpy()) >= 60


@pytest.mark.parametrize("sampler", ["auto", "ddpm", "dpm-solver-3"])
def test_pixels_outside_the_mask_come_back_unchanged(binary, tiny, pixels, sampler):
    run(binary, "generate", "-m", tiny, "-i", "start.png", "--mask", "mask.png", "--sampler", sampler, "-o", "out.png")
    result = np.asarray(Image.open("out.png"))
    assert np.array_equal(result[:, :8], pixels[:, :8]) and (result[:, 8:] != pixels[:, 8:]).mean() > 0.3


def test_the_way_that_a_picture_is_saved_changes_nothing(binary, tiny, pixels):
    def from_picture(name):
        return generate(binary, "-m", tiny, "-i", name, "--strength", 0.2, "--steps", 2, "--precision", "f32")

    picture, turned = Image.fromarray(pixels), Image.Exif()
    turned[0x0112] = 6
    picture.quantize(64).save("palette.PNG")
    picture.convert("RGBA").save("misnamed.jpg", "PNG")
    picture.save("start.bmp")
    picture.save("start.webp", lossless=True)
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=turned)
    for name in ("palette.PNG", "misnamed.jpg", "start.bmp", "start.webp", "turned.png"):
        assert np.array_equal(from_picture(name), from_picture("start.png")), name

    picture.transpose(Image.Transpose.ROTATE_90).save("turned.jpg", exif=turned, quality=100, subsampling=0)
    assert np.abs(from_picture("turned.jpg") - from_picture("start.png")).max() < 0.1
    Image.fromarray(pixels[..., 0]).save("grey.png")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert np.allclose(from_picture("deep.png"), from_picture("grey.png"), atol=1e-5)
    Image.new("RGBA", (50, 20), (0, 0, 0, 0)).save("clear.png")
    Image.new("RGB", (16, 16), "white").save("white.png")
    assert np.allclose(from_picture("clear.png"), from_picture("white.png"), atol=1e-4)


def on_layer(background, colour, side=16):
    """The right half of a square, painted."""
    layer = Image.new("RGBA", (side, side), background)
    ImageDraw.Draw(layer).rectangle([side // 2, 0, side, side], colour)
    return layer


def test_masks_as_editors_save_them(binary, tiny, pixels):
    def repaint(mask):
        said = notes(binary, "generate", "-m", tiny, "-i", "start.png", "--mask", mask, "--steps", 1, "-o", "out.npy")
        return np.load("out.npy"), said

    expected, _ = repaint("mask.png")
    erased = Image.open("start.png")
    erased.putalpha(on_layer("white", "black").convert("L"))
    corrected = on_layer((255, 255, 255, 0), "white")
    ImageDraw.Draw(corrected).rectangle([0, 0, 7, 7], "black")
    clear = (9, 99, 199, 0)
    for name, mask, words in [
        ("black.png", on_layer(clear, "black"), "painted"),
        ("white.gif", on_layer(clear, "white"), "painted"),
        ("translucent.png", on_layer(clear, (255, 0, 0, 80)), "painted"),
        ("large.png", on_layer(clear, "blue", 100).resize((150, 150)), "painted"),
        ("erased.png", erased, "erased"),
        ("erased-large.png", erased.resize((160, 160), Image.Resampling.NEAREST), "erased"),
        ("corrected.png", corrected, "light"),
        ("opaque.png", on_layer("navy", "yellow"), ""),
        ("small.jpg", on_layer("black", "white", 8).convert("L"), ""),
    ]:
        mask.save(name)
        image, said = repaint(name)
        assert np.array_equal(image, expected) and words in said.replace(name, ""), name


def test_a_latent_model_keeps_the_photo_s_aspect_ratio(binary, tiny):
    def size(model, photo, *options):
        run(binary, "generate", "-m", model, "-i", photo, "--steps", 1, "-o", "out.png", *options)
        return Image.open("out.png").size

    pipelines.pipeline("small-ldm").save_pretrained("latent")
    Image.new("RGB", (400, 100), "teal").save("wide.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open("wide.png").save("tall.jpg", exif=turned)
    assert size("latent", "wide.png") == (64, 16)
    assert "--width=64 --height=16" in run(binary, "info", "out.png").replace("'", "")
    assert size("latent", "tall.jpg") == (16, 64)
    assert size("latent", "wide.png", "-W", 96) == size("latent", "wide.png", "-H", 24) == (96, 24)
    assert size("latent", "wide.png", "-W", 16, "-H", 24) == (16, 24)
    assert size(tiny, "wide.png") == (16, 16)


def test_pictures_and_masks_that_cannot_be_used(refused, tiny, pixels):
    Image.new("L", (16, 16)).save("black.png")
    Image.new("L", (8, 4), 255).save("wide.png")
    Image.new("RGBA", (16, 16)).save("clear.png")
    start = ["generate", "-m", tiny, "-i", "start.png"]
    refused(["generate", "-m", tiny, "-i", tiny / "model_index.json"], ["model_index.json", "PNG"])
    refused([*start, "--strength", 0], ["--strength"], code=2)
    refused([*start, "--sampler", "fitted"], ["--init-image"], code=2)
    refused([*start, "--mask", "black.png"], ["--mask", "no light part"], code=2)
    refused([*start, "--mask", "wide.png"], ["--mask", "8x4", "16x16"], code=2)
    refused([*start, "--mask", "clear.png"], ["clear.png", "transparent"], code=2)
