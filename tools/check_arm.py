"""The part of tools/test-arm.sh that reads results: an emulated image, and the inner loops' rates."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import common
import environment
import pipelines
import uneven

LEAST_SHARE = 0.85
LEAST_DB = {"f32": 60.0, "half": 45.0}
# The loops of a whole register tile: their arrangement suffix and their multiply-adds.
TILES = {"f32": ("4s", 64), "half": ("8h", 128)}
# The precisions that each core runs. LLVM times a Cortex-A76 as an A57, and has the A76's own pipeline
# under the name of its server twin, the Neoverse N1.
CORES = {"cortex-a72": ["f32"], "cortex-a76": ["f32", "half"], "neoverse-n1": ["f32", "half"]}
EMULATED = {"f32": "cortex-a72", "half": "cortex-a76"}
ITERATIONS = 200


def inner_loops(binary: Path) -> Iterator[list[str]]:
    """Each run of the kernels' instructions that ends by branching back to its own start."""
    functions = common.run("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", binary).split("\n\n")
    listing = "\n".join(function for function in functions if re.match(r".*fewstep.*kernels", function))
    block: dict[str, str] = {}
    for address, instruction in re.findall(r"^ *([0-9a-f]+):\t([^/\n]+)", listing, re.MULTILINE):
        block[address] = instruction
        if branch := re.match(r"(b\.\w+|b|cbn?z|tbn?z|ret)\b(?:.*?([0-9a-f]+) <)?", instruction):
            if branch[2] in block:
                body = list(block.values())[list(block).index(branch[2]) :]
                yield [*body[:-1], re.sub(r"[0-9a-f]+ <.*", ".", instruction)]
            block = {}


def cycles(llvm_mca: str, core: str, loop: list[str]) -> float:
    command = [llvm_mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def check_loops(binary: Path, llvm_mca: str) -> bool:
    loops, rows, passed = list(inner_loops(binary)), [], True
    for core, precisions in CORES.items():
        for precision in precisions:
            suffix, count = TILES[precision]
            products = {
                tuple(loop): [line for line in loop if re.match(rf"fmla\tv\d+\.{suffix}", line)] for loop in loops
            }
            tiles = {loop: fmlas for loop, fmlas in products.items() if len(fmlas) == count and "[" in fmlas[0]}
            # The peak is what the same model gives for the multiply-adds alone.
            shares = [
                cycles(llvm_mca, core, fmlas) / cycles(llvm_mca, core, list(loop)) for loop, fmlas in tiles.items()
            ]
            spills = sum("[sp" in line or line.startswith("st") for loop in tiles for line in loop)
            passed &= min(shares, default=0) >= LEAST_SHARE and spills == 0
            rows.append([core, precision, str(len(tiles)), f"{min(shares, default=0):.0%}", str(spills)])
    print(common.table(["Core", "Precision", "Loops", "Least share of peak", "Stack accesses"], rows))
    return passed


def check_images(native: str, arm: Path, model: str, steps: int, precisions: list[str], *more: str) -> bool:
    """Packs on this machine for the other, as a user would."""
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        bundle, emulated = Path(folder) / "bundle", Path(folder) / "emulated"
        common.run(native, "export", model, "-o", bundle, "--pack", "neon,neon-fp16")
        options = ["-m", bundle, "--sampler", "unipc", "--steps", steps, *more]
        reference = common.generate(native, *options, "--precision", "f32")
        for precision in precisions:
            core = EMULATED[precision]
            emulated.write_text(f'#!/bin/sh\nexec env -u HOME qemu-aarch64 -cpu {core} "{arm.resolve()}" "$@"\n')
            emulated.chmod(0o755)
            score = common.psnr(common.generate(str(emulated), *options, "--precision", precision), reference)[0]
            print(f"{core} in {precision}: {score:.1f} dB against this machine's f32 image")
            passed &= bool(score >= LEAST_DB[precision])
    return passed


def check_uneven_channels(native: str, arm: Path) -> bool:
    """A small Stable Diffusion with outliers of every kind, 10,000 times the rest."""
    made = pipelines.pipeline("small-1")
    for change in uneven.PLACES.values():
        for network in (made.unet, made.vae, made.text_encoder):
            change(network, 10_000)
    with tempfile.TemporaryDirectory() as folder:
        made.save_pretrained(folder)
        return check_images(native, arm, folder, 4, ["half"], "-p", "the cat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--native", required=True)
    parser.add_argument("--arm", type=Path, required=True)
    parser.add_argument("--llvm-mca", required=True)
    parser.add_argument("-m", "--model", default=environment.DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--precisions", nargs="+", default=["f32"], help="half wants --steps 10, and minutes")
    arguments = parser.parse_args()
    loops = check_loops(arguments.arm, arguments.llvm_mca)
    images = check_images(arguments.native, arguments.arm, arguments.model, arguments.steps, arguments.precisions)
    outliers = check_uneven_channels(arguments.native, arguments.arm)
    sys.exit(0 if loops and images and outliers else 1)


if __name__ == "__main__":
    main()
