"""Each package imports only from those below it in docs/code.md, and no imports form a circle.

An import inside a function, or only for type checking, counts like any other.
"""

import ast
import graphlib
from functools import cache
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
    # The public names, and the properties, which are written as a user's would be.
    {"", "__main__", "calling", "pytorch"},
    {"corpus", "properties"},
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def modules():
    """Paths by dotted name. `rglob` does not follow the linked folders, so each is walked too."""
    folders = [ROOT, *(path for path in ROOT.iterdir() if path.is_symlink())]
    found = {}
    for folder in folders:
        for path in folder.rglob("*.py"):
            parts = path.relative_to(ROOT.parent).with_suffix("").parts
            found[".".join(parts).removesuffix(".__init__")] = path
    return found


@cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imported_by(path, known):
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in known else node.module


def imports():
    """For each of our modules, those of ours that it imports."""
    known = modules()
    return {name: set(imported_by(path, known)) & known.keys() for name, path in known.items()}


def package_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_the_linked_folders_are_checked_too():
    assert "gradfuzz.model.op" in imports()["gradfuzz.strategies.cases"]


def test_imports_only_go_down():
    upward = []
    for module, imported in imports().items():
        for other in imported:
            ours = package_of(module)
            theirs = package_of(other)
            if theirs != ours and HEIGHTS[theirs] >= HEIGHTS[ours]:
                upward.append(f"{module} imports {other}")
    assert upward == []


def test_no_imports_form_a_circle():
    graph = imports()
    # Sorting raises a CycleError that names the modules of any circle.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def modules_that_use(name):
    """Those that call `name`, as a function or as a method."""
    users = set()
    for module, path in modules().items():
        for node in nodes_of(path):
            function = node.func if isinstance(node, ast.Call) else None
            if name in (getattr(function, "id", None), getattr(function, "attr", None)):
                users.add(module.removeprefix("gradfuzz."))
    return users


def test_every_case_takes_the_one_path():
    """Only a property's device reaches a worker, and only the checker gives a property one."""
    assert modules_that_use("collect") - {"targets.target"} == {"engine.workers"}
    assert modules_that_use("exchange") == {"engine.device"}
    assert modules_that_use("Device") == {"engine.check"}
    assert modules_that_use("_run_property") == {"engine.check"}
