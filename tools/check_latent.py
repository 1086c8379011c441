"""Runs latent models of published shapes at full size, with random weights, for docs/performance.md.

Each is saved in fp16, exported and run with an empty cache, and compared with diffusers in f32. It needs
about 12 GB of memory, and 20 GB in --work for each model.
"""

import environment

environment.enter()

import argparse
import os
import shutil
import time
from pathlib import Path

import numpy as np
import torch

import common
import memory
import pipelines

PROMPT = "a lighthouse at dusk"


def size_mb(folder: Path, pattern: str) -> float:
    return sum(path.stat().st_size for path in folder.rglob(pattern)) / 1e6


def check(binary: str, name: str, arguments: argparse.Namespace) -> None:
    folder, cache, output = arguments.work / name, arguments.work / f"{name}-cache", arguments.work / "image.npy"
    made = pipelines.pipeline(name).to(torch.float16)
    if not folder.exists():
        made.save_pretrained(folder)
    shutil.rmtree(cache, ignore_errors=True)
    os.environ["XDG_CACHE_HOME"] = str(cache)
    takes_text, side = hasattr(made, "text_encoder"), arguments.side
    command = [binary, "generate", "-m", folder, "-o", output, "--seed", 3, *(["-p", PROMPT] if takes_text else [])]
    rows = []
    runs: list[tuple[str, list[object]]] = [
        ("first, with its export", ["--low-memory", "--steps", 1]),
        ("normal", []),
        ("--low-memory", ["--low-memory"]),
    ]
    for label, options in runs[: 3 if arguments.steps else 1]:
        start = time.perf_counter()
        measured = memory.measure(*command, *options, *([] if "--steps" in options else ["--steps", arguments.steps]))
        rows.append(
            [label, f"{time.perf_counter() - start:.1f}", f"{measured.peak_mb:.0f}", f"{measured.private_mb:.0f}"]
        )
    print(common.table([name, "Seconds", "Peak MB", "Private MB"], rows))
    packs, checkpoint = size_mb(cache, "*.pack"), size_mb(folder, "*.safetensors")
    print(f"\nThe `half` packs take {packs:.0f} MB, the checkpoint {checkpoint:.0f} MB.")

    settings = {"prompt": PROMPT, "width": side, "height": side} if takes_text else {"eta": 0.0}
    expected = pipelines.image(made.to(torch.float32), 3, num_inference_steps=2, **settings)
    command += ["--sampler", "ddim", "--spacing", "leading", "--steps", 2]
    command += ["--cfg-scale", 7.5, "-W", side, "-H", side] if takes_text else []
    for precision in arguments.precisions:
        common.run(*command, "--precision", precision)
        print(f"`{precision}` is {common.psnr(np.load(output), expected)[0]:.1f} dB from diffusers.", flush=True)
    shutil.rmtree(cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[name for name in pipelines.SHAPES if "small" not in name])
    parser.add_argument("--work", type=Path, default=environment.ROOT / "target" / "latent")
    parser.add_argument("--steps", type=int, default=20, help="for the timed runs; 0 leaves them out")
    parser.add_argument("--side", type=int, default=512, help="of the image that is compared")
    parser.add_argument("--precisions", nargs="+", default=["f32", "half"])
    arguments = parser.parse_args()
    for name in arguments.models:
        check(environment.fewstep(), name, arguments)


if __name__ == "__main__":
    main()
