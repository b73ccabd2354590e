"""The source of a function and of all that it uses, for a script that needs only torch."""

import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any

# Every script has these.
_PROVIDED = {"torch", "F", "Tensor"}
_PLAIN = (bool, int, float, str, tuple, list, dict, type(None))


def definitions_of(*roots: Any) -> list[str]:
    """What each one needs comes before it."""
    found: dict[str, str] = {}

    def add(name: str, value: Any, home: str) -> None:
        if name in found or name in _PROVIDED:
            return
        # The name is entered now, so that definitions which use each other do not loop for ever.
        found[name] = ""
        module = getattr(value, "__module__", "")
        if isinstance(value, ModuleType):
            text = f"import {value.__name__} as {name}"
        elif isinstance(value, _PLAIN):
            text = f"{name} = {value!r}"
        elif not (module == home or module.startswith("gradfuzz.")):
            text = f"from {module} import {value.__name__} as {name}"
        else:
            text, uses = _source_of(value)
            names = vars(sys.modules[module])
            for used in uses:
                if used in names and not used.startswith("__"):
                    add(used, names[used], module)
        # Entering it anew puts it after all that it uses.
        del found[name]
        found[name] = text.strip()

    for root in roots:
        add(root.__name__, root, root.__module__)
    return list(found.values())


# Annotations are then not evaluated, and what they name is not needed.
_FUTURE = "from __future__ import annotations\n"


@cache
def _source_of(definition: Any) -> tuple[str, tuple[str, ...]]:
    """Also gives the names that it uses. It is cached, since `inspect` parses the whole file."""
    text = inspect.getsource(definition)
    code = compile(_FUTURE + text, "<source>", "exec")
    return text, tuple(dict.fromkeys(_names_in(code)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
