"""What is checked before any value: which results there are, and their shapes and dtypes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gradfuzz.model.case import Case, Operand, gradient_of
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import Failure
from gradfuzz.model.steps import forward_and_backward
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.reference import OUTPUT_NAME, TANGENT, Reference

MORE_OUTPUTS = "the op returned more outputs than its reference"


class Observed(NamedTuple):
    dtype: str
    array: Array


def base_name(name: str) -> str:
    """A result such as "input.grad@again" is one more reading of "input.grad"."""
    return name.partition("@")[0]


def source_of(name: str, reference: Reference) -> str:
    """The reference's result that the observed one of this name is held against."""
    base = base_name(name)
    return name if base not in reference.results and name in reference.results else base


def operands_by_result(case: Case) -> dict[str, Operand]:
    """For the results that have one: the operand of the same shape and dtype."""
    return {**case.upstreams, **{gradient_of(operand.name): operand for operand in case.inputs}}


def missing_outputs(observed: Mapping[str, object], reference: Reference) -> dict[str, Failure]:
    """With no output at all, the target has raised, and that is the failure."""
    absent = [n for n in reference.results if n not in observed and OUTPUT_NAME.fullmatch(n)]
    if not absent:
        return {}
    given = {base_name(name) for name in observed}
    if not any(map(OUTPUT_NAME.fullmatch, given)):
        return {}
    message = "the op returned fewer outputs than its reference"
    return {name: Failure("wrong-shape", name, message) for name in absent if name not in given}


def wrong_form(
    name: str, result: Observed | None, case: Case, reference: Reference, *, is_piece: bool
) -> Failure | None:
    source = source_of(name, reference)
    expected = reference.results.get(source)
    if result is None:
        zero_may_be_none = reference.filled_upstream or reference.steps is not forward_and_backward
        if expected is None or (zero_may_be_none and _is_zero(expected)):
            return None
        return Failure("missing-gradient", name, "the gradient is None, but the CPU gives one")
    if expected is None and OUTPUT_NAME.fullmatch(source):
        return Failure("wrong-shape", name, MORE_OUTPUTS)
    if expected is not None and not is_piece:
        shape, dtype = expected.shape, reference.dtypes[source]
    elif like := operands_by_result(case).get(source):
        shape, dtype = like.shape, like.dtype
    else:
        return None
    if result.array.shape != shape:
        return Failure("wrong-shape", name, f"shape is {result.array.shape}, expected {shape}")
    # Some of PyTorch's formulas promote a tangent only on tensor subclasses such as the oracle's.
    primal = case.upstreams.get(source.removesuffix(TANGENT))
    if result.dtype != dtype and not (primal and result.dtype == primal.dtype):
        return Failure("wrong-dtype", name, f"dtype is {result.dtype}, expected {dtype}")
    return None


def _is_zero(expected: Approx) -> bool:
    return bool(((expected.value == 0) | ~np.isfinite(expected.errors)).all())
