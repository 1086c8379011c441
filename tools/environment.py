"""The project's Python environment and its binary, for the scripts in this folder.

Run as a script, it makes the environment and prints the path of its interpreter.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "tools" / "requirements.txt"
FOLDER = Path(os.environ.get("FEWSTEP_VENV", ROOT / ".venv"))
PYTHON = FOLDER / "bin" / "python"
DEFAULT_MODEL = "google/ddpm-cifar10-32"
# Installed without its dependencies, which would add a telemetry package.
OPENVINO = "openvino==2026.5.1"


def install() -> None:
    """Makes the environment, unless it already holds the current requirements."""
    stamp, wanted = FOLDER / "installed.txt", REQUIREMENTS.read_text() + OPENVINO
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing the Python tools in {FOLDER}", file=sys.stderr)
    venv.create(FOLDER, with_pip=True)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "-r", str(REQUIREMENTS)], check=True, stdout=sys.stderr)
    subprocess.run([*pip, "--no-deps", OPENVINO], check=True, stdout=sys.stderr)
    stamp.write_text(wanted)


def install_quantiser() -> None:
    """Adds NNCF, which makes OpenVINO's int8 models, again without its telemetry."""
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, "ninja", "pydot", "rich", "scikit-learn", "tabulate"], check=True, stdout=sys.stderr)
    subprocess.run([*pip, "--no-deps", "nncf==3.5.0"], check=True, stdout=sys.stderr)


def enter() -> None:
    """Restarts the running script inside the environment."""
    if Path(sys.prefix).resolve() != FOLDER.resolve():
        install()
        os.execv(PYTHON, [str(PYTHON), *sys.argv])


def fewstep() -> str:
    """The binary: $FEWSTEP, else this checkout's, else the installed one."""
    if named := os.environ.get("FEWSTEP"):
        return named
    if (ROOT / "Cargo.toml").exists() and shutil.which("cargo"):
        subprocess.run(["cargo", "build", "--release", "--locked", "--quiet"], cwd=ROOT, check=True)
        return str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "fewstep")
    return shutil.which("fewstep") or sys.exit("error: fewstep is not on the PATH; install it, or set FEWSTEP")


if __name__ == "__main__":
    install()
    print(PYTHON)
