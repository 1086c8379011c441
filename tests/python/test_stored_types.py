"""Weights stay in the type that they came in, the cache refers to them, and what users get stands alone."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from common import generate, run, with_onnx_runtime
from networks import pictures, save_pipeline, unet

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
OPTIONS = ["--steps", 2, "--precision", "f32"]


def saved(dtype, name="narrow"):
    return save_pipeline(unet().to(dtype), Path(name))


def size(paths):
    return sum(path.stat().st_size for path in paths)


def stored_types(bundle):
    graph = onnx.load(Path(bundle, "denoiser.onnx"), load_external_data=False).graph
    return {tensor.data_type for tensor in graph.initializer if tensor.external_data}


@pytest.mark.parametrize(
    ("dtype", "code"), [(torch.float16, onnx.TensorProto.FLOAT16), (torch.bfloat16, onnx.TensorProto.BFLOAT16)]
)
def test_export_keeps_16_bits_as_plain_onnx_with_the_hash_and_image_of_f32(binary, dtype, code):
    model = unet().to(dtype).float()
    run(binary, "export", saved(dtype), "-o", "bundle")
    run(binary, "export", save_pipeline(model, Path("wide")), "-o", "wide-bundle")
    assert stored_types("bundle") == {code}
    assert size([Path("bundle/denoiser.weights")]) < 0.6 * size([Path("wide-bundle/denoiser.weights")])
    narrow, wide = (json.loads(Path(name, "fewstep.json").read_text()) for name in ("bundle", "wide-bundle"))
    assert narrow["format_version"] == 4 and narrow["components"] == wide["components"]

    onnx.checker.check_model("bundle/denoiser.onnx", full_check=True)
    image, time = torch.randn(2, *narrow["sample_shape"]), torch.tensor([3.0, 700.5])
    inputs = {"sample": image.numpy(), "timestep": time.numpy()}
    (actual,) = onnxruntime.InferenceSession("bundle/denoiser.onnx").run(None, inputs)
    assert np.allclose(actual, model(image, time).sample.detach().numpy(), atol=1e-3)

    expected = generate(binary, "-m", "wide", *OPTIONS)
    for name in ("narrow", "bundle"):
        assert np.array_equal(generate(binary, "-m", name, *OPTIONS), expected)
        assert np.allclose(generate(binary, "-m", name, *OPTIONS, "--backend", "ort"), expected, atol=1e-3)
    run(binary, "export", "bundle", "-o", "for-python", "--diffusers")
    assert {tensor.dtype for tensor in safetensors.torch.load_file(Path("for-python", WEIGHTS)).values()} == {dtype}


def test_the_cache_holds_no_copy_and_cannot_be_carried_off(binary, refused, tmp_path):
    generate(binary, "-m", saved(torch.float16), *OPTIONS)
    (cached,) = tmp_path.glob("cache/fewstep/bundles/*/")
    assert size(cached.glob("*.weights")) == 0
    generate(binary, "-m", os.path.relpath(cached), *OPTIONS, "--backend", "ort")
    shutil.copytree(cached, "taken")
    refused(["generate", "-m", "taken", "--backend", "ort"], ["from the cache", "export"], env=with_onnx_runtime())


def test_what_export_and_finetune_write_needs_nothing_else(binary, tmp_path):
    source = saved(torch.float16)
    train = ["finetune", "-m", source, "--data", pictures("data", 2), "--iterations", 2]
    generate(binary, "-m", source, *OPTIONS)
    run(binary, "export", next(tmp_path.glob("cache/fewstep/bundles/*/")), "-o", "exported")
    run(binary, *train, "-o", "adapted", "--lora-rank", 1)
    run(binary, *train, "-o", "headed", "--variance", "sn")
    expected = {name: generate(binary, "-m", name, *OPTIONS) for name in ("exported", "adapted", "headed")}
    assert stored_types("headed") == {onnx.TensorProto.FLOAT16}
    assert stored_types("adapted") == {onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT}
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache")
    for name, image in expected.items():
        assert np.array_equal(generate(binary, "-m", Path(name).rename(f"moved-{name}"), *OPTIONS), image)
        assert not any(str(tmp_path).encode() in path.read_bytes() for path in Path(f"moved-{name}").glob("*.*"))


def test_a_derived_model_outlives_a_move_of_its_base(binary, tiny):
    run(binary, "export", tiny, "-o", "bundle")
    run(binary, "finetune", "-m", tiny, "--data", pictures("data", 1), "-o", "out", "--lora-rank", 1, "--iterations", 2)
    train = ["finetune", "--lora", "out/adapter.safetensors", "--data", "data", "--iterations", 1]
    run(binary, *train, "-m", "bundle", "-o", "first")
    Path("bundle").rename("moved")
    run(binary, *train, "-m", "moved", "-o", "second")
    assert np.array_equal(generate(binary, "-m", "second", *OPTIONS), generate(binary, "-m", "first", *OPTIONS))


def test_damage_in_a_checkpoint_is_named_and_never_adopted(binary, refused):
    source = saved(torch.float32)
    expected = generate(binary, "-m", source, "--steps", 2, "--precision", "half")
    weights = source / WEIGHTS
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(256))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        refused(["generate", "-m", source, "--backend", "ort"], [weights.name, "damaged"], env=with_onnx_runtime())
    assert np.array_equal(generate(binary, "-m", source, "--steps", 2, "--precision", "half"), expected)
    weights.touch()
    assert not np.array_equal(generate(binary, "-m", source, "--steps", 2, "--precision", "half"), expected)


def test_a_graph_with_a_file_for_each_tensor_needs_few_descriptors(binary):
    run(binary, "export", saved(torch.float32), "-o", "bundle")
    Path("many").mkdir()
    layout = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    model = onnx.load("bundle/denoiser.onnx")
    for port in (model.graph.input[0], model.graph.output[0]):
        for dim in port.type.tensor_type.shape.dim[2:]:
            dim.dim_value = 16
    onnx.save(model, "many/model.onnx", **layout)
    limit = 60
    assert len(list(Path("many").iterdir())) > limit
    command = [binary, "generate", "-m", "many/model.onnx", "--steps", "2", "-o", "many.npy"]
    subprocess.run(command, check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)))
    assert np.isfinite(np.load("many.npy")).all()


def test_a_model_that_is_derived_from_an_unfinished_run_does_not_refer_to_it(binary, tiny, tmp_path):
    train = ["finetune", "--data", pictures("data", 1), "--iterations", 4]
    run(binary, *train, "-m", tiny, "-o", "adapted", "--lora-rank", 1)
    run(binary, *train, "-m", tiny, "-o", "paused", "--stop-at", 2)
    run(binary, *train, "-m", "paused", "-o", "further", "--lora", "adapted/adapter.safetensors")
    assert not any("paused" in path.read_text() for path in tmp_path.glob("cache/fewstep/bundles/*/*.sources"))
