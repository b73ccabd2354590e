"""The target as a property sees it: `run` a case there, while its reference is computed here."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradfuzz.catalog import find_op
from gradfuzz.engine.assertions import Run, Skipped, bound_failures
from gradfuzz.engine.references import References
from gradfuzz.engine.verdict import Excuse, Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import FATAL, Failure
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.steps import Steps, forward_and_backward
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.compare import Comparison
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.reference import NoReferenceError
from gradfuzz.store.needs import has_non_finite
from gradfuzz.store.validation import check_case
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo


class Device:
    """What a property gets, for one case. `run`, `attempt` and `reference` are public."""

    def __init__(
        self,
        verdict: Verdict,
        workers: Workers,
        references: References,
        *,
        role: str,
        timeout: float | None,
        why_avoided: Callable[[Case], Excuse | None],
    ) -> None:
        # It is brought up to date at each step, so that an interruption loses nothing.
        self.verdict = verdict
        self._workers = workers
        self._references = references
        self._role = role
        self._timeout = timeout
        self._why_avoided = why_avoided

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
        has_output = len(run) > 0
        if run.error and has_output and steps is forward_and_backward:
            # An error in the backward pass must not hide that the output is wrong.
            raise Falsified(run.error, *bound_failures(run))
        return run.succeeded()

    def attempt(
        self,
        case: Case,
        steps: Steps = forward_and_backward,
        *,
        deterministic: bool = False,
        compilable: bool = False,
        **arguments: Any,
    ) -> Run:
        """Like `run`, but an exception on the target is left in `.error` for the caller.

        Steps are `compilable` if compiled code can take them too.
        """
        if self.info.kind == "inductor" and not (compilable or steps is forward_and_backward):
            # Compiled code has no second pass, no tangents and no kernels to redirect.
            raise NotApplicable
        companions = [value for value in arguments.values() if isinstance(value, Case)]
        for call in (case, *companions):
            if excuse := self._why_avoided(call):
                raise Skipped(excuse)
        role = "deterministic" if deterministic and self._role == "main" else self._role
        request, run = self._exchange(role, case, steps, arguments)
        reply = run.reply
        self.verdict = replace(
            self.verdict,
            request=request,
            reply=replace(reply, fallback=reply.fallback or self.verdict.reply.fallback),
            history=self._workers.history,
            seconds=self.verdict.seconds + reply.seconds,
        )
        if reply.excuse is not None and reply.excuse != "out-of-memory":
            raise Skipped(Excuse(reply.excuse, reply.detail))
        self.report(*(failure for failure in reply.failures if failure.kind == "mutated-input"))
        if fatal := [failure for failure in reply.failures if failure.kind in FATAL]:
            raise Falsified(*fatal)
        return run

    def report(self, *failures: Failure) -> None:
        """Fails the property in these ways, and lets it go on."""
        if failures:
            self.verdict = replace(self.verdict, failures=(*self.verdict.failures, *failures))

    def on_cpu(self, case: Case, steps: Steps = forward_and_backward, **arguments: Any) -> Run:
        """The op's reference in eager PyTorch, in a worker that no --preload has touched."""
        _, run = self._exchange("cpu", case, steps, arguments)
        if any(failure.kind in FATAL for failure in run.reply.failures):
            raise NotApplicable
        return run

    def shares_issues_with(self, *cases: Case) -> None:
        """A result that a known issue makes wrong in one of these is excused here too."""
        self.verdict = replace(self.verdict, equivalents=(*self.verdict.equivalents, *cases))

    def takes(self, case: Case) -> bool:
        """Whether a case that no strategy drew is valid, and in dtypes that the target has."""
        op = find_op(case.op)
        try:
            check_case(op, case)
        except UsageError:
            return False
        if self.info.saturates and has_non_finite(arrays_of(op, case)):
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
        deterministic = role == "deterministic"
        call = case.plain.with_settings(self.verdict.case.settings)
        request = Request(call, expected.arrays, _address(steps), arguments, deterministic)
        # Other steps may not need the reference of a plain pass at all.
        needed = expected if steps is forward_and_backward else None
        meanwhile = self._references.meanwhile(needed)
        reply = self._workers.exchange(role, request, self._timeout, meanwhile)
        if reply.excuse == "out-of-memory" and not reply.failures:
            reply.failures.append(Failure("error", "call", f"out of memory: {reply.detail}"))
        return request, Run(case, reply, expected, self.info, self._note_comparison)

    def _note_comparison(self, comparison: Comparison) -> None:
        self.verdict = replace(self.verdict, comparison=comparison)


def _address(steps: Steps) -> tuple[str, str] | None:
    """The file and the name by which a worker finds the steps."""
    if steps is forward_and_backward:
        return None
    if not steps.__qualname__.isidentifier() or not inspect.isgeneratorfunction(steps):
        raise UsageError(
            f"steps={steps.__qualname__}: give a generator defined at a file's top level"
        )
    return inspect.getfile(steps), steps.__name__
