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

Inputs = dict[str, Images]
Network = Callable[[Inputs], Any]
WARM_UP_RUNS = 2
CALIBRATION_RUNS = 8


def shapes(bundle: Path, network: str, batch: int) -> dict[str, list[int]]:
    manifest = json.loads((bundle / "fewstep.json").read_text())
    if network == "decoder":
        return {"latent": [batch, *manifest["sample_shape"]]}
    text = {"context": [batch, manifest["text"]["tokens"], manifest["text"]["width"]]} if "text" in manifest else {}
    return {"sample": [batch, *manifest["sample_shape"]], "timestep": [batch]} | text


def random_inputs(sizes: dict[str, list[int]], run: int) -> Inputs:
    inputs = {
        name: np.random.default_rng(run).standard_normal(shape, dtype=np.float32) for name, shape in sizes.items()
    }
    return inputs | (
        {"timestep": np.full(sizes["timestep"], 250 + 500 * (run % 2), np.float32)} if "timestep" in sizes else {}
    )


def onnx_runtime(graph: Path, threads: int, sizes: dict[str, list[int]]) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    batch, _, height, width = next(iter(sizes.values()))
    prefix = "latent_" if "latent" in sizes else ""
    free = {
        "batch": batch,
        f"{prefix}height": height,
        f"{prefix}width": width,
        "tokens": sizes.get("context", [0, 1])[1],
    }
    for name, size in free.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino(graph: Path, threads: int, sizes: dict[str, list[int]], precision: str) -> Network:
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    model.reshape(sizes)
    if precision == "int8":
        # Noise calibrates as well as images do, for a time. The layers that stay wide run in bf16.
        quantised = graph.with_name(f"{graph.stem}-int8.xml")
        if not quantised.exists():
            import nncf

            examples = nncf.Dataset([random_inputs(sizes, run) for run in range(CALIBRATION_RUNS)])
            openvino.save_model(nncf.quantize(model, examples, fast_bias_correction=True), quantised, False)
        model, precision = core.read_model(quantised), "bf16"
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs)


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
    def network(inputs: Inputs) -> Any:
        images = torch.from_numpy(inputs["sample"]).to(device, dtype, memory_format=torch.channels_last)
        return model(images, torch.from_numpy(inputs["timestep"]).to(device)).sample.float().cpu().numpy()

    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["onnxruntime", "openvino", "pytorch"])
    parser.add_argument("precision", choices=["f32", "bf16", "f16", "int8"])
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--network", choices=["denoiser", "decoder"], default="denoiser")
    parser.add_argument("--checkpoint", help="the diffusers model that the bundle came from, for PyTorch")
    parser.add_argument("--device", default="cpu", help="for PyTorch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--warm-up", type=int, default=WARM_UP_RUNS)
    parser.add_argument("--batch-count", type=int, default=1)
    arguments = parser.parse_args()
    sizes = shapes(arguments.bundle, arguments.network, arguments.batch_count)
    graph = arguments.bundle / f"{arguments.network}.onnx"
    if arguments.runtime == "onnxruntime":
        network = onnx_runtime(graph, arguments.threads, sizes)
    elif arguments.runtime == "openvino":
        network = openvino(graph, arguments.threads, sizes, arguments.precision)
    else:
        network = pytorch(arguments.checkpoint, arguments.threads, arguments.precision, arguments.device)

    times = []
    for run in range(arguments.warm_up + arguments.runs):
        inputs = random_inputs(sizes, run)
        start = time.perf_counter()
        network(inputs)
        times.append(1e3 * (time.perf_counter() - start) / arguments.batch_count)
    print(json.dumps({"median_ms": statistics.median(times[arguments.warm_up :])}))


if __name__ == "__main__":
    main()
