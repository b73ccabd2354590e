"""Running one stored case afresh, to learn all that a report to someone else has to say."""

import warnings

from gradfuzz.catalog import find_op, find_steps
from gradfuzz.engine.check import Checker
from gradfuzz.engine.explain import Explainer
from gradfuzz.engine.purposes import REPLAY
from gradfuzz.engine.replay import replay, same_way, tries_of
from gradfuzz.engine.reproducer import Reproducer
from gradfuzz.engine.schedule import at_once, until
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.dtypes import Array
from gradfuzz.model.errors import GradfuzzError
from gradfuzz.model.failure import Failure
from gradfuzz.model.steps import forward_and_backward
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.reference import NoReferenceError, Reference
from gradfuzz.reports.issue import Evidence
from gradfuzz.store.casefile import CaseFile
from gradfuzz.targets.messages import Request

# For the experiments on what the failure needs. Those that are done by then are reported.
_EXPLAINING_SECONDS = 60.0
# Up to this size the reference's results are few enough to list.
_LISTED_ELEMENTS = 32


class NoFailureError(GradfuzzError):
    """The case did not show its failure, so there is nothing to report."""


def evidence_of(file: CaseFile, checker: Checker) -> Evidence:
    """A known issue is reported like any other failure. What one avoids is still avoided."""
    workers = checker.workers
    entry, verdict = replay(checker, "", file, REPLAY)
    if verdict is None or entry.status in ("passes", "cannot run"):
        detail = f": {entry.detail}" if entry.detail else ""
        raise NoFailureError(f"it {entry.status} on {workers.info.label}{detail}")
    failure = _chosen(file, verdict, workers.info.label)
    request = verdict.request or Request(verdict.case.plain, {})
    issue = verdict.issues.get(failure)
    # The experiments must see this failure, and no other known one.
    while excusing := checker.known.issue_for(verdict, failure):
        checker.known.use(other for other in checker.known.issues if other is not excusing)
    needs, tries = _needs_and_tries(checker, verdict, failure)
    errors = [other.result for other in verdict.reply.failures if other.kind == "error"]
    return Evidence(
        verdict.case,
        failure,
        request,
        workers.spec,
        workers.info,
        needs=needs,
        tries=max(tries, tries_of(file.finding)),
        right=_right_results(request),
        cause=issue.cause if issue else None,
        fallback=verdict.reply.fallback,
        first_seen_on=file.finding.target if file.finding else None,
        raises=errors[0] if errors and failure.kind != "error" else None,
        launches=tuple(map(str, verdict.reply.launches)),
    )


def _chosen(file: CaseFile, verdict: Verdict, target: str) -> Failure:
    """The failure that the file records, or without one the case's first."""
    failures = [*verdict.unexcused, *verdict.issues]
    if file.finding is None:
        return failures[0]
    for failure in failures:
        if same_way(file.finding.failure, failure):
            return failure
    raise NoFailureError(
        f"it fails differently on {target}: {failures[0].kind} in {failures[0].result}. "
        "To report that, export the case that `gradfuzz replay --no-known` saves"
    )


def _needs_and_tries(checker: Checker, verdict: Verdict, failure: Failure) -> tuple[list[str], int]:
    """What the failure needs, in words, and how many passes it takes to call it fixed."""
    # Each experiment on a hang or a leak would take as long as the failure does.
    if failure.kind in ("hang", "leak"):
        return [], 1
    clock = checker.workers.clock
    end = clock.now() + _EXPLAINING_SECONDS
    finding = checker.findings.new_finding(verdict, failure)
    reproducer = Reproducer(checker, finding)
    explainer = Explainer(checker, reproducer, finding)
    if reproducer.confirm(finding.case, None):
        at_once(until(lambda: clock.now() > end, explainer.explain()))
    return explainer.in_words, reproducer.tries


def _right_results(request: Request) -> dict[str, Array]:
    case = request.case
    op = find_op(case.op)
    # The reference can take only the steps that have no arguments.
    own_steps = request.steps is not None and not request.arguments
    if case.elements > _LISTED_ELEMENTS or "mistake" in request.arguments:
        return {}
    steps = find_steps(*request.steps) if request.steps and own_steps else forward_and_backward
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reference = Reference(op, case, arrays_of(op, case), steps)
    except NoReferenceError:
        return {}
    # A random op has no one right result.
    results = {} if reference.is_random else reference.results
    return {name: result.value for name, result in results.items() if result is not None}
