"""Checking a stored case, and saying how that compares with what its file records."""

import math
from dataclasses import replace

from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import to_report
from gradfuzz.engine.purposes import Purpose
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.device_settings import BASELINE
from gradfuzz.model.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.summary import Replayed
from gradfuzz.targets.spec import ASCEND

_MUCH_FURTHER_OFF = 1.5


def replay(
    checker: Checker, name: str, file: CaseFile, purpose: Purpose
) -> tuple[Replayed, Verdict | None]:
    """There is no verdict for a case that this target cannot run."""
    entry = Replayed(path=name, op=file.op, status="cannot run", digest=file.digest)
    if reason := _why_it_cannot_run(checker, file):
        entry.detail = reason
        return entry, None
    verdict, entry.passes = _check_as_often_as_needed(checker, file, purpose)
    if reason := _why_it_is_no_evidence(verdict):
        entry.detail = reason
    elif not verdict.failures:
        entry.status = "passes"
    else:
        _describe_failure(checker, entry, verdict, file.finding)
        _take_over_needs(checker, verdict, file.finding)
    return entry, verdict


def tries_of(recorded: Recorded | None) -> int:
    """How many passes it takes to call a stored finding fixed."""
    if recorded is None:
        return 1
    return recorded.tries or (FLAKY_TRIES if recorded.flaky else 1)


def same_way(then: Failure, now: Failure) -> bool:
    both_numeric = then.kind in NUMERIC and now.kind in NUMERIC
    return then.signature == now.signature or (both_numeric and then.result == now.result)


def _check_as_often_as_needed(
    checker: Checker, file: CaseFile, purpose: Purpose
) -> tuple[Verdict, int]:
    """The last verdict, and how many times the case passed."""
    workers = checker.workers
    case = file.case if workers.info.kind in ASCEND else _without_formats_and_settings(file.case)
    if case.companions:
        # What the earlier call leaves behind must be all that there is.
        workers.refresh(case)
    passes = 0
    for _ in range(tries_of(file.finding)):
        verdict = checker.check(case, purpose)
        # A warning may be the flaky failure at its mildest, so the tries go on after one.
        is_warning = verdict.unexcused and all(map(checker.findings.is_warning, verdict.unexcused))
        if is_warning:
            continue
        if verdict.failures or _why_it_is_no_evidence(verdict):
            break
        passes += 1
    if checker.known.why_avoided(case) and workers.restarts_are_cheap:
        # It may have corrupted memory.
        workers.refresh(case)
    return verdict, passes


def _why_it_cannot_run(checker: Checker, file: CaseFile) -> str | None:
    case = file.case
    info = checker.workers.info
    if missing := {o.dtype for o in case.operands if o.is_float} - set(info.dtypes):
        return f"this chip has no {min(missing)}"
    # Elsewhere a case simply runs without its formats, unless they are what it is about.
    formats_matter = info.kind in ASCEND or (file.finding and file.finding.needs.formats)
    if formats_matter and (lacking := case.private_formats - set(info.formats)):
        return f"it needs format {min(lacking)}"
    needed_settings = (file.finding and file.finding.needs.settings) or {}
    if info.kind not in ASCEND and needed_settings.keys() & case.settings.changed.keys():
        return "it needs a setting of torch_npu"
    if not checker.workers.may_risk_faults and (avoided := checker.known.why_avoided(case)):
        issue = avoided.detail
        return f"known issue {issue} could fault or stall a card; --risky runs it all the same"
    return None


def _why_it_is_no_evidence(verdict: Verdict) -> str | None:
    if gap := verdict.gap:
        return f"{gap.outcome.replace('-', ' ')}: {gap.detail}".rstrip(": ")
    if verdict.failures:
        return None
    if verdict.reply.downgraded:
        return f"the format of {verdict.reply.downgraded[0]} was downgraded"
    if verdict.reply.fallback:
        return f"{verdict.reply.fallback} fell back"
    return None


def _describe_failure(
    checker: Checker, entry: Replayed, verdict: Verdict, recorded: Recorded | None
) -> None:
    shown = verdict.unexcused or list(verdict.issues)
    if recorded is None:
        entry.status = "fails"
    elif any(same_way(recorded.failure, failure) for failure in shown):
        entry.status = "still fails"
    else:
        entry.status = "fails differently"
    if recorded is not None and recorded.kind in NUMERIC:
        entry.milder = _is_milder(shown, recorded) or None
    first = shown[0]
    if verdict.unexcused:
        entry.detail = f"{first.kind} in {first.result}: {first.message}"
        entry.warning = all(map(checker.findings.is_warning, shown))
    else:
        entry.detail = f"known issue {verdict.issues[first].id}"
        entry.known = True


def _is_milder(failures: list[Failure], recorded: Recorded) -> bool:
    if recorded.kind == "wrong-value" and all(each.kind != "wrong-value" for each in failures):
        return True
    # A file has no figure for an error without a limit, such as a NaN.
    then = math.inf if recorded.off_by is None else recorded.off_by
    now = max(failure.off_by for failure in failures)
    return now > 0 and _MUCH_FURTHER_OFF * now < then


def _take_over_needs(checker: Checker, verdict: Verdict, recorded: Recorded | None) -> None:
    """A finding that the case has just opened needs what the file says, until it is examined."""
    if recorded is None or recorded.target != checker.workers.info.kind:
        return
    for failure in to_report(verdict):
        finding = checker.findings.accounting_for(verdict, failure)
        if finding and finding.first_failure is failure and same_way(recorded.failure, failure):
            finding.symptom = finding.symptom.model_copy(update={"needs": recorded.needs})


def _without_formats_and_settings(case: Case) -> Case:
    operands = tuple(replace(operand, format=formats.NO_CAST) for operand in case.operands)
    extras = {
        name: _without_formats_and_settings(extra) if isinstance(extra, Case) else extra
        for name, extra in case.extras.items()
    }
    return replace(case, operands=operands, extras=extras, settings=BASELINE)
