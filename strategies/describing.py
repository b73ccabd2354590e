"""Labels for statistics: what kind of case this is, from the case alone."""

import math

from gradfuzz.model import formats
from gradfuzz.model.case import LARGE, Case, Operand
from gradfuzz.model.recipes import Recipe

# By the most elements in each.
_SIZE_CLASSES = {
    1: "one element",
    2**8: "up to 256 elements",
    2**12: "up to 4,096 elements",
    2**16: "up to 65,536 elements",
    LARGE: "up to 2^21 elements",
    math.inf: "above 2^21 elements",
}
_ORDINARY_MAGNITUDES = (2**-4, 8)
_RUN_NAMES = {"leading": "left padding", "causal": "causal mask", "blocks": "blocks of one value"}


def describe(case: Case) -> list[str]:
    """Labels such as "dtype: float16" and "format: 29". A case may have several under one head."""
    dtypes = {operand.dtype for operand in case.inputs if operand.is_float}
    strides = {kind for operand in case.operands for kind in operand.stride_kinds}
    values = {kind for operand in case.operands for kind in _kinds_of_values(operand)}
    size = next(name for most, name in _SIZE_CLASSES.items() if case.elements <= most)
    labels = [
        f"dtype: {case.dtype if len(dtypes) == 1 else 'mixed'}",
        *([f"format: {format}" for format in sorted(case.private_formats)] or ["format: base"]),
        *(f"strides: {kind}" for kind in sorted(strides) or ["contiguous"]),
        f"size: {'empty' if case.has_empty else size}",
        *(f"values: {kind}" for kind in sorted(values) or ["ordinary"]),
    ]
    first = case.inputs[0]
    tiled = [first.shape[axis] for axis in formats.tiled_axes(first.format, len(first.shape))]
    if any(size > formats.TILE for size in tiled):
        labels.append("tiles: crossed")
    if tiled and all(size and size % formats.TILE == 0 for size in tiled):
        labels.append("tiles: exactly filled")
    if any(operand.same_as for operand in case.inputs):
        labels.append("inputs: one tensor passed twice")
    return labels


def _kinds_of_values(operand: Operand) -> list[str]:
    recipe = operand.values
    if not isinstance(recipe, Recipe):
        return ["written out"]
    kinds = [_RUN_NAMES[recipe.run.pattern]] if recipe.run else []
    if not operand.is_float or recipe.distribution == "choice":
        return kinds
    specials = [*recipe.specials, *(value for _, value in recipe.placed)]
    if specials:
        kinds.append("special" if all(map(math.isfinite, specials)) else "Inf or NaN")
    lowest, highest = _ORDINARY_MAGNITUDES
    magnitude = recipe.scale + abs(recipe.offset)
    if not lowest <= magnitude <= highest:
        kinds.append("tiny" if magnitude < lowest else "large")
    return kinds
