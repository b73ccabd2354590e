"""Linear systems, inverses and determinants.

A sound kernel gives the exact answer for a matrix that is off by a few roundings. What that does to
the answer follows from the inverse, so the bound grows with the matrix's condition.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import torch
from gradfuzz.oracle.approx import STEP, Approx, one_more_step
from gradfuzz.oracle.movement import on_arrays
from gradfuzz.oracle.rules.table import Like, rule

_FP32 = FLOAT_INFO["float32"]
_MATRIX_AXES = (-2, -1)


def _transposed(x: Approx) -> Approx:
    return x.moved(lambda array: np.swapaxes(array, -1, -2))


def _identity_like(a: Approx) -> Array:
    """An empty batch may have matrices of any size, so none is made for it."""
    return np.broadcast_to(np.eye(a.shape[-1]), a.shape) if a.value.size else a.value


def _solved(a: Approx, inverse: Array, b: Approx, *, left: bool = True) -> Approx:
    """X in AX = B, or in XA = B. The error of `a` includes what the kernel adds to it."""
    if not left:
        return _transposed(_solved(_transposed(a), np.swapaxes(inverse, -1, -2), _transposed(b)))
    value = inverse @ b.value
    feedback = np.abs(inverse) @ a.errors
    by_row = feedback.sum(-1, keepdims=True)
    gain = by_row.max(-2, keepdims=True, initial=0)
    first_order = feedback @ np.abs(value) + np.abs(inverse) @ (b.errors + STEP * np.abs(b.value))
    higher_orders = by_row * first_order.max(-2, keepdims=True, initial=0) / (1 - gain)
    # A kernel spreads an overflow, an Inf or a NaN over the column, even through zeros.
    reach = np.abs(value) + np.abs(a.value) @ np.abs(value)
    is_known = (gain < 0.5) & (reach.max(-2, keepdims=True, initial=0) <= _FP32.largest)
    return one_more_step(Approx(value, np.where(is_known, first_order + higher_orders, np.inf)))


@rule("linalg_solve_triangular")
def _solve_triangular(
    a: Approx, b: Approx, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Approx:
    identity, skipped = _identity_like(a), int(unitriangular)
    triangle, diagonal = (torch.triu, skipped) if upper else (torch.tril, -skipped)
    a = a.moved(lambda array: on_arrays(triangle, array, diagonal))
    value = a.value + skipped * identity
    inverse = on_arrays(torch.linalg.solve_triangular, value, identity, upper=upper)
    error = a.errors + (a.shape[-1] + 1) * STEP * np.abs(value)
    return _solved(Approx(value, error), inverse, b, left=left)


def _multiplied_out(factors: Approx, pivots: Array) -> Approx:
    """The matrix that has these LU factors, with the error that working with them adds."""
    size = factors.shape[-1]
    order, lower, upper = (
        each.numpy() for each in torch.lu_unpack(torch.tensor(factors.value), torch.tensor(pivots))
    )
    lower_error, upper_error = (
        on_arrays(torch.tril, factors.errors, -1),
        on_arrays(torch.triu, factors.errors),
    )
    carried = lower_error @ (np.abs(upper) + upper_error) + np.abs(lower) @ upper_error
    # Where rounding decides a pivot, a kernel's factors have their zeros in other places.
    largest = np.abs(upper).max(_MATRIX_AXES, keepdims=True, initial=0)
    rounding = (size + 2) * STEP * np.maximum(np.abs(lower) @ np.abs(upper), largest)
    return Approx(order @ lower @ upper, order @ (carried + rounding))


def _inverse_of(matrix: Array) -> Array:
    return on_arrays(lambda tensor: torch.linalg.inv_ex(tensor).inverse, matrix)


@rule("linalg_lu_solve")
def _lu_solve(
    factors: Approx, pivots: Array, b: Approx, *, left: bool = True, adjoint: bool = False
) -> Approx:
    a = _multiplied_out(factors, pivots)
    a = _transposed(a) if adjoint else a
    return _solved(a, _inverse_of(a.value), b, left=left)


def _eliminated(a: Approx) -> Approx:
    """`a`, with the error that Gaussian elimination adds."""
    if not np.isfinite(a.value + a.errors).all():
        raise NotImplementedError("of Inf or NaN")
    factors, pivots, _ = torch.linalg.lu_factor_ex(torch.tensor(a.value))
    rounding = _multiplied_out(Approx(factors.numpy()), pivots.numpy()).errors
    return Approx(a.value, a.errors + rounding)


def _solved_by_elimination(a: Approx, b: Approx, *, left: bool = True) -> Approx:
    solution = _solved(_eliminated(a), _inverse_of(a.value), b, left=left)
    if np.isfinite(b.value + b.errors).all() and not np.isfinite(solution.errors).all():
        # A kernel may as well raise for it.
        raise NotImplementedError("of a matrix that rounding may make singular")
    return solution


def _saved_factors(
    kernel: Callable[..., Any], a: Approx, like: Like, place: int
) -> tuple[Approx, Array]:
    """The LU factors and pivots, from `place` on among the kernel's results.

    They only serve the backward formula, so their error need only multiply out to that of `a`.
    """
    matrix = torch.tensor(a.value).contiguous()
    # The formula tells by the strides whether they are the factors of the transpose.
    results = kernel(matrix if like.is_contiguous else matrix.mT.contiguous().mT)
    factors, pivots = (each.numpy() for each in results[place : place + 2])
    if a.error is None or not a.value.size:
        return Approx(factors), pivots
    worst = a.error.max(_MATRIX_AXES, keepdims=True, initial=0)
    diagonal = np.abs(np.diagonal(factors, 0, -2, -1))[..., None, :]
    return Approx(factors, np.where(np.tri(a.shape[-1], k=-1), worst / diagonal, worst)), pivots


def _no_errors(a: Approx) -> Array:
    """LAPACK's `info`."""
    return np.zeros(a.shape[:-2], np.int32)


@rule("_linalg_solve_ex", wants_tensor=True)
def _solve(
    a: Approx, b: Approx, *, left: bool = True, check_errors: bool = False, like: Like
) -> tuple[Approx, Approx, Array, Array]:
    if len(b.shape) == 1 or b.shape == a.shape[:-1]:
        solution = _solved_by_elimination(a, b[..., None])[..., 0]
    else:
        solution = _solved_by_elimination(a, b, left=left)
    factors = _saved_factors(lambda matrix: torch._linalg_solve_ex(matrix, matrix), a, like, 1)
    return solution, *factors, _no_errors(a)


@rule("linalg_inv_ex")
def _inverse(a: Approx, *, check_errors: bool = False) -> tuple[Approx, Array]:
    return _solved_by_elimination(a, Approx(_identity_like(a))), _no_errors(a)


def _singular_values(a: Approx) -> tuple[Array, Array]:
    """With how far any of them may move. The size of the determinant is their product."""
    shift = np.sqrt(np.square(_eliminated(a).errors).sum(_MATRIX_AXES))
    return on_arrays(torch.linalg.svdvals, a.value), shift[..., None]


@rule("_linalg_det", wants_tensor=True)
def _det(a: Approx, *, like: Like) -> tuple[Approx, Approx, Array]:
    sizes, shift = _singular_values(a)
    highest = np.prod(sizes + shift, -1)
    # The pivots are multiplied in any order, and no few of them make much more than this.
    growth = np.prod(np.maximum(sizes + shift, 1), -1)
    error = highest - np.prod(sizes, -1) + np.minimum(highest, growth * _FP32.underflow)
    value = on_arrays(torch.linalg.det, a.value)
    result = one_more_step(Approx(value, np.where(growth <= _FP32.largest, error, np.inf)))
    return result, *_saved_factors(torch._linalg_det, a, like, 1)


@rule("_linalg_slogdet", wants_tensor=True)
def _slogdet(a: Approx, *, like: Like) -> tuple[Approx, Approx, Approx, Array]:
    sizes, shift = _singular_values(a)
    if not (2 * shift < sizes).all():
        raise NotImplementedError("of a matrix that rounding may make singular")
    sign, value = (each.numpy() for each in torch.linalg.slogdet(torch.tensor(a.value)))
    adding_logs = (a.shape[-1] + 2) * STEP * np.abs(np.log(sizes)).sum(-1)
    error = adding_logs - np.log1p(-shift / sizes).sum(-1)
    logarithm = one_more_step(Approx(value, error))
    return Approx(sign), logarithm, *_saved_factors(torch._linalg_slogdet, a, like, 2)
