"""The bounded cache: what is listed, what is evicted, and what never is."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from common import generate, notes, run
from networks import save_pipeline, unet
from stable import saved

HOUR = 3600


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache/fewstep"


def save(name, seed):
    network = unet()
    with torch.no_grad():
        network.conv_out.bias += seed
    return save_pipeline(network, Path(name))


def listing(binary):
    return {
        model["name"].removeprefix(f"{Path.cwd()}/"): model
        for model in json.loads(run(binary, "cache", "list", "--json"))["models"]
    }


def use(binary, cache, *names):
    """Runs each model, an hour after the one before."""
    for name in names:
        for path in cache.rglob("*"):
            earlier = path.stat().st_mtime - HOUR
            os.utime(path, (earlier, earlier))
        generate(binary, "-m", name, "--steps", 1)


def packs(cache):
    return set(cache.glob("packed/*.pack"))


def test_the_least_recently_used_goes_past_the_limit(binary, cache, monkeypatch):
    assert listing(binary) == {}
    for seed, name in enumerate("abc"):
        save(name, seed)
    use(binary, cache, "a")
    first = packs(cache)
    use(binary, cache, "b", "a")
    before = listing(binary)
    assert list(before) == ["a", "b"]
    files = [path for path in cache.rglob("*") if path.is_file() and path.parent.name != "owners"]
    assert sum(model["bytes"] for model in before.values()) == sum(path.stat().st_size for path in files)

    limit = int(2.5 * before["a"]["bytes"])
    monkeypatch.setenv("FEWSTEP_CACHE_LIMIT", str(limit))
    use(binary, cache, "c")
    after = listing(binary)
    assert sum(model["bytes"] for model in after.values()) <= limit
    assert len(packs(cache)) == 2 and first < packs(cache)


def test_what_a_changed_source_orphans_goes_at_once_and_a_touched_one_keeps_its_pack(binary, cache):
    save("a", 0)
    use(binary, cache, "a")
    first = packs(cache)
    inode = next(iter(first)).stat().st_ino
    os.utime(next(Path("a").rglob("*.safetensors")), (1e9, 1e9))
    use(binary, cache, "a")
    assert [pack.stat().st_ino for pack in packs(cache)] == [inode] and len(list(cache.glob("bundles/a-*"))) == 1
    save("a", 1)
    use(binary, cache, "a")
    assert len(packs(cache)) == 1 and packs(cache) != first and len(list(cache.glob("bundles/a-*"))) == 1


def test_tables_and_a_model_without_its_source_go_only_when_they_are_named(binary, refused, cache, monkeypatch):
    for seed, name in enumerate(["tuned", "unplugged", "new"]):
        save(name, seed)
    run(binary, "tune", "-m", "tuned", "--variance", "analytic")
    use(binary, cache, "unplugged")
    kept = listing(binary)["unplugged"]["bytes"]
    shutil.move("unplugged", "elsewhere")
    monkeypatch.setenv("FEWSTEP_CACHE_LIMIT", "1K")
    use(binary, cache, "new")
    run(binary, "cache", "clean")
    left = listing(binary)
    assert set(left) == {"tuned", "unplugged"} and left["tuned"]["tables"] == 1 and len(packs(cache)) == 1
    assert left["unplugged"]["bytes"] == kept and left["unplugged"]["is_source_missing"]

    refused(["cache", "clean", "unplugged", "typo"], ["typo"], code=2)
    run(binary, "cache", "clean", "unplugged", "tuned")
    assert list(listing(binary)) == ["tuned"]
    run(binary, "cache", "clean", "tuned", "--tables")
    assert listing(binary) == {}
    monkeypatch.setenv("FEWSTEP_CACHE_LIMIT", "lots")
    refused(["generate", "-m", "new"], ["FEWSTEP_CACHE_LIMIT", "20G"])


@pytest.mark.parametrize("is_bundle", [False, True])
def test_what_is_in_use_stays(binary, cache, monkeypatch, is_bundle):
    save("a", 0)
    save("b", 1)
    if is_bundle:
        run(binary, "export", "a", "-o", "bundle")
    expected = generate(binary, "-m", "b", "--steps", 1)
    command = [binary, "bench", "-m", "bundle" if is_bundle else "a", "--runs", "1000"]
    with subprocess.Popen([*command, "-b", "1000", "-t", "1"], stdout=subprocess.DEVNULL) as running:
        try:
            while ".pack" not in Path(f"/proc/{running.pid}/maps").read_text():
                assert running.poll() is None
                time.sleep(0.02)
            monkeypatch.setenv("FEWSTEP_CACHE_LIMIT", "0")
            assert json.loads(run(binary, "cache", "clean", "--json"))["in_use"] > 0
            (held,) = packs(cache)
            assert np.array_equal(generate(binary, "-m", "b", "--steps", 1), expected)
            assert held.exists() and listing(binary)["bundle" if is_bundle else "a"]["is_in_use"]
        finally:
            running.kill()


def test_two_models_of_one_name_are_kept_apart(binary, cache):
    use(binary, cache, save("usb/model", 0), save("home/model", 1))
    shutil.move("usb", "unplugged")
    run(binary, "cache", "clean", "home/model")
    assert list(listing(binary)) == ["usb/model"] and len(packs(cache)) == 1


def test_a_model_above_the_limit_is_not_made_again_for_each_run(binary, monkeypatch):
    saved("small-1")
    monkeypatch.setenv("FEWSTEP_CACHE_LIMIT", "1K")
    command = ["generate", "-m", "model", "--vae", "model/vae", "-p", "", "--steps", 1]
    assert "packing" in notes(binary, *command)
    again = notes(binary, *command)
    assert "packing" not in again and "exporting" not in again
