"""The properties as one assertion on one case, for a plain Hypothesis test."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hypothesis import currently_in_test_context, event, reject

from gradfuzz.by_hand.checker import checker_for
from gradfuzz.catalog import file_of, find_op, load_op_files, select_properties
from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.property import Property
from gradfuzz.store.validation import check_case
from gradfuzz.targets.spec import TargetSpec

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
    files = _paths("op_files", op_files)
    with _outside_the_deadline():
        load_op_files(files)
        op, claims = find_op(case.op), _chosen(properties)
        check_case(op, case)
        files = tuple(dict.fromkeys(files if op.built_in else (*files, file_of(op))))
        spec = TargetSpec(target, preload=_paths("preload", preload), op_files=files)
        result = checker_for(spec).check(case, claims)
    for text in result.warnings:
        warnings.warn(text, stacklevel=2)
    if result.finding:
        raise AssertionError(result.finding)
    if result.gap and currently_in_test_context():
        event(f"not compared: {result.gap}")
        reject()
    if result.gap:
        raise UsageError(f"this case of {case.op} was not compared: {result.gap}")


def _chosen(names: Iterable[str] | None) -> list[Property]:
    if names is None:
        return [claim for claim in select_properties(None) if claim.built_in]
    return select_properties(names if isinstance(names, str) else ",".join(names))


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

    Hypothesis would call that flaky. It has no public way to stop its clock, so on a release that
    lacks this one, a test needs `deadline=None`. A hang is caught by our own timeout.
    """
    began = time.perf_counter()
    try:
        yield
    finally:
        with suppress(ImportError):
            from hypothesis.internal.conjecture.junkdrawer import exclude_from_timing

            exclude_from_timing(time.perf_counter() - began)
