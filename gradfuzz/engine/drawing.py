"""The two things that Hypothesis does here: draw a call from a seed, and shrink that call.

Draws go through `fuzz_one_input`. Hypothesis's own generator follows each example with about five
mutations of it, which would leave a sixth as many different shapes and options in a run.
"""

import contextlib
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from hypothesis import HealthCheck, Phase, Verbosity, core, given, seed, settings
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import Flaky

from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.model.op import Arguments, Op
from gradfuzz.strategies.calls import Call
from gradfuzz.strategies.shapes import ANY_SIZE, Wanted, wanted

_BYTES_PER_DRAW = 2048


class Origin(NamedTuple):
    """All that a draw depends on."""

    seed: int
    size: Wanted = ANY_SIZE

    @contextlib.contextmanager
    def choices(self) -> Iterator[bytes]:
        token = wanted.set(self.size)
        try:
            yield Random(self.seed).randbytes(_BYTES_PER_DRAW)
        finally:
            wanted.reset(token)


class Drawer:
    def __init__(self, op: Op) -> None:
        self.op = op
        self._drawn: list[Arguments] = []
        self._fuzz_one_input = _as_test(op, self._drawn.append, None).hypothesis.fuzz_one_input

    def draw(self, origin: Origin) -> Call | None:
        """None where the strategy filters the draw out."""
        try:
            with origin.choices() as choices:
                self._fuzz_one_input(choices)
        except GradfuzzError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"op {self.op.name!r}: its strategy raised {cause}") from error
        return Call(self.op, self._drawn.pop()) if self._drawn else None

    def shrink(self, origin: Origin, fails: Callable[[Call], bool]) -> None:
        """Offers `fails` ever simpler calls, starting from the one drawn from `origin`."""
        start: list[Arguments] = []

        def test(arguments: Arguments) -> None:
            if not start:
                start.append(arguments)
            try:
                failed = arguments == start[0] or fails(Call(self.op, arguments))
            except Exception as error:
                # Hypothesis would take an ordinary exception for another failure to shrink.
                raise _Escape from error
            if failed:
                raise _StillFailsError

        run = _as_test(self.op, test, InMemoryExampleDatabase())
        try:
            # The first call stores the failing draw; the second takes it up and shrinks it.
            with origin.choices() as choices, _without_forced_seed():
                with contextlib.suppress(_StillFailsError):
                    run.hypothesis.fuzz_one_input(choices)
                with contextlib.suppress(_StillFailsError, Flaky):
                    run()
        except _Escape as escape:
            raise escape.__cause__ or escape from None


@contextlib.contextmanager
def _without_forced_seed() -> Iterator[None]:
    """`--hypothesis-seed` turns every test's database off, and no public setting undoes that."""
    forced, core.global_force_seed = core.global_force_seed, None
    try:
        yield
    finally:
        core.global_force_seed = forced


def _as_test(op: Op, test: Callable[[Arguments], None], database: Any) -> Any:
    # Nothing is inherited from the active profile, which under CI is derandomized.
    @settings(
        settings.get_profile("default"),
        phases=[Phase.reuse, Phase.shrink],
        database=database,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    # Shrinking makes random choices, and --seed promises the same findings.
    @seed(0)
    @given(op.arguments)
    def run(arguments: Arguments) -> None:
        test(arguments)

    return run


class _StillFailsError(Exception):
    pass


class _Escape(BaseException):
    pass
