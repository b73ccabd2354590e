"""The excuses for a failure. Each needs evidence, and covers that one failure."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gradfuzz.engine.findings import Findings
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.purposes import EXAMINE, EXPERIMENT, Check, Purpose
from gradfuzz.engine.refusals import Refusals
from gradfuzz.engine.validity import refusal_of_the_cpu
from gradfuzz.engine.verdict import Excuse, Verdict
from gradfuzz.model.case import FROM_BACKWARD_KERNELS, GRADIENTS, LARGE, is_output
from gradfuzz.model.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.model.giant import period_of
from gradfuzz.model.op import find_op
from gradfuzz.model.steps import EARLIER_CALL
from gradfuzz.targets.limits import documented_limit
from gradfuzz.targets.spec import TargetInfo

# It makes the same forward pass as the plain call, so the known issues of that pass hold for it.
_INFERENCE = "inference"


class Excuses:
    def __init__(
        self,
        check: Check,
        info: TargetInfo,
        known: KnownIssues,
        refusals: Refusals,
        findings: Findings,
    ) -> None:
        self._check = check
        self._info = info
        self._known = known
        self._refusals = refusals
        self._findings = findings

    def gather(self, verdict: Verdict, purpose: Purpose) -> Iterator[Verdict]:
        """The verdict with ever more excuses, so that an interruption keeps those found so far."""
        ways: list[Callable[[Verdict, Purpose], Verdict]] = [
            self._by_limits,
            self._by_known_issues,
            self._by_the_cpu,
            self._by_equivalents,
            self._by_refusal if verdict.case.property_name == GRADIENTS else self._by_plain_call,
        ]
        for way in ways:
            if verdict.unexcused:
                verdict = way(verdict, purpose)
                yield verdict

    def _by_limits(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        """A large case may run out of memory, and CANN may refuse what it documents as a limit."""
        error = verdict.error
        if error is None:
            return verdict
        if verdict.out_of_memory and verdict.case.elements > LARGE:
            return verdict.excusing({error: Excuse("out-of-memory", error.message)})
        if verdict.reply.refusal is None:
            return verdict
        limit = documented_limit(verdict.case, self._info, error.result, error.message)
        return verdict.excusing({error: Excuse("unsupported", limit)}) if limit else verdict

    def _by_known_issues(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        readings = [verdict]
        if verdict.case.property_name == _INFERENCE:
            readings.append(replace(verdict, case=verdict.case.plain))
        for reading in readings:
            for failure in verdict.unexcused:
                if issue := self._known.issue_for(reading, failure):
                    verdict = verdict.excusing({failure: Excuse.of(issue)})
        return verdict

    def _by_the_cpu(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        """Nobody has promised an undeclared op in a dtype for which the CPU refuses it too."""
        error = verdict.error
        if error is None or find_op(verdict.case.op).is_declared:
            return verdict
        theirs = refusal_of_the_cpu(period_of(verdict.case.plain))
        # A fault of the device is no refusal, whatever the CPU lacks.
        if theirs is None or (verdict.reply.refusal is None and theirs not in error.message):
            return verdict
        return verdict.excusing({error: Excuse("unsupported", error.message)})

    def _by_equivalents(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        """A property may name plain calls that its own call comes down to."""
        for equivalent in verdict.equivalents:
            if verdict.is_fatal or not verdict.unexcused:
                break
            for theirs, issue in self._check(equivalent, EXPERIMENT).issues.items():
                for ours in verdict.unexcused:
                    if ours.result == theirs.result and issue.describes(ours, verdict.failures):
                        verdict = verdict.excusing({ours: Excuse.of(issue)})
        return verdict

    def _by_refusal(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        error = verdict.error
        if error is None or error in verdict.excuses or verdict.reply.refusal is None:
            return verdict
        if purpose.believes_refusals:
            return verdict.excusing({error: Excuse("unsupported", error.message)})
        excuse = self._refusals.excuse_for(verdict)
        return verdict.excusing({error: excuse}) if excuse else verdict

    def _by_plain_call(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        """What also goes wrong in one forward and backward pass is not this property's finding.

        The plain call has a verdict of its own, and is recorded like any other case.
        """
        has_leak = any(failure.kind == "leak" for failure in verdict.failures)
        if verdict.is_fatal or verdict.out_of_memory or has_leak:
            # To run it again would cost another worker. Confirming tries the plain call first.
            return verdict
        plain = self._check_plain_call(verdict, EXAMINE if purpose.records else EXPERIMENT)
        for failure in verdict.unexcused:
            causes = [c for c in plain.failures if self._follows(failure, verdict, c, plain)]
            unexcused = [cause for cause in causes if cause not in plain.excuses]
            if unexcused:
                verdict = replace(verdict, shown_by_plain=verdict.shown_by_plain | {failure})
                self._findings.note_suspect(plain, unexcused[0], verdict)
            elif causes and not _is_another_answer(failure, verdict, plain):
                verdict = verdict.excusing({failure: plain.excuses[causes[0]]})
        return verdict

    def _check_plain_call(self, verdict: Verdict, purpose: Purpose) -> Verdict:
        case = verdict.case.plain
        draft = verdict.draft and verdict.draft.plain
        if verdict.error and verdict.error.result == EARLIER_CALL:
            # The case's own call was never made.
            case, draft = verdict.case.companions[0].plain, None
        # A fault that is known to come and go may spare one plain pass by chance.
        tries = FLAKY_TRIES if self._findings.has_flaky_gradients(case.op) else 1
        for _ in range(tries):
            plain = self._check(case, purpose, draft=draft)
            if not plain.passed:
                break
        return plain

    def _follows(self, failure: Failure, verdict: Verdict, cause: Failure, plain: Verdict) -> bool:
        """Whether the plain call's `cause` accounts for the property's `failure`."""
        if failure.kind == "error":
            # The stage has another name under each property, so it is the words that tell.
            both_refused = plain.gap is not None and verdict.reply.refusal is not None
            return cause.kind == "error" and (failure.words == cause.words or both_refused)
        is_excused = cause in plain.excuses
        if failure.kind == "biased":
            # Errors that leave the bound may well lean, but a lean is never just a warning.
            is_warning = not is_excused and self._findings.is_warning(cause)
            return cause.kind == "imprecise" and cause.result == failure.result and not is_warning
        if not failure.is_no_worse_than(cause):
            return False
        # A result that comes twice has a label after an @.
        result = failure.result.partition("@")[0]
        if failure.kind in ("wrong-shape", "wrong-dtype"):
            # A tangent has the shape and the dtype of its output.
            result = result.removesuffix(".tangent")
        if not result.endswith(FROM_BACKWARD_KERNELS):
            return result == cause.result
        # These are computed from the gradient's kernel, and may be from the output too. A known
        # issue in the output does not say that they are, so it excuses nothing here.
        return cause.result.endswith(".grad") or (is_output(cause.result) and not is_excused)


def _is_another_answer(failure: Failure, verdict: Verdict, plain: Verdict) -> bool:
    """Whether inference gives other values than the plain call, whose excuse is for its own."""
    if verdict.case.property_name != _INFERENCE or failure.kind not in NUMERIC:
        return False
    ours, theirs = (each.reply.results[failure.result] for each in (verdict, plain))
    return not (ours and theirs and np.array_equal(ours[1], theirs[1], equal_nan=True))
