"""Runs a command and measures its memory. Linux only."""

import contextlib
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import with_onnx_runtime

POLL_SECONDS = 0.02


@dataclass
class Measured:
    output: str
    peak_mb: float
    """The peak resident size, mapped files included."""
    private_mb: float
    """The largest anonymous resident size that polling saw."""


def measure(*command: object) -> Measured:
    peaks = {"VmHWM": 0.0, "RssAnon": 0.0}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [str(part) for part in command], stdout=output, stderr=errors, env=with_onnx_runtime()
        )
        while process.poll() is None:
            with contextlib.suppress(OSError):
                for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                    name, _, value = line.partition(":")
                    if name in peaks:
                        peaks[name] = max(peaks[name], int(value.split()[0]) * 1024 / 1e6)
            time.sleep(POLL_SECONDS)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            raise RuntimeError(errors.read().strip())
        return Measured(output.read(), peaks["VmHWM"], peaks["RssAnon"])
