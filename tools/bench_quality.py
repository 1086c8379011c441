"""Scores samplers against the converged images of the same seeds, for docs/samplers.md.

Three scores: PSNR; the share of the converged image's energy in DCT frequencies of radius 16 and up
(below 1 is blur, above 1 grain); and the Fréchet distance on DINOv2 features to converged samples of
other seeds. Images are kept in --work, so a second run makes only what is new: empty it after `tune`.
"""

import environment

environment.enter()

import argparse
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from PIL import Image, ImageDraw

import common
from common import Images

# Each row is a sampler, sampler:spacing or sampler:spacing:variance.
ROWS = [
    "auto",
    "unipc",
    "dpm++2m",
    "dpm++3m:karras",
    "ipndm:quadratic",
    "deis",
    "deis-rho-ab",
    "deis-rho-rk",
    "ipndm",
    "dpm-solver-2",
    "dpm-solver-3",
    "ddim",
    "euler",
    "euler-a",
    "ddpm",
    "sde",
]
STOCHASTIC = {"euler-a", "ddpm", "sde"}
FIRST_SEED, FIRST_OTHER_SEED = 1000, 500_000
FEATURES = "facebook/dinov2-small"
SHOWN_SEEDS = 6

Scores = dict[str, dict[int, tuple[float, float, float]]]


def high_frequency_share(images: Images, reference: Images) -> float:
    def energy(batch: Images) -> NDArray[np.float64]:
        coefficients = scipy.fft.dctn(np.clip(batch, -1, 1), axes=(2, 3), norm="ortho")
        high = np.hypot(*np.indices(batch.shape[2:])) >= max(batch.shape[2:]) / 2
        return np.asarray((coefficients**2 * high).sum(axis=(1, 2, 3)))

    return float(np.median(energy(images) / energy(reference)))


def frechet_distance(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Between Gaussians fitted to two sets of rows, by way of singular values, which suits small sets."""
    left, right = ((rows - rows.mean(0)) / np.sqrt(len(rows) - 1) for rows in (first, second))
    shared = np.linalg.svd(left @ right.T, compute_uv=False).sum()
    return float(((first.mean(0) - second.mean(0)) ** 2).sum() + (left**2).sum() + (right**2).sum() - 2 * shared)


def feature_extractor() -> Callable[[Images], NDArray[np.float64]]:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(FEATURES).eval()
    mean, deviation = (torch.tensor(row)[:, None, None] for row in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    @torch.inference_mode()
    def extract(images: Images) -> NDArray[np.float64]:
        features = []
        for batch in torch.from_numpy(images).clamp(-1, 1).split(8):
            enlarged = torch.nn.functional.interpolate(batch / 2 + 0.5, 224, mode="bicubic")
            with torch.autocast("cpu", torch.bfloat16):
                features.append(model((enlarged - mean) / deviation).pooler_output)
        return torch.cat(features).double().numpy()

    return extract


def plot(scores: Scores, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    axes.set_prop_cycle(color=plt.get_cmap("tab20").colors)
    for row, cells in scores.items():
        if row not in STOCHASTIC:
            style = {"color": "black", "linewidth": 2.5} if row == "auto" else {}
            axes.plot(list(cells), [cell[0] for cell in cells.values()], marker="o", markersize=3, label=row, **style)
    axes.set(
        xlabel="network evaluations",
        ylabel="mean PSNR against the converged image (dB)",
        xticks=list(scores["auto"]),
        ylim=(8, None),
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def sheet(rows: dict[str, Images], path: Path) -> None:
    """The same seeds across samplers, enlarged."""
    side, margin = 128, 150
    picture = Image.new("RGB", (margin + SHOWN_SEEDS * side, len(rows) * side), "white")
    for top, (label, images) in enumerate(rows.items()):
        ImageDraw.Draw(picture).text((6, top * side + side // 2 - 8), label, "black", font_size=14)
        for left, image in enumerate(images[:SHOWN_SEEDS]):
            pixels = (np.clip(image / 2 + 0.5, 0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0).squeeze()
            picture.paste(
                Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST),
                (margin + left * side, top * side),
            )
    picture.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=environment.DEFAULT_MODEL)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="samplers, each optionally with :spacing:variance")
    parser.add_argument("--steps", nargs="+", type=int, default=[4, 5, 8, 10, 20])
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--other-seeds", type=int, default=256, help="for the Fréchet distance; 0 leaves it out")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--work", type=Path, default=environment.ROOT / "target" / "quality")
    parser.add_argument("--pictures", type=Path, help="a folder for the plot and the sheet of samples")
    arguments = parser.parse_args()
    binary = environment.fewstep()
    arguments.work.mkdir(parents=True, exist_ok=True)

    def images(
        row: str,
        steps: int,
        seed: int = arguments.first_seed,
        count: int = arguments.seeds,
        precision: str = arguments.precision,
    ) -> Images:
        sampler, spacing, variance = [*row.split(":"), "", ""][:3]
        options = [
            "-m",
            arguments.model,
            "--sampler",
            sampler,
            "--steps",
            steps,
            "-s",
            seed,
            "-b",
            count,
            "--precision",
            precision,
        ]
        options += (["--spacing", spacing] if spacing else []) + (["--variance", variance] if variance else [])
        path = arguments.work / f"{hashlib.sha256(repr(options).encode()).hexdigest()[:16]}.npy"
        if not path.exists():
            print(f"{row} at {steps}", file=sys.stderr)
            common.run(binary, "generate", "-o", path, *options)
        result: Images = np.load(path)
        return result

    converged = images("deis", 150)
    extract = feature_extractor() if arguments.other_seeds else None
    others = extract(images("deis", 60, FIRST_OTHER_SEED, arguments.other_seeds, "auto")) if extract else np.empty(0)

    def score(batch: Images) -> tuple[float, float, float]:
        distance = frechet_distance(extract(batch), others) if extract else np.nan
        return float(common.psnr(batch, converged).mean()), high_frequency_share(batch, converged), distance

    # Runge-Kutta steps come in threes, so that sampler gets the next count that it can make.
    scores: Scores = {
        row: {
            steps: score(images(row, steps + -steps % 3 * row.startswith("deis-rho-rk"))) for steps in arguments.steps
        }
        for row in arguments.rows
    }
    for index, (title, style) in enumerate(
        [("PSNR, dB", ".1f"), ("High-frequency share", ".2f"), ("Fréchet distance", ".0f")][: 3 if extract else 2]
    ):
        rows = [[f"`{row}`", *(format(cell[index], style) for cell in cells.values())] for row, cells in scores.items()]
        print(common.table([title, *map(str, arguments.steps)], rows), end="\n\n")
    if extract:
        print(f"The converged images themselves have a Fréchet distance of {score(converged)[2]:.0f}.")
    if arguments.pictures:
        plot(scores, arguments.pictures / "psnr.png")
        shown = [("ddim", 4), ("unipc", 4), ("auto", 4), ("unipc", 8), ("auto", 8)]
        sheet(
            {f"{row}, {steps} steps": images(row, steps) for row, steps in shown} | {"converged": converged},
            arguments.pictures / "samplers.png",
        )


if __name__ == "__main__":
    main()
