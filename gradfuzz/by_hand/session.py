"""For `gradfuzz.check`: a target that stays up, and checks single cases as a run would."""

import atexit
import contextlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any

from hypothesis import strategies as st

from gradfuzz.catalog import file_of, find_op, load_op_files, select_properties
from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import EXPERIMENT
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.verdict import Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.model.property import Property
from gradfuzz.reports.text import describe
from gradfuzz.reports.wording import MARKS
from gradfuzz.run.local import launcher
from gradfuzz.store.corpus import corpus_folders, known_files
from gradfuzz.store.known import read_known
from gradfuzz.store.summary import COMPARED
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.drawing import draw_with
from gradfuzz.targets.spec import TargetSpec

# What a property draws may not suit the case, as a tiled buffer does not suit base formats.
_DRAWS_TRIED = 8


@dataclass
class Report:
    """What `gradfuzz.check` has to tell its caller."""

    finding: str = ""
    # Why nothing was compared.
    gap: str = ""
    warnings: list[str] = field(default_factory=list)


class Session:
    def __init__(self, workers: Workers) -> None:
        spec = workers.spec
        issues = read_known(known_files(corpus_folders(())))
        self._info = workers.info
        self._remarks = [spec.remark] if spec.remark else []
        self._checker = Checker(
            workers, issues, imprecise_warns=spec.kind == "npu", say=self._remarks.append
        )

    def report_on(self, case: Case, properties: list[Property]) -> Report:
        report = Report(gap=self._why_not_taken(case))
        if not report.gap:
            self._check_each(case, properties, report)
        report.warnings += self._remarks
        self._remarks.clear()
        return report

    def _check_each(self, case: Case, properties: list[Property], report: Report) -> None:
        """Stops at the first finding. `gradients` goes first, as the others' findings need more."""
        gaps = []
        was_compared = False
        for property in sorted(properties, key=lambda property: property.name != GRADIENTS):
            if not property.where(case.plain):
                continue
            verdict = self._verdict_of(property, case)
            for failure in verdict.unexcused:
                text = describe(verdict.case, failure, self._info.label, {})
                if not self._checker.findings.is_warning(failure):
                    report.finding = text
                    return
                report.warnings.append(text)
            if verdict.outcome in (*COMPARED, "uninformative"):
                was_compared = True
            elif verdict.outcome != "not-applicable":
                meaning = MARKS[verdict.outcome].meaning
                gaps.append(f"{meaning}: {verdict.detail}" if verdict.detail else meaning)
                if property.name == GRADIENTS:
                    # The call itself does not run, so what else passes is no evidence.
                    break
        if not was_compared:
            report.gap = gaps[0] if gaps else "none of the chosen properties applies to it"

    def _verdict_of(self, property: Property, case: Case) -> Verdict:
        for variant in _under(property, case):
            verdict = self._checker.check(variant, EXPERIMENT)
            if verdict.outcome != "not-applicable":
                break
        return verdict

    def _why_not_taken(self, case: Case) -> str:
        info = self._info
        if lacking := sorted(case.private_formats - set(info.formats)):
            return f"{info.label} has no format {lacking[0]}; use cases(..., formats=[0])"
        if dtypes := sorted({o.dtype for o in case.operands if o.is_float} - set(info.dtypes)):
            return f"{info.label} has no {dtypes[0]}"
        if info.saturates and self._checker.references.extremes(case).non_finite:
            return f"{info.label} has no Inf or NaN"
        return ""


def _under(property: Property, case: Case) -> Iterator[Case]:
    """What else the property draws follows from the case, so that a case always ends alike."""
    if property.name == case.property_name:
        yield case
        return
    plain = case.plain

    def draw_extras(draw: st.DrawFn) -> dict[str, Any]:
        return {name: draw(strategy) for name, strategy in property.extras.items()}

    rng = Random(zlib.crc32(f"{property.name} {plain!r}".encode()))
    for _ in range(_DRAWS_TRIED if property.extras else 1):
        drawn = draw_with(rng, draw_extras, f"property {property.name!r}")
        extras = {name: each(plain) if callable(each) else each for name, each in drawn.items()}
        yield replace(plain, property_name=property.name, extras=extras)


def report_on(
    case: Case,
    target: str,
    property_names: Iterable[str] | None,
    preload: tuple[Path, ...],
    op_files: tuple[Path, ...],
) -> Report:
    load_op_files(op_files)
    op = find_op(case.op)
    properties = _chosen(property_names)
    check_case(op, case)
    if not op.built_in and file_of(op) not in op_files:
        op_files = (*op_files, file_of(op))
    spec = TargetSpec(target, preload=preload, op_files=op_files)
    return _session_for(spec).report_on(case, properties)


def _chosen(names: Iterable[str] | None) -> list[Property]:
    if names is None:
        return [property for property in select_properties(None) if property.built_in]
    return select_properties(names if isinstance(names, str) else ",".join(names))


# A target that did not start is not tried again for each case that Hypothesis shrinks to.
_sessions: dict[TargetSpec, Session | GradfuzzError] = {}


def _session_for(spec: TargetSpec) -> Session:
    """One for each target and set of files, until this process ends."""
    if spec not in _sessions:
        try:
            with contextlib.ExitStack() as stack:
                clock = Clock()
                launch = stack.enter_context(launcher(clock))
                _sessions[spec] = Session(Workers(spec.resolved(), launch, clock))
                atexit.register(stack.pop_all().close)
        except GradfuzzError as error:
            _sessions[spec] = error
    session = _sessions[spec]
    if isinstance(session, GradfuzzError):
        raise session.with_traceback(None)
    return session
