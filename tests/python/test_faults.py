"""Killed processes, shared and damaged caches, and files that a stranger has changed."""

import json
import os
import random
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from common import generate, run
from networks import save_pipeline, unet

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Raise this for a longer search.
ROUNDS = int(os.environ.get("FEWSTEP_FUZZ_ROUNDS", 150))
NUMBERS = [0, 1, 2, 3, -1, -2, 7, 16, 33, 1 << 16, 1 << 31, 1 << 40, (1 << 63) - 1, -(1 << 63)]


@pytest.fixture
def wide():
    """Large enough to be killed within each stage, under a name in two scripts."""
    return save_pipeline(unet(block_out_channels=(128, 256), sample_size=8), Path("my модель 猫"))


def start(binary, *arguments):
    return subprocess.Popen([binary, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "--steps", 2, "-o", "out.npy", "-m"],
        ["export", "--pack", "-o", "bundle"],
        ["tune", "--steps", 2, "--trajectories", 4, "--grids", 1, "-m"],
    ],
)
def test_after_a_kill_at_any_moment_the_next_run_works(binary, wide, tmp_path, command):
    def clear():
        for folder in (tmp_path / "cache", "bundle"):
            shutil.rmtree(folder, ignore_errors=True)

    began = time.perf_counter()
    run(binary, *command, wide)
    seconds, moments = time.perf_counter() - began, random.Random(0)
    expected = generate(binary, "-m", wide, "--steps", 2)
    for _ in range(2 if "tune" in command else 6):
        clear()
        process = start(binary, *command, wide)
        time.sleep(moments.uniform(0, seconds))
        process.kill()
        process.wait()
        if not Path("bundle").exists():
            run(binary, *command, wide)
        assert np.array_equal(generate(binary, "-m", "bundle" if "export" in command else wide, "--steps", 2), expected)
        assert not [path for path in tmp_path.rglob(".fewstep-partial-*/*")]


def test_processes_fill_one_cache_at_once_and_a_damaged_one_is_filled_again(binary, wide, tmp_path):
    processes = [start(binary, "generate", "-m", wide, "--steps", 2, "-o", f"{number}.npy") for number in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert len({Path(f"{number}.npy").read_bytes() for number in range(4)}) == 1
    derived = [path for path in (tmp_path / "cache/fewstep/packed").iterdir() if path.name != ".lock"]
    assert len(derived) == 3
    for damage in (lambda whole: whole[:-9], lambda whole: b"fewstep pack 0" + whole[14:]):
        for path in derived:
            path.write_bytes(damage(path.read_bytes()))
        assert np.array_equal(generate(binary, "-m", wide, "--steps", 2), np.load("0.npy"))
    older, newer = (derived[0].with_name(f"{version}.pack") for version in (1, 200))
    for path in (older, newer):
        path.write_text(f"fewstep pack {path.stem} key".ljust(100))
    generate(binary, "-m", wide, "--steps", 2, "--precision", "f32")
    assert newer.exists() and not older.exists()


def test_a_run_keeps_its_model_while_training_replaces_it(binary, tiny):
    train = [binary, "finetune", "-m", tiny, "--data", FIXTURES / "pictures", "-o", "model", "--iterations", 9]
    run(*train, "--stop-at", 1)
    options = ["-m", "model", "-b", 400, "--steps", 10]
    expected = generate(binary, *options)
    process = start(binary, "generate", *options, "-o", "%d.npy")
    while not Path("0.npy").exists():
        assert process.poll() is None
        time.sleep(0.005)
    run(*train)
    assert process.wait() == 0 and np.array_equal(np.load("399.npy")[0], expected[399])
    assert not np.array_equal(generate(binary, "-m", "model", "--steps", 10)[0], expected[0])


def test_a_model_that_is_being_trained_opens_whole_at_any_moment(binary, tiny):
    options = ["--data", FIXTURES / "pictures", "-o", "model", "--batch-size", 1, "--checkpoint-every", 0]
    run(binary, "finetune", "-m", tiny, *options, "--stop-at", 1)
    shutil.copytree("model", "before")
    process = start(binary, "finetune", "-m", tiny, *options, "--iterations", 1_000_000)
    try:
        images = {generate(binary, "-m", "model", "--steps", 1).tobytes() for _ in range(25)}
    finally:
        process.kill()
        process.wait()
    assert len(images) > 2
    # What a kill between two renames leaves.
    expected = generate(binary, "-m", "model", "--steps", 1)
    Path("model/.fewstep-next").mkdir()
    for name in ("fewstep.json", "denoiser.onnx"):
        Path("model", name).rename(Path("model/.fewstep-next", name))
        shutil.copy(Path("before", name), "model")
    run(binary, "export", "model", "-o", "copy")
    assert np.array_equal(generate(binary, "-m", "copy", "--steps", 1), expected)
    Path("copy/.fewstep-next").symlink_to("../before")
    assert np.array_equal(generate(binary, "-m", "copy", "--steps", 1), expected)
    assert Path("before/fewstep.json").exists()


def change_bytes(path, choose):
    data = bytearray(path.read_bytes())
    for _ in range(choose.randint(1, 3)):
        data[choose.randrange(min(len(data), choose.choice([300, len(data)])))] = choose.choice(b"\0\1\x7f\xff019-")
    path.write_bytes(data[: choose.choice([len(data)] * 9 + [choose.randrange(len(data))])])


def change_json(path, choose):
    whole = value = json.loads(path.read_text())
    while isinstance(value, dict | list) and value and (value is whole or choose.random() < 0.9):
        parent, key = value, choose.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = parent[key]
    parent[key] = choose.choice([*NUMBERS, 0.5, 1e300, None, "", [], True])
    path.write_text(json.dumps(whole))


def change_graph(path, choose):
    model = onnx.load(path, load_external_data=False)
    node, tensor = choose.choice(model.graph.node), choose.choice(model.graph.initializer)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute if attribute.ints]
    integers = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT64]
    kind, number = choose.randrange(7), choose.choice(NUMBERS)
    if kind == 0 and attributes:
        values = choose.choice(attributes).ints
        values[choose.randrange(len(values))] = number
    elif kind == 1 and tensor.dims:
        tensor.dims[choose.randrange(len(tensor.dims))] = number
    elif kind == 2:
        tensor = choose.choice(integers)
        values = np.frombuffer(tensor.raw_data, np.int64).copy()
        values[choose.randrange(len(values))] = number
        tensor.raw_data = values.tobytes()
    elif kind == 3 and tensor.external_data:
        choose.choice(tensor.external_data).value = str(number)
    elif kind == 4:
        node.op_type = choose.choice(model.graph.node).op_type
    elif kind == 5:
        del node.input[-1]
    else:
        node.input[choose.randrange(len(node.input))] = choose.choice(
            [tensor.name, choose.choice(model.graph.node).output[0]]
        )
    path.write_bytes(model.SerializeToString())


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@pytest.mark.parametrize("kind", ["graph", "others"])
def test_a_changed_file_gives_an_image_or_an_error(binary, tiny, kind):
    faults = []
    for seed in range(ROUNDS):
        choose, options = random.Random(seed), ["generate", "--steps", "3", "-o", "out.npy"]
        shutil.rmtree("model", ignore_errors=True)
        source = choose.choice([FIXTURES / "bundle-v1", FIXTURES / "bundle-v2", *([tiny] if kind == "others" else [])])
        shutil.copytree(source, "model")
        if source.name == "bundle-v1":
            shutil.copytree(FIXTURES / "tables-v1", "model/tables")
        options += ["-p", "a cat", "-i", FIXTURES / "pictures/0.png"] if source.name == "bundle-v2" else []
        files = sorted(
            path
            for path in Path("model").rglob("*.*")
            if path.suffix in {"graph": [".onnx"]}.get(kind, [".json", ".safetensors"])
        )
        path = choose.choice(files)
        if source.name == "bundle-v1" and kind == "others" and seed % 3 == 0:
            path = Path(shutil.copy(FIXTURES / "adapter-v1.safetensors", "model"))
            options += ["--lora", path]
        change = {".onnx": change_graph, ".json": change_json}.get(path.suffix, change_bytes)
        (change if choose.random() < 0.8 else change_bytes)(path, choose)
        command = [binary, *options, "-m", "model", "-t", "1"]
        result = subprocess.run(command, capture_output=True, timeout=60, preexec_fn=limit_memory)
        if result.returncode not in (0, 1, 2) or b"panicked" in result.stderr:
            faults.append((seed, path.name, result.returncode, result.stderr.split(b"stack backtrace")[0][-250:]))
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.parametrize(
    ("op", "inputs", "copies"),
    [
        ("ConstantOfShape", [[1 << 17, 1 << 17]], 1),
        ("ConstantOfShape", [[1 << 19]], 3000),
        ("Expand", [[1], [1 << 17, 1 << 17]], 1),
        ("Tile", [[1, 2], [1 << 33]], 1),
        ("Range", [0, 1 << 34, 1], 1),
        ("Pad", [[1.0], [0, 1 << 34]], 1),
        ("Add", [np.ones((1 << 17, 1), np.int64), np.ones((1, 1 << 17), np.int64)], 1),
    ],
)
def test_a_graph_that_makes_a_huge_constant_is_refused_in_little_memory(binary, refused, op, inputs, copies):
    shutil.copytree(FIXTURES / "bundle-v1", "model")
    model = onnx.load("model/denoiser.onnx", load_external_data=False)
    graph, make, names = model.graph, onnx.helper.make_node, [f"given_{at}" for at in range(len(inputs))]
    for name, values in zip(names, map(np.array, inputs), strict=True):
        graph.initializer.append(
            onnx.numpy_helper.from_array(values.astype("f" if values.dtype == float else int), name)
        )
    graph.node[-1].output[0] = "sum_0"
    for copy in range(copies):
        graph.node.append(make(op, names, [f"huge_{copy}"]))
        graph.node.append(make("Cast", [f"huge_{copy}"], [f"floats_{copy}"], to=onnx.TensorProto.FLOAT))
        graph.node.append(make("ReduceMean", [f"floats_{copy}"], [f"mean_{copy}"], keepdims=0))
        graph.node.append(make("Add", [f"sum_{copy}", f"mean_{copy}"], [f"sum_{copy + 1}"]))
    graph.node[-1].output[0] = "out_sample"
    Path("model/denoiser.onnx").write_bytes(model.SerializeToString())
    refused(["generate", "-m", "model", "-o", "out.npy"], ["more than"], preexec_fn=limit_memory)
