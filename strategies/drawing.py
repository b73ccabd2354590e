"""All that is asked of an op's own strategy: calls from seeds, and simpler calls."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from random import Random
from typing import NamedTuple, TypeVar

from hypothesis import Phase, core, given, seed
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import Flaky

from gradfuzz.model.case import Option
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.model.operand import argument_name
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.cases import draw_call, support_for
from gradfuzz.strategies.seeded import choices_for, drawn, quiet_settings
from gradfuzz.strategies.shapes import ANY_SIZE, Shape, Wanted
from gradfuzz.strategies.specs import TensorSpec
from gradfuzz.strategies.styles import Support

T = TypeVar("T")

DRAWS_BEFORE_GIVING_UP = 1500
_EXAMPLES = 100
_REDRAWS = 40
_REDRAWS_TO_GIVE_UP = 10


class Origin(NamedTuple):
    """What a call was drawn from. The same origin gives the same call."""

    seed: int
    size: Wanted = ANY_SIZE


def new_seed(rng: Random) -> int:
    return rng.getrandbits(48)


def call_from(origin: Origin, op: Op, support: Support) -> Call | None:
    """None where the strategy filters the draw out."""
    if not op.is_declared:
        return None
    return drawn(lambda draw: draw_call(draw, op, support, origin.size)[0], origin.seed)


def draw_with(rng: Random, function: Callable[[st.DrawFn], T], subject: str) -> T:
    """What `function(draw)` returns, for the first seed that no filter rejects."""
    for _ in range(DRAWS_BEFORE_GIVING_UP):
        # The value comes in a list, because None may be what was drawn.
        values = drawn(lambda draw: [function(draw)], new_seed(rng))
        if values:
            return values[0]
    raise UsageError(
        f"{subject}: a strategy gave no value in {DRAWS_BEFORE_GIVING_UP} draws: "
        "its filters reject too much, or its values are too large"
    )


@lru_cache(maxsize=256)
def examples_of(op: Op) -> list[Call]:
    """The same calls in every run. An op without a strategy has none."""
    support = replace(support_for(op), formats=(), base=True)
    calls = [call_from(Origin(number), op, support) for number in range(_EXAMPLES)]
    return [call for call in calls if call is not None]


@lru_cache(maxsize=256)
def option_values(op: Op) -> dict[str, list[Option]]:
    """The values that each argument is seen to take. None means that it can be left out.

    Tuples are not listed, because they are sizes that have to suit the shapes.
    """
    seen: dict[str, list[Option]] = {}
    for call in examples_of(op):
        for name, argument in call.arguments.items():
            value = call.options.get(name)
            is_tensor = value is None and argument is not None
            if is_tensor or isinstance(value, tuple):
                continue
            values = seen.setdefault(name, [])
            if value not in values:
                values.append(value)
    return seen


def declared_specs(op: Op, operand_name: str, *, is_float: bool) -> list[TensorSpec]:
    """How the op's strategy describes that operand, in each example that has it."""
    argument = argument_name(operand_name)
    return [
        spec
        for call in examples_of(op)
        for name, spec in call.specs.items()
        if argument_name(name) == argument and spec.is_float == is_float
    ]


def redraw(
    call: Call, origin: Origin, shape: Shape, support: Support
) -> Iterator[tuple[Call, Origin]]:
    """Different calls whose first tensor has `shape`, until one has the options of `call`."""
    size = origin.size._replace(shape=shape)
    seen: list[object] = []
    for attempt, number in enumerate((origin.seed, *range(_REDRAWS))):
        other = call_from(Origin(number, size), call.op, support)
        if other is None:
            if attempt >= _REDRAWS_TO_GIVE_UP and not seen:
                return
            continue
        if other.arguments not in seen:
            seen.append(other.arguments)
            yield other, Origin(number, size)
        if len(shape) == len(call.shape) and not differences(call, other):
            return


def differences(one: Call, other: Call) -> int:
    """How far two calls differ in options, in their tensors, and in which are broadcast."""
    return len(_traits(one) ^ _traits(other))


def _traits(call: Call) -> set[object]:
    tensors = [(name, spec.dtype, spec.shape == call.shape) for name, spec in call.specs.items()]
    return {*call.options.items(), *tensors}


def shrink_call(origin: Origin, op: Op, support: Support, fails: Callable[[Call], bool]) -> None:
    """Has Hypothesis offer `fails` ever simpler calls, starting from that of `origin`.

    The same answers lead to the same offers. Whatever `fails` raises ends the shrinking.
    """
    start = call_from(origin, op, support)
    if start is None:
        return

    @st.composite
    def calls(draw: st.DrawFn) -> Call:
        return draw_call(draw, op, support, origin.size)[0]

    @quiet_settings(phases=[Phase.reuse, Phase.shrink], database=InMemoryExampleDatabase())
    # Shrinking makes random choices, and --seed promises the same findings.
    @seed(0)
    @given(calls())
    def test(call: Call) -> None:
        try:
            failed = call.arguments == start.arguments or fails(call)
        except Exception as error:
            # Hypothesis would take an ordinary exception for another failure to shrink.
            raise _Escape from error
        if failed:
            raise _StillFailsError

    try:
        # The first call stores the failing draw. The second takes it up and shrinks it.
        with _without_forced_seed():
            with contextlib.suppress(_StillFailsError):
                test.hypothesis.fuzz_one_input(choices_for(origin.seed))  # type: ignore[attr-defined]
            with contextlib.suppress(_StillFailsError, Flaky):
                test()
    except _Escape as escape:
        raise escape.__cause__ or escape from None


@contextlib.contextmanager
def _without_forced_seed() -> Iterator[None]:
    """`--hypothesis-seed` turns every test's database off, and no public setting undoes that."""
    forced = core.global_force_seed
    core.global_force_seed = None
    try:
        yield
    finally:
        core.global_force_seed = forced


class _StillFailsError(Exception):
    pass


class _Escape(BaseException):
    pass
