"""How many cases a user gets for their time, against an earlier commit and a plain test."""

from collections import Counter
from collections.abc import Iterator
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
        before = fuzz(earlier, "emulator", *options).summary
    now = fuzz(ROOT, "emulator", *options).summary
    return work, _cases_in(before), _cases_in(now), f"{now['cases'] / before['cases']:.2f}"


def _cases_in(summary: Any) -> str:
    kinds = sum((Counter(op["generated"]) for op in summary["ops"]), Counter[str]())
    return (
        f"{summary['cases']:,} cases of {len(summary['ops'])} ops, {kinds[_MEDIUM]} medium and "
        f"{kinds[_LARGE]} large; target busy {summary['busy']:.0%}"
    )


def small() -> Iterator[Row]:
    cases, most = str(SMALL_CASES), str(SMALL)
    plain = python(ROOT, "-m", "benchmarks.speed.plain", cases, most)
    options = ("--ops", "log_softmax", "--properties", "gradients")
    ours = fuzz(ROOT, "cpu", *options, "--cases", cases, "--max-elements", most)
    yield _rates("Small log_softmax on `cpu`, the whole command", plain.seconds, ours.seconds)
    yield _rates("The same without the start", float(plain.printed), ours.summary["seconds"])


def _rates(work: str, plain_seconds: float, seconds: float) -> Row:
    plain, ours = SMALL_CASES / plain_seconds, SMALL_CASES / seconds
    return work, f"{plain:,.0f} cases/s", f"{ours:,.0f} cases/s", f"{ours / plain:.2f}"
