"""Learning by experiment what a failure needs: edit its case in one thing, and check it."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

from gradfuzz.catalog import find_property
from gradfuzz.engine.check import Checker
from gradfuzz.engine.dealing import values_covered
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.purposes import EVIDENCE, EXAMINE, EXPERIMENT
from gradfuzz.engine.reproducer import Answer, Reproducer
from gradfuzz.engine.schedule import Work
from gradfuzz.model import formats
from gradfuzz.model.case import GRADIENTS, KERNEL_AT_FAULT, Case, Option
from gradfuzz.model.device_settings import BASELINE, SettingValue, setting_in_words, values_of
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.giant import is_slow
from gradfuzz.store.needs import Needs
from gradfuzz.store.validation import check_case
from gradfuzz.strategies import edits
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.drawing import option_values
from gradfuzz.strategies.seeded import drawn
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import STRIDE_KINDS

K = TypeVar("K")

# Many failures need two or three elements to show at all. Only a longer axis is a matter of size.
_SHORT_AXIS = 4
_MOST_VALUES_TRIED = 12
# Enough draws to meet each of that many values.
_DRAWS_OF_AN_EXTRA = 80
_MOST_VALUES_SHOWN = 3


class Explainer:
    """`symptom` and `in_words` hold what is known so far, so it can be cut short at any point."""

    def __init__(self, checker: Checker, reproducer: Reproducer, finding: Finding) -> None:
        self.symptom = finding.symptom.model_copy(update={"needs": Needs()})
        self.in_words: list[str] = []
        self._checker = checker
        self._reproducer = reproducer
        self._failure = finding.failure
        self._draft = finding.verdict.editable
        self._case = finding.case
        self._support = checker.source_of(finding.case.op).support

    def explain(self) -> Work[None]:
        if is_slow(self._case):
            changed = self._case.settings.changed
            yield from self._settings({name: [getattr(BASELINE, name)] for name in changed})
            self._need(min_elements=self._case.elements)
            smaller = "nothing much smaller failed; " if self.symptom.shrunk else ""
            self._say(f"size ({smaller}too large to try other dtypes, layouts and options)")
        else:
            yield from self._settings(values_covered(self._checker.workers.info))
            yield from self._size()
            yield from self._formats()
            yield from self._strides()
            yield from self._dtypes()
            yield from self._arguments()
            yield from self._extras()
            yield from self._values()
            yield from self._other_results()
            self._find_the_kernel()
        self._say(self._about_the_cpu())

    def _find_the_kernel(self) -> None:
        failure = self._failure
        is_traceable = failure.kind in (*NUMERIC, "error") and failure.result != "cast"
        if not is_traceable or self._case.property_name != GRADIENTS:
            return
        is_backward = failure.result == "backward" or failure.result.endswith(".grad")
        traced = self._draft.under(KERNEL_AT_FAULT, {"is_backward": is_backward})
        for answer in self._checker.check(traced.case, EVIDENCE).failures:
            if answer.result == "kernel":
                self.symptom = self.symptom.model_copy(update={"kernel": answer.message})

    def _settings(self, to_try: Mapping[str, list[SettingValue]]) -> Work[None]:
        """They are mentioned only if they matter, which they seldom do."""
        settings = self._case.settings
        needed: dict[str, list[SettingValue]] = {}
        for name, values in to_try.items():
            own = getattr(settings, name)
            drafts = {}
            for value in values:
                draft = self._draft.with_settings(settings.with_value(name, value))
                # A tensor in a private format keeps internal formats on.
                if draft.case.settings != settings:
                    drafts[value] = draft
            passing, failing = yield from self._sort(drafts)
            if not passing:
                continue
            # A value that could not tell, or that the user has left out, is not ruled out.
            needed[name] = [value for value in values_of(name) if value not in passing]
            self._need(settings=needed)
            fails_with = _any_of(setting_in_words(name, each) for each in sorted([own, *failing]))
            passes_with = _listed(setting_in_words(name, each) for each in passing)
            self._say(f"{fails_with} (passes with {passes_with})")

    def _size(self) -> Work[None]:
        case = self._case
        longest = max((size for operand in case.inputs for size in operand.shape), default=1)
        if case.has_empty:
            # Some axes, such as glu's, take no odd length.
            if not (yield from self._fails_reshaped(partial(_filled, 1), partial(_filled, 2))):
                self._need(empty=True)
                self._say("an empty tensor")
        elif case.elements > 1:
            self._need(min_elements=case.elements)
            if longest > _SHORT_AXIS:
                yield from self._length(longest)
        elif not any(operand.shape for operand in case.operands):
            # Any failure can shrink to 0-D, but this one may exist only there.
            answer = yield from self._ask_invented(edits.reshaped(self._draft, lambda shape: (2,)))
            if answer is Answer.PASSES:
                self._need(ranks=[0])
                self._say("0-D tensors")

    def _length(self, length: int) -> Work[None]:
        """Tells an axis this long from just this many elements."""
        elements = self._case.elements
        half = (length + 1) // 2
        for shorter in (length - 1, length - 2, half):
            draft = edits.reshaped(self._draft, partial(_split, length, [shorter]))
            if (yield from self._ask_invented(draft)) is Answer.PASSES:
                break
        else:
            if self.symptom.shrunk:
                self._say(f"size (nothing under {elements:,} elements failed)")
            return
        in_two_rows = [partial(_split, length, [2, width]) for width in (half, half + 1)]
        if (yield from self._fails_reshaped(*in_two_rows)):
            self._say(f"more than {elements // length * shorter:,} elements")
        else:
            self._say(f"an axis longer than {shorter:,}")

    def _formats(self) -> Work[None]:
        if not self._support.formats:
            return
        tiled = [operand for operand in self._case.operands if operand.format in formats.PRIVATE]
        names = [operand.name for operand in tiled] or self._draft.names
        drafts = {formats.BASE: self._draft.changing(names, format=formats.BASE)}
        for format in self._support.formats:
            draft = self._draft.changing(names, format=format)
            if format in draft.case.private_formats:
                drafts[format] = draft
        passing, failing = yield from self._sort(drafts)
        if not passing:
            untold = [format for format in drafts if format not in failing]
            if len(failing) > 1 and untold:
                self._say(f"format {_any_of(failing)} ({_listed(untold)} could not be compared)")
            elif len(failing) > 1:
                self._say("any format")
            return
        own = self._case.private_formats or {formats.BASE}
        needed = sorted({*own, *failing})
        if tiled and len(needed) > 1 and passing == [formats.BASE]:
            # What fails in every tiled format that could be tried is a matter of the aclop route.
            needed = sorted(self._support.formats)
        if len(own) > 1:
            what = _listed(f"{operand.name} in format {operand.format}" for operand in tiled)
        elif tiled:
            what = f"format {_any_of(needed)} on {_listed(names)}"
        else:
            what = f"format {_any_of(needed)}"
        self._need(formats=needed)
        self._say(f"{what} (passes in {_listed(passing)})")

    def _strides(self) -> Work[None]:
        strided = [operand for operand in self._case.operands if operand.strides]
        contiguous = self._draft.changing(strides=())
        answer = Answer.FAILS
        if strided:
            answer = yield from self._ask(contiguous)
        if answer is Answer.FAILS:
            if self._support.strided and self._case.elements > 1:
                self._say("any strides")
            return
        what = _listed(f"{o.name} {' and '.join(o.stride_kinds)}" for o in strided)
        if answer is Answer.UNCLEAR:
            self._say(f"{what} (contiguous could not be compared)")
            return
        names = [operand.name for operand in strided]
        others = sorted(set(self._draft.names) - set(names))
        moved = {
            name: contiguous.changing([name], strides=strided[0].stride_kinds) for name in others
        }
        _, failing_on = yield from self._sort(moved)
        self.symptom.strided = [*names, *failing_on]
        own_kinds = {kind for operand in strided for kind in operand.stride_kinds}
        drafts = {}
        for kind in sorted(set(STRIDE_KINDS) - own_kinds):
            draft = self._draft.changing(names, strides=(kind,))
            # Shapes that are too small to show a kind of stride cannot clear it either.
            if all(operand.strides for operand in draft.case.operands if operand.name in names):
                drafts[kind] = draft
        passing, _ = yield from self._sort(drafts)
        self._need(strides=sorted(set(STRIDE_KINDS) - set(passing)))
        self._say(f"{what} (passes {_listed(['contiguous', *passing])})")

    def _dtypes(self) -> Work[None]:
        dtypes = self._support.dtypes
        passing, failing = yield from self._sort({d: self._draft.in_dtype(d) for d in dtypes})
        own = {operand.dtype for operand in self._case.inputs if operand.is_float}
        # A dtype that could not tell is not ruled out, but neither is it said to fail.
        not_passing = [dtype for dtype in dtypes if dtype not in passing]
        if passing and len(own) > 1 and edits.has_mixed_dtypes(self._draft):
            self._need(mixed_dtypes=True)
            self._say(f"mixed dtypes (passes in {_listed(passing)})")
        elif passing and not_passing:
            self._need(dtypes=not_passing)
            self._say(f"{_any_of(failing or not_passing)} (passes in {_listed(passing)})")
        elif len(failing) > 1:
            self._say("any dtype")

    def _arguments(self) -> Work[None]:
        call = self._draft.call
        cures: dict[str, list[Option]] = {}
        given: list[str] = []
        for name, values in option_values(call.op).items():
            passing = yield from self._values_that_pass(name, values[:_MOST_VALUES_TRIED])
            if passing and name in call.specs:
                given.append(name)
                self._need(given=given)
                self._say(f"a {name}")
            elif passing:
                cures[name] = passing
                self._need(except_options=cures)
                self._say(f"{name}={call.options.get(name)!r} (passes with {_some_of(passing)})")
        wanted = [operand.name for operand in self._case.inputs[1:] if operand.requires_grad]
        if wanted and ".grad" not in self._failure.result:
            self._need(requires_grad=wanted)
            self._say(f"a gradient for {_listed(wanted)}")
        if self.symptom.shrunk and any(operand.same_as for operand in self._case.inputs):
            self._need(same_tensor=True)
            self._say("one tensor as two operands")

    def _values_that_pass(self, name: str, values: list[Option]) -> Work[list[Option]]:
        call = self._draft.call
        own = call.options.get(name)
        rank = len(call.shape)
        names_an_axis = type(own) is int and name in ("dim", *(call.op.coupled_axes or ()))
        passing = []
        for value in values:
            if value == own and name not in call.specs:
                continue
            if not (names_an_axis and type(value) is int):
                draft = edits.with_option(self._draft, name, value)
            elif -rank <= value < rank:
                draft = edits.along_axis(self._draft, name, value)
            else:
                continue
            if (yield from self._ask_invented(draft)) is Answer.PASSES:
                passing.append(value)
        return passing

    def _extras(self) -> Work[None]:
        """What else the property drew. The needs hold only the values that were seen to fail."""
        needed: dict[str, list[Option]] = {}
        for name, own in self._case.extras.items():
            if own is None or isinstance(own, Case):
                continue
            needed[name] = [own]
            self._need(options=needed)
            drafts = {
                value: self._draft.under(
                    self._case.property_name, self._draft.extras | {name: value}
                )
                for value in self._other_draws(name)
            }
            passing, failing = yield from self._sort(drafts)
            needed[name] = [own, *failing]
            self._need(options=needed)
            if passing:
                self._say(
                    f"{name}={_any_of(map(repr, needed[name]))} (passes with {_some_of(passing)})"
                )

    def _other_draws(self, name: str) -> list[Option]:
        strategy = find_property(self._case.property_name).extras.get(name)
        if strategy is None:
            return []
        values: dict[Option, None] = {}
        for seed in range(_DRAWS_OF_AN_EXTRA):
            extra = drawn(lambda draw: draw(strategy), seed)
            value = extra(self._case.plain) if callable(extra) else extra
            if isinstance(value, str | int | float) and value != self._case.extras[name]:
                values[value] = None
        return list(values)[:_MOST_VALUES_TRIED]

    def _values(self) -> Work[None]:
        if (
            yield from self._ask(edits.with_small_positive_values(self._draft))
        ) is not Answer.PASSES:
            return
        self.symptom.particular_values = True
        extremes = self.symptom.extremes
        if extremes.non_finite:
            self._need(non_finite=True)
            self._say("Inf or NaN")
            return
        tamed = Answer.UNCLEAR
        if extremes.magnitude >= edits.LARGE_MAGNITUDE:
            tamed = yield from self._ask(edits.with_tame_values(self._draft))
        if tamed is Answer.PASSES:
            self._need(min_magnitude=edits.LARGE_MAGNITUDE)
            self._say("large values")
        else:
            self._say("these values")

    def _other_results(self) -> Work[None]:
        """The minimal case may spare a result only because it is not asked for, or is 0."""
        if self._failure.kind not in NUMERIC:
            return
        ours = self._failure.result
        with_all_gradients = self._draft.changing(requires_grad=True)
        for draft in (with_all_gradients, edits.with_small_positive_values(with_all_gradients)):
            verdict = self._checker.check(draft.case, EXAMINE, draft=draft)
            wrong = {failure.result for failure in verdict.unexcused if failure.kind in NUMERIC}
            if ours in wrong:
                self.symptom.also = sorted({*self.symptom.also, *wrong} - {ours})
            yield

    def _about_the_cpu(self) -> str:
        verdict = self._checker.check(self._case, EVIDENCE, role="cpu")
        ours = self._failure
        kinds = NUMERIC if ours.kind in NUMERIC else (ours.kind,)
        # On the CPU itself, what was asked is the reference in place of the implementation.
        subject = "plain PyTorch in" if self._checker.workers.info.kind == "cpu" else "CPU"
        cpu = f"{subject} {self._case.dtype}"
        if any(
            theirs.kind in kinds and theirs.result == ours.result for theirs in verdict.failures
        ):
            return f"{cpu} shares the fault"
        if verdict.passed:
            return f"{cpu} is right"
        return "no CPU kernel" if verdict.gap else f"{cpu} fails in another way"

    def _need(self, **keys: Any) -> None:
        self.symptom.needs = (self.symptom.needs or Needs()).model_copy(update=deepcopy(keys))

    def _say(self, words: str) -> None:
        self.in_words.append(words)

    def _ask(self, draft: Draft) -> Work[Answer]:
        answer = self._reproducer.ask(draft)
        yield
        return answer

    def _ask_invented(self, draft: Draft) -> Work[Answer]:
        """For a call that no strategy vouches for, whose failures are therefore no findings."""
        try:
            # An invalid case must never reach a device.
            check_case(draft.call.op, draft.case.plain)
        except (UsageError, ValueError, LookupError):
            return Answer.UNCLEAR
        answer = self._reproducer.ask(draft, EXPERIMENT)
        yield
        return answer

    def _fails_reshaped(self, *reshapes: Callable[[Shape], Shape]) -> Work[bool]:
        """Whether any of the reshaped calls fails."""
        for reshape in reshapes:
            answer = yield from self._ask_invented(edits.reshaped(self._draft, reshape))
            if answer is Answer.FAILS:
                return True
        return False

    def _sort(self, drafts: Mapping[K, Draft]) -> Work[tuple[list[K], list[K]]]:
        """The keys of the drafts that pass, and of those that fail. The rest cannot tell."""
        passing = []
        failing = []
        for key, draft in drafts.items():
            answer = yield from self._ask(draft)
            if answer is Answer.PASSES:
                passing.append(key)
            elif answer is Answer.FAILS:
                failing.append(key)
        return passing, failing


def _filled(length: int, shape: Shape) -> Shape:
    return tuple(size or length for size in shape)


def _split(length: int, parts: list[int], shape: Shape) -> Shape:
    """With axes of the lengths in `parts` in place of each axis of that length."""
    sizes = []
    for size in shape:
        sizes += parts if size == length else [size]
    return tuple(sizes)


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _some_of(values: list[Option]) -> str:
    return _listed(map(repr, values[:_MOST_VALUES_SHOWN]))


def _any_of(items: Iterable[object]) -> str:
    *others, last = items
    return f"{_listed(others)} or {last}" if others else str(last)
