"""Each package imports only from those below it in docs/code.md."""

import ast
from pathlib import Path

import gradfuzz

ROOT = Path(gradfuzz.__file__).parent
LAYERS = [
    {"model"},
    {"oracle", "strategies", "emulator"},
    {"catalog"},
    {"targets"},
    {"store"},
    {"reports", "recording"},
    {"engine"},
    {"run"},
    {"commands", "by_hand", "pytest_run"},
    {"cli", "plugin"},
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}
# Users' code and the public names, which stand on everything.
ABOVE_ALL = {"__init__", "__main__", "calling", "pytorch", "corpus", "properties"}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_only_go_down():
    upward = set()
    for path in ROOT.rglob("*.py"):
        ours = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in () if ours in ABOVE_ALL else imported_by(path):
            package, theirs, *_ = (*name.split("."), "")
            if (
                package == "gradfuzz"
                and theirs != ours
                and HEIGHTS.get(theirs, 99) >= HEIGHTS[ours]
            ):
                upward.add(f"{path.relative_to(ROOT)} imports {name}")
    # The public `Case.tensors` has to look up its op, which it does only when called.
    assert sorted(upward) == ["model/case.py imports gradfuzz.catalog.find_op"]
