import os
import subprocess
from pathlib import Path

import pytest

import environment
from networks import save_pipeline, unet


@pytest.fixture(scope="session")
def binary():
    return str(Path(environment.fewstep()).resolve())


@pytest.fixture(autouse=True)
def own_folders(binary, tmp_path, monkeypatch):
    """Each test has an empty cache and working folder, but shares the hub's cache."""
    monkeypatch.setenv("FEWSTEP", binary)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def tiny(tmp_path):
    """A small diffusers pipeline's folder."""
    return save_pipeline(unet(), tmp_path / "tiny")


@pytest.fixture
def refused(binary, tmp_path):
    """Runs a command that must fail with one message that holds all of `words`, and leave nothing behind."""

    def check(arguments, words, code=1, **options):
        before = set(Path.cwd().rglob("*"))
        result = subprocess.run([binary, *map(str, arguments)], capture_output=True, text=True, **options)
        assert result.returncode == code, result.stderr
        assert result.stderr.count("error: ") >= 1 and "panicked" not in result.stderr, result.stderr
        assert all(str(word) in result.stderr for word in words), result.stderr
        assert result.stdout == "" and set(Path.cwd().rglob("*")) == before
        assert not list(tmp_path.rglob(".fewstep-partial-*"))

    return check
