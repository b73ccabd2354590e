"""How many cases a user gets for their time, against an earlier commit and a plain test."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.speed.running import ROOT, SMALL, Row, checkout_of, fuzz, python
from gradfuzz.model.case import CHEAP_ELEMENTS

EARLIER = "c710d44"
# All that it has. Both sides check these alone.
ITS_PROPERTIES = (
    "gradients,autocast,backward_twice,forward_mode,out_variants,rejects_invalid,repeatable,"
    "second_derivative,unbiased"
)
SMALL_CASES = 6000
# A shared machine's speed drifts, so the two sides take turns, and the middle round counts.
_ROUNDS = 3
_MEDIUM, _LARGE = "size: up to 2^21 elements", "size: above 2^21 elements"


def default() -> Iterator[Row]:
    """The earlier commit schedules no medium cases, so the row says how many each side had."""
    yield _side_by_side("The default ops on the emulator for 60 s", "--time", "60s")


def same_sizes() -> Iterator[Row]:
    work = f"The default ops, up to {CHEAP_ELEMENTS:,} elements, for 40 s"
    yield _side_by_side(work, "--time", "40s", "--max-elements", str(CHEAP_ELEMENTS))


def _side_by_side(work: str, *options: str) -> Row:
    options += ("--properties", ITS_PROPERTIES)
    with checkout_of(EARLIER) as earlier:
        rounds = [
            [fuzz(checkout, "emulator", *options).summary for checkout in (earlier, ROOT)]
            for _ in range(_ROUNDS)
        ]
    ratios = [now["cases"] / before["cases"] for before, now in rounds]
    before, now = rounds[ratios.index(median(ratios))]
    return work, _cases_in(before), _cases_in(now), _middle_of(ratios)


def _middle_of(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _cases_in(summary: Any) -> str:
    kinds = sum((Counter(op["generated"]) for op in summary["ops"]), Counter[str]())
    return (
        f"{summary['cases']:,} cases of {len(summary['ops'])} ops, {kinds[_MEDIUM]} medium and "
        f"{kinds[_LARGE]} large; target busy {summary['busy']:.0%}"
    )


def small() -> Iterator[Row]:
    cases, most = str(SMALL_CASES), str(SMALL)
    options = ("--ops", "log_softmax", "--properties", "gradients")
    whole, without_start = [], []
    for _ in range(_ROUNDS):
        plain = python(ROOT, "-m", "benchmarks.speed.plain", cases, most)
        ours = fuzz(ROOT, "cpu", *options, "--cases", cases, "--max-elements", most)
        whole.append((plain.seconds, ours.seconds))
        without_start.append((float(plain.printed), ours.summary["seconds"]))
    yield _rates("Small log_softmax on `cpu`, the whole command", whole)
    yield _rates("The same without the start", without_start)


def _rates(work: str, rounds: list[tuple[float, float]]) -> Row:
    """Each round has the plain test's seconds, and gradfuzz's."""
    ratios = [plain / ours for plain, ours in rounds]
    seconds = rounds[ratios.index(median(ratios))]
    plain_rate, our_rate = (f"{SMALL_CASES / each:,.0f} cases/s" for each in seconds)
    return work, plain_rate, our_rate, _middle_of(ratios)
