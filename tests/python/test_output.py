"""What `generate` writes."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sd_parsers
from PIL import Image, PngImagePlugin

import pipelines
from common import generate, notes, run
from networks import edit_json, pictures, save_pipeline, unet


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


@pytest.mark.parametrize(
    "options",
    [
        ["--steps", 2],
        [
            "-b",
            3,
            "-s",
            5,
            "-o",
            "p%d.png",
            "--sampler",
            "sde",
            "--eta",
            0.3,
            "--steps",
            3,
            "--beta-end",
            0.01,
            "-W",
            24,
        ],
        ["-i", "it's 猫/0.png", "--strength", 0.4, "--steps", 2, "-o", "p.png", "--backend", "ort"],
        ["-m", "it's 猫/latent", "-p", "-a `cat`; $HOME\n'\"", "-n", "", "--steps", 2, "-b", 2, "-o", "p.png"],
    ],
)
def test_info_prints_the_command_that_makes_a_picture_again(binary, tiny, options):
    pipelines.pipeline("small-1").save_pretrained(pictures("it's 猫", 1) / "latent")
    model = [] if "-m" in options else ["-m", tiny]
    picture = Path(run(binary, "generate", *model, *options).splitlines()[-1]).resolve()
    assert str(tiny.parent).encode() not in picture.read_bytes()
    command = run(binary, "info", picture).strip()
    Path("elsewhere").mkdir()
    run("sh", "-c", f"cd elsewhere && PATH={Path(binary).parent}:$PATH && {command}")
    assert Path("elsewhere/fewstep-0001.png").read_bytes() == picture.read_bytes()


@pytest.mark.parametrize(
    ("prompt", "negative", "read"),
    [
        ("a red fox, 雪", "dull, Seed: 9", None),
        ("two\nlines", "", None),
        (
            "Negative prompt: a\nSteps: 1, Seed: 2, Sampler: x",
            "b",
            "Negative prompt : a\nSteps : 1, Seed: 2, Sampler: x",
        ),
    ],
)
def test_other_programs_find_the_prompts_and_the_settings(binary, prompt, negative, read):
    pipelines.pipeline("small-1").save_pretrained("model")
    run(binary, "generate", "-m", "model", "-p", prompt, "-n", negative, "--steps", 2, "-s", 5, "-o", "out.png")
    (sampler,) = sd_parsers.ParserManager().parse("out.png").samplers
    assert [found.value for found in sampler.prompts] == [read or prompt]
    assert [found.value for found in sampler.negative_prompts] == ([negative] if negative else [])
    assert (sampler.name, sampler.model.name) == ("dpm++2m", "model")
    assert sampler.parameters == {"steps": "2", "seed": "5", "cfg_scale": "7.5"}


def test_a_picture_of_0_3_0_is_made_again(binary):
    fixtures = Path(__file__).parents[1] / "fixtures"
    picture = fixtures / "picture-0.3.0-euler.png"
    assert "does not know where bundle-v1 is" in notes(binary, "info", picture)
    # Any picture from the bundle tells this machine where it is, under the key that 0.3.0 gave it.
    run(binary, "generate", "-m", fixtures / "bundle-v1", "--steps", 1, "-o", "other.png")
    assert notes(binary, "info", picture) == ""
    run(binary, *json.loads(run(binary, "info", picture, "--json"))["command"][1:], "-o", "again.png")
    assert np.abs(np.asarray(Image.open("again.png")).astype(int) - np.asarray(Image.open(picture))).max() <= 1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"variance": "analytic"}, "clipped"), ({"model": "someone/turbo", "prompt": "a cat"}, "scheduler")],
)
def test_info_says_what_0_3_0_did_otherwise(binary, options, words):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("fewstep", json.dumps({"options": [{"option": name, "value": options[name]} for name in options]}))
    Image.new("RGB", (1, 1)).save("old.png", pnginfo=chunks)
    assert words in notes(binary, "info", "old.png")


def test_info_says_when_the_command_would_make_another_picture(binary, tiny):
    start = pictures("data", 2) / "0.png"
    run(binary, "generate", "-m", tiny, "-i", start, "--steps", 1, "-o", "out.png")
    (tiny / "unet/config.json").touch()
    assert notes(binary, "info", "out.png") == ""
    edit_json(tiny / "unet/config.json", flip_sin_to_cos=False)
    assert f"{tiny} has changed" in notes(binary, "info", "out.png")
    edit_json(tiny / "unet/config.json", flip_sin_to_cos=True)
    shutil.copy("data/1.png", start)
    assert notes(binary, "info", "out.png").startswith(f"{start.resolve()} has changed")


def test_a_stranger_s_picture_cannot_name_an_output(refused):
    named = [json.dumps({"options": [{"option": option, "value": "a.png"}]}) for option in ("output", "prompts")]
    for text, words in [(None, ["has none"]), *((text, ["option"]) for text in named)]:
        chunks = PngImagePlugin.PngInfo()
        if text:
            chunks.add_text("fewstep", text)
        Image.new("L", (1, 1)).save("other.png", pnginfo=chunks)
        refused(["info", "other.png"], ["other.png", *words])


def test_an_animation_ends_on_the_picture(binary, tiny):
    run(binary, "generate", "-m", tiny, "--steps", 4, "-o", "still.png", "--animation", "moving.gif", "--enlarge", 2)
    moving, still = Image.open("moving.gif"), np.asarray(Image.open("still.png")).astype(int)
    moving.seek(4)
    assert moving.n_frames == 5 and np.abs(np.asarray(moving.convert("RGB")) - still).mean() < 3


def test_scripts_get_json_and_silence(binary, tiny):
    for command, key in [
        (["generate", "-m", tiny, "--steps", 1, "-o", "a.png"], "seed"),
        (["export", tiny, "-o", "bundle"], "path"),
        (["tune", "-m", tiny, "--steps", 2, "--trajectories", 4, "--grids", 1], "fitted_db"),
        (["finetune", "-m", tiny, "--data", pictures("data", 1), "-o", "out", "--iterations", 1], "last_loss"),
        (["bench", "-m", tiny], "median_ms"),
        (["info", "a.png"], "command"),
    ]:
        result = subprocess.run([binary, *map(str, command), "--json", "--quiet"], capture_output=True, check=True)
        assert result.stderr == b"" and key in json.loads(result.stdout)
        assert "Examples:" in (text := run(binary, command[0], "--help")) and "\x1b" not in text
    assert "--lora-rank" in run(binary, "completions", "bash")
