"""Finding ops and properties by name, and loading the files that declare the user's own."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType

from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import (
    DECLARED,
    IMPORTING,
    TORCH_FAMILY,
    Arguments,
    Function,
    Op,
    all_ops,
    find_op,
    register,
)
from gradfuzz.model.opinfo import entries_by_op
from gradfuzz.model.property import PROPERTIES, Property
from gradfuzz.model.steps import Steps

# Saved scripts import `find_op` and `load_op_files` from here.
__all__ = [
    "adopt",
    "all_ops",
    "all_properties",
    "file_of",
    "find_op",
    "find_property",
    "find_steps",
    "implements",
    "load_op_files",
    "properties_for",
    "select_ops",
    "select_properties",
]

_loaded: dict[Path, ModuleType] = {}
# The others rest on what a declaration tells, such as which calls are invalid or draw no noise.
_FOR_UNDECLARED_OPS = ("gradients", "inference", "backward_twice")
_PROPERTY_FOLDER = (Path(__file__).parent / "properties").resolve()


def implements(
    builtin: str,
    implementation: Function | str,
    *,
    name: str,
    where: Callable[[Arguments], bool] | None = None,
    dtypes: Collection[object] | None = None,
    formats: Collection[int] | None = None,
    strided: bool | None = None,
    mixed_dtypes: bool = False,
    overwrites: Collection[str] = (),
    base_formats: bool = True,
    fused: bool | None = None,
) -> None:
    """Declare that `implementation` computes the built-in op `builtin`, with the same arguments.

    `where` gets each drawn dict of arguments and says whether the implementation supports it. The
    other keywords are those of `define`, and narrow the built-in op's.
    """
    base = find_op(builtin)
    op = replace(
        base,
        name=name,
        family="custom",
        implementation=implementation,
        arguments=base.arguments if where is None else base.arguments.filter(where),
        dtypes=base.dtypes if dtypes is None else tuple(map(dtype_name, dtypes)),
        formats=base.formats if formats is None else tuple(formats),
        strided=base.strided if strided is None else strided,
        mixed_dtypes=mixed_dtypes,
        overwrites=tuple(overwrites),
        base_formats=base_formats,
        fused=base.fused if fused is None else fused,
        by_default=True,
        built_in=False,
    )
    register(op)


def select_ops(selection: str | None, op_files: Iterable[Path] = ()) -> list[Op]:
    """The ops named by `--ops`. Without it: those of the op files, or else the usual built-ins."""
    ops = list(all_ops().values())
    if selection is None:
        sources = {path.resolve() for path in op_files}
        usual = [op for op in ops if op.by_default]
        own = [op for op in usual if op.source in sources]
        return own or [op for op in usual if op.built_in]
    chosen: list[Op] = []
    for word in filter(None, map(str.strip, selection.split(","))):
        if not word.startswith("family:"):
            chosen.append(find_op(word))
        elif word == f"family:{TORCH_FAMILY}":
            chosen += map(find_op, entries_by_op())
        elif members := [op for op in ops if word == f"family:{op.family}"]:
            chosen += members
        else:
            names = {TORCH_FAMILY, *(op.family for op in ops)}
            families = ", ".join(f"family:{name}" for name in sorted(names))
            raise UsageError(f"unknown family {word!r}: choose from {families}")
    if not chosen:
        raise UsageError(f"--ops {selection!r} names no op: `gradfuzz ops` lists them")
    return list(dict.fromkeys(chosen))


def all_properties() -> dict[str, Property]:
    _built_in_property_modules()
    return PROPERTIES


def find_property(name: str) -> Property:
    if name not in all_properties():
        names = ", ".join(property.name for property in PROPERTIES.values() if property.share)
        raise UsageError(f"unknown property {name!r}: choose from {names}; --op-file adds yours")
    return PROPERTIES[name]


def select_properties(selection: str | None) -> list[Property]:
    """The properties named by `--properties`. Without it, all that are drawn."""
    if selection is None:
        drawn = [property for property in all_properties().values() if property.share]
        # A seed's cases depend on this order, so it must not be the order of importing.
        return sorted(drawn, key=lambda property: (not property.built_in, property.name))
    names = dict.fromkeys(filter(None, map(str.strip, selection.split(","))))
    chosen = [property for property in map(find_property, names) if property.share]
    if not chosen:
        raise UsageError(f"--properties {selection!r} names no property that can be searched")
    return chosen


def properties_for(op: Op, chosen: list[Property], selection: str | None) -> list[Property]:
    """Unless they are asked for by name, an undeclared op gets only those that suit any op."""
    if selection is not None:
        return chosen
    if op.package:
        # What its reference refuses is our own choice, and no promise that the package has made.
        return [each for each in chosen if each.name != "rejects_invalid"]
    if op.is_declared:
        return chosen
    return [each for each in chosen if not each.built_in or each.name in _FOR_UNDECLARED_OPS]


@cache
def _built_in_property_modules() -> dict[Path, ModuleType]:
    return {
        path: importlib.import_module(f"gradfuzz.properties.{path.stem}")
        for path in sorted(_PROPERTY_FOLDER.glob("*.py"))
        if path.stem not in ("__init__", "conftest", "test_corpus")
    }


@cache
def find_steps(file: str, name: str) -> Steps:
    """In a worker, the function that a property gave to `device.run`."""
    path = Path(file).resolve()
    module = _built_in_property_modules().get(path) or _loaded.get(path) or _import(path)
    steps: Steps = getattr(module, name)
    return steps


def load_op_files(paths: Iterable[Path]) -> None:
    for path in (path.resolve() for path in paths):
        if path in _loaded:
            continue
        users = [name for name, op in DECLARED.items() if not op.built_in]
        declaring = {module for name in users for module in IMPORTING.get(name, ())}
        if imported := [module for module in declaring if _file_of(module) == path]:
            adopt(imported[0])
        else:
            _load(path)


def _load(path: Path) -> None:
    before = dict(all_ops())
    try:
        module = _import(path)
    except UsageError:
        DECLARED.clear()
        DECLARED.update(before)
        raise
    added = [name for name in DECLARED if DECLARED[name] is not before.get(name)]
    if not added and not any(property.source == path for property in PROPERTIES.values()):
        raise UsageError(
            f"{path} declares no op or property: use gradfuzz.define, implements or for_all"
        )
    DECLARED.update({name: replace(DECLARED[name], source=path) for name in added})
    _loaded[path] = module


def adopt(module: ModuleType) -> None:
    """Takes a module that is imported already, and the ops that it declared, as an op file."""
    path = _file_of(module)
    for name, op in all_ops().items():
        if not (op.built_in or op.source) and module in IMPORTING.get(name, ()):
            DECLARED[name] = replace(op, source=path)
    _loaded.setdefault(path, module)


def file_of(op: Op) -> Path:
    """The file that a worker must import to know a user's op."""
    if op.source is not None:
        return op.source
    if not IMPORTING.get(op.name):
        raise UsageError(
            f"op {op.name!r} runs in a worker, which must import it: declare it at the top level "
            "of a test module, or of any module but the main script"
        )
    adopt(IMPORTING[op.name][0])
    return _file_of(IMPORTING[op.name][0])


def _file_of(module: ModuleType) -> Path:
    return Path(module.__file__ or "").resolve()


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"gradfuzz_op_file_{len(sys.modules)}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UsageError(f"{path}: an op file must be an existing .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, modules beside the file can be imported.
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(_explain(path, error)) from error
    return module


def _explain(path: Path, error: BaseException) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    place = f"{path}, line {lines[-1]}" if lines else str(path)
    cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        cause = "it calls sys.exit(), and an op file must run to its end"
    if isinstance(error, ImportError):
        cause += (
            ". An op file also runs away from the device: import device code inside the "
            'implementation, or name it as "module:function"'
        )
    return f"{place}: {cause}"
