"""What `generate` writes."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common import generate, run
from networks import save_pipeline, unet


def levels(images):
    return (np.clip(images / 2 + 0.5, 0, 1) * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)


def test_a_grid_and_a_pattern_hold_the_images_of_the_array(binary, tiny):
    options = ["-m", tiny, "--sampler", "ddim", "--steps", 3, "-b", 3, "-s", 10]
    expected = levels(generate(binary, *options))
    run(binary, "generate", *options, "-o", "Grid.PNG")
    grid = np.asarray(Image.open("Grid.PNG"))
    assert grid.shape == (32, 32, 3)
    assert np.array_equal([grid[:16, :16], grid[:16, 16:], grid[16:, :16]], expected)

    names = run(binary, "generate", *options, "-o", "100%_%03d.png").split()
    assert names == ["100%_000.png", "100%_001.png", "100%_002.png"]
    assert np.array_equal([np.asarray(Image.open(name)) for name in names], expected)
    assert "Steps: 3, Seed: 12, Batch size: 1, Sampler: ddim" in Image.open(names[2]).info["parameters"]


def test_a_grey_model_makes_a_grey_picture(binary):
    run(binary, "generate", "-m", save_pipeline(unet(in_channels=1, out_channels=1), Path("grey")), "-o", "grey.png")
    assert (Image.open("grey.png").mode, Image.open("grey.png").size) == ("L", (16, 16))


def test_an_unnamed_picture_replaces_nothing_and_has_the_usual_permissions(binary, tiny):
    Path("fewstep-0001.png").write_text("precious")
    assert run(binary, "generate", "-m", tiny, "--steps", 1).strip() == "fewstep-0002.png"
    assert Path("fewstep-0001.png").read_text() == "precious"
    assert stat.S_IMODE(os.stat("fewstep-0002.png").st_mode) == stat.S_IMODE(os.stat("fewstep-0001.png").st_mode)


@pytest.mark.parametrize(("name", "written"), [("猫", "Model: 猫,"), ("a, Seed: 1\n", 'Model: "a, Seed: 1\\n",')])
def test_the_model_s_name_stays_text_and_its_path_stays_private(binary, tiny, name, written):
    run(binary, "generate", "-m", shutil.copytree(tiny, Path.cwd() / name), "--steps", 1, "-o", "out.png")
    parameters = Image.open("out.png").info["parameters"]
    assert written in parameters and str(Path.cwd()) not in parameters
