"""Holding a target's results against the reference: shape, then dtype, then every element."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gradfuzz.model.case import Case
from gradfuzz.model.chips import Family
from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.failure import Failure, Kind, WrongElement
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.cann_standard import LIMITS, Measurement
from gradfuzz.oracle.form import Observed, missing_outputs, source_of, wrong_form
from gradfuzz.oracle.mode import Mode
from gradfuzz.oracle.reference import Reference, Window

__all__ = ["Comparison", "Observed", "compare"]

# CANN's relative tolerance. Beyond the bound but within this, a result is only `imprecise`.
CANN_TOLERANCE = {dtype: limits.rtol for dtype, limits in LIMITS.items()}
# Up to here, fp32 holds every whole number.
_LARGEST_COUNT = 2**24
_ELEMENTS_KEPT = 8
# Below this even float64 underflows, so a value has lost its error.
_SPECK = 1e-290


@dataclass
class Comparison:
    failures: list[Failure] = field(default_factory=list)
    # The results that would have failed if they had been nothing but zeros.
    informative: set[str] = field(default_factory=set)
    # The largest error among the elements that passed, as a fraction of their bound.
    worst: float = 0.0
    # By result: the smallest uniform relative error that would have failed. Inf if none would.
    detectable: dict[str, float] = field(default_factory=dict)


@dataclass
class _Mismatches:
    mask: Array
    # With whether each is only imprecise, which sorts it last.
    elements: list[tuple[bool, WrongElement]] = field(default_factory=list)
    beyond_tolerance: bool = False
    off_by: float = 0.0


class _Piece(NamedTuple):
    """A part of one result that needs a closer look."""

    window: Window
    got: Array
    dtype: str
    saturates: bool
    family: Family | None
    reference: Reference
    source: str

    def matches(self, options: Iterable[Approx], *, tolerant: bool = False) -> Array:
        masks = [_accepted(self, option, tolerant) for option in options]
        return np.asarray(np.any(masks, 0))


def compare(
    case: Case,
    observed: Mapping[str, Observed | None],
    pieces: Iterable[tuple[Window, Reference]],
    *,
    saturates: bool = False,
    family: Family | None = None,
) -> Comparison:
    """Compares the results in `observed`; one that is None was not given by the target."""
    comparison = Comparison()
    failures: dict[str, Failure] = {}
    mismatches: dict[str, _Mismatches] = {}
    measured = {name: Measurement() for name in observed}
    indices = [r.array for r in observed.values() if r and r.array.dtype.kind in "iu"]
    impossible_draws: list[Failure] = []
    with np.errstate(all="ignore"):
        for window, reference in pieces:
            shown = {n: r.array[window[: r.array.ndim]] for n, r in observed.items() if r}
            impossible_draws = impossible_draws or reference.impossible_draws(shown)
            if reference.is_noise:
                zeros = {name: np.zeros_like(array) for name, array in shown.items()}
                comparison.informative = {draw.result for draw in reference.impossible_draws(zeros)}
            reference = reference.drawn_as(shown).following(indices)
            failures |= missing_outputs(observed, reference)
            for name, result in observed.items():
                if name in failures:
                    continue
                source = source_of(name, reference)
                if failure := wrong_form(name, result, case, reference, is_piece=bool(window)):
                    failures[name] = failure
                    continue
                if result is None:
                    continue
                got = result.array[window]
                expected = reference.results.get(source) or Approx(np.zeros(got.shape))
                if not reference.is_noise:
                    _note_reach(comparison, name, expected, result.dtype)
                worst = _worst_ratio(got, expected)
                if not worst <= 1:
                    found = mismatches.setdefault(
                        name, _Mismatches(np.zeros_like(result.array, bool))
                    )
                    piece = _Piece(window, got, result.dtype, saturates, family, reference, source)
                    worst = _record(found, piece, expected)
                # A piece that passes is gone by the time a later one fails.
                if window or (name in mismatches and mismatches[name].elements):
                    measured[name].add(got, expected.value, result.dtype)
                comparison.worst = max(comparison.worst, worst)
    for name in {**observed, **failures}:
        if name in failures:
            comparison.failures.append(failures[name])
        elif name in mismatches and mismatches[name].elements:
            failure = _wrong_values(name, mismatches[name])
            comparison.failures.append(replace(failure, cann_standard=measured[name].outcome()))
    # Wrong values would be misread as a mask.
    if all(failure.kind == "imprecise" for failure in comparison.failures):
        comparison.failures += impossible_draws
    return comparison


def _note_reach(comparison: Comparison, name: str, expected: Approx, dtype: str) -> None:
    """Notes how small an error in this result would have shown."""
    size, least = np.abs(expected.value), np.inf
    if dtype in FLOAT_INFO:
        shares = (0 if expected.error is None else expected.error) / size
        fits = size <= FLOAT_INFO[dtype].largest
        least = float(np.fmin.reduce(shares, None, initial=np.inf, where=fits))
    comparison.detectable[name] = min(least, comparison.detectable.get(name, np.inf))
    if name not in comparison.informative and (least < 1 or (size > expected.errors).any()):
        comparison.informative.add(name)


def _worst_ratio(got: Array, expected: Approx) -> float:
    """The quick test: above 1, or NaN, whenever some element needs a closer look."""
    if expected.error is None:
        return 0.0 if (got == expected.value).all() else np.inf
    distance = np.abs(got - expected.value)
    distance /= expected.error + _SPECK
    return float(distance.max(initial=0))


def _accepted(piece: _Piece, expected: Approx, tolerant: bool) -> Array:
    got, value = piece.got, expected.value
    if piece.dtype not in FLOAT_INFO:
        return np.asarray(got == value)
    finite, largest = np.isfinite(value), FLOAT_INFO[piece.dtype].largest
    bound = expected.errors + _SPECK + (_tolerance(piece, value) if tolerant else 0)
    accepted = (np.abs(got - value) <= bound) | (got == value) | ~np.isfinite(bound)
    # Whether Inf - Inf arises depends on the order of a formula's steps.
    accepted |= np.isnan(value) & ~np.isfinite(got)
    limit = largest if piece.saturates else np.inf
    accepted |= (got == limit) & (value + bound > largest)
    accepted |= (got == -limit) & (value - bound < -largest)
    return np.asarray(accepted | ~finite if piece.saturates else accepted)


def _tolerance(piece: _Piece, value: Array) -> Array:
    size = np.where(np.isfinite(value), np.abs(value), 0)
    # One whole number in place of another that the dtype holds is a miscount, however close.
    counts = (size <= _LARGEST_COUNT) & (piece.dtype == "float32")
    miscounted = counts & (value % 1 == 0) & (piece.got % 1 == 0)
    return np.where(miscounted, 0, size * CANN_TOLERANCE[piece.dtype])


def _other_branches(reference: Reference, source: str) -> list[Approx]:
    return [result for run in reference.alternatives if (result := run.get(source))]


def _explained_by_lossy_steps(piece: _Piece) -> Array:
    """A finite element that the wider bound knows nothing of is not explained by it."""
    explained = np.zeros(piece.got.shape, bool)
    if piece.dtype in FLOAT_INFO and (first := piece.reference.lossy.results.get(piece.source)):
        for option in (first, *_other_branches(piece.reference.lossy, piece.source)):
            within = np.abs(piece.got - option.value) <= option.errors
            is_known = np.isfinite(option.errors)
            # Inf times a step that may have been rounded to 0, or past it.
            lost_infinity = np.isinf(option.value) & ~is_known & ~np.isfinite(piece.got)
            explained |= (within & is_known) | lost_infinity
    return explained


def _explained_by_masks(piece: _Piece) -> Array:
    """The NaNs that come from the chip's way of masking gradients. See rules/masks.py."""
    reference = piece.reference.in_mode(Mode(masks_of=piece.family))
    explained = np.zeros(piece.got.shape, bool)
    if first := reference.results.get(piece.source):
        for option in (first, *_other_branches(reference, piece.source)):
            explained |= np.isnan(option.value)
    return np.asarray(explained & np.isnan(piece.got))


def _record(found: _Mismatches, piece: _Piece, expected: Approx) -> float:
    """Notes the elements that are off; returns the worst ratio of those that are not."""
    window, got, options = piece.window, piece.got, [expected]
    wrong = ~piece.matches(options)
    if wrong.any() and (others := _other_branches(piece.reference, piece.source)):
        options += others
        wrong = wrong & ~piece.matches(others)
    if piece.family and (wrong & np.isnan(got)).any():
        wrong = wrong & ~_explained_by_masks(piece)
    ratios = np.asarray(np.abs(got * 1.0 - expected.value) / expected.errors)
    worst = float(np.max(ratios, initial=0, where=ratios <= 1))
    if not wrong.any():
        return worst
    found.mask[window] = wrong
    off_by = np.min([_off_by(piece, option, wrong) for option in options], 0)
    found.off_by = max(found.off_by, float(off_by.max()))
    gross = wrong & ~piece.matches(options, tolerant=True)
    # Once a result is wrong, the wider bound of its other pieces would change nothing.
    if not found.beyond_tolerance and (gross & (np.isfinite(got) | np.isinf(expected.value))).any():
        gross &= ~_explained_by_lossy_steps(piece)
    found.beyond_tolerance |= bool(gross.any())
    positions = np.flatnonzero(gross if gross.any() else wrong)[:_ELEMENTS_KEPT]
    starts = [part.start for part in window] or [0] * got.ndim
    for position in positions:
        at = np.unravel_index(position, got.shape)
        answers = dict.fromkeys((float(o.value[at]), float(o.errors[at])) for o in options)
        index = tuple(int(i) + start for i, start in zip(at, starts, strict=True))
        element = WrongElement(index, float(got[at]), tuple(answers))
        found.elements.append((not gross.any(), element))
    return worst


def _off_by(piece: _Piece, expected: Approx, wrong: Array) -> Array:
    """For each wrong element: how far it is beyond its bound, as a share of its right value.

    A passing result that is then doubled is off by at most 1, and one that is negated by 2.
    """
    got = np.asarray(piece.got[wrong], float)
    value = np.asarray(expected.value)[wrong]
    bound = np.asarray(expected.errors)[wrong]
    if piece.dtype in FLOAT_INFO:
        # An overflow shows only that the result was beyond the largest number.
        largest = FLOAT_INFO[piece.dtype].largest
        got = got.clip(-largest, largest)
        value = np.where(np.isfinite(value), value.clip(-largest, largest), value)
    shares = (np.abs(got - value) - bound) / (np.abs(value) + bound)
    shares = np.where(np.isnan(shares), np.inf, shares)
    # There is no such thing as a share of Inf or NaN.
    return np.where(np.isfinite(value), shares, 0)


def _wrong_values(name: str, found: _Mismatches) -> Failure:
    ranked = sorted(found.elements, key=lambda entry: (entry[0], entry[1].index))
    elements = tuple(element for _, element in ranked[:_ELEMENTS_KEPT])
    kind: Kind = "wrong-value" if found.beyond_tolerance else "imprecise"
    count, first = int(found.mask.sum()), elements[0]
    value, bound = first.expected[0]
    digits = next((d for d in range(4, 10) if f"{first.observed:.{d}g}" != f"{value:.{d}g}"), 9) + 1
    expected = f"{value:.{digits}g}" + (f" ± {bound:.2g}" if bound else "")
    what = f"{first.observed:.{digits}g}, expected {expected}"
    message = f"it is {what}"
    if first.index:
        verb = "differs" if count == 1 else "differ"
        message = f"{count:,} of {found.mask.size:,} elements {verb}: {list(first.index)} is {what}"
    return Failure(kind, name, message, elements, found.mask, off_by=found.off_by)
