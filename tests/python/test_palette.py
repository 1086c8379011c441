"""`--palette` and `--dither`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageSequence

from common import run
from networks import save_pipeline, unet

BLACK_AND_WHITE = [(0, 0, 0), (255, 255, 255)]
SEVEN_INKS = [*BLACK_AND_WHITE, (0, 255, 0), (0, 0, 255), (255, 0, 0), (255, 255, 0), (255, 128, 0)]


def swatches(colours, name="inks.png"):
    Image.fromarray(np.array([colours], np.uint8).repeat(3, 1)).save(name)
    return name


def pixels(picture, mode="RGB"):
    return np.asarray(Image.open(picture).convert(mode)).astype(int)


def colours_of(picture):
    return {colour for _, colour in picture.convert("RGB").getcolors(1 << 16)}


@pytest.fixture
def reduce(binary, tiny):
    """Passes a smooth picture through fewstep, which repaints only one pixel of it, and opens the result."""
    y, x = np.mgrid[:64, :64]
    Image.fromarray(np.stack([4 * x, 4 * y, 2 * (x + y)], -1).astype(np.uint8)).save("ramp.png")
    Image.fromarray(x + y == 0).save("mask.png")

    def through(name, *options):
        start = ["-i", "ramp.png", "--mask", "mask.png", "-W", 64, "-H", 64]
        run(binary, "generate", "-m", tiny, "--steps", 1, *start, "-o", name, *options)
        return Image.open(name)

    return through


def error(picture, reference, blur=0):
    """The root mean square, as seen from far enough that neighbouring pixels merge."""
    first, second = (
        np.asarray(p.convert("RGB").filter(ImageFilter.BoxBlur(blur)), float) for p in (picture, reference)
    )
    return np.sqrt(np.mean((first - second) ** 2))


@pytest.mark.parametrize("count", [2, 16, 256])
def test_a_count_is_as_near_as_pillow_s_median_cut(reduce, count):
    whole, ours = reduce("whole.png"), reduce("few.png", "--palette", count)
    assert ours.mode == "P" and len(colours_of(ours)) == count
    assert error(ours, whole) <= 1.05 * error(whole.quantize(count), whole)


def test_a_picture_s_colours_are_used_exactly_and_in_their_order(reduce):
    whole = np.asarray(reduce("whole.png")).astype(int)
    distances = ((whole[:, :, None] - np.array(SEVEN_INKS)) ** 2).sum(-1)
    for name in ("few.png", "few.bmp"):
        ours = reduce(name, "--palette", swatches(SEVEN_INKS))
        assert ours.mode == "P" and ours.getpalette() == np.ravel(SEVEN_INKS).tolist()
        assert np.array_equal(ours, distances.argmin(-1))
    reduce("few.webp", "--palette", "inks.png")
    assert np.array_equal(pixels("few.webp"), pixels("few.png"))


@pytest.mark.parametrize("inks", [BLACK_AND_WHITE, SEVEN_INKS])
def test_dithering_keeps_the_tones_as_pillow_s_does(reduce, inks):
    whole = reduce("whole.png")
    if inks == BLACK_AND_WHITE:
        # The weights of sRGB's primaries.
        whole = whole.convert("L", (0.2126, 0.7152, 0.0722, 0)).convert("RGB")
    holder = Image.new("P", (1, 1))
    holder.putpalette(np.ravel(inks).tolist())
    flat = reduce("flat.png", "--palette", swatches(inks))
    mixed = reduce("mixed.png", "--palette", "inks.png", "--dither")
    assert colours_of(mixed) <= set(inks)
    assert error(mixed, whole, 3) < min(
        1.3 * error(whole.quantize(palette=holder), whole, 3), error(flat, whole, 3) / 2
    )


def test_it_comes_before_enlarging_and_each_image_of_a_grid_is_dithered_alone(binary, tiny):
    command = ["generate", "-m", tiny, "--steps", 2, "-b", 3, "--palette", swatches(SEVEN_INKS), "--dither"]
    run(binary, *command, "-o", "%d.png")
    run(binary, *command, "-o", "grid.png", "--enlarge", 3)
    expected = np.vstack(
        [np.hstack([pixels("0.png"), pixels("1.png")]), np.hstack([pixels("2.png"), 0 * pixels("2.png")])]
    )
    assert np.array_equal(pixels("grid.png"), expected.repeat(3, 0).repeat(3, 1))


@pytest.mark.parametrize("palette", [5, "inks.png"])
def test_info_remakes_the_picture_and_an_animation_has_its_colours(binary, tiny, palette):
    swatches(SEVEN_INKS)
    options = ["--palette", palette, "--dither", "--animation", "out.gif"]
    run(binary, "generate", "-m", tiny, "--steps", 3, "-b", 2, "--enlarge", 2, *options, "-o", "out.png")
    command = json.loads(run(binary, "info", "out.png", "--json"))["command"]
    run(binary, *command[1:], "-o", "again.png")
    assert "--dither" in command and Path("again.png").read_bytes() == Path("out.png").read_bytes()
    allowed = set(map(tuple, np.reshape(Image.open("out.png").getpalette(), (-1, 3)).tolist()))
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open("out.gif"))]
    assert all(colours_of(frame) <= allowed for frame in frames) and np.array_equal(frames[-1], pixels("out.png"))


def test_grey_stays_grey_and_alpha_becomes_all_or_nothing(binary):
    grey = save_pipeline(unet(in_channels=1, out_channels=1), Path("grey"))
    run(binary, "generate", "-m", grey, "--steps", 2, "--palette", 4, "-o", "grey.png")
    greys = colours_of(Image.open("grey.png"))
    assert 2 < len(greys) <= 4 and all(red == green == blue for red, green, blue in greys)

    command = ["generate", "-m", save_pipeline(unet(in_channels=4, out_channels=4), Path("rgba")), "--steps", 2]
    run(binary, *command, "-o", "whole.png")
    is_visible = pixels("whole.png", "RGBA")[..., 3] >= 128
    assert 0 < is_visible.mean() < 1
    for name in ("few.png", "few.webp", "few.bmp"):
        run(binary, *command, "--palette", 3, "-o", name)
        few = pixels(name, "RGBA")
        assert np.array_equal(few[..., 3], 255 * is_visible) and len(np.unique(few[is_visible], axis=0)) == 3


def test_palettes_that_cannot_be_used(refused, tiny):
    command = ["generate", "-m", tiny, "--palette"]
    for count in (0, 1, 257):
        refused([*command, count], ["--palette", count, "2 to 256"], code=2)
    refused([*command, swatches([(n % 256, n // 256, 0) for n in range(257)])], ["inks.png", "more than 256"], code=2)
    refused([*command, swatches([(1, 2, 3)])], ["inks.png", "has 1"], code=2)
    refused([*command, "absent.png"], ["--palette", "absent.png"])
    refused([*command, 4, "-o", "out.jpg"], ["--palette", "JPEG"], code=2)
    refused([*command, 4, "-o", "out.npy"], ["--palette", ".npy"], code=2)
    for output in ("out.png", "out.npy"):
        refused(["generate", "-m", tiny, "--dither", "-o", output], ["--dither", "--palette"], code=2)
