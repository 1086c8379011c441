"""Times each kind of checkpoint and request at full size, with random weights, for docs/performance.md.

Each case makes one image in one unguided step: through the command line three times, and then through the library. All
share one cache, in their order. It needs about 16 GB of memory and 60 GB in --work.
"""

import environment

environment.enter()

import argparse
import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import gguf
import numpy as np
import safetensors.torch
import torch
from PIL import Image

import common
import memory
import pipelines
import single_file

SIDE = 512


@dataclass
class Case:
    name: str
    model: str
    # Fields of the library's `LoadOptions` and `Request`, which are also the names of the flags.
    files: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    # What only the command line has.
    flags: list[str] = field(default_factory=list)


TINY = {"vae": "taesd.safetensors"}
WIDE = {"width": 800, "height": 480}
INT8 = ["--precision", "int8"]
SQUARE = {"width": SIDE, "height": SIDE}
CASES = [
    Case("SDXS", "sdxs"),
    Case("SDXS, three chunks", "sdxs", settings={"prompt": "a (red:1.2) fox BREAK snow BREAK dusk"}),
    Case("SDXS, an inversion and clip skip", "sdxs", {"embedding": "fox.safetensors"}, {"clip_skip": 2}),
    Case("SDXS, JPEG", "sdxs", flags=["-o", "out.jpg"]),
    Case("SDXS, WebP", "sdxs", flags=["-o", "out.webp"]),
    Case("SDXS, 800x480", "sdxs", settings=WIDE),
    Case("SDXS, 800x480, dithered to 7 colours", "sdxs", settings=WIDE, flags=["--palette", "7", "--dither"]),
    Case("SDXS, int8", "sdxs", flags=INT8),
    Case("SD 1.5, safetensors", "sd-1.5.safetensors", TINY),
    Case("SD 1.5, pickle", "sd-1.5.ckpt", TINY),
    Case("SD 1.5, shards", "shards", TINY),
    Case("SD 1.5, GGUF Q8_0", "sd-1.5.gguf", TINY),
    Case("SD 1.5, int8", "sd-1.5.safetensors", TINY, flags=INT8),
    Case("SD 1.5, guided", "sd-1.5.safetensors", TINY, {"cfg_scale": 7.5}),
    Case("SD 1.5, 800x480", "sd-1.5.safetensors", TINY, WIDE),
    Case("SD 1.5, its own decoder", "sd-1.5.safetensors"),
    Case("SD 1.5, ControlNet", "sd-1.5.safetensors", TINY | {"control_net": "control"}, {"control_image": "photo.png"}),
    Case("SD 1.5, inpainting", "inpainting.safetensors", TINY, {"image": "photo.png", "mask": "mask.png"}),
    Case("SDXL, 512x512", "sdxl.safetensors", TINY, SQUARE),
    Case("SDXL, 512x512, --low-memory", "sdxl.safetensors", TINY, SQUARE, ["--low-memory"]),
    Case("SDXL, 512x512, int8", "sdxl.safetensors", TINY, SQUARE, INT8),
    Case("SDXL, 1024x1024", "sdxl.safetensors", TINY),
]


def half(name: str, **changes: Any) -> Any:
    # SDXL in f32 would take 14 GB.
    torch.set_default_dtype(torch.float16)
    made = pipelines.pipeline(name, has_whole_vocabulary=True, **changes)
    torch.set_default_dtype(torch.float32)
    return made


def save_single(name: str, path: str, **changes: Any) -> None:
    safetensors.torch.save_file(single_file.checkpoint(half(name, **changes)), path)


def save_gguf(path: str) -> None:
    writer = gguf.GGUFWriter(path, "")
    kind = gguf.GGMLQuantizationType.Q8_0
    for key, tensor in safetensors.torch.load_file("sd-1.5.safetensors").items():
        if tensor.ndim == 2 and "embed" not in key:
            writer.add_tensor(key, gguf.quants.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(key, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(name: str) -> None:
    """Makes one of the cases' files, unless it is there."""
    library: Any = diffusers
    noise = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    makers: dict[str, Callable[[], object]] = {
        "sdxs": lambda: half("sdxs").save_pretrained(name),
        "shards": lambda: half("sd-1.5").save_pretrained(name, max_shard_size="500MB"),
        "control": lambda: pipelines.control_net(half("sd-1.5")).half().save_pretrained(name),
        "sd-1.5.safetensors": lambda: save_single("sd-1.5", name),
        "sdxl.safetensors": lambda: save_single("sdxl", name),
        "inpainting.safetensors": lambda: save_single("sd-1.5", name, in_channels=9),
        "sd-1.5.ckpt": lambda: torch.save({"state_dict": safetensors.torch.load_file("sd-1.5.safetensors")}, name),
        "sd-1.5.gguf": lambda: save_gguf(name),
        "taesd.safetensors": lambda: safetensors.torch.save_file(library.AutoencoderTiny().state_dict(), name),
        "fox.safetensors": lambda: safetensors.torch.save_file({"emb_params": torch.randn(8, 768)}, name),
        "photo.png": lambda: Image.fromarray(noise).save(name),
        "mask.png": lambda: Image.fromarray(np.tri(SIDE, dtype=bool)).save(name),
    }
    if name in ("sd-1.5.ckpt", "sd-1.5.gguf"):
        make("sd-1.5.safetensors")
    if name in makers and not Path(name).exists():
        makers[name]()


def as_field(value: Any) -> Any:
    """A picture's name becomes the array that a `Request` holds."""
    if not str(value).endswith(".png"):
        return value
    pixels = np.asarray(Image.open(value))
    array = pixels if pixels.dtype == bool else pixels.transpose(2, 0, 1) / 127.5 - 1
    return {"shape": array.shape, "values": array.flatten().tolist()}


def cached_mb(binary: str) -> float:
    return float(json.loads(common.run(binary, "cache", "list", "--json"))["bytes"] / 1e6)


def measure(case: Case, binary: str, bench: str) -> list[str]:
    settings = {"prompt": "a fox in deep snow", "steps": 1, "cfg_scale": 1} | case.settings
    command = [binary, "generate", "-m", case.model, *case.flags]
    for name, value in (case.files | settings).items():
        command += ["--init-image" if name == "image" else f"--{name.replace('_', '-')}", str(value)]
    seconds = []
    cached_before = cached_mb(binary)
    for _ in range(3):
        start = time.perf_counter()
        peak_mb = memory.measure(*command).peak_mb
        seconds.append(time.perf_counter() - start)
    growth = cached_mb(binary) - cached_before
    again = ""
    if not case.flags:
        request = {name: as_field(value) for name, value in settings.items()}
        Path("case.json").write_text(json.dumps({"model": case.model, "request": request} | case.files))
        again = f"{json.loads(common.run(bench, 'case.json'))[-1]:.2f}"
    return [case.name, f"{seconds[0]:.1f}", f"{min(seconds[1:]):.2f}", again, f"{peak_mb:.0f}", f"{growth:.0f}"]


def built_bench() -> str:
    build = ["cargo", "build", "--release", "--bench", "request", "--message-format", "json"]
    messages = map(json.loads, common.run(*build, "--manifest-path", environment.ROOT / "Cargo.toml").splitlines())
    return str(
        next(message["executable"] for message in messages if message.get("target", {}).get("name") == "request")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run only the cases whose names hold one of these")
    parser.add_argument("--work", type=Path, default=environment.ROOT / "target" / "features")
    arguments = parser.parse_args()
    binary = str(Path(environment.fewstep()).resolve())
    bench = built_bench()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    shutil.rmtree("cache", ignore_errors=True)
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").resolve())
    os.environ["FEWSTEP_CACHE_LIMIT"] = "1T"
    cases = [case for case in CASES if any(word in case.name for word in arguments.words)]
    for case in cases:
        for name in [case.model, *case.files.values(), *case.settings.values()]:
            make(str(name))
    print(
        common.table(
            ["Case", "First command, s", "Command, s", "Loaded library, s", "Peak MB", "Added to the cache, MB"], []
        )
    )
    for case in cases:
        print("| " + " | ".join(measure(case, binary, bench)) + " |", flush=True)
    shutil.rmtree("cache")


if __name__ == "__main__":
    main()
