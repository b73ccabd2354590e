"""Holding a target's results against the reference: shape, then dtype, then every element."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradfuzz.model.case import OUTPUT, Case, Operand, gradient_of
from gradfuzz.model.dtypes import FLOAT_INFO, Array
from gradfuzz.model.failure import Failure, Kind, WrongElement
from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.reference import Reference, Window

# CANN's relative tolerance. Beyond the bound but within this, a result is only `imprecise`.
CANN_TOLERANCE = {"float32": 2.0**-10, "float16": 2.0**-9, "bfloat16": 2.0**-6}
_ELEMENTS_KEPT = 8
# Below this even float64 underflows, so a value has lost its error.
_SPECK = 1e-290


class Observed(NamedTuple):
    dtype: str
    array: Array


@dataclass
class Comparison:
    failures: list[Failure] = field(default_factory=list)
    # Whether returning nothing but zeros would have failed.
    informative: bool = False
    # The largest error among the elements that passed, as a fraction of their bound.
    worst: float = 0.0


@dataclass
class _Mismatches:
    mask: Array
    # With whether each is only imprecise, which sorts it last.
    elements: list[tuple[bool, WrongElement]] = field(default_factory=list)
    beyond_tolerance: bool = False


def compare(
    case: Case,
    observed: Mapping[str, Observed | None],
    pieces: Iterable[tuple[Window, Reference]],
    *,
    saturates: bool = False,
) -> Comparison:
    """Compares the results in `observed`; one that is None was not given by the target."""
    comparison = Comparison()
    layouts = {OUTPUT: case.upstream, **{gradient_of(o.name): o for o in case.inputs}}
    failures: dict[str, Failure] = {}
    mismatches: dict[str, _Mismatches] = {}
    with np.errstate(all="ignore"):
        for window, reference in pieces:
            for name, result in observed.items():
                expected = reference.results[name]
                if name in failures or (expected is None and result is None):
                    continue
                if failure := _wrong_form(name, result, layouts[name]):
                    failures[name] = failure
                    continue
                assert result is not None
                got = result.array[window]
                expected = expected or Approx(np.zeros(got.shape))
                if not comparison.informative:
                    comparison.informative = bool((np.abs(expected.value) > expected.errors).any())
                worst = _worst_ratio(got, expected)
                if not worst <= 1:
                    found = mismatches.setdefault(
                        name, _Mismatches(np.zeros_like(result.array, bool))
                    )
                    options = [expected]
                    if not _accepted(got, expected, result.dtype, saturates).all():
                        options += [r for run in reference.alternatives if (r := run[name])]
                    worst = _record(found, window, got, options, result.dtype, saturates)
                comparison.worst = max(comparison.worst, worst)
    for name in observed:
        if name in failures:
            comparison.failures.append(failures[name])
        elif name in mismatches and mismatches[name].elements:
            comparison.failures.append(_wrong_values(name, mismatches[name]))
    return comparison


def _wrong_form(name: str, result: Observed | None, like: Operand) -> Failure | None:
    if result is None:
        return Failure("missing-gradient", name, "the gradient is None, but the CPU gives one")
    if result.array.shape != like.shape:
        return Failure("wrong-shape", name, f"shape is {result.array.shape}, expected {like.shape}")
    if result.dtype != like.dtype:
        return Failure("wrong-dtype", name, f"dtype is {result.dtype}, expected {like.dtype}")
    return None


def _worst_ratio(got: Array, expected: Approx) -> float:
    """The quick test: above 1, or NaN, whenever some element needs a closer look."""
    if expected.error is None:
        return 0.0 if (got == expected.value).all() else np.inf
    distance = np.abs(got - expected.value)
    distance /= expected.error + _SPECK
    return float(distance.max(initial=0))


def _accepted(got: Array, expected: Approx, dtype: str, saturates: bool, slack: float = 0) -> Array:
    value, largest = expected.value, FLOAT_INFO[dtype].largest
    finite = np.isfinite(value)
    bound = expected.errors + _SPECK + np.where(finite, slack * np.abs(value), 0)
    accepted = (np.abs(got - value) <= bound) | (got == value) | ~np.isfinite(bound)
    # Whether Inf - Inf arises depends on the order of a formula's steps.
    accepted |= np.isnan(value) & ~np.isfinite(got)
    limit = largest if saturates else np.inf
    accepted |= (got == limit) & (value + bound > largest)
    accepted |= (got == -limit) & (value - bound < -largest)
    return np.asarray(accepted | ~finite if saturates else accepted)


def _record(
    found: _Mismatches, window: Window, got: Array, options: list[Approx], dtype: str, sat: bool
) -> float:
    """Notes the elements that match none of `options`; returns the worst ratio of those that do."""

    def rejected(slack: float) -> Array:
        return np.asarray(~np.any([_accepted(got, o, dtype, sat, slack) for o in options], 0))

    wrong = rejected(0)
    ratios = np.asarray(np.abs(got - options[0].value) / options[0].errors)
    worst = float(np.max(ratios, initial=0, where=ratios <= 1))
    if not wrong.any():
        return worst
    found.mask[window] = wrong
    gross = rejected(CANN_TOLERANCE[dtype])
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
    return Failure(kind, name, message, elements, found.mask)
