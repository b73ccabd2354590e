"""Replaying stored cases, without Hypothesis drawing anything."""

import contextlib
import math
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradfuzz.catalog import find_op
from gradfuzz.engine.bench import Bench
from gradfuzz.engine.judge import Verdict
from gradfuzz.model import formats
from gradfuzz.model.calling import call
from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of, checksum
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.condition import has_non_finite
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.summary import Replayed, ReplayStatus
from gradfuzz.strategies.calls import output_on_cpu
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import ASCEND, TargetInfo


@dataclass
class Replay:
    entry: Replayed
    verdict: Verdict | None = None
    # Each with the known issue that excuses it, if any.
    failures: list[tuple[Failure, KnownIssue | None]] = field(default_factory=list)


def load(path: Path) -> CaseFile:
    file = CaseFile.read(path)
    try:
        find_op(file.op)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return file


def replay(path: Path, file: CaseFile, bench: Bench, *, timeout: float | None = None) -> Replay:
    def result(status: ReplayStatus, detail: str = "") -> Replayed:
        return Replayed(path=str(path), op=file.op, status=status, detail=detail)

    target = bench.judge.target.info
    case = file.case if target.kind in ASCEND else _without_formats(file.case)
    if obstacle := _obstacle(file, target, _checked_values(path, file)):
        return Replay(result("cannot run", obstacle))
    recorded = file.finding
    for _ in range(FLAKY_TRIES if recorded and recorded.flaky else 1):
        verdict = bench.check(case, timeout=timeout, even_if_avoided=True)
        if verdict.failures:
            break
    failures = [
        (failure, bench.excuses.issue_for(verdict, failure)) for failure in verdict.failures
    ]
    if failures and not all(issue for _, issue in failures):
        # Whatever earlier cases did to the worker must not count against this one.
        bench.judge.target.retire()
        if not (recorded and recorded.flaky) and not any(
            f.kind in ("crash", "hang") for f, _ in failures
        ):
            verdict = bench.check(case, timeout=timeout, even_if_avoided=True)
            failures = [(f, bench.excuses.issue_for(verdict, f)) for f in verdict.failures]
            bench.judge.target.retire()
    if bench.excuses.to_avoid(case) or verdict.reply.faulted:
        bench.judge.target.retire()
    if not failures:
        obstacle = _why_no_evidence(verdict.reply)
        return Replay(result("cannot run", obstacle) if obstacle else result("passes"), verdict)
    failure, issue = min(failures, key=lambda pair: pair[1] is not None)
    status: ReplayStatus = "fails"
    if recorded is not None:
        shown = [failure] if issue is None else verdict.failures
        same = any(_same_way(recorded.failure, other) for other in shown)
        status = "still fails" if same else "fails differently"
    entry = result(
        status,
        f"known issue {issue.id}"
        if issue
        else f"{failure.kind} in {failure.result}: {failure.message}",
    )
    entry.known = issue is not None
    return Replay(entry, verdict, failures)


def _why_no_evidence(reply: Reply) -> str | None:
    if reply.excuse:
        return f"{reply.excuse.replace('-', ' ')}: {reply.detail}".rstrip(": ")
    if reply.downgraded:
        return f"the format of {reply.downgraded[0]} was downgraded"
    return reply.fallback and f"{reply.fallback} fell back"


def _same_way(then: Failure, now: Failure) -> bool:
    both_numeric = then.kind in NUMERIC and now.kind in NUMERIC
    return then.signature == now.signature or (both_numeric and then.result == now.result)


def _without_formats(case: Case) -> Case:
    return replace(case, operands=tuple(replace(o, format=formats.NO_CAST) for o in case.operands))


def _obstacle(file: CaseFile, target: TargetInfo, non_finite: bool) -> str | None:
    case = file.case
    if missing := {o.dtype for o in case.operands if o.is_float} - set(target.dtypes):
        return f"this chip has no {missing.pop()}"
    if non_finite and target.saturates:
        return "this chip has no Inf or NaN"
    # Elsewhere a case simply runs without its formats, unless they are what it is about.
    matter = target.kind in ASCEND or (file.finding and file.finding.needs.formats)
    if matter and (lacking := case.private_formats - set(target.formats)):
        return f"it needs format {min(lacking)}"
    return None


def _checked_values(path: Path, file: CaseFile) -> bool:
    """Rejects a case that the op does not take. Returns whether it holds Inf or NaN."""
    op, case = find_op(file.op), file.case
    try:
        estimate = _shape_without_computing(op, case)
        # Only its size is trusted: the meta device runs decompositions, and some misplace an axis.
        if estimate is not None and math.prod(estimate) > max(case.upstream.elements, 1):
            _check_output_shape(case, estimate)
        arrays = arrays_of(op, case)
        _check_output_shape(case, tuple(output_on_cpu(op, case, arrays).shape))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise UsageError(f"{path}: its operands do not fit {op.name}: {error!r}") from None
    if file.checksum is not None and file.checksum != checksum(arrays):
        raise UsageError(f"{path}: its values do not match its checksum; was the file edited?")
    return has_non_finite(arrays)


def _check_output_shape(case: Case, shape: tuple[int, ...]) -> None:
    if shape != case.upstream.shape:
        raise UsageError(f"grad has shape {case.upstream.shape}, but the output has {shape}")


def _shape_without_computing(op: Op, case: Case) -> tuple[int, ...] | None:
    """Sizes among the options, or broadcasting, can make small operands give an absurd output."""
    shapes = {operand.shape for operand in case.inputs}
    could_grow = len(shapes) > 1 and math.prod(o.elements for o in case.inputs) > 2**27
    if could_grow or any(isinstance(value, tuple) for value in case.options.values()):
        # Not every op can run on the meta device.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dtypes = {o.name: getattr(torch, o.dtype) for o in case.inputs}
            meta = {
                o.name: torch.empty(o.shape, dtype=dtypes[o.name], device="meta")
                for o in case.inputs
            }
            return tuple(call(op.reference, meta, case.options).shape)
    return None
