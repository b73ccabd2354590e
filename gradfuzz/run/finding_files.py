"""Turning a finding into its entry in the summary, its case file and its script."""

import math
from dataclasses import replace

from gradfuzz.catalog import find_op
from gradfuzz.engine.findings import Finding
from gradfuzz.model.case import Case
from gradfuzz.model.chips import family_of
from gradfuzz.model.failure import CannStandard, Failure
from gradfuzz.model.op import BUILT_IN
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.subscripts import without_data
from gradfuzz.reports.picture import picture_of
from gradfuzz.reports.script import script_for
from gradfuzz.reports.text import describe, describe_standard, describe_without_values
from gradfuzz.reports.wording import listed
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.needs import Needs
from gradfuzz.store.summary import KNOWN_FOLDER, FindingSummary, Picture
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import COMPATIBLE_IMPL, TargetInfo, TargetSpec

_MOST_MODULES_NAMED = 2
_PLAIN_VALUES = frozenset(range(-4, 5))
_MOST_LAUNCHES_NAMED = 4


def summary_and_files(
    finding: Finding, spec: TargetSpec, info: TargetInfo, *, from_own_cases: bool = False
) -> tuple[FindingSummary, dict[str, str]]:
    """The files are given as their texts, by name.

    `from_own_cases` says that it may have come from a call that the user recorded or stored.
    """
    case = finding.case
    failure = finding.failure
    issue = finding.issue
    recorded = _recorded(finding, info)
    recorded.own_values = from_own_cases and not _has_only_plain_values(case)
    file = CaseFile.of(case, finding=recorded)
    path = f"{KNOWN_FOLDER}/{file.stem}" if issue else file.stem
    standard = _standard(failure, own_values=recorded.own_values)
    lines = {
        "module": _modules(finding),
        "CANN": describe_standard(standard) if standard else "",
        "kernels": "; ".join(map(str, finding.verdict.reply.launches[:_MOST_LAUNCHES_NAMED])),
        "at fault": finding.symptom.kernel or "",
        "needs": "; ".join(finding.needs_in_words),
        "note": "; ".join(_remarks(finding, info)),
    }
    summary = FindingSummary(
        op=case.op,
        kind=failure.kind,
        status="known" if issue else "new",
        case=f"{path}.json",
        elements=case.elements,
        property=case.property_name,
        flaky=_is_flaky(finding),
        result=failure.result,
        script=f"{path}.py",
        report=describe(file.case, failure, info.label, lines),
        replay_options=replay_options(spec),
        symptom=None if issue else finding.symptom.model_copy(),
        digest=file.digest,
        tries=finding.tries,
        shrunk=finding.symptom.shrunk,
        issue=issue.id if issue else None,
        reason=issue.reason if issue else None,
        predicted=issue.predicted if issue else None,
        picture=_picture(finding),
        modules=finding.modules or finding.near_modules or None,
        cann_standard=standard,
    )
    if recorded.own_values:
        summary.report_without_values = describe_without_values(case, failure, info.label, lines)
    script = script_for(
        file,
        finding.verdict.request or Request(case.plain, {}),
        failure,
        spec,
        info,
        tries=finding.tries,
        replay_options=summary.replay_options,
    )
    return summary, {summary.case: file.text(), summary.script: script}


def replay_options(target: TargetSpec) -> list[str]:
    """What `gradfuzz replay` needs to meet the same target again."""
    words = ["--target", target.name]
    if target.chip:
        words += ["--chip", target.chip]
    if target.jit is not None:
        words.append("--jit" if target.jit else "--no-jit")
    for path in target.preload:
        words += ["--preload", str(path)]
    for path in target.op_files:
        words += ["--op-file", str(path)]
    return words


def _recorded(finding: Finding, info: TargetInfo) -> Recorded:
    """What the case file says of the failure."""
    op = finding.case.op
    recorded = _failure_alone(finding.failure, info)
    recorded.chip = family_of(info.chip)
    recorded.jit = info.jit
    recorded.own_op = op in BUILT_IN and not find_op(op).built_in
    is_shrunk = finding.symptom.shrunk or finding.failure.kind == "leak"
    recorded.examined = is_shrunk and finding.symptom.needs is not None
    off_by = max(failure.off_by for failure in (finding.failure, *finding.verdict.unexcused))
    recorded.off_by = off_by if 0 < off_by < math.inf else None
    if finding.issue:
        return recorded
    recorded.needs = finding.symptom.needs or Needs()
    recorded.flaky = _is_flaky(finding)
    recorded.tries = finding.tries if finding.tries > 1 else None
    recorded.also = sorted(finding.symptom.also)
    # `keep --known` must accept the case's other failures too. Those of its own kind are in `also`.
    others = [other for other in finding.verdict.unexcused if other != finding.failure]
    recorded.others = [_failure_alone(o, info) for o in others if o.result not in recorded.also]
    return recorded


def _standard(failure: Failure, *, own_values: bool) -> CannStandard | None:
    """The error of a zero is the right value itself, so of a model's only the size is told."""
    standard = failure.cann_standard
    if standard is None or standard.max_error is None or not own_values:
        return standard
    return replace(standard, max_error=float(f"{standard.max_error:.0e}"))


def _failure_alone(failure: Failure, info: TargetInfo) -> Recorded:
    return Recorded(
        kind=failure.kind, result=failure.result, message=failure.message, target=info.kind
    )


def _has_only_plain_values(case: Case) -> bool:
    """Whether they are all small whole numbers, as shrinking leaves them wherever it can."""
    if not find_op(case.op).is_declared and without_data(case.options) != case.options:
        return False
    operands = [operand for call in (case, *case.companions) for operand in call.operands]
    return all(_are_plain(operand.values) for operand in operands)


def _are_plain(values: tuple[float, ...] | Recipe) -> bool:
    if not isinstance(values, Recipe):
        return all(value in _PLAIN_VALUES for value in values)
    ends = values.offset - values.scale, values.offset + values.scale
    placed = [value for _, value in values.placed]
    return values.distribution == "whole" and _are_plain((*ends, *values.specials, *placed))


def _has_run_again(finding: Finding) -> bool:
    return finding.is_confirmed or bool(finding.needs_in_words)


def _is_flaky(finding: Finding) -> bool:
    return finding.tries > 1 and _has_run_again(finding)


def _modules(finding: Finding) -> str:
    if finding.modules:
        return listed(finding.modules, brief=False, most=_MOST_MODULES_NAMED)
    if finding.near_modules:
        named = listed(finding.near_modules, brief=False, most=_MOST_MODULES_NAMED)
        return f"{named} (in a neighbour of the call, not in the call itself)"
    return ""


def _remarks(finding: Finding, info: TargetInfo) -> list[str]:
    if finding.issue:
        return []
    remarks = []
    if not _has_run_again(finding):
        remarks.append("unconfirmed: its case has not been run again")
    elif finding.is_confirmed and finding.tries > 1:
        remarks.append("flaky: it does not fail every time")
    if not finding.symptom.shrunk and finding.failure.kind != "leak":
        remarks.append("not fully shrunk")
    if COMPATIBLE_IMPL in info.options:
        remarks.append(f"seen with {COMPATIBLE_IMPL}=1: set that for a replay too")
    return remarks


def _picture(finding: Finding) -> Picture | None:
    """Where the wrong elements lay before shrinking."""
    first = finding.first_failure
    if finding.issue or first.wrong is None or first.is_sampled:
        return None
    return picture_of(first.wrong)
