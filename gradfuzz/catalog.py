"""Finding ops by name, and loading the user's op files."""

import difflib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import DECLARED, Arguments, Function, Op, register

_loaded: set[Path] = set()


def all_ops() -> dict[str, Op]:
    importlib.import_module("gradfuzz.strategies.ops")
    return DECLARED


def find_op(name: str) -> Op:
    ops = all_ops()
    if name in ops:
        return ops[name]
    close = difflib.get_close_matches(name, ops, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    raise UsageError(f"unknown op {name!r}: {hint}`gradfuzz ops` lists them; --op-file adds yours")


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
        built_in=False,
    )
    register(op)


def select_ops(selection: str | None, op_files: Iterable[Path] = ()) -> list[Op]:
    """The ops named by `--ops`. Without it: those of the op files, or else the built-in ones."""
    ops = list(all_ops().values())
    if selection is None:
        sources: set[Path | None] = {path.resolve() for path in op_files} or {None}
        return [op for op in ops if op.source in sources]
    chosen: list[Op] = []
    for word in filter(None, map(str.strip, selection.split(","))):
        if not word.startswith("family:"):
            chosen.append(find_op(word))
        elif members := [op for op in ops if word == f"family:{op.family}"]:
            chosen += members
        else:
            families = ", ".join(sorted({f"family:{op.family}" for op in ops}))
            raise UsageError(f"unknown family {word!r}: choose from {families}")
    if not chosen:
        raise UsageError(f"--ops {selection!r} names no op: `gradfuzz ops` lists them")
    return list(dict.fromkeys(chosen))


def load_op_files(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.resolve() not in _loaded:
            _load(path.resolve())


def _load(path: Path) -> None:
    before = dict(all_ops())
    spec = importlib.util.spec_from_file_location(f"gradfuzz_op_file_{len(_loaded)}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UsageError(f"{path}: an op file must be an existing .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, modules beside the file can be imported.
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        DECLARED.clear()
        DECLARED.update(before)
        raise UsageError(_explain(path, error)) from error
    added = [name for name in DECLARED if DECLARED[name] is not before.get(name)]
    if not added:
        raise UsageError(f"{path} declares no op: call gradfuzz.define or gradfuzz.implements")
    DECLARED.update({name: replace(DECLARED[name], source=path) for name in added})
    _loaded.add(path)


def _explain(path: Path, error: Exception) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    place = f"{path}, line {lines[-1]}" if lines else str(path)
    cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError):
        cause += (
            ". An op file also runs away from the device: import device code inside the "
            'implementation, or name it as "module:function"'
        )
    return f"{place}: {cause}"
