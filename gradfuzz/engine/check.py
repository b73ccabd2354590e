"""The one path. Every case runs through `Checker.check`, and no property runs anywhere else."""

import re
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hypothesis.errors import UnsatisfiedAssumption

from gradfuzz.catalog import find_op, find_property
from gradfuzz.engine.assertions import Skipped
from gradfuzz.engine.device import Device
from gradfuzz.engine.excuses import Excuses
from gradfuzz.engine.findings import Finding, Findings
from gradfuzz.engine.health import Health
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.purposes import Purpose
from gradfuzz.engine.references import References
from gradfuzz.engine.refusals import Refusals
from gradfuzz.engine.schedule import Schedule
from gradfuzz.engine.seeds import source_for
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.engine.tally import Tallies
from gradfuzz.engine.validity import why_not_checkable
from gradfuzz.engine.verdict import Excuse, Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.model.failure import Failure
from gradfuzz.model.giant import is_giant
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.store.known import KnownIssue
from gradfuzz.strategies.draft import Draft
from gradfuzz.targets.room import why_no_room

_LONGEST_ASSERTION = 400
_NOT_APPLICABLE = Excuse("not-applicable")


class Checker:
    """It holds all that a run has learnt about its target."""

    def __init__(
        self,
        workers: Workers,
        issues: list[KnownIssue],
        *,
        imprecise_warns: bool = False,
        host_workers: int = 1,
        say: Callable[[str], None] = lambda note: None,
        on_change: Callable[[set[str]], None] = lambda ops: None,
    ) -> None:
        """`host_workers` processes may each want this host's memory for a giant case at once."""
        self.workers = workers
        self.host_workers = host_workers
        self.schedule = Schedule(workers.clock)
        self.references = References(workers.clock.pulse)
        self.sources: dict[str, Source] = {}
        self.tallies = Tallies()
        self.findings = Findings(
            self.references, self._progress_of, on_change, imprecise_warns=imprecise_warns
        )
        self.known = KnownIssues(issues, self.check, workers, self.references, say)
        self.health = Health(self.check, workers, self.schedule, self.findings, self.known)
        self._refusals = Refusals(self.check, workers, self.source_of)
        self._excuses = Excuses(self.check, workers.info, self.known, self._refusals, self.findings)

    def check(
        self,
        case: Case,
        purpose: Purpose,
        *,
        draft: Draft | None = None,
        role: str = "main",
        timeout: float | None = None,
    ) -> Verdict:
        """Checks the case's property. `draft` is what the case was made from, for shrinking it."""
        began = self.workers.clock.now()
        # Skip it, with an excuse, if it cannot run.
        verdict = Verdict(case, draft, skipped=self._why_to_skip(case, purpose))
        if verdict.skipped is None:
            # Run the property, and look for an excuse for each failure.
            verdict = self._run_and_excuse(verdict, purpose, role, timeout)
        # Record each failure that is left.
        findings = self._record(verdict, purpose)
        # Count the verdict, and replace the worker if the case has spoilt it.
        if purpose.counts:
            verdict = replace(verdict, leeway=self.known.leeway_for(verdict))
        self._count(verdict, purpose, findings)
        if purpose.excuses:
            self._learn_from(verdict)
            self.health.recover(verdict, findings)
        if purpose.counts:
            self.health.charge(verdict, findings, began)
        return verdict

    def source_of(self, op: str) -> Source:
        """A run sets those of the ops that it searches. Any other op gets all that it takes."""
        if op not in self.sources:
            found = find_op(op)
            self.sources[op] = source_for(found, support_of(found, self.workers.info))
        return self.sources[op]

    def _why_to_skip(self, case: Case, purpose: Purpose) -> Excuse | None:
        calls = (case, *case.companions)
        has_giant = any(is_giant(call.elements) or call.repeats for call in calls)
        if has_giant and case.property_name != GRADIENTS:
            # Other properties look at whole tensors, which a giant case never brings back.
            return _NOT_APPLICABLE
        # The other processes are searching too, and may want as much memory at the same moment.
        sharing_memory = self.host_workers if purpose.saves_time else 1
        if no_room := why_no_room(case, self.workers.info, sharing_memory):
            return Excuse("out-of-memory", no_room)
        if self.workers.info.saturates and self.references.extremes(case).non_finite:
            return Excuse("unsupported", "this chip has no Inf or NaN")
        if purpose.avoids and (avoided := self.known.why_avoided(case)):
            return avoided
        if purpose.saves_time:
            in_vain = self._refusals.meet(case) or self.health.why_to_skip(case)
            if in_vain:
                return in_vain
        return why_not_checkable(case, self.references)

    def _run_and_excuse(
        self, blank: Verdict, purpose: Purpose, role: str, timeout: float | None
    ) -> Verdict:
        if purpose.saves_time:
            timeout = self.health.timeout_for(blank.case)
        device = Device(
            blank,
            self.workers,
            self.references,
            role=role,
            timeout=timeout,
            why_avoided=self.known.why_avoided if purpose.avoids else lambda case: None,
        )
        card = self.workers.card
        self.workers.wait_for(role, blank.case)
        try:
            with self.workers.clock.finishing(), card.during_a_check():
                _run_property(device)
                if not (device.verdict.failures and purpose.excuses):
                    return device.verdict
                for excused in self._excuses.gather(device.verdict, purpose):
                    device.verdict = excused
                was_upset = card.weigh(device.verdict)
        except BaseException:
            # No signal or error of our own may lose a failure that has been seen.
            self._record(_with_all_that_was_seen(device.verdict), purpose)
            raise
        if not was_upset:
            return device.verdict
        # Another process stopped the case, so it has not had its run yet.
        with card.alone():
            return self._run_and_excuse(blank, purpose, role, timeout)

    def _record(self, verdict: Verdict, purpose: Purpose) -> list[Finding]:
        if not (purpose.records and verdict.failures):
            return []
        return list(self.findings.record(verdict).values())

    def _count(self, verdict: Verdict, purpose: Purpose, findings: list[Finding]) -> None:
        if not purpose.counts and verdict.case.op not in self.tallies:
            # A known issue's own case may be of an op that this run was not asked about.
            return
        tally = self.tallies[verdict.case.op]
        if not purpose.counts:
            tally.count_rerun(verdict)
            return
        for finding in findings:
            finding.hits += 1
        tally.count(verdict, findings)

    def _learn_from(self, verdict: Verdict) -> None:
        if verdict.passed and verdict.case.property_name == GRADIENTS:
            self.health.note_pass(verdict)
            for revoked in self._refusals.note_pass(verdict):
                self.findings.record(revoked)

    def _progress_of(self, op: str) -> tuple[int, float]:
        """The number of the op's case that is under way, and the seconds spent on the op."""
        return self.tallies[op].summary.cases + 1, self.schedule.seconds_on(op)


def _run_property(device: Device) -> None:
    """Leaves in `device.verdict` how the property ended."""
    case = device.verdict.case
    property = find_property(case.property_name)
    try:
        # An edit may take a case out of what a user's property holds for.
        if not (property.built_in or property.where(case.plain)):
            raise NotApplicable
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            property.test(case.plain, device, **case.extras)
    except Falsified as falsified:
        device.report(*falsified.failures)
    except AssertionError as error:
        device.report(Failure("violation", "assert", _assertion_text(error, property.source)))
    except Skipped as skipped:
        device.verdict = _skipped(device.verdict, skipped.excuse)
    except (NotApplicable, UnsatisfiedAssumption):
        device.verdict = _skipped(device.verdict, _NOT_APPLICABLE)
    except Exception as error:
        if property.built_in or isinstance(error, GradfuzzError):
            raise
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"property {property.name!r} raised {cause}") from error


def _with_all_that_was_seen(verdict: Verdict) -> Verdict:
    """A property that is cut short may have found a wrong value, and not have raised it yet."""
    if verdict.failures or verdict.comparison is None:
        return verdict
    return replace(verdict, failures=tuple(verdict.comparison.failures))


def _skipped(verdict: Verdict, excuse: Excuse) -> Verdict:
    """The excuse covers an error that ended the property. What was wrong before stays wrong."""
    errors = [failure for failure in verdict.failures if failure.kind == "error"]
    return replace(verdict, skipped=excuse).excusing(dict.fromkeys(errors, excuse))


def _assertion_text(error: AssertionError, source: Path) -> str:
    """The property's own line, then the evidence. The line is the same with pytest as without."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).resolve() == source]
    statement = (own or frames)[-1].line or "assert"
    # Under pytest the user's message is followed by its analysis, which is full of addresses.
    evidence = re.split(r"\nassert |\n \+ +where ", str(error))[0]
    text = f"{statement.partition(':')[0]}: {' '.join(evidence.split())}"
    return text.rstrip(": ")[:_LONGEST_ASSERTION]
