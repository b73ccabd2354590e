"""The source of an op that has no declaration: calls that someone made, and edits of them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from random import Random

from gradfuzz.engine.sources import Source
from gradfuzz.engine.validity import refusal_of_the_cpu
from gradfuzz.model import formats
from gradfuzz.model.case import CHEAP_ELEMENTS, Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.recording.opinfo import entries_for, samples_of
from gradfuzz.recording.seen import UnusableCallError
from gradfuzz.strategies import edits
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.mutations import mutated
from gradfuzz.strategies.styles import Support

_EDITS_PER_SEED = 3
# Edits are cheap to try, and those that the CPU refuses are many.
_TRIES_PER_EDIT = 6
# After this many seeds in a row that lead to no case, the op has none.
_FUTILE_SEEDS = 40
_SEEDS_FOR_PLAIN_CASES = 12
_PLAIN_CASES = 3
_FEWEST_ELEMENTS = 6


def source_for(
    op: Op,
    support: Support,
    seed: str = "",
    max_elements: int | None = None,
    recorded: Sequence[Case] = (),
) -> Source:
    if op.is_declared:
        return Source(op, support, seed, max_elements)
    return SeededSource(op, support, seed, max_elements, recorded)


class SeededSource(Source):
    """Its seeds are the recorded calls if there are any, and otherwise OpInfo's samples."""

    def __init__(
        self,
        op: Op,
        support: Support,
        seed: str,
        max_elements: int | None,
        recorded: Sequence[Case],
    ) -> None:
        super().__init__(op, replace(support, shapes=()), seed, max_elements)
        self.support = support
        # Edits make the long cases here.
        self.medium.exist = self.large.exist = False
        self._recorded = recorded
        self._seeds: list[Draft] = []
        self._unusable = "OpInfo has no sample of it: record a call of it, and give --like"
        for shape in support.shapes:
            drafts = (edits.with_shape(each, shape, support) for each in self._first_seeds)
            if not any(drafts):
                raise UsageError(
                    f"op {op.name!r} cannot take the shape {'x'.join(map(str, shape))} for its "
                    "first tensor"
                )

    @property
    def why_empty(self) -> str:
        return super().why_empty if self._seeds else self._unusable

    @property
    def has_calls(self) -> bool:
        return bool(self._first_seeds)

    def ordinary(self) -> list[Draft]:
        """A seed as it is, the first time that it comes up, and a few edits of it."""
        if self.support.is_empty:
            return []
        for _ in range(_FUTILE_SEEDS):
            is_new = self._ordinary_draws < len(self._seeds) or self._read_a_seed()
            if not self._seeds:
                break
            seed = self._seeds[self._ordinary_draws % len(self._seeds)]
            self._ordinary_draws += 1
            # A run has checked the recorded calls themselves already.
            as_it_is = [seed] if is_new and not self._recorded else []
            edited = [self._edit_of(seed) for _ in range(_EDITS_PER_SEED)]
            drafts = [draft for draft in (*as_it_is, *edited) if draft and self._is_wanted(draft)]
            if drafts:
                return drafts
        return []

    def neighbours(self, recorded: list[Case]) -> Iterator[list[Draft]]:
        while True:
            yield self.ordinary()

    def _edit_of(self, seed: Draft) -> Draft | None:
        tries = (mutated(seed, self.support, self._rng) for _ in range(_TRIES_PER_EDIT))
        return next((draft for draft in tries if draft and self._is_wanted(draft)), None)

    def _is_wanted(self, draft: Draft) -> bool:
        shapes = self.support.shapes
        has_shape = not shapes or draft.call.shape in shapes
        is_within = draft.case.elements <= self._max_elements
        return has_shape and is_within and self.support.allows(draft.case)

    def _read_a_seed(self) -> bool:
        """Returns whether there was one more."""
        while self._unread:
            try:
                self._seeds.append(Draft.of(self.op, self._unread.popleft()()))
            except (UnusableCallError, UsageError) as error:
                self._unusable = f"no sample of it can be a case: {error}"
            else:
                return True
        return False

    @cached_property
    def _unread(self) -> deque[Callable[[], Case]]:
        """OpInfo's entries for the op take turns. Each one's samples come in a random order."""
        if self._recorded:
            return deque(map(_constantly, self._recorded))
        rng = Random(self.seed)
        by_entry = [samples_of(self.op, entry) for entry in entries_for(self.op)]
        shuffled = [rng.sample(samples, len(samples)) for samples in by_entry]
        return deque(filter(None, chain.from_iterable(zip_longest(*shuffled))))

    @cached_property
    def _first_seeds(self) -> list[Draft]:
        while len(self._seeds) < _SEEDS_FOR_PLAIN_CASES and self._read_a_seed():
            pass
        return self._seeds[:_SEEDS_FOR_PLAIN_CASES]

    @cached_property
    def _plain(self) -> list[Draft]:
        if self.support.is_empty:
            return []
        seeds = self._first_seeds
        for shape in self.support.shapes[:1]:
            seeds = [each for seed in seeds for each in edits.with_shape(seed, shape, self.support)]
        drafts = [seed.changing(format=formats.NO_CAST, strides=()) for seed in seeds]
        ordered = sorted(filter(self._is_plain, drafts), key=_drawbacks)
        if not ordered and self._recorded:
            # A real model's calls are all large. Without a plain case, no refusal is believed.
            return SeededSource(self.op, self.support, self.seed, None, ())._plain
        return list(islice(ordered, _PLAIN_CASES))

    def _is_plain(self, draft: Draft) -> bool:
        try:
            case = draft.case
        except UsageError:
            return False
        is_small = case.elements <= min(self._max_elements, CHEAP_ELEMENTS) or self.support.shapes
        return bool(is_small) and not case.has_empty and not refusal_of_the_cpu(case)


def _drawbacks(draft: Draft) -> tuple[int, ...]:
    """What speaks against it as a plain case, the weightiest first."""
    rank = len(draft.call.shape)
    return (
        draft.case.elements < _FEWEST_ELEMENTS,
        sum(not formats.takes_rank(format, rank) for format in formats.PRIVATE),
        len(draft.case.options),
    )


def _constantly(case: Case) -> Callable[[], Case]:
    return lambda: case
