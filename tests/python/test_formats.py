"""The formats and places that `generate` writes to, and its random seed."""

import io
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sd_parsers
from PIL import Image

import pipelines
from common import finished, run
from networks import save_pipeline, unet


def pixels(picture, mode="RGB"):
    return np.asarray(Image.open(picture).convert(mode)).astype(int)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (2, "LA"), (3, "RGB"), (4, "RGBA")])
def test_every_format_holds_the_png_s_pixels(binary, refused, channels, mode):
    model = save_pipeline(unet(in_channels=channels, out_channels=channels), Path("model"))
    command = ["generate", "-m", model, "--steps", 2, "-b", 2, "--enlarge", 3, "-o"]
    run(binary, *command, "out.png")
    expected = pixels("out.png", mode)
    run(binary, *command, "out.WebP")
    assert Image.open("out.WebP").format == "WEBP" and np.array_equal(pixels("out.WebP", mode), expected)
    run(binary, *command, "out.BMP")
    assert Image.open("out.BMP").format == "BMP" and np.array_equal(pixels("out.BMP", mode), expected)
    if "A" in mode:
        refused([*command, "out.jpg"], ["transparency", "JPEG"], code=2)
        return
    for name in ("out.jpg", "out.JPEG"):
        run(binary, *command, name)
        assert Image.open(name).format == "JPEG" and np.abs(pixels(name, mode) - expected).mean() < 3


@pytest.mark.parametrize("extension", ["jpg", "webp"])
def test_exif_holds_the_settings_and_the_command(binary, extension):
    pipelines.pipeline("small-1").save_pretrained("model")
    prompt = "a red fox, 雪 🦊"
    options = ["-m", "model", "-p", prompt, "-n", "dull", "--steps", 2, "-s", 5, "-b", 2]
    name = run(binary, "generate", *options, "-o", f"%d.{extension}").split()[1]
    (sampler,) = sd_parsers.ParserManager().parse(name).samplers
    assert [found.value for found in sampler.prompts + sampler.negative_prompts] == [prompt, "dull"]
    assert sampler.parameters == {"steps": "2", "seed": "6", "cfg_scale": "7.5"}
    run(binary, *json.loads(run(binary, "info", name, "--json"))["command"][1:], "-o", f"again.{extension}")
    assert Path(f"again.{extension}").read_bytes() == Path(name).read_bytes()


def test_info_says_why_a_picture_has_no_command(binary, refused, tiny):
    run(binary, "generate", "-m", tiny, "--steps", 1, "-o", "ours.bmp")
    refused(["info", "ours.bmp"], ["ours.bmp", "BMP", "no place"])
    camera = Image.Exif()
    camera.get_ifd(0x8769)[0x927C] = b"Nikon\0"
    for name, options in [("a.jpg", {}), ("b.jpg", {"exif": camera}), ("c.webp", {})]:
        Image.new("RGB", (8, 8)).save(name, **options)
        refused(["info", name], [name, "has none"])
    Path("empty.jpg").touch()
    refused(["info", "empty.jpg"], ["empty.jpg", "not a PNG"])


def test_what_a_format_has_no_room_for_is_refused(refused):
    pipelines.pipeline("small-1").save_pretrained("model")
    command = ["generate", "-m", "model", "--steps", 1]
    refused([*command, "-p", "a" + " " * 30_000 + "cat", "-o", "new/out.jpg"], ["64 KB", "PNG"], code=2)
    wide = ["-W", 512, "-H", 8, "--enlarge", 33]
    refused([*command, "-p", "a cat", *wide, "-o", "new/out.webp"], ["16896x264", "16383"], code=2)


def test_standard_output_gets_the_png_and_nothing_else(binary, refused, tiny):
    command = ["generate", "-m", str(tiny), "--steps", "2", "-o"]
    run(binary, *command, "named.png")
    piped = subprocess.run([binary, *command, "-", "--animation", "a.gif"], capture_output=True, check=True)
    assert piped.stdout == Path("named.png").read_bytes() and Image.open(io.BytesIO(piped.stdout)).size == (16, 16)
    assert sorted(os.listdir()) == ["a.gif", "named.png"]
    refused([*command, "-", "--json"], ["--json", "standard output"], code=2)
    screen, terminal = pty.openpty()
    shown = subprocess.run([binary, *command, "-"], stdout=terminal, stderr=subprocess.PIPE, text=True)
    os.close(screen), os.close(terminal)
    assert shown.returncode == 2 and "terminal" in shown.stderr


def test_missing_folders_are_made_unless_the_run_is_refused(binary, refused, tiny):
    command = ["generate", "-m", tiny, "--steps"]
    refused([*command, 1001, "-o", "a/b/%d.png", "--animation", "c/d.gif"], ["--steps"], code=2)
    refused([*command, 1, "-o", "a/b.png/"], ["folder"], code=2)
    run(binary, *command, 1, "-o", "a/b/%d.png", "--animation", "c/d.gif")
    assert Path("a/b/0.png").is_file() and Path("c/d.gif").is_file()
    refused([*command, 1, "-o", "c/d.gif/e/f.png"], ["c/d.gif is not a folder"])


def test_a_random_seed_is_printed_and_stored(binary, refused, tiny):
    command = ["generate", "-m", tiny, "--steps", 1, "-s"]
    seeds = []
    for name in ("a.png", "b.png"):
        result = finished(binary, *command, -1, "-o", name, "--json")
        seed = int(re.search(r"random seed is (\d+)", result.stderr)[1])
        assert seed == json.loads(result.stdout)["seed"] < 2**32
        assert f"--seed={seed}" in run(binary, "info", name)
        seeds.append(seed)
    run(binary, *command, seeds[1], "-o", "again.png")
    assert seeds[0] != seeds[1] and Path("again.png").read_bytes() == Path("b.png").read_bytes()
    refused([*command, -2], ["--seed", "-2", "-1 for a random"], code=2)
