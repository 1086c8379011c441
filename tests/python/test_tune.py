"""`fewstep tune`, and what `generate` does with its tables."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common import generate, notes, psnr, run
from networks import edit_json, save_pipeline, unet

QUICK = ["--trajectories", 64, "--grids", 3]


@pytest.fixture
def model(tmp_path):
    """Its gentle schedule keeps a random network's images in range."""
    folder = save_pipeline(unet(sample_size=(8, 12), in_channels=2, out_channels=2), tmp_path / "model")
    edit_json(folder / "scheduler/scheduler_config.json", beta_end=0.002)
    return folder


def sampler_used(binary, *options):
    run(binary, "generate", *options, "-o", "out.png")
    return Image.open("out.png").info["parameters"].split("Sampler: ")[1].split(",")[0]


def test_a_fitted_solver_wins_and_serves_only_what_it_was_fitted_to(binary, refused, model, tiny):
    options = ["-m", model, "--steps", 3]
    refused(["generate", *options, "--sampler", "fitted"], ["fewstep tune --steps 3"], code=2)
    assert "kept as" in run(binary, "tune", *options, *QUICK)

    converged = generate(binary, "-m", model, "-b", 8, "--sampler", "deis", "--steps", 100)
    scores = [
        psnr(generate(binary, *options, "-b", 8, "--sampler", name), converged).mean() for name in ("auto", "unipc")
    ]
    assert scores[0] > scores[1]
    assert np.array_equal(generate(binary, *options, "-b", 3)[2:], generate(binary, *options, "-s", 44, "-t", 1))

    assert sampler_used(binary, *options) == "fitted"
    for other in (["-W", 16], ["--beta-end", 0.003], ["--spacing", "uniform"]):
        assert sampler_used(binary, *options, *other) != "fitted"
    assert sampler_used(binary, "-m", model, "--steps", 4) != "fitted"
    assert sampler_used(binary, "-m", tiny, "--steps", 3) != "fitted"


def test_the_user_s_solver_is_used_without_steps_and_has_the_score_that_was_reported(binary, model):
    tuned = json.loads(run(binary, "tune", "-m", model, "--steps", 3, *QUICK, "--precision", "f32", "--json"))
    made = json.loads(run(binary, "generate", "-m", model, "-o", "out.png", "--json"))
    assert (made["sampler"], made["steps"]) == ("fitted", 3)

    # The held-out seeds, and the teacher's sampler.
    seeds = ["-m", model, "-s", 3_000_000_000, "-b", tuned["seeds"], "--precision", "f32"]
    accurate = generate(binary, *seeds, "--sampler", "deis", "--steps", 64)
    assert psnr(generate(binary, *seeds), accurate).mean() == pytest.approx(tuned["fitted_db"], abs=0.002)
    table = json.loads(Path(tuned["path"]).read_text())
    del table["checksum"]
    table["table"]["calm"] = {"threshold": 1.0, "strength": 0.04}
    Path(tuned["path"]).write_text(json.dumps(table))
    filtered = psnr(generate(binary, *seeds), accurate).mean()
    again = json.loads(run(binary, "tune", "-m", model, "--steps", 3, *QUICK, "--precision", "f32", "--json"))
    assert filtered < tuned["fitted_db"] - 0.02 and again["rival_db"] == pytest.approx(filtered, abs=0.002)
    assert "fitted solver for 3 steps has changed" not in notes(binary, "info", "out.png")
    Path(tuned["path"]).write_text(json.dumps(table))
    assert "fitted solver for 3 steps has changed" in notes(binary, "info", "out.png")


def test_a_table_outlives_a_change_of_the_scheduler_s_class(binary, model):
    run(binary, "tune", "-m", model, "--steps", 3, *QUICK)
    edit_json(model / "model_index.json", scheduler=["diffusers", "EulerDiscreteScheduler"])
    assert sampler_used(binary, "-m", model, "--steps", 3) == "fitted"


def test_trajectories_are_reused_and_a_solver_that_does_not_win_is_not_kept(binary, model):
    command = [binary, "tune", "-m", str(model), "--steps", "3", *map(str, QUICK)]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    assert "solving" in first.stderr and "solving" not in second.stderr
    assert "not kept" in second.stdout


def test_tables_travel_with_a_bundle_but_never_to_other_weights(binary, refused, model, tiny, tmp_path):
    run(binary, "tune", "-m", model, "--steps", 3, *QUICK)
    run(binary, "export", model, "-o", "bundle")
    run(binary, "export", tiny, "-o", "other")
    shutil.rmtree(tmp_path / "cache")
    assert sampler_used(binary, "-m", "bundle", "--steps", 3) == "fitted"

    (table,) = Path("bundle/tables").iterdir()
    other_hash = json.loads(Path("other/fewstep.json").read_text())["weights_hash"]
    stolen = Path("other/tables") / (other_hash[:16] + table.name[16:])
    stolen.parent.mkdir()
    shutil.copy(table, stolen)
    assert sampler_used(binary, "-m", "other", "--steps", 3, "-W", 12, "-H", 8, "--beta-end", 0.002) != "fitted"

    edit_json(table, table=json.loads(table.read_text())["table"] | {"weights": [[[1.0]]]})
    refused(["generate", "-m", "bundle", "--steps", 3], [table.name, "weights", "tune"])


def test_variance_from_the_model_s_samples_or_from_pictures(binary, refused, model):
    options = ["-m", model, "--sampler", "ddim", "--steps", 6, "--variance", "analytic"]
    refused(["generate", *options], ["fewstep tune --variance analytic"], code=2)
    run(binary, "tune", "-m", model, "--variance", "analytic")
    from_samples = generate(binary, *options)

    Path("data/inner").mkdir(parents=True)
    Path("data/notes.txt").write_text("stray")
    refused(["tune", "-m", model, "--variance", "analytic", "--data", "data"], ["--data", "no PNG"])
    Path("data/broken.png").write_text("not a picture")
    Image.new("RGB", (40, 30), "red").save("data/inner/RED.JPG")
    run(binary, "tune", "-m", model, "--variance", "analytic", "--data", "data")
    assert not np.allclose(generate(binary, *options), from_samples, atol=1e-3)


def test_counts_that_cannot_be_fitted(refused, model):
    refused(["tune", "-m", model, "--steps", 33], ["--steps", 32], code=2)
    refused(["tune", "-m", model, "--steps", 0], ["--steps"], code=2)
    refused(["tune", "-m", model, "--steps", 2, "--times", "100,500"], ["--times"], code=2)
