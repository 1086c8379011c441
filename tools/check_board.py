"""Checks every back end that works on this machine against the CPU's f32 image, and times it.

    python tools/check_board.py -m my-bundle [--pytorch CHECKPOINT]

It needs only NumPy and a fewstep binary (on the PATH, or named by $FEWSTEP). With --pytorch it also
times diffusers on the same GPU. The exit code is 1 if a back end fails or gives another image.
"""

import argparse
import json
import sys
from pathlib import Path

import common
import environment

# The least mean PSNR in dB against the CPU back end's f32 image.
LEAST_DB = {"f32": 60.0, "half": 40.0}
BATCHES = (1, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default=environment.DEFAULT_MODEL)
    parser.add_argument("--pytorch", metavar="CHECKPOINT", help="the diffusers model that the bundle came from")
    parser.add_argument("--backends", nargs="+", help="check only these")
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    binary = environment.fewstep()

    # Five images leave a GPU's batch part-filled, and one image takes its own path.
    sampling = ["-m", arguments.model, "--sampler", "unipc", "--steps", 10]
    reference = common.generate(binary, *sampling, "-b", 5, "--precision", "f32")
    info = json.loads(common.run(binary, "info", "--json", "-m", arguments.model))
    rows, passed = [], True
    for state in info["backends"]:
        name = state["name"]
        print(f"{name}: {state['detail']}", file=sys.stderr)
        if not (name in arguments.backends if arguments.backends else state["works"]):
            continue
        for precision in LEAST_DB if name != "cpu" or info["cpu"]["half"] else ["f32"]:
            device = ["--backend", name, "--precision", precision]
            try:
                images = [common.generate(binary, *sampling, *device, "-b", count) for count in (5, 1)]
                timing = ["-m", arguments.model, "--runs", arguments.runs, *device]
                times = [common.bench(binary, *timing, "-b", batch)["median_ms"] for batch in BATCHES]
            except RuntimeError as error:
                print(error, file=sys.stderr)
                rows.append([name, precision, "failed", *["" for _ in BATCHES]])
                passed = False
                continue
            score = min(common.psnr(batch, reference[: len(batch)]).mean() for batch in images)
            passed &= bool(score >= LEAST_DB[precision])
            rows.append(
                [name, precision, "same" if score > 190 else f"{score:.1f}", *[f"{time:.2f}" for time in times]]
            )

    for precision in ("f32", "f16") if arguments.pytorch else ():
        peer = [sys.executable, Path(__file__).with_name("peer.py"), "pytorch", precision, "--device", "cuda"]
        peer += ["--bundle", info["bundle"]["path"], "--checkpoint", arguments.pytorch, "--runs", arguments.runs]
        times = [json.loads(common.run(*peer, "--batch-count", batch))["median_ms"] for batch in BATCHES]
        rows.append(["PyTorch on CUDA", precision, "", *[f"{time:.2f}" for time in times]])
    print(common.table(["Back end", "Precision", "dB", *[f"ms an image, batch {batch}" for batch in BATCHES]], rows))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
