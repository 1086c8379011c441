"""The samplers against diffusers' schedulers, on one seed."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, UniPCMultistepScheduler

from common import generate
from networks import decibels, sample, save_pipeline, unet

SCHEDULES = [
    {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "clip_sample": False},
    {"beta_schedule": "squaredcos_cap_v2"},
    {"trained_betas": np.geomspace(1e-3, 0.05, 200).tolist(), "num_train_timesteps": 200},
    {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    {"prediction_type": "sample", "clip_sample_range": 0.5},
    {"steps_offset": 1, "set_alpha_to_one": False},
]


def score(binary, scheduler, steps, options, **sampling):
    model, folder = unet(), Path("model")
    save_pipeline(model, folder, scheduler)
    ours = generate(binary, "-m", folder, "--precision", "f32", "--seed", 5, "--steps", steps, *options)
    return decibels(ours, sample(model, scheduler, steps, 5, **sampling))


@pytest.mark.parametrize("config", SCHEDULES)
def test_ddim_follows_the_checkpoint_s_schedule(binary, config):
    assert score(binary, DDIMScheduler(**config), 7, ["--sampler", "ddim", "--spacing", "leading"]) >= 60


def test_ddim_with_eta(binary):
    options = ["--sampler", "ddim", "--spacing", "trailing", "--eta", 0.7]
    assert score(binary, DDIMScheduler(timestep_spacing="trailing"), 8, options, stochastic=True, eta=0.7) >= 60


@pytest.mark.parametrize("variance", ["fixed_small", "fixed_large"])
@pytest.mark.parametrize("spacing", ["leading", "linspace"])
def test_ddpm(binary, variance, spacing):
    scheduler = DDPMScheduler(variance_type=variance, timestep_spacing=spacing)
    assert score(binary, scheduler, 7, ["--sampler", "ddpm", "--spacing", spacing], stochastic=True) >= 60


@pytest.mark.parametrize("steps", [6, 16])
@pytest.mark.parametrize("spacing", ["trailing", "leading", "linspace", "karras"])
@pytest.mark.parametrize(
    ("sampler", "kind", "order"),
    [
        ("dpm++2m", DPMSolverMultistepScheduler, 2),
        ("dpm++3m", DPMSolverMultistepScheduler, 3),
        ("unipc", UniPCMultistepScheduler, 2),
    ],
)
def test_multistep_solvers(binary, sampler, kind, order, spacing, steps):
    grid = {"use_karras_sigmas": True} if spacing == "karras" else {"timestep_spacing": spacing}
    assert score(binary, kind(solver_order=order, **grid), steps, ["--sampler", sampler, "--spacing", spacing]) >= 60


def euler_score(binary, scheduler, steps, options):
    """These schedulers keep the sample as x/alpha, so its start and the network's input are scaled."""
    model, generator = unet(), torch.Generator().manual_seed(5)
    save_pipeline(model, Path("model"), scheduler)
    scheduler.set_timesteps(steps)
    image = torch.randn(1, 3, 16, 16, generator=generator) * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        with torch.no_grad():
            prediction = model(scheduler.scale_model_input(image, time), time).sample
        extra = {} if isinstance(scheduler, diffusers.HeunDiscreteScheduler) else {"generator": generator}
        image = scheduler.step(prediction, time, image, **extra).prev_sample
    evaluations = len(scheduler.timesteps)
    ours = generate(binary, "-m", "model", "--precision", "f32", "--seed", 5, "--steps", evaluations, *options)
    return decibels(ours, image.numpy())


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("spacing", ["trailing", "leading", "linspace", "karras"])
def test_euler_and_its_ancestral_form(binary, spacing, prediction):
    grid = {"use_karras_sigmas": True} if spacing == "karras" else {"timestep_spacing": spacing}
    kinds = {"euler": diffusers.EulerDiscreteScheduler, "euler-a": diffusers.EulerAncestralDiscreteScheduler}
    for sampler in ["euler"] if spacing == "karras" else kinds:
        scheduler = kinds[sampler](prediction_type=prediction, steps_offset=1, **grid)
        assert euler_score(binary, scheduler, 7, ["--sampler", sampler, "--spacing", spacing]) >= 80


@pytest.mark.parametrize(("steps", "prediction"), [(4, "epsilon"), (9, "v_prediction")])
@pytest.mark.parametrize("spacing", ["trailing", "leading", "linspace", "karras"])
def test_heun(binary, spacing, steps, prediction):
    grid = {"use_karras_sigmas": True} if spacing == "karras" else {"timestep_spacing": spacing}
    scheduler = diffusers.HeunDiscreteScheduler(prediction_type=prediction, steps_offset=1, **grid)
    assert euler_score(binary, scheduler, steps, ["--sampler", "heun", "--spacing", spacing]) >= 80


@pytest.mark.parametrize(("steps", "prediction"), [(6, "epsilon"), (16, "v_prediction")])
@pytest.mark.parametrize("spacing", ["trailing", "leading", "linspace", "karras"])
def test_the_stochastic_multistep_solver(binary, spacing, steps, prediction):
    grid = {"use_karras_sigmas": True} if spacing == "karras" else {"timestep_spacing": spacing}
    scheduler = DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++", prediction_type=prediction, **grid)
    assert score(binary, scheduler, steps, ["--sampler", "dpm++2m-sde", "--spacing", spacing], stochastic=True) >= 80


@pytest.mark.parametrize("steps", [1, 3, 7, 50])
@pytest.mark.parametrize(
    "config", [{}, {"original_inference_steps": 70, "timestep_scaling": 0.002, "clip_sample": True, "beta_end": 0.02}]
)
def test_lcm(binary, config, steps):
    assert score(binary, diffusers.LCMScheduler(**config), steps, [], stochastic=True) >= 80


@pytest.mark.parametrize("eta", [0, 0.3, 1])
def test_tcd(binary, eta):
    scheduler = diffusers.TCDScheduler(prediction_type="v_prediction")
    assert score(binary, scheduler, 6, ["--eta", eta], stochastic=True, eta=eta) >= 80


def test_no_sampler_inherits_the_options_of_the_checkpoint_s_solver(binary, tiny):
    solver = diffusers.DPMSolverMultistepScheduler(solver_order=3, use_karras_sigmas=True, timestep_spacing="leading")
    other = save_pipeline(unet(), Path("other"), solver)
    options = ["--sampler", "dpm++2m", "--steps", 5]
    assert np.array_equal(generate(binary, "-m", other, *options), generate(binary, "-m", tiny, *options))
