"""For `gradfuzz.check`: a target that stays up, and judges single cases as a run would."""

import atexit
import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from gradfuzz.catalog import file_of, find_op, load_op_files, select_properties
from gradfuzz.engine.bench import Bench, Shared
from gradfuzz.engine.bugs import Bugs
from gradfuzz.engine.clock import Clock
from gradfuzz.engine.device import Judge
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.sampler import Sampler, support_of
from gradfuzz.engine.tally import Tally, outcome_of
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import GRADIENTS, Case
from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.model.giant import period_of
from gradfuzz.model.property import Property
from gradfuzz.model.values import arrays_of
from gradfuzz.reports.text import describe
from gradfuzz.reports.wording import MARKS
from gradfuzz.run.local import launcher
from gradfuzz.store.corpus import corpus_folders, known_files
from gradfuzz.store.known import read_known
from gradfuzz.store.needs import has_non_finite
from gradfuzz.store.summary import COMPARED, OpSummary
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.seeded import Seeded
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

# A strategy's filters may reject some seeds.
_SEEDS_TRIED = 100
# What a property draws may not suit the case, as a tiled buffer does not suit base formats.
_DRAWS_TRIED = 8


@dataclass
class Result:
    finding: str = ""
    # Why nothing was compared.
    gap: str = ""
    warnings: list[str] = field(default_factory=list)


class Checker:
    def __init__(
        self, spec: TargetSpec, launch: Callable[[TargetSpec], Target], clock: Clock
    ) -> None:
        issues = read_known(known_files(corpus_folders(())))
        workers = Workers(spec, launch, clock)
        self._info, judge = workers.info, Judge(workers, clock)
        self._remarks = [spec.remark] if spec.remark else []
        known = KnownIssues(issues, judge, self._remarks.append)
        self._shared = Shared(clock, judge, known, Bugs(lambda ops: None), {}, spec.kind == "npu")
        self._benches: dict[str, Bench] = {}
        self._seeded = Seeded()

    def check(self, case: Case, claims: list[Property]) -> Result:
        result = Result(gap=self._why_not_taken(case))
        if not result.gap:
            self._judge(case, claims, result)
        result.warnings += self._remarks
        self._remarks.clear()
        return result

    def _judge(self, case: Case, claims: list[Property], result: Result) -> None:
        """Stops at the first finding. `gradients` goes first, as the others' findings need more."""
        gaps, compared = [], False
        for claim in sorted(claims, key=lambda claim: claim.name != GRADIENTS):
            if not claim.where(case.plain):
                continue
            for variant in islice(self._under(claim, case), _DRAWS_TRIED):
                verdict = self._bench(case.op).check(variant, made_up=True).verdict
                if verdict.excuse != "not-applicable":
                    break
            for failure in verdict.unexcused:
                text = describe(verdict.case, failure, self._info.label, {})
                if not self._shared.is_warning(failure):
                    result.finding = text
                    return
                result.warnings.append(text)
            outcome = outcome_of(verdict)
            if outcome in (*COMPARED, "uninformative"):
                compared = True
            elif outcome != "not-applicable":
                detail = verdict.detail or verdict.reply.fallback
                gaps.append(": ".join(filter(None, [MARKS[outcome].meaning, detail])))
                if claim.name == GRADIENTS:
                    # The call itself does not run, so what else passes is no evidence.
                    break
        if not compared:
            result.gap = gaps[0] if gaps else "none of the chosen properties applies to it"

    def _why_not_taken(self, case: Case) -> str:
        info = self._info
        if lacking := sorted(case.private_formats - set(info.formats)):
            return f"{info.label} has no format {lacking[0]}; use cases(..., formats=[0])"
        if dtypes := sorted({o.dtype for o in case.operands if o.is_float} - set(info.dtypes)):
            return f"{info.label} has no {dtypes[0]}"
        if info.saturates and has_non_finite(arrays_of(find_op(case.op), period_of(case))):
            return f"{info.label} has no Inf or NaN"
        return ""

    def _bench(self, name: str) -> Bench:
        if name not in self._benches:
            op = find_op(name)
            sampler = Sampler(op, support_of(op, self._info), name, None)
            tally = Tally(OpSummary(op=name), self._shared.clock.now, has_gradients=True)
            self._benches[name] = Bench(self._shared, sampler, tally)
        return self._benches[name]

    def _under(self, claim: Property, case: Case) -> Iterator[Case]:
        """What else the property draws follows from the case, so that a case always ends alike."""
        plain, has_drawn = case.plain, False
        if claim.name == case.property_name or not claim.extras:
            yield (
                case
                if claim.name == case.property_name
                else replace(plain, property_name=claim.name)
            )
            return

        def draw_extras(draw: Callable[..., Any]) -> dict[str, Any]:
            return {name: draw(strategy) for name, strategy in claim.extras.items()}

        first = zlib.crc32(f"{claim.name} {plain!r}".encode())
        for seed in range(first, first + _SEEDS_TRIED):
            if (drawn := self._seeded.run(draw_extras, seed)) is not None:
                extras = {k: each(plain) if callable(each) else each for k, each in drawn.items()}
                has_drawn = True
                yield replace(plain, property_name=claim.name, extras=extras)
        if not has_drawn:
            raise UsageError(f"property {claim.name!r}: its strategies' filters reject too much")


def result_of(
    case: Case,
    target: str,
    properties: Iterable[str] | None,
    preload: tuple[Path, ...],
    op_files: tuple[Path, ...],
) -> Result:
    load_op_files(op_files)
    op, claims = find_op(case.op), _chosen(properties)
    check_case(op, case)
    op_files = tuple(dict.fromkeys(op_files if op.built_in else (*op_files, file_of(op))))
    return checker_for(TargetSpec(target, preload=preload, op_files=op_files)).check(case, claims)


def _chosen(names: Iterable[str] | None) -> list[Property]:
    if names is None:
        return [claim for claim in select_properties(None) if claim.built_in]
    return select_properties(names if isinstance(names, str) else ",".join(names))


# A target that did not start is not tried again for each case that Hypothesis shrinks to.
_checkers: dict[TargetSpec, Checker | GradfuzzError] = {}


def checker_for(spec: TargetSpec) -> Checker:
    """One for each target and set of files, until this process ends."""
    if spec not in _checkers:
        try:
            with contextlib.ExitStack() as stack:
                clock = Clock()
                launch = stack.enter_context(launcher(clock))
                _checkers[spec] = Checker(spec.resolved(), launch, clock)
                atexit.register(stack.pop_all().close)
        except GradfuzzError as error:
            _checkers[spec] = error
    if isinstance(checker := _checkers[spec], GradfuzzError):
        raise checker.with_traceback(None)
    return checker
