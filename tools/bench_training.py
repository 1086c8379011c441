"""Times a training step beside PyTorch's, and prints the table of docs/training.md.

A step's time is that of a whole command with 4 + N steps, less that of one with 4, over N. Each round
runs every engine in turn. The pictures are noise unless --data names a folder; that changes no time.
"""

import environment

environment.enter()

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import common
import memory

FIRST_STEPS = 4


def pytorch_step_seconds(arguments: argparse.Namespace) -> float:
    """PyTorch at its best: channels last and the fused optimiser, with neither clipping nor a moving average."""
    import diffusers
    import torch

    torch.set_num_threads(arguments.threads)
    model: Any = diffusers.UNet2DModel.from_pretrained(arguments.model, low_cpu_mem_usage=False)
    model = model.train().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    shape = (arguments.batch_size, model.config.in_channels, model.config.sample_size, model.config.sample_size)
    times = []
    for _ in range(FIRST_STEPS + arguments.pytorch_steps):
        start = time.perf_counter()
        noisy, noise = (torch.randn(shape).contiguous(memory_format=torch.channels_last) for _ in range(2))
        with torch.autocast("cpu", torch.bfloat16, enabled=arguments.as_pytorch == "bf16"):
            prediction = model(noisy, torch.randint(1000, shape[:1])).sample
        torch.autograd.backward(torch.nn.functional.mse_loss(prediction.float(), noise))
        optimiser.step()
        optimiser.zero_grad()
        times.append(time.perf_counter() - start)
    return statistics.median(times[FIRST_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=environment.DEFAULT_MODEL, help="a flat diffusers model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pytorch-steps", type=int, default=12)
    parser.add_argument("--only", nargs="+", help="the engines to run, by name")
    parser.add_argument("--as-pytorch", choices=["f32", "bf16"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_pytorch:
        return print(pytorch_step_seconds(arguments))
    binary = environment.fewstep()
    with tempfile.TemporaryDirectory() as name:
        data, output = arguments.data or Path(name) / "data", Path(name) / "model"
        if not arguments.data:
            data.mkdir()
            for number, pixels in enumerate(
                np.random.default_rng(0).integers(256, size=(64, 32, 32, 3), dtype=np.uint8)
            ):
                Image.fromarray(pixels).save(data / f"{number}.png")
        command = [binary, "finetune", "-m", arguments.model, "--data", data, "-o", output]
        command += ["-t", arguments.threads, "--batch-size", arguments.batch_size]

        def ours(*options: object) -> tuple[float, float]:
            seconds = []
            for steps in (FIRST_STEPS, FIRST_STEPS + arguments.steps):
                start = time.perf_counter()
                peak = memory.measure(*command, "--iterations", steps, *options).peak_mb
                seconds.append(time.perf_counter() - start)
                shutil.rmtree(output)
            return (seconds[1] - seconds[0]) / arguments.steps, peak

        def theirs(precision: str) -> tuple[float, float]:
            measured = memory.measure(sys.executable, *sys.argv, "--as-pytorch", precision)
            return float(measured.output), measured.peak_mb

        engines = {
            "fewstep half": ours,
            "PyTorch bf16": lambda: theirs("bf16"),
            "fewstep f32": lambda: ours("--precision", "f32"),
            "PyTorch f32": lambda: theirs("f32"),
            "fewstep LoRA": lambda: ours("--lora-rank", 8),
        }
        common.bench(binary, "-m", arguments.model, "--runs", 1)
        names = arguments.only or list(engines)
        rounds = [{name: engines[name]() for name in names} for _ in range(arguments.rounds)]
    rows = []
    for name in names:
        times, base = [run[name][0] for run in rounds], "fewstep f32" if name.endswith("f32") else "fewstep half"
        ratio = statistics.median(run[name][0] / run.get(base, run[name])[0] for run in rounds)
        spread, peak = f"{1e3 * min(times):.0f} to {1e3 * max(times):.0f}", max(run[name][1] for run in rounds)
        rows.append([name, f"{1e3 * statistics.median(times):.0f}", spread, f"{ratio:.2f}", f"{peak:.0f}"])
    print(common.table(["Engine", "ms for a step", "Range", "Time over fewstep's", "Peak MB"], rows))


if __name__ == "__main__":
    main()
