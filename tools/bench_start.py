"""Times whole commands, from the start of a process to a written PNG, with warm caches.

fewstep takes 5 steps. Each peer is a bare script that makes the 10 evaluations that equal them.
"""

import environment

environment.enter()

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import common

LOADERS = {
    "ONNX Runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
network = lambda inputs: session.run(None, inputs)[0]
""",
    "OpenVINO": """
import openvino
core = openvino.Core()
core.set_property({"CACHE_DIR": sys.argv[2] + ".cache"})
model = core.read_model(sys.argv[1])
model.reshape({"sample": [1, 3, 32, 32], "timestep": [1]})
compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 2})
network = lambda inputs: compiled(inputs)[0]
""",
}
SCRIPT = """
import sys, numpy, PIL.Image
{loader}
image = numpy.random.default_rng(0).standard_normal((1, 3, 32, 32), numpy.float32)
for time in range(999, 0, -100):
    image -= 0.1 * network({{"sample": image, "timestep": numpy.float32([time])}})
PIL.Image.fromarray((image[0].transpose(1, 2, 0).clip(-1, 1) * 127 + 128).astype("uint8")).save(sys.argv[2])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, binary = parser.parse_args(), environment.fewstep()
    with tempfile.TemporaryDirectory() as name:
        bundle, picture = Path(name) / "bundle", Path(name) / "picture.png"
        common.run(binary, "export", environment.DEFAULT_MODEL, "-o", bundle)
        commands: dict[str, list[object]] = {"fewstep": [binary, "generate", "--steps", 5, "-t", 2, "-o", picture]}
        for peer, loader in LOADERS.items():
            commands[peer] = [sys.executable, "-c", SCRIPT.format(loader=loader), bundle / "denoiser.onnx", picture]
        times: dict[str, list[float]] = {engine: [] for engine in commands}
        for _ in range(1 + arguments.rounds):
            for engine, command in commands.items():
                start = time.perf_counter()
                common.run(*command)
                times[engine].append(1e3 * (time.perf_counter() - start))
    medians = {engine: statistics.median(runs[1:]) for engine, runs in times.items()}
    rows = [[engine, f"{median:.0f}", f"{median / medians['fewstep']:.1f}"] for engine, median in medians.items()]
    print(common.table(["Engine", "ms", "Time over fewstep's"], rows))


if __name__ == "__main__":
    main()
