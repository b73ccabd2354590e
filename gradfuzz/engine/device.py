"""The target, as a property sees it: `run` a case, while the reference is computed here."""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hypothesis.errors import UnsatisfiedAssumption

from gradfuzz.catalog import find_op, find_property
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.references import References
from gradfuzz.engine.room import why_no_room
from gradfuzz.engine.verdict import Excused, Run, Verdict, assert_within_bound
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.model.failure import FATAL, Failure
from gradfuzz.model.giant import is_giant
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.steps import Steps, forward_and_backward
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.reference import NoReferenceError
from gradfuzz.store.needs import has_non_finite
from gradfuzz.store.validation import check_case
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo

_LONGEST_ASSERTION = 400


class Device:
    """What a property gets. `run`, `attempt` and `reference` are public."""

    def __init__(
        self,
        workers: Workers,
        references: References,
        case: Case,
        timeout: float | None,
        avoided: Callable[[Case], str | None],
        role: str,
    ) -> None:
        self._workers, self._references, self._timeout = workers, references, timeout
        self._avoided, self._role = avoided, role
        self.verdict = Verdict(case)

    @property
    def info(self) -> TargetInfo:
        return self._workers.info

    @property
    def may_risk_faults(self) -> bool:
        """Whether input that could fault a card is allowed."""
        return self._workers.may_risk_faults

    def run(self, case: Case, steps: Steps = forward_and_backward, **arguments: Any) -> Run:
        """Takes `steps` on the target. An error, a crash or a changed input fails the property.

        `arguments` go to the steps: plain values, or cases, which arrive as calls of their own.
        """
        run = self.attempt(case, steps, **arguments)
        if run.error and run and steps is forward_and_backward:
            # The output came, and an error in the backward pass must not hide that it is wrong.
            try:
                assert_within_bound(run)
            except Falsified as wrong:
                self.verdict.failures += wrong.failures
        return run.succeeded()

    def attempt(
        self,
        case: Case,
        steps: Steps = forward_and_backward,
        *,
        deterministic: bool = False,
        **arguments: Any,
    ) -> Run:
        """Like `run`, but an exception on the target is left in `.error` for the caller."""
        if steps is not forward_and_backward and self.info.kind == "inductor":
            # Compiled code has no second pass, no tangents and no kernels to redirect.
            raise NotApplicable
        for other in (case, *(value for value in arguments.values() if isinstance(value, Case))):
            if issue := self._avoided(other):
                raise Excused("avoided", issue)
        role = "deterministic" if deterministic and self._role == "main" else self._role
        verdict = self.verdict
        verdict.request, run = self._exchange(role, case, steps, arguments)
        reply = run.reply
        reply.fallback = reply.fallback or verdict.reply.fallback
        verdict.reply, verdict.seconds = reply, verdict.seconds + reply.seconds
        if reply.excuse not in (None, "out-of-memory"):
            raise Excused(reply.excuse, reply.detail)
        verdict.failures += [f for f in reply.failures if f.kind == "mutated-input"]
        if fatal := [failure for failure in reply.failures if failure.kind in FATAL]:
            raise Falsified(*fatal)
        return run

    def on_cpu(self, case: Case, steps: Steps = forward_and_backward, **arguments: Any) -> Run:
        """The op's reference in eager PyTorch, in a worker that no --preload has touched."""
        run = self._exchange("cpu", case, steps, arguments)[1]
        if any(failure.kind in FATAL for failure in run.reply.failures):
            raise NotApplicable
        return run

    def shares_issues_with(self, *cases: Case) -> None:
        """A result that a known issue makes wrong in one of these is excused here too."""
        self.verdict.equivalents += cases

    def takes(self, case: Case) -> bool:
        """Whether a case that no strategy drew is valid, and in dtypes that the target has."""
        try:
            check_case(find_op(case.op), case)
        except UsageError:
            return False
        if self.info.saturates and has_non_finite(arrays_of(find_op(case.op), case)):
            return False
        return all(o.dtype in self.info.dtypes for o in case.operands if o.is_float)

    def reference(self, case: Case, steps: Steps = forward_and_backward) -> Expectation:
        """What `steps` should give. Where the CPU cannot take them, the property does not apply."""
        try:
            return self._references.prepared(case, steps)
        except NoReferenceError:
            raise NotApplicable from None

    def _exchange(
        self, role: str, case: Case, steps: Steps, arguments: dict[str, Any]
    ) -> tuple[Request, Run]:
        expected = self._references.of(case)
        request = Request(
            case.plain, expected.arrays, _address(steps), arguments, role == "deterministic"
        )
        meanwhile = self._references.meanwhile(expected if request.steps is None else None)
        reply = self._workers.exchange(role, request, self._timeout, meanwhile)
        if reply.excuse == "out-of-memory" and not reply.failures:
            reply.failures.append(Failure("error", "call", f"out of memory: {reply.detail}"))
        return request, Run(case, reply, expected, self.verdict, self.info.saturates)


class Judge:
    """Checks a case's property, and says what came of it. It excuses and records nothing."""

    def __init__(self, workers: Workers, clock: Clock) -> None:
        self.workers, self.references = workers, References(clock.pulse)

    def check(
        self,
        case: Case,
        *,
        timeout: float | None = None,
        avoided: Callable[[Case], str | None] = lambda case: None,
        role: str = "main",
        on_verdict: Callable[[Verdict], object] = lambda verdict: None,
    ) -> Verdict:
        """`on_verdict` gets it first, so that what was seen survives an interruption."""
        claim = find_property(case.property_name)
        device = Device(self.workers, self.references, case, timeout, avoided, role)
        verdict = device.verdict
        on_verdict(verdict)
        try:
            self._admit(case)
            # Shrinking and triage vary a case, and may leave what a user's property holds for.
            if not (claim.built_in or claim.where(case.plain)):
                raise NotApplicable
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                claim.test(case.plain, device, **case.extras)
        except Falsified as falsified:
            verdict.failures[:0] = falsified.failures
        except AssertionError as error:
            verdict.failures.insert(
                0, Failure("violation", "assert", _assertion_text(error, claim.source))
            )
        except Excused as excused:
            verdict.excuse_as(excused.excuse, excused.detail)
        except (NotApplicable, UnsatisfiedAssumption):
            verdict.excuse_as("not-applicable", "")
        except Exception as error:
            if claim.built_in or isinstance(error, GradfuzzError):
                raise
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"property {claim.name!r} raised {cause}") from error
        return verdict

    def _admit(self, case: Case) -> None:
        # Other properties look at whole tensors, which a giant case never brings back.
        calls = (case, *case.companions)
        if case.property_name != GRADIENTS and any(
            is_giant(c.elements) or c.repeats for c in calls
        ):
            raise NotApplicable
        if refusal := why_no_room(case, self.workers.info):
            raise Excused("out-of-memory", refusal)


def _address(steps: Steps) -> tuple[str, str] | None:
    if steps is forward_and_backward:
        return None
    if not steps.__qualname__.isidentifier() or not inspect.isgeneratorfunction(steps):
        raise UsageError(
            f"steps={steps.__qualname__}: give a generator defined at a file's top level"
        )
    return inspect.getfile(steps), steps.__name__


def _assertion_text(error: AssertionError, source: Path) -> str:
    """The property's own line, then the evidence. The line is the same with pytest as without."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).resolve() == source]
    statement = (own or frames)[-1].line or "assert"
    # Under pytest the user's message is followed by its analysis, which is full of addresses.
    evidence = re.split(r"\nassert |\n \+ +where ", str(error))[0]
    text = f"{statement.partition(':')[0]}: {' '.join(evidence.split())}"
    return text.rstrip(": ")[:_LONGEST_ASSERTION]
