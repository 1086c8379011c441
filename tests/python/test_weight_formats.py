"""PyTorch's pickles, GGUF and every number type give the weights that their own libraries read, and hostile files are
refused."""

import json
import os
import pickle
import resource
import struct
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from common import generate, run
from networks import save_pipeline, unet

# A format is told by its contents, so every kind of file can stand under this name.
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
OPTIONS = ["--steps", 2, "--precision", "f32"]
# Its time embedding has rows of 256 values, as the K types need.
WIDE = {"block_out_channels": (64, 32), "sample_size": 8}
# Where the fp16 scales lie in a block of each type that `gguf` cannot quantise.
SCALES = {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}


def pipeline_with(model, tensors, name):
    model.load_state_dict({key: torch.as_tensor(tensor).float() for key, tensor in tensors.items()})
    return save_pipeline(model, Path(name))


def exported(binary, folder):
    """The manifest's components, which hold the hash of every weight's value."""
    run(binary, "export", folder, "-o", f"{folder}-bundle")
    return json.loads(Path(f"{folder}-bundle/fewstep.json").read_text())["components"]


def stored_types(bundle):
    graph = onnx.load(Path(bundle, "denoiser.onnx"), load_external_data=False).graph
    return {tensor.name.removesuffix("/stored"): tensor.data_type for tensor in graph.initializer}


def check_runs_in_place(binary, tmp_path, folder, reference):
    """It gives the reference's weights and images, and the cache holds no copy of it."""
    image = generate(binary, "-m", folder, *OPTIONS)
    assert [path.stat().st_size for path in tmp_path.glob("cache/fewstep/bundles/*/*.weights")] == [0]
    assert np.array_equal(image, generate(binary, "-m", reference, *OPTIONS))
    on_ort = [generate(binary, "-m", model, *OPTIONS, "--backend", "ort") for model in (folder, reference)]
    assert np.allclose(*on_ort, atol=1e-3)
    assert exported(binary, folder) == exported(binary, reference)


def rezip(path, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


@pytest.mark.parametrize("form", ["zip", "zip64", "legacy"])
def test_a_pickle_of_views_and_parameters(binary, tmp_path, monkeypatch, form):
    model = unet()
    tensors = dict(model.to(memory_format=torch.channels_last).named_parameters())
    for key, tensor in tensors.items():
        if tensor.ndim == 2:
            tensors[key] = tensor.detach().half().T.contiguous().T
    biases = [key for key in tensors if key.endswith("bias")]
    shared = torch.cat([tensors[key].detach() for key in biases])
    tensors |= zip(biases, shared.split([len(tensors[key]) for key in biases]), strict=True)
    reference = pipeline_with(unet(), tensors, "reference")
    folder = save_pipeline(unet(), Path("pickled"))
    torch.save({"state_dict": tensors, "epoch": 3}, folder / WEIGHTS, _use_new_zipfile_serialization=form != "legacy")
    if form == "zip64":
        # Python then writes every offset and size in the fields for more than 4 GB, and aligns nothing.
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
        rezip(folder / WEIGHTS)
    check_runs_in_place(binary, tmp_path, folder, reference)


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_other_number_types_are_exported_in_the_narrowest_that_holds_them(binary, tmp_path, save):
    tensors = unet().state_dict()
    changes = {
        "conv_in.weight": (tensors["conv_in.weight"].to(torch.float8_e4m3fn), onnx.TensorProto.FLOAT16),
        "conv_out.weight": (tensors["conv_out.weight"].to(torch.float8_e5m2), onnx.TensorProto.FLOAT16),
        "conv_in.bias": (torch.randn(16, dtype=torch.float64), onnx.TensorProto.FLOAT),
        "conv_out.bias": (torch.tensor([2.0**-40, 0.5, -1], dtype=torch.float64), onnx.TensorProto.BFLOAT16),
        "conv_norm_out.weight": (torch.arange(16) % 3 - 1, onnx.TensorProto.FLOAT16),
        "conv_norm_out.bias": (torch.arange(16) > 9, onnx.TensorProto.FLOAT16),
    }
    tensors |= {key: tensor for key, (tensor, _) in changes.items()}
    folder = save_pipeline(unet(), Path("mixed"))
    save(tensors, folder / WEIGHTS)
    check_runs_in_place(binary, tmp_path, folder, pipeline_with(unet(), tensors, "reference"))
    types = stored_types("mixed-bundle")
    assert {key: types[key] for key in changes} == {key: code for key, (_, code) in changes.items()}


def quantise(values, kind, random):
    if kind.name not in SCALES:
        return gguf.quantize(values, kind)
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(values.size // block_len, block_bytes), dtype=np.uint8)
    for at in SCALES[kind.name]:
        blocks[:, at : at + 2] = random.uniform(1e-5, 1e-4, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, tensors):
    """`tensors` holds each one's bytes or values, and its type."""
    writer = gguf.GGUFWriter(path, "sd1")
    for key, (stored, kind) in tensors.items():
        writer.add_tensor(key, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_with_every_quantised_type(binary, tmp_path):
    model = unet(**WIDE)
    random = np.random.default_rng(0)
    unused = {256: [name for name in SCALES if name != "IQ4_NL"], 32: ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"]}
    stored = {}
    for key, tensor in model.state_dict().items():
        # As in stable-diffusion.cpp, a tensor is quantised if its rows are whole blocks, which a convolution's are not.
        names = next((names for length, names in unused.items() if tensor.shape[-1] % length == 0), None)
        kind = gguf.GGMLQuantizationType["F16" if names is None else names.pop() if names else "Q8_0"]
        stored[key] = (quantise(tensor.numpy(), kind, random), kind)
    assert unused == {256: [], 32: []}
    folder = save_pipeline(model, Path("quantised"))
    write_gguf(folder / WEIGHTS, stored)
    read = gguf.GGUFReader(folder / WEIGHTS).tensors
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in read}
    check_runs_in_place(binary, tmp_path, folder, pipeline_with(model, values, "reference"))

    onnx.checker.check_model("quantised-bundle/denoiser.onnx", full_check=True)
    image = torch.randn(1, 3, 8, 8)
    time = torch.tensor([500.0])
    session = onnxruntime.InferenceSession("quantised-bundle/denoiser.onnx")
    (actual,) = session.run(None, {"sample": image.numpy(), "timestep": time.numpy()})
    assert np.allclose(actual, model(image, time).sample.detach().numpy(), atol=1e-3)

    run(binary, "export", folder, "-o", "for-python", "--diffusers")
    written = safetensors.torch.load_file(Path("for-python", WEIGHTS))
    assert all(np.array_equal(written[key].float().numpy(), values[key]) for key in values)


def test_a_type_that_is_not_read_is_named(refused, tiny):
    write_gguf(tiny / WEIGHTS, {"conv_in.weight": (np.zeros((1, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)})
    refused(["generate", "-m", tiny], [WEIGHTS, "conv_in.weight", "IQ2_XXS", "another type"])


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", ["zip", "legacy", "plain"])
def test_a_pickle_that_names_another_callable_is_refused_by_that_name(refused, tiny, form, protocol):
    contents = {"state_dict": unet().state_dict(), "extra": MakesFolder()}
    if form == "plain":
        (tiny / WEIGHTS).write_bytes(pickle.dumps(MakesFolder(), protocol))
    else:
        torch.save(contents, tiny / WEIGHTS, pickle_protocol=protocol, _use_new_zipfile_serialization=form == "zip")
    refused(["generate", "-m", tiny], [WEIGHTS, f"`{os.mkdir.__module__}.mkdir`", "nothing in it was run"])


def zipped(pickled):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", b"\x80\x02" + pickled)

    return write


def saved(make, **options):
    return lambda path: torch.save(make(), path, **options)


def doubling_dicts():
    tree = {"leaf": 0}
    for _ in range(30):
        tree = {"a": tree, "b": tree}
    return tree


def dict_in_itself():
    cycle = {}
    cycle["self"] = cycle
    return cycle


def deflated(path):
    torch.save({"conv_in.weight": torch.zeros(1 << 22)}, path)
    rezip(path, zipfile.ZIP_DEFLATED)


def cut_short(**options):
    def write(path):
        torch.save(unet().state_dict(), path, **options)
        os.truncate(path, path.stat().st_size // 2)

    return write


def gguf_header(tensors, fields, rest=b""):
    return lambda path: path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest)


def string(text):
    return struct.pack("<Q", len(text)) + text


HUGE = 1 << 60
REBUILD = b"ctorch._utils\n_rebuild_tensor_v2\n"
FROM_TYPE = b"ctorch._tensor\n_rebuild_from_type_v2\nq\x00"
STORAGE = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01tQ"
HOSTILE = {
    "a long string": (zipped(b"\x8d" + struct.pack("<Q", HUGE)), "claims"),
    "a far memo": (zipped(b"Nr\xff\xff\xff\xffj\xfe\xff\xff\xff."), "malformed"),
    "a long memo": (zipped(b"N" + b"\x94" * 3_000_000), "instructions"),
    "a deep stack": (zipped(b"]" * 3_000_000), "instructions"),
    "deep tuples": (zipped(b")" + b"\x85" * 3_000_000), "instructions"),
    "deep dicts": (zipped(b"}U\x01a" * 300_000 + b"}" + b"s" * 300_000 + b"."), "nested"),
    "a dict in itself": (saved(dict_in_itself), "nested"),
    "a call of itself": (zipped(FROM_TYPE + b"]q\x01(h\x00Nh\x01NeR."), "malformed"),
    "doubling dicts": (saved(doubling_dicts), "entries"),
    "many tensors": (zipped(REBUILD + b"q\x00(" + STORAGE + b"K\x00))tq\x01" + b"h\x00h\x01R" * 500_000), "tensors"),
    "no storage": (zipped(REBUILD + b"(" + STORAGE + b"K\x00))tR."), "lacks the values"),
    "a stride of zero": (saved(lambda: {"conv_in.weight": torch.zeros(1).expand(1 << 20, 1 << 20)}), "more than is"),
    "deflated": (deflated, "compressed"),
    "half a zip": (cut_short(), "cut short"),
    "half a legacy file": (cut_short(_use_new_zipfile_serialization=False), "cut short"),
    "many GGUF tensors": (gguf_header(HUGE, 0), "claims"),
    "many GGUF fields": (gguf_header(0, HUGE), "claims"),
    "a long GGUF name": (gguf_header(1, 0, struct.pack("<Q", HUGE)), "claims"),
    "many GGUF axes": (gguf_header(1, 0, string(b"w") + struct.pack("<I", 1 << 31)), "axes"),
    "a large GGUF tensor": (gguf_header(1, 0, string(b"w") + struct.pack("<IQQIQ", 2, HUGE, HUGE, 0, 0)), "its end"),
    "a long GGUF array": (gguf_header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 8, HUGE) + bytes(999)), "claims"),
    "nested GGUF arrays": (gguf_header(0, 1, string(b"k") + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 9999), "nested"),
    "no GGUF alignment": (gguf_header(0, 1, string(b"general.alignment") + struct.pack("<II", 4, 0)), "alignment"),
    "a long safetensors header": (lambda path: path.write_bytes(struct.pack("<Q", HUGE) + b"{}"), "cut short"),
}


def limit_memory_and_time():
    resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (3, 3))


@pytest.mark.parametrize("case", HOSTILE)
def test_huge_and_nested_claims_are_refused_quickly_in_little_memory(refused, tiny, case):
    write, cause = HOSTILE[case]
    write(tiny / WEIGHTS)
    refused(["generate", "-m", tiny], [WEIGHTS, cause], preexec_fn=limit_memory_and_time)
