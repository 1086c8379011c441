"""Exports a PyTorch network as a fewstep bundle, and checks the bundle against PyTorch.

    python tools/export.py my_model.py:build --weights ema.pt --shape 3 32 32 -o my-bundle
    python tools/export.py google/ddpm-celebahq-256 -o celeba

MODEL is FILE.py:NAME or MODULE:NAME, where NAME is a module, or a class or function that makes one
without arguments; or else a diffusers checkpoint, whose weights may be a pickled .bin. Other options,
such as --beta-schedule and --prediction, go to `fewstep export`.

From a training script:  from export import export_module; export_module(net, (3, 32, 32), Path("out"))
"""

import argparse
import copy
import importlib
import pickle
import runpy
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import safetensors.torch
import torch

import common
import environment

# The largest error, relative to the output's peak, that counts as rounding.
TOLERANCE = 1e-3
PICKLED_WEIGHTS = "diffusion_pytorch_model.bin"
PARTS = ("unet", "vae", "vqvae", "text_encoder")


class Denoiser(torch.nn.Module):
    """A network whose output is a plain tensor, whatever it wraps it in."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, sample: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        output = self.network(sample, timestep)
        prediction: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        return prediction


def example(network: Denoiser, shape: Sequence[int], batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs with a timestep for each image: fractional, unless the network looks them up in a table."""
    sample = torch.randn(batch, *shape, generator=torch.Generator().manual_seed(batch))
    timestep = torch.linspace(1.25, 9.5, batch)
    try:
        network(sample, timestep)
    except (RuntimeError, IndexError):
        timestep = timestep.long()
    return sample, timestep


def check(bundle: Path, network: Denoiser, shape: Sequence[int], binary: str) -> None:
    """Compares the graph with PyTorch at other batch sizes, and fewstep's own kernels with the graph."""
    session = onnxruntime.InferenceSession(bundle / "denoiser.onnx", providers=["CPUExecutionProvider"])
    for batch in (1, 3):
        sample, timestep = example(network, shape, batch)
        expected = network(sample, timestep).numpy()
        if expected.shape != tuple(sample.shape):
            raise ValueError(f"the network returns the shape {expected.shape} for an input of {tuple(sample.shape)}")
        (actual,) = session.run(None, {"sample": sample.numpy(), "timestep": timestep.float().numpy()})
        compare(actual, expected, f"at batch size {batch}, the exported graph differs from PyTorch")

    options = ["-m", bundle, "--precision", "f32", "--sampler", "sde", "--eta", "0", "--steps", "1"]
    reference = common.generate(binary, *options, "--backend", "ort")
    compare(common.generate(binary, *options), reference, "the CPU back end differs from ONNX Runtime")


def compare(actual: common.Images, expected: common.Images, complaint: str) -> None:
    error = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-6)
    if not error <= TOLERANCE:
        raise ValueError(f"{complaint} by {error:.1e}; look for randomness, or Python branches on tensor values")


def write_bundle(source: Path, network: Denoiser, shape: Sequence[int], output: Path, options: Sequence[str]) -> None:
    """Has fewstep write the bundle, which takes its name only once it has passed the check."""
    if output.exists():
        raise ValueError(f"{output} already exists; choose another --output, or delete it first")
    binary = environment.fewstep()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        bundle = Path(folder) / "bundle"
        common.run(binary, "export", source, "-o", bundle, *options)
        check(bundle, network, shape, binary)
        bundle.rename(output)


@torch.no_grad()
def export_module(module: torch.nn.Module, shape: Sequence[int], output: Path, options: Sequence[str] = ()) -> None:
    """Exports a module that maps (sample, timestep) to a prediction. `shape` is channels, height, width."""
    network = Denoiser(copy.deepcopy(module)).cpu().float().eval()
    batch = torch.export.Dim("batch")
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder) / f"{type(module).__name__}.onnx"
        torch.onnx.export(
            network,
            example(network, shape, 2),
            graph,
            input_names=["sample", "timestep"],
            output_names=["out_sample"],
            dynamic_shapes=({0: batch}, {0: batch}),
            opset_version=18,
            verbose=False,
        )
        write_bundle(graph, network, shape, output, options)


@torch.no_grad()
def export_checkpoint(checkpoint: str, output: Path, options: Sequence[str]) -> None:
    """Exports a diffusers checkpoint by way of safetensors, so that it becomes the same bundle."""
    import diffusers
    import huggingface_hub

    source = Path(checkpoint)
    if not source.is_dir():
        wanted = ["*.json", "*/merges.txt", PICKLED_WEIGHTS, *(f"{part}/*model.bin" for part in PARTS)]
        source = Path(huggingface_hub.snapshot_download(checkpoint, allow_patterns=wanted))
    unet = Path("unet" if (source / "unet").is_dir() else ".")
    if not any(path.stem.endswith("model") for part in (unet, *PARTS) for path in (source / part).glob("*.bin")):
        raise ValueError(f"{checkpoint} has no {PICKLED_WEIGHTS}; `fewstep export` takes safetensors directly")
    with tempfile.TemporaryDirectory(dir=output.resolve().parent) as folder:
        converted = Path(folder) / Path(checkpoint).resolve().name
        for path in [*source.glob("*.*"), *source.glob("*/*.*")]:
            target = converted / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix in (".json", ".txt"):
                shutil.copyfile(path, target)
            elif path.suffix == ".safetensors":
                target.symlink_to(path.resolve())
        for part in {str(unet), *PARTS}:
            stem = "model" if part == "text_encoder" else "diffusion_pytorch_model"
            pickled = source / part / ("pytorch_model.bin" if part == "text_encoder" else PICKLED_WEIGHTS)
            if pickled.exists() and not (target := converted / part / f"{stem}.safetensors").exists():
                tensors = {name: tensor.clone().contiguous() for name, tensor in read_weights(pickled).items()}
                safetensors.torch.save_file(tensors, target)
        if any((converted / part).exists() for part in PARTS[1:]):
            # A latent pipeline is fewstep's own export of the same tensors, with no graph of PyTorch's to check.
            common.run(environment.fewstep(), "export", converted, "-o", output, *options)
            return
        model: Any = diffusers.UNet2DModel.from_pretrained(converted / unet, low_cpu_mem_usage=False)
        shape = [model.config.in_channels, *np.broadcast_to(model.config.sample_size or 0, 2).tolist()]
        write_bundle(converted, Denoiser(model).float().eval(), shape, output, options)


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    # `weights_only` reads tensors without running the pickle's code.
    tensors: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    return tensors


def load_module(name: str, weights: Path | None) -> torch.nn.Module:
    place, _, attribute = name.rpartition(":")
    sys.path.insert(0, str(Path(place).parent) if place.endswith(".py") else ".")
    names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    if attribute not in names:
        raise ValueError(f"{place} has no {attribute}")
    module: torch.nn.Module = names[attribute] if isinstance(names[attribute], torch.nn.Module) else names[attribute]()
    if weights:
        module.load_state_dict(read_weights(weights))
    elif isinstance(names[attribute], type):
        raise ValueError(f"{attribute} is a class, so its weights would be random; pass --weights")
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to create")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("CHANNELS", "HEIGHT", "WIDTH"), help="for a module")
    parser.add_argument("--weights", type=Path, help="a state dict to load into a module")
    arguments, options = parser.parse_known_args()
    is_module = ":" in arguments.model and not Path(arguments.model).is_dir()
    if is_module != bool(arguments.shape) or (arguments.weights and not is_module):
        parser.error("a module needs --shape, and a diffusers checkpoint takes neither --shape nor --weights")
    try:
        if is_module:
            export_module(load_module(arguments.model, arguments.weights), arguments.shape, arguments.output, options)
        else:
            export_checkpoint(arguments.model, arguments.output, options)
    except (ValueError, RuntimeError, OSError, ImportError, pickle.UnpicklingError) as error:
        sys.exit(f"error: {str(error).removeprefix('error: ')}")
    print(arguments.output)


if __name__ == "__main__":
    main()
