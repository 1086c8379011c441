"""A training run among real files, interruptions and mistakes."""

import json
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import memory
from common import generate, run
from networks import pictures


def command(binary, tiny, output, *options, data="data"):
    return [str(word) for word in [binary, "finetune", "-m", tiny, "--data", data, "-o", output, *options]]


def weights(folder):
    return Path(folder, "denoiser.weights").read_bytes()


def saved_step(folder):
    path = Path(folder, "training/checkpoint.bin")
    return json.loads(path.read_bytes().partition(b"\n")[0])["step"] if path.exists() else 0


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.005)


@pytest.mark.parametrize("mode", [[], ["--lora-rank", 2]])
def test_a_run_that_is_stopped_and_killed_reaches_the_same_weights(binary, tiny, mode):
    pictures("data", 12)
    options = ["--iterations", 400, "--batch-size", 5, *mode]
    run(*command(binary, tiny, "unbroken", *options))
    broken = command(binary, tiny, "broken", *options)

    process = subprocess.Popen(broken, stderr=subprocess.PIPE, text=True)
    wait_for(Path("broken/training/samples-000000.png").exists, process)
    process.send_signal(signal.SIGINT)
    assert "the same command resumes" in process.communicate()[1] and process.returncode == 130

    moments = random.Random(0)
    for threads in ("1", "2", "3"):
        before = saved_step("broken")
        process = subprocess.Popen([*broken, "--checkpoint-every", "0", "-t", threads], stderr=subprocess.DEVNULL)
        wait_for(lambda before=before: saved_step("broken") > before, process)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        process.wait()
    run(*broken)
    assert weights("broken") == weights("unbroken")
    logs = [
        [line.split(",")[:2] for line in Path(name, "training/loss.csv").read_text().split()]
        for name in ("broken", "unbroken")
    ]
    assert logs[0] == logs[1] and len(logs[0]) == 402
    names = {path.name for path in Path("broken/training").iterdir()}
    assert names == {"loss.csv", "loss.svg", "run.json", "samples-000000.png", "samples-000400.png"}


def test_a_diverging_run_stops_and_goes_on_from_its_last_good_state(binary, tiny):
    pictures("data", 3)
    run(*command(binary, tiny, "out", "--iterations", 60, "--stop-at", 5))
    good = weights("out")
    result = subprocess.run(
        command(binary, tiny, "out", "--iterations", 60, "--learning-rate", 1e4), capture_output=True, text=True
    )
    assert result.returncode == 1 and "diverged" in result.stderr and "--learning-rate" in result.stderr
    assert weights("out") == good and saved_step("out") == 5
    assert np.isfinite(generate(binary, "-m", "out", "--steps", 2)).all()
    run(*command(binary, tiny, "out", "--iterations", 60))


def test_no_model_is_written_over(binary, tiny, refused):
    pictures("data", 3)
    run(*command(binary, tiny, "done", "--iterations", 1))
    run(*command(binary, tiny, "paused", "--stop-at", 1))
    for model, output, options, words in [
        (tiny, "done", [], ["done", "finished"]),
        (tiny, "data", [], ["data", "already exists"]),
        (tiny, tiny / "new", [], ["lies in the model"]),
        ("paused", "paused", [], ["lies in the model"]),
        (tiny, "paused", ["--batch-size", 2], ["--batch-size"]),
        ("done", "paused", [], ["--model"]),
        (tiny, "new", ["--iterations", 0], ["--iterations"]),
        (tiny, "new", ["--learning-rate", "nan"], ["--learning-rate", "NaN"]),
        (tiny, "new", ["--lora-rank", 2, "--variance", "sn"], ["only one"]),
        (tiny, "new", ["--from-scratch", "tiny"], ["--model"]),
        (tiny, "new", ["--blur", 3], ["--process blurring"]),
        (tiny, "new", ["--backend", "ort"], ["--backend"]),
    ]:
        refused(command(binary, model, output, *options)[1:], words, code=2)
    refused(command(binary, tiny, "paused", data=pictures("other", 4))[1:], ["--data"], code=2)
    refused(command(binary, tiny, "new", data="nowhere")[1:], ["nowhere"])
    refused(command(binary, tiny, "new", data=tiny)[1:], ["holds no PNG"])
    checkpoint = Path("paused/training/checkpoint.bin")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100] + bytes(100))
    refused(command(binary, tiny, "paused")[1:], ["checkpoint.bin", "damaged"])


def test_two_runs_cannot_share_a_folder(binary, tiny):
    pictures("data", 3)
    endless = command(binary, tiny, "out", "--iterations", 1_000_000)
    process = subprocess.Popen(endless, stderr=subprocess.DEVNULL)
    try:
        wait_for(Path("out/training/loss.csv").exists, process)
        with pytest.raises(RuntimeError, match="another fewstep"):
            run(*endless)
    finally:
        process.kill()
        process.wait()


def test_pictures_as_people_save_them_train_as_clean_ones_do(binary, tiny):
    generator = np.random.default_rng(0)
    grey, colour = (generator.integers(0, 4, size, dtype=np.uint8) * 85 for size in [(16, 16), (16, 16, 3)])
    holed = np.dstack([colour, (grey > 0) * np.uint8(255)])
    turned = Image.Exif()
    turned[0x0112] = 6
    saved = {
        "a/b/one.BMP": (Image.fromarray(colour), {}, colour),
        "a/two.webp": (Image.fromarray(colour), {"lossless": True}, colour),
        "b.GIF": (Image.fromarray(grey), {}, grey),
        "c.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, grey),
        "d.png": (Image.fromarray(colour).quantize(64, dither=Image.Dither.NONE), {}, None),
        "e.png": (Image.fromarray(holed), {}, np.where(grey[..., None] > 0, colour, 255).astype(np.uint8)),
        "f.png": (Image.fromarray(np.rot90(colour)), {"exif": turned}, colour),
        "g.jpg": (Image.fromarray(colour), {"format": "PNG"}, colour),
        "h": (Image.fromarray(np.pad(colour, [(0, 0), (5, 5), (0, 0)])), {"format": "PNG"}, colour),
    }
    Path("clean").mkdir()
    for number, (name, (picture, options, pixels)) in enumerate(saved.items()):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(Path("data", name), **options)
        (picture if pixels is None else Image.fromarray(pixels)).convert("RGB").save(f"clean/{number}.png")
    for folder in ("data", "clean"):
        Image.fromarray(colour).resize((300, 200)).save(f"{folder}/z.JPEG")
    Path("data/notes.txt").write_text("not a picture")
    Path("data/._c.png").write_bytes(b"\0\5")
    Path("data/cut.png").write_bytes(Path("data/e.png").read_bytes()[:70])
    Path("data/gone.png").symlink_to("nowhere")
    Path("data/a/loop").symlink_to("..")
    said = subprocess.run(command(binary, tiny, "out", "--iterations", 3), capture_output=True, text=True).stderr
    assert all(word in said for word in ["using 10 pictures", "notes.txt", "._c.png", "cut.png", "gone.png"]), said
    run(*command(binary, tiny, "same", "--iterations", 3, data="clean"))
    assert weights("out") == weights("same")


def test_memory_does_not_grow_with_the_pictures_or_the_batch(binary, tiny):
    first = pictures("few", 1) / "0.png"
    Path("many").mkdir()
    for number in range(3000):
        shutil.copy(first, f"many/{number}.png")
    run(binary, "export", tiny, "-o", "model")

    def peak(data, batch):
        options = ["--iterations", 1, "--batch-size", batch, "-W", 64, "-H", 64]
        return memory.measure(*command(binary, "model", f"{data}-{batch}", *options, data=data)).peak_mb

    # Decoded, the pictures take 74 MB; and one batch's maps would take over 400.
    small = peak("few", 16)
    assert peak("many", 16) < small + 15 and peak("few", 128) < small + 40


def test_an_adapter_takes_away_the_heads_of_the_network_that_it_changes(binary, tiny, refused):
    pictures("data", 3)
    run(*command(binary, tiny, "headed", "--iterations", 2, "--variance", "npr"))
    run(*command(binary, tiny, "adapted", "--iterations", 2, "--lora-rank", 2))
    lora, with_head = ["--lora", "adapted/adapter.safetensors"], ["--sampler", "ddpm", "--variance", "npr"]
    run(binary, "generate", "-m", "headed", *with_head, "-o", "plain.npy")
    refused(["generate", "-m", "headed", *lora, *with_head, "-o", "out.npy"], ["lacks", "finetune"], code=2)
    assert np.array_equal(generate(binary, "-m", "headed", *lora), generate(binary, "-m", tiny, *lora))
