"""Giant cases in a run: refusing at the start what cannot run, and a few in every long run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import prod

from gradfuzz.engine.clock import Clock
from gradfuzz.engine.room import why_never_room, why_no_room
from gradfuzz.engine.sample import Sample
from gradfuzz.engine.sampler import Sampler
from gradfuzz.model import formats
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import can_repeat, is_giant
from gradfuzz.model.op import Op
from gradfuzz.run.settings import Settings
from gradfuzz.strategies.shapes import Shape
from gradfuzz.strategies.styles import Support
from gradfuzz.targets.spec import TargetInfo

_LOGITS, _PAST_2_31 = (4096, 151936), (16385, 131072)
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
_SHARE_OF_TIME = 0.05
# None is begun this close to the end, which it would overrun.
_LEAST_SECONDS_LEFT = 300
# Draws in which to find a call of the shape, and a dtype, that fit.
_DRAWS = 12


def check_shape(
    op: Op, support: Support, shape: Shape, settings: Settings, info: TargetInfo
) -> None:
    """Raises a `UsageError` unless the op has a call of that shape for which there is room."""
    if is_giant(prod(shape)) and (refusal := why_never_room(op, prod(shape))):
        raise UsageError(f"op {op.name!r}: {refusal}")
    sampler = Sampler(op, replace(support, shapes=(shape,)), "room", settings.max_elements)
    if is_giant(prod(shape)):
        _fitting(sampler, info, settings.workers)


def _fitting(sampler: Sampler, info: TargetInfo, workers: int) -> Sample | None:
    """Drawn as it comes if that fits, or else plain and in 16 bits."""
    refusal, dtypes = None, sorted(sampler.support.dtypes, key=lambda dtype: dtype == "float32")
    for _ in range(_DRAWS):
        for drawn in sampler.ordinary()[:1]:
            for sample in (drawn, drawn.changing(strides=()).in_dtype(dtypes[0])):
                if (refusal := why_no_room(sample.case, info, workers)) is None:
                    return sample
    if refusal:
        raise UsageError(f"op {sampler.drawer.op.name!r}: {refusal}")
    return None


def formats_left_out(support: Support) -> Iterator[str]:
    """Why a shape that was asked for is never in a format that was."""
    for shape in support.shapes:
        for format in (f for f in support.formats if not formats.can_hold(f, shape)):
            why = f"it takes no tensor of rank {len(shape)}"
            if formats.takes_rank(format, len(shape)):
                stored, limit = (
                    formats.stored_elements(shape, format),
                    formats.storage_budget(prod(shape)),
                )
                why = f"it would pad that to {stored:,} elements, and the limit is {limit:,}"
            yield f"{'x'.join(map(str, shape)) or '()'} was left out in format {format}: {why}"


class Giants:
    """The giant cases of a long run, which nobody asked for by their shape."""

    def __init__(self, settings: Settings, ops: list[str], clock: Clock, info: TargetInfo) -> None:
        self._settings, self._clock, self._info = settings, clock, info
        is_long = (settings.seconds or 0) >= _LEAST_SECONDS_OF_RUN
        is_free = not (settings.max_elements or settings.shapes or settings.like)
        self._wishes = _wishes(ops) if is_long and is_free and ops else iter(())
        self._most_per_turn, self._draws = len(ops), 0
        self._began, self._spent = clock.now(), 0.0

    def due(self) -> Iterator[tuple[str, Shape]]:
        """Ops and shapes, for as long as they have had less than their share of the time."""
        clock = self._clock
        for _ in range(self._most_per_turn):
            began = clock.now()
            has_time = self._spent <= _SHARE_OF_TIME * (began - self._began)
            if not has_time or clock.remaining < _LEAST_SECONDS_LEFT:
                return
            yield from islice(self._wishes, 1)
            self._spent += clock.now() - began

    def sample(self, op: Op, support: Support, shape: Shape) -> tuple[Sample | None, str | None]:
        """None for an op that cannot repeat a case of that shape, or with a note on memory."""
        self._draws += 1
        if not can_repeat(op):
            return None, None
        try:
            seed = f"{self._settings.seed}/giant/{self._draws}"
            sampler = Sampler(op, replace(support, shapes=(shape,)), seed, None)
        except UsageError:
            return None, None
        if not any(sample.case.repeats for _ in range(_DRAWS) for sample in sampler.ordinary()):
            return None, None
        try:
            sample = _fitting(sampler, self._info, 1)
        except UsageError:
            return (
                None,
                f"giant cases of {'x'.join(map(str, shape))} were left out for lack of memory",
            )
        return sample if sample and sample.case.repeats else None, None


def _wishes(ops: list[str]) -> Iterator[tuple[str, Shape]]:
    yield from (wish for wish in _FOREMOST if wish[0] in ops)
    for turn in count():
        yield from ((op, _SHAPES[(turn + place) % len(_SHAPES)]) for place, op in enumerate(ops))
