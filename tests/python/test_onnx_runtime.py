"""The ONNX Runtime back ends, on the oldest and the newest supported library."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import environment
import memory
from common import generate, run, with_onnx_runtime
from networks import decibels, save_pipeline, unet

OPTIONS = ["--sampler", "ddim", "--steps", 5, "-b", 3]


@pytest.fixture(params=["1.17", "1.19", "1.32"])
def version(request, monkeypatch):
    """1.19 has the first wheel that holds the library, so 1.17's comes from Microsoft's npm package."""
    folder = environment.FOLDER / f"onnxruntime-{request.param}"
    if request.param == "1.17" and not folder.exists():
        run(
            "npm",
            "install",
            "--ignore-scripts",
            "--no-save",
            "--no-audit",
            "--prefix",
            folder,
            "onnxruntime-node@1.17.0",
        )
    if request.param == "1.19" and not folder.exists():
        wheel = ["--only-binary", ":all:", "--python-version", "3.11", "onnxruntime==1.19.0"]
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *wheel)
    architecture = {"x86_64": "x64", "aarch64": "arm64"}[run("uname", "-m").strip()]
    for library in [
        *folder.rglob(f"linux/{architecture}/libonnxruntime.so.*"),
        *folder.rglob("capi/libonnxruntime.so.*"),
    ]:
        monkeypatch.setenv("ORT_DYLIB_PATH", str(library))
    return request.param


def test_each_version_gives_the_image_of_the_cpu_back_end(binary, version):
    model = save_pipeline(unet(resnet_time_scale_shift="scale_shift", downsample_padding=0), Path("model"))
    states = {state["name"]: state for state in json.loads(run(binary, "info", "--json"))["backends"]}
    assert states["ort"]["works"] and f"ONNX Runtime {version} " in states["ort"]["detail"]
    assert not states["cuda"]["works"] and "onnxruntime-gpu" in states["cuda"]["detail"]

    expected = generate(binary, "-m", model, *OPTIONS, "--precision", "f32")
    assert decibels(generate(binary, "-m", model, *OPTIONS, "--backend", "ort"), expected) >= 80
    assert (
        40
        <= decibels(generate(binary, "-m", model, *OPTIONS, "--backend", "ort", "--precision", "half"), expected)
        < 100
    )


@pytest.mark.parametrize(
    ("backend", "package"),
    [("cuda", "onnxruntime-gpu"), ("tensorrt", "onnxruntime-gpu"), ("webgpu", "onnxruntime-webgpu")],
)
def test_a_missing_provider_is_an_error_and_no_fallback(refused, tiny, backend, package):
    refused(["generate", "-m", tiny, "--backend", backend], [f"--backend {backend}", package], env=with_onnx_runtime())


def test_a_named_library_is_the_only_one_tried(refused, tiny, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    Path("text.so").write_text("not a library")
    for name in ("./absent.so", "./text.so"):
        monkeypatch.setenv("ORT_DYLIB_PATH", name)
        refused(["generate", "-m", tiny, "--backend", "ort"], ["ORT_DYLIB_PATH", name, "pip install"])


def test_the_library_of_an_active_python_environment_is_found(binary, tiny):
    command = [binary, "generate", "-m", tiny, "--backend", "ort", "--steps", "1", "-o", "out.png"]
    assert subprocess.run(command, env={"VIRTUAL_ENV": sys.prefix, "HOME": str(Path.cwd())}).returncode == 0


@pytest.mark.parametrize("backend", ["cpu", "ort"])
def test_memory_is_flat_over_a_thousand_images(binary, tiny, backend):
    def private_mb(count, steps):
        options = ["-m", tiny, "--backend", backend, "--sampler", "ddim", "--steps", steps, "-b", count]
        return memory.measure(binary, "generate", *options, "-o", "%d.npy").private_mb

    generate(binary, "-m", tiny)
    assert private_mb(1000, 2) < private_mb(20, 20) + 1
