"""Checks that ONNX Runtime's own GPU builds know each provider option and named value that fewstep sets.

A provider refuses an unknown option only on a machine with a GPU, so this looks for each name among
the strings of the provider libraries. It downloads about 450 MB.
"""

import environment

environment.enter()

import re
import sys
import tempfile
import zipfile
from pathlib import Path

import common

VERSIONS = ["1.17.1", "1.32.0"]
# Options that fewstep leaves out before a minor version.
SINCE = {"use_tf32": 18}
SOURCE = environment.ROOT / "src" / "backend" / "ort" / "providers.rs"


def main() -> None:
    options = re.findall(r'\("([a-z0-9_]+)", (?:"([A-Za-z]+)")?', SOURCE.read_text())
    passed = bool(options)
    for version in VERSIONS:
        with tempfile.TemporaryDirectory() as folder:
            wheel = ["--only-binary", ":all:", "--python-version", "3.11", f"onnxruntime-gpu=={version}"]
            common.run(sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, *wheel)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as archive:
                path = "onnxruntime/capi/libonnxruntime_providers_{}.so"
                libraries = {name: archive.read(path.format(name)) for name in ("cuda", "tensorrt")}
        for name, value in options:
            library = libraries["tensorrt" if name.startswith("trt_") else "cuda"]
            known = all(f"{word}\0".encode() in library for word in (name, value))
            is_set = int(version.split(".")[1]) >= SINCE.get(name, 0)
            print(f"{version}  {name} {value}: {'known' if known else 'unknown'}{'' if is_set else ', and not set'}")
            passed &= known or not is_set
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
