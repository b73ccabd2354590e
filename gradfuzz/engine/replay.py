"""Replaying stored cases, without Hypothesis drawing anything."""

from dataclasses import replace

from gradfuzz.engine.bench import Bench, Checked
from gradfuzz.engine.like import sample_of
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import Replayed, ReplayStatus
from gradfuzz.targets.spec import ASCEND


def replay(name: str, file: CaseFile, bench: Bench) -> tuple[Replayed, Checked | None]:
    """A flaky finding passes only if it passes as often as its flakiness demands."""

    def entry(status: ReplayStatus, detail: str = "", known: bool = False) -> Replayed:
        return Replayed(
            path=name,
            op=file.op,
            status=status,
            detail=detail,
            known=known,
            digest=file.digest,
            passes=passes,
        )

    passes = 0
    shared, recorded = bench.shared, file.finding
    info = shared.judge.workers.info
    case = file.case if info.kind in ASCEND else _without_formats(file.case)
    if obstacle := _obstacle(file, bench):
        return entry("cannot run", obstacle), None
    tries = (recorded.tries or (FLAKY_TRIES if recorded.flaky else 1)) if recorded else 1
    if case.companions:
        # What the earlier call leaves behind must be all that there is.
        shared.judge.workers.refresh()
    for _ in range(tries):
        checked = bench.check(case, even_if_avoided=True)
        if not checked.verdict.failures and not _why_no_evidence(checked.verdict):
            passes += 1
        if not checked.verdict.passed:
            break
    verdict = checked.verdict
    if shared.known.to_avoid(case) and shared.judge.workers.restarts_are_cheap:
        # It may have corrupted memory.
        shared.judge.workers.refresh()
    for hit, bug in checked.hits.items():
        if bug is not None and bug.first is hit:
            bug.first = bug.hit = replace(hit, sample=sample_of(bench.sampler, hit.case))
            if (
                recorded
                and recorded.target == info.kind
                and same_way(recorded.failure, hit.failure)
            ):
                bug.symptom = hit.symptom.model_copy(update={"needs": recorded.needs})
        if bug is not None:
            bug.hits += 1
    if not verdict.failures:
        obstacle = _why_no_evidence(verdict)
        return entry("cannot run", obstacle) if obstacle else entry("passes"), checked
    shown = verdict.unexcused or verdict.failures
    status: ReplayStatus = "fails"
    if recorded is not None:
        same = any(same_way(recorded.failure, failure) for failure in shown)
        status = "still fails" if same else "fails differently"
    if issue := verdict.known.get(shown[0]):
        return entry(status, f"known issue {issue.id}", known=True), checked
    failed = entry(status, f"{shown[0].kind} in {shown[0].result}: {shown[0].message}")
    failed.warning = all(map(shared.is_warning, shown))
    return failed, checked


def _why_no_evidence(verdict: Verdict) -> str | None:
    reply = verdict.reply
    if verdict.excuse:
        return f"{verdict.excuse.replace('-', ' ')}: {verdict.detail}".rstrip(": ")
    if reply.downgraded:
        return f"the format of {reply.downgraded[0]} was downgraded"
    return reply.fallback and f"{reply.fallback} fell back"


def same_way(then: Failure, now: Failure) -> bool:
    both_numeric = then.kind in NUMERIC and now.kind in NUMERIC
    return then.signature == now.signature or (both_numeric and then.result == now.result)


def _without_formats(case: Case) -> Case:
    operands = tuple(replace(operand, format=formats.NO_CAST) for operand in case.operands)
    extras = {k: _without_formats(v) if isinstance(v, Case) else v for k, v in case.extras.items()}
    return replace(case, operands=operands, extras=extras)


def _obstacle(file: CaseFile, bench: Bench) -> str | None:
    case, judge = file.case, bench.shared.judge
    info = judge.workers.info
    if missing := {o.dtype for o in case.operands if o.is_float} - set(info.dtypes):
        return f"this chip has no {missing.pop()}"
    if info.saturates and judge.references.extremes(case).non_finite:
        return "this chip has no Inf or NaN"
    # Elsewhere a case simply runs without its formats, unless they are what it is about.
    matter = info.kind in ASCEND or (file.finding and file.finding.needs.formats)
    if matter and (lacking := case.private_formats - set(info.formats)):
        return f"it needs format {min(lacking)}"
    if not judge.workers.may_risk_faults and (issue := bench.shared.known.to_avoid(case)):
        return f"known issue {issue} could fault or stall a card; --risky runs it all the same"
    return None
