"""Factorisations, and other functions of a whole matrix.

A sound kernel gives the exact answer for a matrix that is off by a few roundings in norm. The most
that this can move an element is the size of that error times the norm of the element's gradient.
Moving the matrix in random directions measures that norm, for any function alike.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.oracle import choices
from gradfuzz.oracle.approx import STEP, Approx, one_more_step
from gradfuzz.oracle.rules.table import rule

_FP32 = FLOAT_INFO["float32"]
# This many probes find less than a quarter of the norm once in ten million.
_PROBES, _MARGIN = 16, 4
# An element that may move by this share of its matrix's largest is past what a gradient can tell.
_FURTHEST = 1 / 4


class _Vectors(NamedTuple):
    """Which results have columns and rows that may change their signs together."""

    columns: int
    rows: int | None = None
    # Whether each vector depends on those before it.
    in_turn: bool = False

    def leading(self, results: list[Array]) -> Array:
        """One of the two, to tell the signs by, with the vectors as its columns."""
        columns = results[self.columns]
        has_columns = columns.ndim > 1 or self.rows is None
        return columns if has_columns else np.atleast_2d(results[self.rows or 0]).swapaxes(-1, -2)

    def turned(self, results: list[Array], like: Array) -> list[Array]:
        """With each vector on the side of that of `like`."""
        signs = np.where((self.leading(results) * like).sum(-2) < 0, -1, 1)
        turned = [result.copy() for result in results]
        for vectors in self._of(turned):
            count = min(vectors.shape[-1], signs.shape[-1])
            vectors[..., :count] *= signs[..., None, :count]
        return turned

    def open_the_arbitrary(self, values: list[Array], errors: list[Array], count: int) -> None:
        """Any vectors will do that complete the first `count` to a basis. Nor is one settled that
        the probes turn far, though they move no single element of it much."""
        norms = [
            np.linalg.norm(self.leading(each)[..., :count], axis=-2) for each in (values, errors)
        ]
        turns_far = norms[1] > norms[0] / 2
        if self.in_turn:
            turns_far = np.logical_or.accumulate(turns_far, -1)
        for vectors in self._of(errors):
            is_open = np.ones((*vectors.shape[:-2], 1, vectors.shape[-1]), bool)
            is_open[..., 0, :count] = turns_far
            vectors[is_open & (vectors != 0)] = np.inf

    def _of(self, results: list[Array]) -> list[Array]:
        rows = [] if self.rows is None else [results[self.rows]]
        columns = [results[self.columns]]
        return [c for c in columns if c.ndim > 1] + [r.swapaxes(-1, -2) for r in rows if r.ndim > 1]


def _probed(kernel: Callable[..., Any], *operands: Approx, vectors: _Vectors | None = None) -> Any:
    """The results of a float64 kernel, each float one with its bound."""

    def run(arrays: list[Array]) -> list[Array]:
        results = kernel(*map(torch.tensor, arrays))
        return [each.numpy() for each in ([results] if isinstance(results, Tensor) else results)]

    if not all(np.isfinite(x.value + x.errors).all() for x in operands):
        raise NotImplementedError("of Inf or NaN")
    values = run([x.value for x in operands])
    if vectors and (vectors.leading(values).ndim < 2 or not vectors.leading(values).size):
        vectors = None
    if vectors and (shown := choices.shown_vectors(vectors.leading(values))) is not None:
        values = vectors.turned(values, shown)
    squares = [np.zeros(value.shape) for value in values]
    rng = np.random.default_rng(0)
    reaches = [_backward_error(x) for x in operands]
    for _ in range(_PROBES):
        pairs = zip(operands, reaches, strict=True)
        moved = run([x.value + reach * rng.standard_normal(x.shape) for x, reach in pairs])
        moved = vectors.turned(moved, vectors.leading(values)) if vectors else moved
        for total, value, other in zip(squares, values, moved, strict=True):
            if value.shape != other.shape or (value.dtype.kind != "f" and (value != other).any()):
                raise NotImplementedError("where rounding may change a pivot, the rank or an error")
            total += np.square(other - value)
    errors = [np.asarray(_MARGIN * np.sqrt(total / _PROBES)) for total in squares]
    if vectors:
        vectors.open_the_arbitrary(values, errors, min(operands[0].shape[-2:]))
    results = tuple(map(_bounded, values, errors))
    return results if len(results) > 1 else results[0]


def _matrix_axes(array: Array) -> tuple[int, ...]:
    return tuple(range(array.ndim))[-2:]


def _backward_error(x: Approx) -> Array:
    """In the Frobenius norm, by matrix. Each of the n sweeps over a matrix rounds it once more."""

    def norm(array: Array) -> Array:
        return np.asarray(np.sqrt(np.square(array).sum(_matrix_axes(array), keepdims=True)))

    sweeps = max(x.shape[-2:], default=1) + 2
    return np.asarray(sweeps * (STEP * norm(x.value) + _FP32.underflow) + norm(x.errors))


def _bounded(value: Array, error: Array) -> Approx | Array:
    if value.dtype.kind != "f":
        return value
    largest = np.abs(value).max(_matrix_axes(value), keepdims=True, initial=0)
    # A zero that no probe moved belongs to the shape of the result, as in a triangle.
    rounding = np.where(error == 0, 0, (max(value.shape[-2:], default=1) + 2) * STEP * largest)
    is_known = (error <= _FURTHEST * largest) & (largest * value.size <= _FP32.largest)
    return one_more_step(Approx(value, np.where(is_known, error + rounding, np.inf)))


@rule("linalg_cholesky_ex")
def _cholesky(a: Approx, *, upper: bool = False, check_errors: bool = False) -> Any:
    factor, info = _probed(partial(torch.linalg.cholesky_ex, upper=upper), a)
    if info.any():
        raise NotImplementedError("of a matrix that is not positive definite")
    return factor, info


@rule("linalg_lu_factor_ex")
def _lu_factor(a: Approx, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        raise NotImplementedError("without pivoting, which has no bound")
    return _probed(torch.linalg.lu_factor_ex, a)


@rule("linalg_qr")
def _qr(a: Approx, mode: str = "reduced") -> Any:
    return _probed(partial(torch.linalg.qr, mode=mode), a, vectors=_Vectors(0, 1, in_turn=True))


@rule("_linalg_svd")
def _svd(
    a: Approx, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None
) -> Any:
    kernel = partial(torch._linalg_svd, full_matrices=full_matrices, compute_uv=compute_uv)
    return _probed(kernel, a, vectors=_Vectors(0, 2))


@rule("_linalg_eigh")
def _eigh(a: Approx, triangle: str = "L", compute_v: bool = True) -> Any:
    kernel = partial(torch._linalg_eigh, UPLO=triangle, compute_v=compute_v)
    return _probed(kernel, a, vectors=_Vectors(1))


def _default_cutoff(a: Approx) -> float:
    """Relative to the largest singular value. The float64 kernel's own would be far lower."""
    return STEP * max(a.shape[-2:])


@rule("linalg_pinv")
def _pinv(
    a: Approx, *, atol: Approx | None = None, rtol: Approx | None = None, hermitian: bool = False
) -> Any:
    absolute = torch.tensor(np.zeros(()) if atol is None else atol.value)
    default = np.where(absolute.numpy() > 0, 0, _default_cutoff(a))
    relative = torch.tensor(default if rtol is None else rtol.value)
    return _probed(partial(torch.linalg.pinv, atol=absolute, rtol=relative, hermitian=hermitian), a)


@rule("linalg_lstsq", exact_options=True)
def _lstsq(a: Approx, b: Approx, rcond: float | None = None, *, driver: str | None = None) -> Any:
    cutoff = _default_cutoff(a) if rcond is None else rcond
    return _probed(partial(torch.linalg.lstsq, rcond=cutoff, driver=driver), a, b)


@rule("ormqr")
def _ormqr(a: Approx, tau: Approx, b: Approx, left: bool = True, transpose: bool = False) -> Any:
    return _probed(partial(torch.ormqr, left=left, transpose=transpose), a, tau, b)


rule("linalg_householder_product")(partial(_probed, torch.linalg.householder_product))
rule("linalg_matrix_exp")(partial(_probed, torch.linalg.matrix_exp))
