"""The properties as one assertion on one case, for a plain Hypothesis test."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hypothesis import currently_in_test_context, event, reject
from hypothesis.internal.conjecture import junkdrawer

from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError

Files = Iterable[str | os.PathLike[str]]


def check(
    case: Case,
    *,
    target: str = "auto",
    properties: Iterable[str] | None = None,
    preload: Files = (),
    op_files: Files = (),
) -> None:
    """Assert that the properties hold of `case`, known issues aside.

    It runs in a worker, which starts at the first call and ends with this process. A case that
    cannot be compared is rejected within a Hypothesis test, and is an error outside one.

    Args:
        target: as for `--target`.
        properties: their names. By default all the built-in ones that apply.
        preload: Python files to run in the worker once the target has started.
        op_files: files that declare ops or properties. That of the case's op need not be named.

    Raises:
        AssertionError: with the finding.
        UsageError: if the case is invalid, or cannot be compared and cannot be rejected.
    """
    __tracebackhide__ = True
    if not isinstance(case, Case):
        raise UsageError(f"check({case!r:.60}): give one case, as @given(cases('glu')) draws them")
    preloads, files = _paths("preload", preload), _paths("op_files", op_files)
    with _outside_the_deadline():
        # `gradfuzz.check` is first looked up within a test, and the engine is slow to import.
        from gradfuzz.by_hand.session import report_on

        report = report_on(case, target, properties, preloads, files)
    for text in report.warnings:
        warnings.warn(text, stacklevel=2)
    if report.finding:
        raise AssertionError(report.finding)
    if report.gap and currently_in_test_context():
        event(f"not compared: {report.gap}")
        reject()
    if report.gap:
        raise UsageError(f"this case of {case.op} was not compared: {report.gap}")


def _paths(keyword: str, files: Files) -> tuple[Path, ...]:
    if isinstance(files, str | os.PathLike):
        raise UsageError(f"check({keyword}={files!r}): give a list, as in [{files!r}]")
    paths = tuple(Path(file).resolve() for file in files)
    if missing := [path for path in paths if not path.is_file()]:
        raise UsageError(f"check({keyword}=...): {missing[0]}: no such file")
    return paths


@contextmanager
def _outside_the_deadline() -> Iterator[None]:
    """Starting a worker or compiling a kernel takes seconds, and only the first time.

    Hypothesis would call that flaky. It has no public way to stop its clock, so we add to the time
    spent collecting garbage, which it leaves out. A hang is caught by our own timeout.
    """
    began = time.perf_counter()
    try:
        yield
    finally:
        # Its `exclude_from_timing` does the same, but the releases for Python 3.10 lack that.
        junkdrawer._gc_cumulative_time += time.perf_counter() - began
