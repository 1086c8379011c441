"""Times one evaluation in another runtime, in a process of its own, and prints the median in ms."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common import Images

Network = Callable[[Images, Images], Any]
WARM_UP_RUNS = 3


def onnx_runtime(bundle: Path, threads: int, shape: list[int]) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, size in zip(["batch", "channels", "height", "width"], shape, strict=True):
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(bundle / "denoiser.onnx", options, providers=["CPUExecutionProvider"])
    return lambda sample, timestep: session.run(None, {"sample": sample, "timestep": timestep})


def openvino(bundle: Path, threads: int, shape: list[int], precision: str) -> Network:
    import openvino

    core = openvino.Core()
    model = core.read_model(bundle / "denoiser.onnx")
    model.reshape({"sample": shape, "timestep": shape[:1]})
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda sample, timestep: request.infer([sample, timestep])


def pytorch(checkpoint: str, threads: int, precision: str, device: str) -> Network:
    import diffusers
    import torch

    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[precision]
    model: Any = diffusers.UNet2DModel.from_pretrained(checkpoint, low_cpu_mem_usage=False)
    model = torch.nn.Module.to(model, torch.device(device), dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def network(sample: Images, timestep: Images) -> Any:
        images = torch.from_numpy(sample).to(device, dtype, memory_format=torch.channels_last)
        return model(images, torch.from_numpy(timestep).to(device)).sample.float().cpu().numpy()

    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["onnxruntime", "openvino", "pytorch"])
    parser.add_argument("precision", choices=["f32", "bf16", "f16"])
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--checkpoint", help="the diffusers model that the bundle came from, for PyTorch")
    parser.add_argument("--device", default="cpu", help="for PyTorch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--batch-count", type=int, default=1)
    arguments = parser.parse_args()
    shape = [arguments.batch_count, *json.loads((arguments.bundle / "fewstep.json").read_text())["sample_shape"]]
    if arguments.runtime == "onnxruntime":
        network = onnx_runtime(arguments.bundle, arguments.threads, shape)
    elif arguments.runtime == "openvino":
        network = openvino(arguments.bundle, arguments.threads, shape, arguments.precision)
    else:
        network = pytorch(arguments.checkpoint, arguments.threads, arguments.precision, arguments.device)

    sample = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    times = []
    for run in range(WARM_UP_RUNS + arguments.runs):
        timestep = np.full(shape[0], 250 + 500 * (run % 2), dtype=np.float32)
        start = time.perf_counter()
        network(sample, timestep)
        times.append(1e3 * (time.perf_counter() - start) / shape[0])
    print(json.dumps({"median_ms": statistics.median(times[WARM_UP_RUNS:])}))


if __name__ == "__main__":
    main()
