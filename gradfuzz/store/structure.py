"""The checks of a stored call that need no op and allocate nothing. Each raises ValueError."""

import math
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from gradfuzz.model import formats
from gradfuzz.model.calling import MEMBER_NAME, by_argument
from gradfuzz.model.case import UPSTREAM, Case, Operand
from gradfuzz.model.dtypes import FLOATS, INTEGERS
from gradfuzz.model.operand import argument_name
from gradfuzz.model.pooling import pools_to
from gradfuzz.model.recipes import Recipe

# Of all a case's tensors together. The second is for a file that says that it is large.
MOST_ELEMENTS = 2**30
MOST_ELEMENTS_IF_LARGE = 2**36
_MOST_AXES = 16
# Names are written into scripts.
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def check_structure(case: Case) -> None:
    _check_names(case)
    for index, operand in enumerate(case.operands):
        try:
            _check_layout(operand)
            _check_repeat(operand)
            _check_values(operand)
            is_input = index < len(case.inputs)
            _check_sharing(operand, earlier=case.inputs[:index] if is_input else ())
        except ValueError as error:
            raise ValueError(f"operand {operand.name!r}: {error}") from None


def total_elements(case: Case) -> int:
    """What building the case takes, with padding, gaps between strides and the calls it holds."""
    nested = [extra for extra in case.extras.values() if isinstance(extra, Case)]
    own = [operand for operand in case.operands if not operand.same_as]
    return sum(map(_footprint, own)) + sum(map(total_elements, nested))


def _footprint(operand: Operand) -> int:
    sizes = [operand.elements, operand.stored_elements]
    if isinstance(operand.values, Recipe) and (pooling := operand.values.pooling):
        sizes.append(math.prod((*operand.shape[: -len(pooling.source)], *pooling.source)))
    return max(sizes)


def _check_names(case: Case) -> None:
    names = [operand.name for operand in case.operands]
    arguments = [argument_name(name) if MEMBER_NAME.fullmatch(name) else name for name in names]
    for name in (case.op, case.property_name, *arguments, *case.options, *case.extras):
        if not _IDENTIFIER.fullmatch(name):
            raise ValueError(f"the name {name!r:.80} is not an identifier")
    lists = {argument_name(name) for name in names if "[" in name}
    # In a script, "ws[0]" is ws_0.
    variables = [name.replace("[", "_").removesuffix("]") for name in names]
    for name, count in Counter([*variables, *lists, *case.options]).items():
        if count > 1:
            raise ValueError(f"the name {name!r} is repeated")
    for name, members in by_argument({name: name for name in names}).items():
        if name in lists and members != [f"{name}[{index}]" for index in range(len(members))]:
            raise ValueError(f"the members of {name!r} must be {name}[0], {name}[1]... in order")
    upstreams = tuple(case.upstreams.values())
    has_both = 0 < len(upstreams) < len(names)
    upstreams_are_last = [operand.name for operand in upstreams] == names[-len(upstreams) :]
    upstreams_are_floats = all(operand.is_float for operand in upstreams)
    if not (has_both and upstreams_are_last and upstreams_are_floats):
        raise ValueError(
            f"the operands must be the inputs, then a float one named {UPSTREAM!r} "
            f"(and '{UPSTREAM}1'... for later outputs)"
        )


def _check_layout(operand: Operand) -> None:
    shape = operand.shape
    rank = len(shape)
    strides = operand.strides
    if operand.dtype not in (*FLOATS, *INTEGERS):
        raise ValueError(f"unknown dtype {operand.dtype!r:.40}")
    if operand.requires_grad and not operand.is_float:
        raise ValueError("only floats can require a gradient")
    if rank > _MOST_AXES or min(shape, default=0) < 0:
        raise ValueError(f"shape {list(shape)!s:.80} is impossible")
    if operand.format not in formats.ALL:
        raise ValueError(f"format {operand.format} is not one of {formats.ALL}")
    if not formats.takes_rank(operand.format, rank):
        raise ValueError(f"format {operand.format} cannot hold a tensor of rank {rank}")
    if strides and not (
        sorted(strides.order) == list(range(rank))
        and len(strides.steps) == len(strides.starts) == rank
        and all(0 <= n <= MOST_ELEMENTS_IF_LARGE for n in (*strides.steps, *strides.starts))
    ):
        raise ValueError(f"its strides do not describe a view of rank {rank}")
    # The other axes of an empty tensor still have to be counted without overflow.
    storage_shape = strides.storage_shape(shape) if strides else shape
    for sizes in (shape, storage_shape):
        if math.prod(max(size, 1) for size in sizes) > MOST_ELEMENTS_IF_LARGE:
            raise ValueError(
                f"shape {list(sizes)!s:.80} is too large: the limit is "
                f"{MOST_ELEMENTS_IF_LARGE:,} elements"
            )


def _check_repeat(operand: Operand) -> None:
    repeat = operand.repeat
    if repeat is None:
        return
    has_axis = 0 <= repeat.axis < len(operand.shape)
    if not (has_axis and 2 <= repeat.period <= operand.shape[repeat.axis] // 2):
        raise ValueError(
            f"shape {list(operand.shape)} does not hold two periods of {repeat.period} "
            f"on axis {repeat.axis}; a period is at least 2"
        )


def _check_values(operand: Operand) -> None:
    values = operand.values
    if isinstance(values, Recipe):
        _check_recipe(values, operand)
    elif len(values) != operand.elements and not 0 < len(values) < operand.elements:
        raise ValueError(f"{len(values)} values do not fit shape {list(operand.shape)}")
    if not operand.is_float:
        to_check = _extremes(values) if isinstance(values, Recipe) else values
        _check_integers(to_check, operand.dtype)


def _check_integers(values: tuple[float, ...], dtype: str) -> None:
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for value in values:
        if not (low <= value <= high and value % 1 == 0):
            raise ValueError(f"{dtype} cannot hold the value {value!r}")


def _extremes(recipe: Recipe) -> tuple[float, ...]:
    """Values that all fit an integer dtype only if all that the recipe gives do."""
    run = (recipe.run.value,) if recipe.run else ()
    listed = (*recipe.specials, *(value for _, value in recipe.placed), *run)
    if recipe.distribution in ("choice", "pooled"):
        return listed
    if recipe.distribution in ("uniform", "normal", "spread"):
        raise ValueError(f"a {recipe.distribution} recipe does not give integers; use 'whole'")
    low = -math.inf if recipe.low is None else recipe.low
    high = math.inf if recipe.high is None else recipe.high
    ends = np.floor([recipe.offset - recipe.scale, recipe.offset + recipe.scale])
    return (*listed, *np.clip(ends, low, high).tolist())


def _check_recipe(recipe: Recipe, operand: Operand) -> None:
    # The scale is multiplied by noise, which stays below 4.
    if not math.isfinite(4 * abs(recipe.scale) + abs(recipe.offset)):
        raise ValueError(f"its recipe has scale {recipe.scale} and offset {recipe.offset}")
    low = -math.inf if recipe.low is None else recipe.low
    high = math.inf if recipe.high is None else recipe.high
    if not low <= high:
        raise ValueError(f"its recipe has no values from low {low} to high {high}")
    if not 0 <= recipe.rate <= 1:
        raise ValueError(f"its recipe's rate must be from 0 to 1, not {recipe.rate}")
    lacks_specials = recipe.distribution == "choice" and not recipe.specials
    lacks_pooling = recipe.distribution == "pooled" and not recipe.pooling
    if lacks_specials or lacks_pooling:
        raise ValueError("its recipe has nothing to choose from")
    if recipe.pooling and not pools_to(recipe.pooling, operand.shape):
        raise ValueError(f"its recipe's pooling does not give shape {list(operand.shape)}")


def _check_sharing(operand: Operand, earlier: tuple[Operand, ...]) -> None:
    if operand.same_as is None:
        return
    first = next((o for o in earlier if o.name == operand.same_as and not o.same_as), None)
    if first is None:
        raise ValueError(f"same_as must name an earlier input, not {operand.same_as!r:.80}")
    # They are compared by their text, in which NaN equals NaN.
    if repr(replace(operand, name=first.name, same_as=None)) != repr(first):
        raise ValueError(f"it is the same tensor as {first.name!r}, so it needs no other keys")
