"""Times adapters on a random Stable Diffusion 1.5 at 512x512: what they add to an evaluation, and a change of them.

Evaluations and starts are timed through the command line, and changes in a running session by benches/adapters.rs.
"""

import environment

environment.enter()

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

import common
import pipelines

# Which of the U-Net's linear layers and convolutions each kind of adapter has.
KINDS: dict[str, Callable[[str], bool]] = {
    "attention": lambda name: ".to_" in name,
    "all linear": lambda name: ".attentions." in name,
    "LoCon": lambda name: "block" in name,
}


def save_adapter(path: Path, has_layer: Callable[[str], bool], rank: int) -> None:
    """As kohya's trainer would, in fp16."""
    library: Any = diffusers
    with torch.device("meta"):
        unet = library.UNet2DConditionModel(**pipelines.SD_UNET)
    tensors: dict[str, torch.Tensor] = {}
    for name, module in unet.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and has_layer(name):
            outputs, *filter_shape = module.weight.shape
            down = torch.randn(rank, *filter_shape) / module.weight[0].numel() ** 0.5
            up = 0.02 * torch.randn(outputs, rank, *[1] * (len(filter_shape) - 1))
            key = "lora_unet_" + name.replace(".", "_")
            tensors |= {f"{key}.lora_down.weight": down.half(), f"{key}.lora_up.weight": up.half()}
    save_file(tensors, path)


def start_ms(binary: str, options: list[object]) -> float:
    """A whole command at the smallest size, which is nearly all start."""
    start = time.perf_counter()
    common.generate(binary, *options, "-p", "a cat", "--steps", 1, "--cfg-scale", 1, "-W", 64, "-H", 64)
    return 1e3 * (time.perf_counter() - start)


def changes_ms(model: Path, adapters: list[Path]) -> dict[str, float]:
    """The library's times, by the labels that it prints."""
    bench = ["cargo", "bench", "--quiet", "--manifest-path", environment.ROOT / "Cargo.toml", "--bench", "adapters"]
    lines = [line.split(" ms  ") for line in common.run(*bench, "--", model, *adapters).splitlines()]
    return {label: float(milliseconds) for milliseconds, label in lines}


def measure(folder: Path, rank: int, rounds: int, threads: int) -> str:
    binary = environment.fewstep()
    model = folder / "sd-1.5"
    if not model.exists():
        pipelines.pipeline("sd-1.5").to(torch.float16).save_pretrained(model)
    paths = {kind: folder / f"{kind.replace(' ', '-')}-{rank}.safetensors" for kind in KINDS}
    for kind, path in paths.items():
        save_adapter(path, KINDS[kind], rank)
    plain: list[object] = ["-m", model, "-t", threads]
    options = {"none": plain} | {kind: [*plain, "--lora", path] for kind, path in paths.items()}

    # The first start packs the model. The kinds then take turns, so that a busy machine slows them alike.
    start_ms(binary, plain)
    evaluations: dict[str, list[float]] = {kind: [] for kind in options}
    starts: dict[str, list[float]] = {kind: [] for kind in options}
    for _ in range(rounds):
        for kind, words in options.items():
            evaluations[kind].append(common.bench(binary, *words, "--runs", 2)["fastest_ms"])
            starts[kind].append(start_ms(binary, words))
    changes = changes_ms(model, list(paths.values()))

    rows = []
    for kind in options:
        evaluation = min(evaluations[kind])
        added = evaluation / min(evaluations["none"]) - 1
        labels = [f"to {paths[kind]}", f"strength of {paths[kind]}"] if kind in paths else ["no change"] * 2
        times = [statistics.median(starts[kind]), *(changes[label] for label in labels)]
        rows.append([kind, f"{evaluation:.0f}", f"{added:.1%}", *(f"{ms:.0f}" for ms in times)])
    header = [
        "Adapter",
        "Evaluation, ms",
        "Added",
        "Command at 64x64, ms",
        "Change to it, ms",
        "Change of strength, ms",
    ]
    return common.table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keeps the model there for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        print(measure(arguments.folder or Path(temporary), arguments.rank, arguments.rounds, arguments.threads))


if __name__ == "__main__":
    main()
