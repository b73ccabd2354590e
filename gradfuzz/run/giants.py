"""Giant cases in a run: refusing at the start what cannot run, and a few in every long run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, product
from math import prod

from gradfuzz.engine.check import Checker
from gradfuzz.engine.schedule import Work
from gradfuzz.engine.search import Search
from gradfuzz.engine.seeds import source_for
from gradfuzz.engine.sources import Source
from gradfuzz.model import formats
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import can_repeat, is_giant
from gradfuzz.model.op import Op
from gradfuzz.run.settings import Settings
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import Support
from gradfuzz.targets.room import why_never_room, why_no_room
from gradfuzz.targets.spec import TargetInfo

_LOGITS = (4096, 151936)
_PAST_2_31 = (16385, 131072)
# Each is just past a size at which an index or a count of bytes overflows.
_SHAPES = (_LOGITS, (4097, 4096), _PAST_2_31, (4097, 131072), (2**31 + 33,))
# What a long run gets to first, as its share may hold only a few.
_FOREMOST = (
    ("cross_entropy", _LOGITS),
    ("nll_loss", _PAST_2_31),
    ("log_softmax", _LOGITS),
    ("relu", _PAST_2_31),
    ("log_softmax", _PAST_2_31),
)
_LEAST_SECONDS_OF_RUN = 3600
SHARE_OF_TIME = 0.05
# None is begun this close to the end, which it would overrun.
_LEAST_SECONDS_LEFT = 300
# Draws in which to find a call of the shape, and a dtype, that fit.
_DRAWS = 12


def shapes_taken(
    op: Op, support: Support, settings: Settings, info: TargetInfo
) -> tuple[Support, list[str]]:
    """The support with the shapes that the op can take, and why it cannot take the others.

    For an op that was asked for by name, such a shape is an error.
    """
    named_ops = [word.strip() for word in (settings.ops or "").split(",")]
    taken = []
    refusals = []
    for shape in support.shapes:
        try:
            check_shape(op, support, shape, settings, info)
        except UsageError as error:
            if op.name in named_ops:
                raise
            refusals.append(str(error))
        else:
            taken.append(shape)
    return replace(support, shapes=tuple(taken)), refusals


def check_shape(
    op: Op, support: Support, shape: Shape, settings: Settings, info: TargetInfo
) -> None:
    """Raises a `UsageError` unless the op has a call of that shape for which there is room."""
    if is_giant(prod(shape)) and (no_room := why_never_room(op, prod(shape))):
        raise UsageError(f"op {op.name!r}: {no_room}")
    source = source_for(op, replace(support, shapes=(shape,)), "room", settings.max_elements)
    if is_giant(prod(shape)):
        _draft_that_fits(source, info, settings.workers)


def _draft_that_fits(source: Source, info: TargetInfo, workers: int) -> Draft | None:
    """As it is drawn, or else contiguous and in 16 bits. Raises a `UsageError` if none fits."""
    no_room = None
    for _ in range(_DRAWS):
        for drawn in source.ordinary()[:1]:
            narrowest = min(source.support.dtypes, key=lambda dtype: dtype == "float32")
            for draft in (drawn, drawn.changing(strides=()).in_dtype(narrowest)):
                no_room = why_no_room(draft.case, info, workers)
                if no_room is None:
                    return draft
    if no_room:
        raise UsageError(f"op {source.op.name!r}: {no_room}")
    return None


def formats_left_out(support: Support) -> Iterator[str]:
    """Why a shape that was asked for is never in a format that was."""
    for shape, format in product(support.shapes, support.formats):
        if formats.can_hold(format, shape):
            continue
        if formats.takes_rank(format, len(shape)):
            stored = formats.stored_elements(shape, format)
            limit = formats.storage_budget(prod(shape))
            why = f"it would pad that to {stored:,} elements, and the limit is {limit:,}"
        else:
            why = f"it takes no tensor of rank {len(shape)}"
        yield f"{_spelt(shape)} was left out in format {format}: {why}"


class Giants:
    """The giant cases of a long run, which nobody asked for by their shape."""

    def __init__(self, settings: Settings, searches: list[Search], checker: Checker) -> None:
        self._seed = settings.seed
        self._searches = {search.op: search for search in searches if can_repeat(search.source.op)}
        self._checker = checker

    @staticmethod
    def are_wanted(settings: Settings) -> bool:
        is_long = (settings.seconds or 0) >= _LEAST_SECONDS_OF_RUN
        return is_long and not (settings.max_elements or settings.shapes or settings.like)

    def cases(self) -> Work[None]:
        """It ends once every op has been asked for every shape in vain."""
        checker = self._checker
        in_vain = 0
        for number, (op, shape) in enumerate(_wishes(list(self._searches))):
            is_late = checker.workers.clock.remaining < _LEAST_SECONDS_LEFT
            if is_late or in_vain > len(self._searches) * len(_SHAPES):
                return
            search = self._searches[op]
            cases_before = search.tally.summary.cases
            with checker.schedule.charging(op):
                if draft := self.draft(search, shape, number):
                    search.as_it_is(draft)
            in_vain = 0 if search.tally.summary.cases > cases_before else in_vain + 1
            yield

    def draft(self, search: Search, shape: Shape, number: int) -> Draft | None:
        """None if the op cannot repeat a case of that shape, or if there is no room for one."""
        support = replace(search.source.support, shapes=(shape,))
        try:
            source = Source(search.source.op, support, f"{self._seed}/giant/{number}")
        except UsageError:
            return None
        if not any(draft.case.repeats for _ in range(_DRAWS) for draft in source.ordinary()):
            return None
        try:
            draft = _draft_that_fits(source, self._checker.workers.info, 1)
        except UsageError:
            search.tally.note(f"giant cases of {_spelt(shape)} were left out for lack of memory")
            return None
        return draft if draft and draft.case.repeats else None


def _spelt(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "()"


def _wishes(ops: list[str]) -> Iterator[tuple[str, Shape]]:
    yield from (wish for wish in _FOREMOST if wish[0] in ops)
    if not ops:
        return
    for turn in count():
        for place, op in enumerate(ops):
            yield op, _SHAPES[(turn + place) % len(_SHAPES)]
