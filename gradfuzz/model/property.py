"""Properties: what must hold of every case. Users' own are declared in the same way."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hypothesis.strategies import SearchStrategy

from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import parse_dtype
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure

Test = Callable[..., None]
# The built-in properties' shares add up to about 100.
DEFAULT_SHARE = 10


class Falsified(AssertionError):
    """A property does not hold, in these ways."""

    def __init__(self, *failures: Failure) -> None:
        super().__init__("\n".join(f"{f.kind} in {f.result}: {f.message}" for f in failures))
        self.failures = failures


class NotApplicable(Exception):
    """The property says nothing of this case. That is neither a pass nor a gap."""


@dataclass(frozen=True)
class Property:
    name: str
    # Takes a case, a device and a keyword for each of `extras`.
    test: Test
    where: Callable[[Case], bool] = lambda case: True
    extras: Mapping[str, SearchStrategy[Any]] = field(default_factory=dict)
    # Its part of an op's cases, against the other properties' shares. 0 is never drawn.
    share: float = DEFAULT_SHARE

    @property
    def source(self) -> Path:
        return Path(inspect.getfile(self.test)).resolve()

    @property
    def built_in(self) -> bool:
        return self.test.__module__.startswith("gradfuzz.")


PROPERTIES: dict[str, Property] = {}


def for_all(
    cases: Callable[..., SearchStrategy[Case]],
    *,
    ops: Collection[str] | None = None,
    where: Callable[[Case], bool] = lambda case: True,
    share: float = DEFAULT_SHARE,
    **extras: SearchStrategy[Any],
) -> Callable[[Test], Test]:
    """Declare `test_NAME(case, device)` as the property NAME, which is also a pytest test.

    Args:
        cases: `gradfuzz.strategies.cases`, or a `functools.partial` of it with `dtypes` or
            `formats`. All properties share their draws from it.
        ops: the names of the ops that it holds for. By default all.
        where: which cases it holds for.
        share: its part of each op's cases. `gradients` has 50.
        extras: a strategy for each further argument of the test. It draws numbers, strings or
            None; or functions from the case to another case, such as an earlier call.
    """
    is_drawn = _narrowing(cases)
    for name, strategy in extras.items():
        if not isinstance(strategy, SearchStrategy):
            raise UsageError(f"for_all({name}={strategy!r}): expected a Hypothesis strategy")
    if isinstance(ops, str) or not share >= 0:
        raise UsageError(f"for_all({ops=}, {share=}): ops is a list of names; share is 0 or more")

    def applies(case: Case) -> bool:
        return (ops is None or case.op in ops) and is_drawn(case) and where(case)

    def declare(test: Test) -> Test:
        declared = Property(test.__name__.removeprefix("test_"), test, applies, extras, share)
        earlier = PROPERTIES.setdefault(declared.name, declared)
        # pytest and gradfuzz may each import the same file.
        if earlier.source != declared.source:
            raise UsageError(f"property {declared.name!r} is declared already, in {earlier.source}")
        if declared.built_in:
            PROPERTIES[declared.name] = declared

        def report(gradfuzz_run: Any, op: str) -> None:
            gradfuzz_run.report(declared.name, op)

        report.__doc__ = test.__doc__
        report.gradfuzz_property = declared.name  # type: ignore[attr-defined]
        return report

    return declare


def _narrowing(cases: Callable[..., SearchStrategy[Case]]) -> Callable[[Case], bool]:
    """Which of the shared draws `cases` could have made."""
    function, keywords = (cases.func, cases.keywords) if isinstance(cases, partial) else (cases, {})
    is_ours = getattr(function, "__module__", "").startswith("gradfuzz.strategies")
    if not is_ours or keywords.keys() - {"dtypes", "formats"}:
        raise UsageError(
            f"for_all({cases!r}): give gradfuzz.strategies.cases itself, uncalled, or a "
            "functools.partial of it with dtypes or formats; narrow it further with where="
        )
    dtypes = set(map(parse_dtype, keywords.get("dtypes") or ()))
    wanted = set(map(formats.parse_format, keywords.get("formats") or ()))
    return lambda case: (
        (not dtypes or case.dtype in dtypes)
        and (not wanted or (case.private_formats or {formats.BASE}) <= wanted)
    )
