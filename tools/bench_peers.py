"""Times fewstep beside ONNX Runtime, OpenVINO and PyTorch, and prints the table of docs/performance.md.

It installs the peers and builds fewstep first. Each round runs every engine once, in turn and in a
fresh process, so that a change in the machine's load falls on all of them.
"""

import environment

environment.enter()

import argparse
import importlib.metadata
import json
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

import common
import memory
import pipelines

# The widths, size and attention levels of networks with random weights that nothing was tuned on.
SHAPES = {
    "random-64": ([96, 160, 224], 64, [2]),
    "random-128": ([64, 96, 160, 224], 128, [3]),
    "random-256": ([128, 128, 256, 256, 512, 512], 256, [4]),
}


def random_checkpoint(name: str, folder: Path) -> str:
    import diffusers
    import torch

    if (folder / name).exists():
        return str(folder / name)
    if name in pipelines.SHAPES:
        pipelines.pipeline(name).to(torch.float16).save_pretrained(folder / name)
        return str(folder / name)
    widths, size, attending = SHAPES[name]
    kinds = ["Attn" if level in attending else "" for level in range(len(widths))]
    torch.manual_seed(0)
    model = diffusers.UNet2DModel(
        sample_size=size,
        block_out_channels=tuple(widths),
        down_block_types=tuple(f"{kind}DownBlock2D" for kind in kinds),
        up_block_types=tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
        attention_head_dim=32,
    )
    model.save_pretrained(folder / name)
    return str(folder / name)


def engines(binary: str, bundle: Path, checkpoint: str, arguments: argparse.Namespace) -> dict[str, list[object]]:
    shared = ["--threads", arguments.threads, "--runs", arguments.runs, "--batch-count", arguments.batch_count]
    shared += ["--network", arguments.network]
    ours: list[object] = [binary, "bench", "--json", "-m", bundle, *shared]
    peer: list[object] = [sys.executable, Path(__file__).with_name("peer.py"), "--bundle", bundle, *shared]
    peer += ["--warm-up", 1 if arguments.runs < 10 else 3]
    if arguments.avx2:
        # Only OpenVINO can be held to an instruction set, and it has no 16-bit arithmetic on this one.
        ours += ["--instructions", "avx2"]
        peer = ["env", "ONEDNN_MAX_CPU_ISA=AVX2", *peer]
    commands = {
        "fewstep f32": [*ours, "--precision", "f32"],
        "ONNX Runtime f32": [*peer, "onnxruntime", "f32"],
        "fewstep --backend ort f32": [*ours, "--backend", "ort"],
        "OpenVINO f32": [*peer, "openvino", "f32"],
        "fewstep half": [*ours, "--precision", "half"],
        "OpenVINO bf16": [*peer, "openvino", "bf16"],
        "fewstep int8": [*ours, "--precision", "int8"],
        "OpenVINO int8": [*peer, "openvino", "int8"],
        "PyTorch f32": [*peer, "pytorch", "f32", "--checkpoint", checkpoint],
        "PyTorch bf16": [*peer, "pytorch", "bf16", "--checkpoint", checkpoint],
    }
    pattern = "^fewstep (f32|half)|OpenVINO f32" if arguments.avx2 else arguments.engines
    return {name: command for name, command in commands.items() if re.search(pattern, name)}


def report(results: dict[str, list[memory.Measured]]) -> str:
    times = {name: [json.loads(run.output)["median_ms"] for run in runs] for name, runs in results.items()}
    rows = []
    for name, runs in results.items():
        ours = times.get("fewstep " + name.split()[-1].replace("bf16", "half"), times[name])
        ratio = statistics.median(theirs / mine for theirs, mine in zip(times[name], ours, strict=True))
        spread = f"{min(times[name]):.1f} to {max(times[name]):.1f}"
        peak, private = max(run.peak_mb for run in runs), max(run.private_mb for run in runs)
        rows.append(
            [name, f"{statistics.median(times[name]):.1f}", spread, f"{ratio:.2f}", f"{peak:.0f}", f"{private:.0f}"]
        )
    return common.table(["Engine", "ms", "Range", "Time over fewstep's", "Peak MB", "Private MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-m",
        "--model",
        default=environment.DEFAULT_MODEL,
        help=f"a flat diffusers model, or one of {', '.join([*SHAPES, *pipelines.SHAPES])}",
    )
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-b", "--batch-count", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=int, default=30, help="evaluations in each round")
    parser.add_argument("--network", choices=["denoiser", "decoder"], default="denoiser")
    parser.add_argument("--engines", default="", help="a pattern that the names of the engines to run must hold")
    parser.add_argument("--avx2", action="store_true", help="hold fewstep and OpenVINO to AVX2")
    parser.add_argument("--work", type=Path, help="a folder that keeps the model from run to run")
    arguments = parser.parse_args()
    binary = environment.fewstep()
    with tempfile.TemporaryDirectory() as name:
        folder, is_random = arguments.work or Path(name), arguments.model in SHAPES | pipelines.SHAPES
        checkpoint = random_checkpoint(arguments.model, folder) if is_random else arguments.model
        bundle = folder / f"{Path(arguments.model).name}-bundle"
        if not bundle.exists():
            common.run(binary, "export", checkpoint, "-o", bundle)
        commands = engines(binary, bundle, checkpoint, arguments)
        if "OpenVINO int8" in commands:
            environment.install_quantiser()
        # Packing and quantising are no part of a run's memory.
        for engine, command in commands.items():
            if "int8" in engine or engine in ("fewstep f32", "fewstep half"):
                common.run(
                    *(1 if word == "--runs" else after for word, after in zip(["", *command], command, strict=False))
                )
        results: dict[str, list[memory.Measured]] = {engine: [] for engine in commands}
        for number in range(arguments.rounds):
            print(f"round {number + 1} of {arguments.rounds}", file=sys.stderr)
            for engine, command in commands.items():
                results[engine].append(memory.measure(*command))
        print(report(results))

        options = ["-m", bundle, "--steps", "10", "-b", 16, "--precision"]
        for precision in (
            precision for precision in ("half", "int8") if f"fewstep {precision}" in commands and not is_random
        ):
            scores = common.psnr(common.generate(binary, *options, precision), common.generate(binary, *options, "f32"))
            print(f"\n`{precision}` against `f32`: mean {scores.mean():.1f} dB, worst {scores.min():.1f} dB.")
    versions = ", ".join(
        f"{package} {importlib.metadata.version(package)}" for package in ("onnxruntime", "openvino", "torch")
    )
    instructions = json.loads(next(iter(results.values()))[0].output).get("device")
    threads = f"{arguments.threads} threads of {os.cpu_count()} cores"
    print(f"{arguments.model}, batch {arguments.batch_count}, {threads}, {instructions}; {versions}.")


if __name__ == "__main__":
    main()
