"""Running fewstep and scoring its images, for the checks and benchmarks."""

import importlib.util
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.float32]


def with_onnx_runtime() -> dict[str, str]:
    """This process's environment, in which fewstep finds this Python's ONNX Runtime."""
    package = importlib.util.find_spec("onnxruntime")
    libraries = Path(package.origin).parent.glob("capi/libonnxruntime.*") if package and package.origin else []
    return {"ORT_DYLIB_PATH": str(min(libraries, default=""))} | dict(os.environ)


def finished(*command: object) -> subprocess.CompletedProcess[str]:
    """If the command fails, the error carries what it said."""
    words = [str(part) for part in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False, env=with_onnx_runtime())
    if result.returncode != 0:
        raise RuntimeError(result.stderr.strip())
    return result


def run(*command: object) -> str:
    """A command's output."""
    return finished(*command).stdout


def notes(*command: object) -> str:
    """What a command says beside its output."""
    return finished(*command).stderr


def generate(binary: str, *options: object) -> Images:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "images.npy"
        run(binary, "generate", "-o", path, *options)
        images: Images = np.load(path)
    return images


def bench(binary: str, *options: object) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(run(binary, "bench", "--json", *options))
    return report


def psnr(images: Images, reference: Images) -> NDArray[np.float64]:
    """Each image's PSNR in dB, with both clipped to their range of -1 to 1."""
    difference = np.clip(images, -1, 1).astype(np.float64) - np.clip(reference, -1, 1)
    squared = np.maximum(np.mean(difference**2, axis=(1, 2, 3)), 1e-20)
    scores: NDArray[np.float64] = 10 * np.log10(4 / squared)
    return scores


def table(header: list[str], rows: list[list[str]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
