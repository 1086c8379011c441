"""`--prompts`."""

import json
import select
import subprocess
from pathlib import Path

import pytest

from common import run

MODEL = Path(__file__).parents[1] / "fixtures/bundle-v2"
GENERATE = ["generate", "-m", str(MODEL), "--steps", "1"]


def stored(binary, picture):
    """The options that a picture records."""
    words = json.loads(run(binary, "info", picture, "--json"))["command"][2:]
    return dict(word.removeprefix("--").split("=", 1) for word in words)


def test_seeds_and_numbers_go_on_and_each_picture_is_made_again_alone(binary):
    Path("prompts.txt").write_text("a cat\n\n-a dog, 雪\n")
    command = [*GENERATE, "--prompts", "prompts.txt", "-b", 2, "-s", 7]
    names = run(binary, *command, "-o", "out/%02d.png").split()
    assert names == [f"out/0{number}.png" for number in range(4)]
    for name, prompt, seed in zip(names, ["a cat"] * 2 + ["-a dog, 雪"] * 2, range(7, 11), strict=True):
        run(binary, *GENERATE, "-p", prompt, "-s", seed, "-o", "alone.png")
        assert Path("alone.png").read_bytes() == Path(name).read_bytes()
    run(binary, *json.loads(run(binary, "info", names[3], "--json"))["command"][1:], "-o", "again.png")
    assert Path("again.png").read_bytes() == Path(names[3]).read_bytes()

    assert run(binary, *command, "-o", "out/%02d.png").split() == [f"out/0{number}.png" for number in range(4, 8)]
    grids = [stored(binary, name) for name in run(binary, *command).split()]
    assert [(grid["seed"], grid["batch-count"]) for grid in grids] == [("7", "2"), ("9", "2")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_as_windows_saves_it(binary, encoding):
    Path("prompts.txt").write_bytes("\ufeffa cat\r\n \t\r\n  雪 🦊".encode(encoding))
    names = run(binary, *GENERATE, "--prompts", "prompts.txt").split()
    assert [stored(binary, name)["prompt"] for name in names] == ["a cat", "雪 🦊"]


def test_each_line_of_standard_input_is_answered_as_it_arrives_and_a_bad_one_is_skipped(binary):
    command = [binary, *GENERATE, "--prompts", "-", "-s", "0", "-o", "%d.png", "--json", "-q"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as kiosk:

        def answer(line):
            kiosk.stdin.write(line)
            assert select.select([kiosk.stdout], [], [], 60)[0]
            return json.loads(kiosk.stdout.readline())

        first = answer(b"a\n")
        assert (first["line"], first["seed"]) == (1, 0) and Path(first["path"]).is_file()
        bad = answer(b"\ncaf\xe9\n")
        assert bad["line"] == 3 and "UTF-8" in bad["error"]
        last = answer(b"a dog\n")
        assert (last["line"], last["seed"], last["path"]) == (4, 2, "2.png")
        kiosk.stdin.close()
        said = kiosk.stderr.read().decode()
    assert kiosk.returncode == 1 and "line 3 of standard input" in said and "1 of the 3" in said


def test_prompts_that_cannot_be_used(refused, tiny):
    Path("prompts.txt").write_text("a cat\na dog\n")
    Path("latin.txt").write_bytes(b"a cat\ncaf\xe9\n")
    Path("blank.txt").write_text("\n \n")
    Path("endless.txt").write_text("a cat " * 500_000)
    command = [*GENERATE, "--prompts"]
    for output in ("one.png", "-"):
        refused([*command, "prompts.txt", "-o", output], ["--prompts", "pattern"], code=2)
    refused([*command, "prompts.txt", "-p", "a cat"], ["--prompts", "--prompt <"], code=2)
    refused([*command, "prompts.txt", "--animation", "a.gif"], ["--prompts", "--animation"], code=2)
    refused([*command, "prompts.txt", "--cfg-scale", 101], ["--cfg-scale"], code=2)
    refused(["generate", "-m", tiny, "--prompts", "prompts.txt"], ["--prompt"], code=2)
    refused([*command, "latin.txt"], ["line 2 of latin.txt", "UTF-8"])
    refused([*command, "blank.txt"], ["blank.txt", "no prompt"])
    refused([*command, "endless.txt"], ["line 1 of endless.txt", "megabyte"])
    refused([*command, "absent.txt"], ["absent.txt"])
    refused([*command, "."], ["folder"])
