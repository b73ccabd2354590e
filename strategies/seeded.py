"""Drawing from strategies outside a test, with a seed.

Draws go through `fuzz_one_input`. Hypothesis's own generator follows each example with about five
mutations of it, which would leave a sixth as many different shapes and options in a run.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import Random
from typing import Any, TypeVar

from hypothesis import HealthCheck, Verbosity, given, settings
from hypothesis import strategies as st

T = TypeVar("T")

_BYTES_PER_SEED = 2048


def quiet_settings(**changes: Any) -> settings:
    # Nothing is inherited from the active profile, which under CI is derandomized.
    return settings(
        settings.get_profile("default"),
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
        **changes,
    )


def choices_for(seed: int) -> bytes:
    """The noise that Hypothesis makes its choices from."""
    return Random(seed).randbytes(_BYTES_PER_SEED)


def drawn(function: Callable[[st.DrawFn], T], seed: int) -> T | None:
    """What `function(draw)` returns; None where a filter rejects the draw."""
    return _seeded_test().run(function, seed)


class _SeededTest:
    """One Hypothesis test that runs any function of `draw`. It is slow to build, so it is kept."""

    def __init__(self) -> None:
        self._function: Callable[[st.DrawFn], Any] = lambda draw: None
        self._results: list[Any] = []

        @st.composite
        def running(draw: st.DrawFn) -> None:
            self._results.append(self._function(draw))

        # Within a user's test Hypothesis refuses a second `given`, lest one search run another.
        # This one makes single draws, so it is declared on a thread that is in no test.
        with ThreadPoolExecutor(1) as elsewhere:
            given_draws = elsewhere.submit(given, running()).result()

        @quiet_settings(database=None)
        @given_draws
        def test(_: None) -> None:
            pass

        self._fuzz_one_input = test.hypothesis.fuzz_one_input  # type: ignore[attr-defined]

    def run(self, function: Callable[[st.DrawFn], T], seed: int) -> T | None:
        self._function = function
        self._fuzz_one_input(choices_for(seed))
        return self._results.pop() if self._results else None


_seeded_test = cache(_SeededTest)
