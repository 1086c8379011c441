"""What a scheduler's config means: the same as to its own class and pipeline in diffusers."""

import inspect
import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
from PIL import Image

import pipelines
from common import generate, notes, psnr, run
from networks import edit_json, pictures, save_pipeline, unet

CONFIG = "scheduler/scheduler_config.json"
CLASSES = [
    *["DDPM", "DDPMParallel", "DDIM", "DDIMParallel", "RePaint", "PNDM", "LMSDiscrete", "EulerDiscrete", "LCM", "TCD"],
    *["EulerAncestralDiscrete", "DPMSolverMultistep", "UniPCMultistep", "DEISMultistep", "SASolver", "HeunDiscrete"],
    *["DPMSolverSinglestep", "KDPM2Discrete", "KDPM2AncestralDiscrete"],
]
# None is any class's default, and each class reads only some.
LEFTOVERS = {
    "rescale_betas_zero_snr": True,
    "prediction_type": "v_prediction",
    "clip_sample_range": 3.0,
    "steps_offset": 2,
}
F32 = ["--precision", "f32", "-s", 3]


def with_config(folder, name, **fields):
    (folder / CONFIG).write_text(json.dumps({"_class_name": name, **fields}))
    edit_json(folder / "model_index.json", scheduler=["diffusers", name])
    return folder


def stored_schedule(binary, folder):
    shutil.rmtree("bundle", ignore_errors=True)
    run(binary, "export", folder, "-o", "bundle")
    return json.loads(Path("bundle/fewstep.json").read_text())["schedule"]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_its_own_defaults_and_reads_only_its_own_fields(binary, tiny, name):
    kind = getattr(diffusers, f"{name}Scheduler")
    taken = inspect.signature(kind.__init__).parameters
    for fields in ({}, LEFTOVERS | {"clip_sample": True}, {"clip_sample": False, "set_alpha_to_one": False}):
        ours = stored_schedule(binary, with_config(tiny, kind.__name__, **fields))
        theirs = kind.from_config(fields)
        curve = {key: ours[key] for key in ("beta_start", "beta_end", "beta_schedule", "rescale_betas_zero_snr")}
        assert np.allclose(diffusers.DDIMScheduler(**curve).alphas_cumprod, theirs.alphas_cumprod, atol=1e-6)
        # TCD takes `clip_sample` and never clips, and neither it nor LCM ever steps to its final alpha.
        unused = {"TCD": {"clip_sample", "set_alpha_to_one"}, "LCM": {"set_alpha_to_one"}}.get(name, set())
        neutral = {"prediction_type": "epsilon", "clip_sample": False, "set_alpha_to_one": True, "steps_offset": 0}
        for field, absent in neutral.items():
            assert ours[field] == (theirs.config[field] if field in taken.keys() - unused else absent), field


def test_every_other_class_of_diffusers_is_refused_by_name(refused, tiny):
    known = {f"{name}Scheduler" for name in [*CLASSES, "DPMSolverSDE"]}
    others = [name for name in dir(diffusers.schedulers) if name.endswith("Scheduler") and name not in known]
    assert len(others) > 20
    for name in others:
        if not name.startswith("Flax"):
            refused(["export", with_config(tiny, name), "-o", "bundle"], [name])


@pytest.mark.parametrize(
    ("name", "fields", "word"),
    [
        ("DDPMScheduler", {"beta_start": float("nan")}, "beta_start"),
        ("DDPMScheduler", {"beta_end": float("inf")}, "beta_end"),
        ("DDPMScheduler", {"beta_schedule": None}, "beta_schedule"),
        ("DDPMScheduler", {"trained_betas": [0.1, float("nan")], "num_train_timesteps": 2}, "trained_betas"),
        ("DDPMScheduler", {"variance_type": "learned_range"}, "variance_type"),
        ("UniPCMultistepScheduler", {"use_flow_sigmas": True}, "use_flow_sigmas"),
        ("EulerDiscreteScheduler", {"timestep_type": "continuous", "prediction_type": "v_prediction"}, "timestep_type"),
        ("LCMScheduler", {"original_inference_steps": 0}, "original_inference_steps"),
    ],
)
def test_noise_levels_that_cannot_be_honoured_are_refused(refused, tiny, name, fields, word):
    refused(["generate", "-m", with_config(tiny, name, **fields)], [word])


def test_the_pipeline_decides_the_class(binary, tiny):
    with_config(tiny, "HeunDiscreteScheduler")
    edit_json(tiny / "model_index.json", scheduler=["diffusers", "PNDMScheduler"])
    assert (
        stored_schedule(binary, tiny)["beta_end"]
        == diffusers.DDPMPipeline.from_pretrained(tiny).scheduler.config.beta_end
    )
    edit_json(tiny / "model_index.json", _class_name="DDIMPipeline")
    assert (
        stored_schedule(binary, tiny)["clip_sample"]
        == diffusers.DDIMPipeline.from_pretrained(tiny).scheduler.config.clip_sample
    )


def test_stable_diffusion_never_clips_and_ldm_does_if_it_is_told_to(binary):
    options = [*F32, "--sampler", "ddim", "--spacing", "leading", "--steps", 4]
    for name, prompt in [("small-1", {"prompt": "a cat"}), ("small-ldm", {})]:
        pipelines.pipeline(name).save_pretrained(name)
        edit_json(Path(name, CONFIG), clip_sample=True, steps_offset=0)
        loaded = diffusers.DiffusionPipeline.from_pretrained(name)
        expected = pipelines.image(loaded, 3, num_inference_steps=4, eta=0.0, **prompt)
        words = ["-m", name, *options, *(["-p", "a cat"] if prompt else [])]
        assert psnr(generate(binary, *words), expected) >= 80
        assert psnr(generate(binary, *words, "--scheduler-config", Path(name, CONFIG)), expected) >= 80


def test_a_consistency_model_gets_four_unguided_steps(binary, refused):
    made = pipelines.pipeline("small-1")
    made.save_pretrained("plain")
    for kind, sampler in [(diffusers.LCMScheduler, "lcm"), (diffusers.TCDScheduler, "tcd")]:
        made.scheduler = kind(steps_offset=1)
        made.save_pretrained(sampler)
        expected = pipelines.image(made, 3, prompt="a cat", num_inference_steps=4, guidance_scale=1)
        for model in (
            [sampler],
            ["plain", "--sampler", sampler],
            ["plain", "--scheduler-config", Path(sampler, CONFIG)],
        ):
            assert psnr(generate(binary, "-p", "a cat", *F32, "-m", *model), expected) >= 80
    refused(["tune", "-m", "lcm", "--steps", 2], ["consistency model"], code=2)
    refused(["generate", "-m", "lcm", "-p", "", "--steps", 51], ["--steps 50"], code=2)


def test_a_pipeline_without_its_scheduler_is_refused_until_one_is_named(binary, refused, tiny):
    expected = generate(binary, "-m", tiny, "--steps", 2)
    (tiny / "scheduler").rename("elsewhere")
    refused(["generate", "-m", tiny], [CONFIG, "--scheduler-config"])
    refused(["export", tiny, "-o", "bundle"], [CONFIG])
    for some in (["--beta-schedule", "scaled-linear"], ["--beta-start", 0.001, "--beta-end", 0.02]):
        refused(["generate", "-m", tiny, *some], [CONFIG, "all of"])
    named = ["--scheduler-config", "elsewhere/scheduler_config.json"]
    assert np.array_equal(generate(binary, "-m", tiny, "--steps", 2, *named), expected)
    Path(named[1]).write_text('{"error": "Too many requests"}')
    refused(["generate", "-m", tiny, *named], ["none of a scheduler's fields"])


def test_a_variance_clips_only_if_the_checkpoint_does(binary):
    largest = {}
    for clips in (True, False):
        model = save_pipeline(unet(), Path(f"clips-{clips}"), diffusers.DDPMScheduler(clip_sample=clips))
        run(binary, "tune", "-m", model, "--variance", "analytic", "--data", pictures(f"data-{clips}", 2))
        largest[clips] = np.abs(generate(binary, "-m", model, "--sampler", "ddim", "--variance", "analytic")).max()
    assert largest[True] <= 1 and largest[False] > 5


def test_an_assumed_schedule_is_named_on_every_run_and_makes_no_wild_picture(binary, refused):
    unet().save_pretrained("bare")
    run(binary, "export", "bare", "-o", "bundle")
    for model in ("bare", "bare", "bundle"):
        said = notes(binary, "generate", "-m", model, "--steps", 3, "-o", "wild.npy")
        assert all(words in said for words in ("linear betas", "predict the noise", "far outside"))
        refused(["generate", "-m", model, "--steps", 3], ["far outside", "--prediction", "--beta-schedule"])
    said = notes(binary, "generate", "-m", "bare", "--prediction", "sample", "-o", "tame.png")
    assert "linear betas" in said and "predict the noise" not in said and Image.open("tame.png").size == (16, 16)
    for some in (["--beta-schedule", "scaled-linear"], ["--beta-start", 0.001]):
        assert "linear betas" in notes(binary, "generate", "-m", "bare", "--steps", 1, "-o", "some.npy", *some)
    stated = ["--prediction", "epsilon", "--beta-schedule", "linear"]
    run(binary, "export", "bare", "-o", "stated", *stated)
    for model in (["bare", *stated], ["stated"]):
        assert "assumed" not in notes(binary, "generate", "-o", "wild.png", "-m", *model)


def test_settings_that_follow_from_a_folder_s_name_are_named_on_every_run(binary):
    pipelines.pipeline("small-2").save_pretrained("my-sd-turbo")
    for _ in range(2):
        assert "stabilityai/sd-turbo" in notes(binary, "generate", "-m", "my-sd-turbo", "-p", "", "-o", "out.png")
