"""The layers of docs/architecture.md hold: imports point down, form no circle, and only the front end knows flags."""

import functools
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SRC = ROOT / "src"


def module_of(path):
    parts = path.relative_to(SRC).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def code_of(path):
    """Without comments and unit tests, which may use anything."""
    text = re.split(r"#\[cfg\((?:all\()?test\b.*\]\n(?:pub )?mod \w+ \{", path.read_text())[0]
    return re.sub(r"^\s*//.*", "", text, flags=re.M)


CODE = {
    module_of(path): code_of(path)
    for path in SRC.rglob("*.rs")
    if not {"tests", "loom"} & set(module_of(path)) and not path.stem.endswith("_tests")
}


def expand(tree):
    """The paths in a `use` tree."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = [group[1] + item for item in group[2].split(",") if item]
        tree = tree[: group.start()] + ",".join(items) + tree[group.end() :]
    return [[part for part in path.split("::") if part != "self"] for path in tree.split(",")]


def absolute(module, path):
    if path[0] == "crate":
        return (("cli",) if module[:1] == ("cli",) else ()) + tuple(path[1:])
    ups = path.count("super")
    if ups or (*module, path[0]) in CODE:
        return module[: len(module) - ups] + tuple(path[ups:])
    return None


def uses(module, keyword):
    trees = re.findall(rf"^\s*{keyword} ([^;]+);", CODE[module], flags=re.M)
    paths = [path for tree in trees for path in expand(re.sub(r"\s+as\s+\w+|\s", "", tree))]
    return [whole for path in paths if path and (whole := absolute(module, path))]


@functools.cache
def definer(path):
    """The file that defines what a path names, through any re-exports."""
    module = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in CODE)
    name = path[len(module) : len(module) + 1]
    exported = [whole for whole in uses(module, r"pub(?:\(\w+\))? use") if whole[-1:] == name]
    return definer(exported[0]) if exported else module


def imports(module):
    body = re.sub(r"^\s*(pub(\(\w+\))? )?use [^;]+;", "", CODE[module], flags=re.M)
    written = [absolute(module, path.split("::")) for path in re.findall(r"(?<!\$)\b(?:crate|super)(?:::\w+)+", body)]
    return {definer(path) for path in uses(module, "use") + written if path} - {module}


def test_no_files_import_each_other_in_a_circle():
    graph = {module: imports(module) for module in CODE}
    assert ("sampler", "plan") in graph["pipeline", "resolve"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" -> ".join("/".join(module) for module in reversed(error.args[1])))


def test_dependencies_point_down_the_table():
    table = re.findall(r"^\| `(?!src/)(\w+)(?:/|\.rs)` \|", (ROOT / "docs/architecture.md").read_text(), flags=re.M)
    assert set(table) == {module[0] for module in CODE if module}
    upwards = [
        (module, other)
        for module in CODE
        for other in imports(module)
        if module and other and table.index(other[0]) < table.index(module[0])
    ]
    assert not upwards


def test_only_the_command_line_knows_flags():
    below = {module: code for module, code in CODE.items() if module[:1] != ("cli",)}
    assert not [module for module, code in below.items() if re.search(r'clap|["` ]--[a-z]+', code)]
