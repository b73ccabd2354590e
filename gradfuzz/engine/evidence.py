"""Running one stored case afresh, to learn all that a report to someone else has to say."""

import warnings

from gradfuzz.catalog import find_op, find_steps
from gradfuzz.engine.bench import Bench, Shared
from gradfuzz.engine.bugs import Bugs, Hit
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.device import Judge
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.like import sample_of
from gradfuzz.engine.replay import replay, same_way
from gradfuzz.engine.reproducer import Reproducer
from gradfuzz.engine.sampler import Sampler, support_of
from gradfuzz.engine.tally import Tally
from gradfuzz.engine.triage import Triage
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.dtypes import Array
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.model.failure import FLAKY_TRIES, Failure
from gradfuzz.model.steps import forward_and_backward
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.reference import NoReferenceError, Reference
from gradfuzz.reports.issue import Evidence
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.summary import OpSummary
from gradfuzz.store.symptom import Symptom
from gradfuzz.targets.messages import Request

# For the experiments on what the failure needs. Those that are done by then are reported.
_TRIAGE_SECONDS = 60.0
# Up to this size the reference's results are few enough to list.
_LISTED_ELEMENTS = 32


class NoFailureError(GradfuzzError):
    """The case did not show its failure, so there is nothing to report."""


def evidence_of(file: CaseFile, judge: Judge, clock: Clock, issues: list[KnownIssue]) -> Evidence:
    """A known issue is reported like any other failure. What one avoids is still avoided."""
    workers, op = judge.workers, find_op(file.op)
    known = KnownIssues(issues, judge, _ignore)
    shared = Shared(clock, judge, known, Bugs(_ignore), {}, imprecise_warns=False)
    sampler = Sampler(op, support_of(op, workers.info), op.name, None)
    bench = Bench(shared, sampler, Tally(OpSummary(op=op.name), clock.now, has_gradients=True))
    entry, checked = replay("", file, bench)
    if checked is None or not checked.verdict.failures:
        detail = f": {entry.detail}" if entry.detail else ""
        raise NoFailureError(f"it {entry.status} on {workers.info.label}{detail}")
    verdict, recorded = checked.verdict, file.finding
    failure = _chosen(file, verdict, workers.info.label)
    request, issue = verdict.request or Request(verdict.case.plain, {}), verdict.known.get(failure)
    # The experiments must see this failure, and no other known one.
    while excuse := known.issue_for(verdict, failure):
        known.issues.remove(excuse)
    needs, tries = _needs(bench, verdict, failure)
    if recorded is not None:
        tries = max(tries, recorded.tries or (FLAKY_TRIES if recorded.flaky else 1))
    errors = [other.result for other in verdict.reply.failures if other.kind == "error"]
    return Evidence(
        verdict.case,
        failure,
        request,
        workers.spec,
        workers.info,
        needs=needs,
        tries=tries,
        right=_right_results(request),
        cause=issue.reason if issue else None,
        fallback=verdict.reply.fallback,
        first_seen_on=recorded.target if recorded else None,
        raises=errors[0] if errors and failure.kind != "error" else None,
    )


def _ignore(news: object) -> None:
    pass


def _chosen(file: CaseFile, verdict: Verdict, target: str) -> Failure:
    """The failure that the file records, or without one the case's first."""
    failures = [*verdict.unexcused, *verdict.failures]
    if file.finding is None:
        return failures[0]
    for failure in failures:
        if same_way(file.finding.failure, failure):
            return failure
    raise NoFailureError(
        f"it fails differently on {target}: {failures[0].kind} in {failures[0].result}. "
        "To report that, export the case that `gradfuzz replay --no-known` saves"
    )


def _needs(bench: Bench, verdict: Verdict, failure: Failure) -> tuple[list[str], int]:
    """And how many passes it takes to call the failure fixed."""
    shared, case = bench.shared, verdict.case
    symptom = Symptom.of(case, failure, shared.judge.references.extremes(case))
    hit = Hit(case, failure, symptom, sample_of(bench.sampler, case), verdict.request)
    reproducer = Reproducer(bench, hit)
    triage = Triage(hit, reproducer, bench, shrunk=False)
    # Each experiment on a hang or a leak would take as long as the failure does.
    if failure.kind not in ("hang", "leak"):
        with shared.clock.share(_TRIAGE_SECONDS):
            if reproducer.confirm(case):
                triage.run()
    return triage.phrases, reproducer.tries


def _right_results(request: Request) -> dict[str, Array]:
    case, op = request.case, find_op(request.case.op)
    # The reference can take only the steps that have no arguments.
    own_steps = request.steps is not None and not request.arguments
    if case.elements > _LISTED_ELEMENTS or "mistake" in request.arguments:
        return {}
    steps = find_steps(*request.steps) if request.steps and own_steps else forward_and_backward
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = Reference(op, case, arrays_of(op, case), steps).results
    except NoReferenceError:
        return {}
    return {name: result.value for name, result in results.items() if result is not None}
