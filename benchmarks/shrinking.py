"""What each shrinking pass is worth. It needs no worker: a fault here is a predicate on cases.

    python -m benchmarks.shrinking [--seeds N] [--each]

It compares Hypothesis alone on `cases()`, the engine's shrinker, and that shrinker without each of
its passes. A pass stays only if the result is worse without it.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from random import Random
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

import numpy as np
from hypothesis import find

from gradfuzz.catalog import find_op
from gradfuzz.engine.schedule import at_once
from gradfuzz.engine.shrink import Shrinker
from gradfuzz.engine.sources import Source
from gradfuzz.model.case import Case, Option
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import Failure, WrongElement
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import EXACT_ELEMENTS, arrays_of
from gradfuzz.strategies import cases
from gradfuzz.strategies.cases import support_for
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.seeded import quiet_settings

MAX_ELEMENTS = 2**16


class Fault(NamedTuple):
    op: str
    # The size of the largest tensor in the smallest case that fails.
    minimum: int
    # Whether the case fails; or for an elementwise fault, where.
    fails: Callable[[Case], Any]


def _values(case: Case, name: str = "input") -> Array:
    return arrays_of(find_op(case.op), case)[name]


def _length(case: Case) -> int:
    """That of the axis which the op works along."""
    shape, dim = case.inputs[0].shape, case.options["dim"]
    assert isinstance(dim, int)
    return shape[dim] if shape and case.elements else 0


def _crosses_channels(case: Case) -> bool:
    first = case.inputs[0]
    return (
        first.format == 3 and len(first.shape) == 4 and first.shape[1] > 16 and not case.has_empty
    )


def _crosses_both_tiles(case: Case) -> bool:
    first = case.inputs[0]
    return first.format == 29 and min(first.shape[-2:]) > 16 and not case.has_empty


def _has_late_maximum(case: Case) -> bool:
    if _length(case) <= 64:
        return False
    rows = np.moveaxis(_values(case), case.options["dim"], -1)  # type: ignore[arg-type]
    with np.errstate(invalid="ignore"):
        return bool((rows[..., 64:].max(-1) - rows[..., :64].max(-1) > 10).any())


def _ignored_label_points_at_another(case: Case) -> bool:
    """A label of -100 needs 101 elements for that, and one of -1 only two."""
    if len(case.inputs[0].shape) != 2:
        return False
    target = _values(case, "target").astype(np.int64)
    offsets = np.arange(len(target)) * case.inputs[0].shape[1] + target
    ignored = target == case.options["ignore_index"]
    return bool(set(offsets[ignored]) & set(offsets[~ignored]))


def _is_permuted(case: Case) -> bool:
    first = case.inputs[0]
    long_axes = [a for a in (first.strides.order if first.strides else ()) if first.shape[a] > 1]
    return long_axes != sorted(long_axes)


def _weighs_and_smooths(case: Case) -> bool:
    weighted = "weight" in [operand.name for operand in case.inputs]
    return weighted and bool(case.options["label_smoothing"]) and not case.has_empty


FAULTS = {
    "a tile's tail": Fault("glu", 34, lambda c: _length(c) > 32 and _length(c) % 32 > 0),
    "one past a power of two": Fault("log_softmax", 257, lambda c: _length(c) in (257, 513, 1025)),
    "two odd rows": Fault(
        "softmin", 258, lambda c: _length(c) in range(129, 1022, 2) and c.elements > _length(c)
    ),
    "a buffer's size": Fault("add_relu", 5001, lambda c: c.elements > 5000),
    "17 channels in format 3": Fault("prelu", 17, _crosses_channels),
    "two tiles of format 29": Fault("relu", 289, _crosses_both_tiles),
    "a permuted input": Fault("mse_loss", 4, _is_permuted),
    "any format, in fp16": Fault(
        "l1_loss", 1, lambda c: bool(c.private_formats) and c.dtype == "float16" and c.elements > 0
    ),
    "a kink": Fault("relu6", 1, lambda c: _values(c) == 6),
    "a large value": Fault("celu", 1, lambda c: np.nan_to_num(_values(c), posinf=0) > 89),
    "a late maximum": Fault("softmax", 65, _has_late_maximum),
    "an ignored label": Fault("nll_loss", 2, _ignored_label_points_at_another),
    "two options": Fault("cross_entropy", 1, _weighs_and_smooths),
    "a far index": Fault("max_unpool2d", 301, lambda c: bool((_values(c, "indices") >= 300).any())),
}


class Result(NamedTuple):
    # The size of the largest tensor over the minimum.
    excess: float
    axes: int
    # Formats, strides, 16-bit dtypes, operands, gradients, options and different values.
    clutter: int
    tries: int


@cache
def _plainest_options(op: str) -> dict[str, Option]:
    return find(cases(op), lambda case: True, settings=quiet_settings(database=None)).options


def _result(fault: Fault, case: Case, tries: int) -> Result:
    arrays = arrays_of(find_op(case.op), case)
    clutter = sum(
        1 + (o.format >= 0) + len(o.stride_kinds) + o.dtype.endswith("16") + o.requires_grad
        for o in case.operands
    )
    plainest = _plainest_options(case.op)
    clutter += sum(value != plainest.get(name) for name, value in case.options.items())
    small = [array for array in arrays.values() if array.size <= EXACT_ELEMENTS]
    clutter += sum(min(len(set(np.unique(array).tolist()) - {0, 1}), 10) for array in small)
    return Result(max(case.elements, 1) / fault.minimum, len(case.inputs[0].shape), clutter, tries)


def _failure(fails: Callable[[Case], Any], draft: Draft) -> Failure | None:
    wrong = np.asarray(fails(draft.case))
    if not wrong.any():
        return None
    if not wrong.ndim:
        return Failure("wrong-value", "output", "")
    first = WrongElement(tuple(np.argwhere(wrong)[0].tolist()), math.nan, ())
    return Failure("wrong-value", "output", "", elements=(first,), wrong=wrong)


def shrunk(
    source: Source, fails: Callable[[Case], Any], shrinker: type[Shrinker] = Shrinker
) -> tuple[Case, int]:
    """Where the first failing case of `source` shrinks to, and after how many tries."""
    tried = []

    def failure_of(draft: Draft) -> Failure | None:
        tried.append(draft)
        return _failure(fails, draft)

    drafts = (draft for _ in range(5000) for draft in source.ordinary())
    start = next(draft for draft in drafts if _failure(fails, draft))
    shrinking = shrinker(source, start, _failure(fails, start), failure_of)
    at_once(shrinking.shrink())
    return shrinking.best.case, len(tried)


def _engine(shrinker: type[Shrinker]) -> Callable[[Fault, int], Result]:
    def run(fault: Fault, seed: int) -> Result:
        op = find_op(fault.op)
        source = Source(op, support_for(op), str(seed), MAX_ELEMENTS)
        return _result(fault, *shrunk(source, fault.fails, shrinker))

    return run


def _hypothesis_alone(fault: Fault, seed: int) -> Result:
    outcomes: list[bool] = []

    def fails(case: Case) -> bool:
        outcomes.append(bool(np.any(fault.fails(case))))
        return outcomes[-1]

    settings = quiet_settings(database=None, max_examples=20_000)
    case = find(cases(fault.op), fails, settings=settings, random=Random(seed))
    return _result(fault, case, len(outcomes) - outcomes.index(True))


class OneChance(Shrinker):
    def other_chances(self, draft: Draft) -> Iterator[Draft]:
        return islice(super().other_chances(draft), 1)


def _without(name: str) -> type[Shrinker]:
    return type(name, (Shrinker,), {name: lambda *arguments: iter(())})


PASSES = [
    "shorten_axes",
    "merge_axes",
    "shrink_options",
    "draw_afresh",
    "simplify_style",
    "simplify_values",
    "simplify_elements",
]
CONTENDERS = {
    "Hypothesis alone": _hypothesis_alone,
    "the engine": _engine(Shrinker),
    **{f"without {name}": _engine(_without(name)) for name in PASSES},
    "without other_chances": _engine(OneChance),
}


def _row(name: str, results: list[Result]) -> str:
    excess, axes, clutter, tries = zip(*results, strict=True)
    return (
        f"| {name} | {geometric_mean(excess):.2f} | {sum(each > 2 for each in excess)} "
        f"| {mean(axes):.1f} | {mean(clutter):.1f} | {mean(tries):.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--each", action="store_true", help="also a row for each fault")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="ROW")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Shrinker | Size over the minimum | Above twice it | Axes | Clutter | Tries |")
    print("|---|---|---|---|---|---|")
    for name in options.only:
        results = {
            needs: [CONTENDERS[name](fault, seed) for seed in range(options.seeds)]
            for needs, fault in FAULTS.items()
        }
        print(_row(name, [result for each in results.values() for result in each]), flush=True)
        for needs, each in results.items() if options.each else ():
            print(_row(f"- {needs}", each))


if __name__ == "__main__":
    main()
