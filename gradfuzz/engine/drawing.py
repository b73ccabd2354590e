"""The two things that Hypothesis does for the engine: draw from a seed, and shrink a call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from hypothesis import Phase, core, given, seed
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import Flaky

from gradfuzz.model.op import Op
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.cases import draw_call, support_for
from gradfuzz.strategies.seeded import Seeded, choices_for, quiet_settings
from gradfuzz.strategies.shapes import ANY_SIZE, Shape, Wanted
from gradfuzz.strategies.styles import Support

T = TypeVar("T")

_REDRAWS, _REDRAWS_TO_GIVE_UP = 40, 10


class Origin(NamedTuple):
    """All that a drawer's call depends on."""

    seed: int
    size: Wanted = ANY_SIZE


class Drawer:
    def __init__(self, op: Op, support: Support | None = None) -> None:
        """Without `support`, shapes suit no format in particular."""
        self.op = op
        self._support = support or replace(support_for(op), formats=(), base=True)
        self.run = Seeded().run

    def draw(self, origin: Origin) -> Call | None:
        """None where the strategy filters the draw out."""
        return self.draw_then(origin, lambda draw, call, format: call)

    def draw_then(self, origin: Origin, then: Callable[[st.DrawFn, Call, int], T]) -> T | None:
        """Draws the call and the format that it suits, and goes on in the same example."""
        return self.run(lambda draw: then(draw, *self._call(draw, origin)), origin.seed)

    def redraw(self, call: Call, origin: Origin, shape: Shape) -> list[tuple[Call, Origin]]:
        """Calls whose first tensor has `shape`, those most like `call` first.

        They come from the op's own strategy, so they are valid, and within its documented limits.
        """
        size = origin.size._replace(shape=shape)
        drawn: list[tuple[Call, Origin]] = []
        for attempt, new_seed in enumerate((origin.seed, *range(_REDRAWS))):
            if other := self.draw(Origin(new_seed, size)):
                if all(other.arguments != earlier.arguments for earlier, _ in drawn):
                    drawn.append((other, Origin(new_seed, size)))
                if len(shape) == len(call.shape) and not _differences(call, other):
                    break
            elif attempt >= _REDRAWS_TO_GIVE_UP and not drawn:
                break
        return sorted(drawn, key=lambda candidate: _differences(call, candidate[0]))

    def _call(self, draw: st.DrawFn, origin: Origin) -> tuple[Call, int]:
        return draw_call(draw, self.op, self._support, origin.size)

    def shrink(self, origin: Origin, fails: Callable[[Call], bool]) -> None:
        """Offers `fails` ever simpler calls, starting from the one drawn from `origin`."""
        start: list[Call] = []

        @st.composite
        def calls(draw: st.DrawFn) -> Call:
            return self._call(draw, origin)[0]

        @quiet_settings(phases=[Phase.reuse, Phase.shrink], database=InMemoryExampleDatabase())
        # Shrinking makes random choices, and --seed promises the same findings.
        @seed(0)
        @given(calls())
        def test(call: Call) -> None:
            if not start:
                start.append(call)
            try:
                failed = call.arguments == start[0].arguments or fails(call)
            except Exception as error:
                # Hypothesis would take an ordinary exception for another failure to shrink.
                raise _Escape from error
            if failed:
                raise _StillFailsError

        try:
            # The first call stores the failing draw; the second takes it up and shrinks it.
            with _without_forced_seed():
                with contextlib.suppress(_StillFailsError):
                    test.hypothesis.fuzz_one_input(choices_for(origin.seed))  # type: ignore[attr-defined]
                with contextlib.suppress(_StillFailsError, Flaky):
                    if start:
                        test()
        except _Escape as escape:
            raise escape.__cause__ or escape from None


def _differences(one: Call, other: Call) -> int:
    """In options, in which tensors there are, and in which of those are broadcast."""

    def traits(call: Call) -> set[object]:
        tensors = ((n, spec.dtype, spec.shape == call.shape) for n, spec in call.specs.items())
        return {*call.options.items(), *tensors}

    return len(traits(one) ^ traits(other))


@contextlib.contextmanager
def _without_forced_seed() -> Iterator[None]:
    """`--hypothesis-seed` turns every test's database off, and no public setting undoes that."""
    forced, core.global_force_seed = core.global_force_seed, None
    try:
        yield
    finally:
        core.global_force_seed = forced


class _StillFailsError(Exception):
    pass


class _Escape(BaseException):
    pass
