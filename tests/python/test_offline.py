"""A packed bundle on a board: no home folder, no network, nothing writable but the output's folder."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from common import generate, run

NOBODY = 65534


def test_it_runs_from_a_read_only_folder_with_its_weights_mapped(binary, tiny):
    with tempfile.TemporaryDirectory() as name:
        board, out = Path(name), Path(name) / "out"
        run(binary, "export", tiny, "-o", board / "bundle", "--pack")
        shutil.copy(binary, board / "fewstep")
        for path in [board, *board.rglob("*")]:
            path.chmod(0o555)
        board.chmod(0o755)
        out.mkdir()
        out.chmod(0o777)
        command = [
            board / "fewstep",
            "generate",
            "-m",
            board / "bundle",
            "--steps",
            "500",
            "-b",
            "40",
            "-o",
            out / "%d.npy",
        ]
        # Root may write anywhere, so it runs as someone who may not.
        user = {"user": NOBODY} if os.geteuid() == 0 else {}
        with subprocess.Popen(
            command, env={}, cwd=board, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **user
        ) as process:
            process.stdout.readline()
            mappings = Path(f"/proc/{process.pid}/maps").read_text()
            process.terminate()
            assert "pack" not in process.stderr.read()
        assert str(next((board / "bundle/packed").glob("*.pack"))) in mappings
        assert np.array_equal(np.load(out / "0.npy"), generate(binary, "-m", tiny, "--steps", 500))
