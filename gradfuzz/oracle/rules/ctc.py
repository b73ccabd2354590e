"""CTC loss: the forward-backward recursions in log space."""

from typing import Any, NamedTuple

import numpy as np

from gradfuzz.model.dtypes import Array
from gradfuzz.oracle.approx import STEP, Approx, lift
from gradfuzz.oracle.elementary import exp, log_add_exp, where
from gradfuzz.oracle.rules.table import rule


class _Lattice(NamedTuple):
    # By sample and state: the class, with a blank between, before and after the labels.
    classes: Array
    # By step, sample and state.
    emissions: Approx
    last_step: Array
    last_state: Array


def _lattice(log_probs: Approx, targets: Array, steps: Any, counts: Any, blank: int) -> _Lattice:
    steps, counts = (np.asarray(lengths, np.int64).reshape(-1) for lengths in (steps, counts))
    position = np.arange(counts.max())
    listed = position < counts[:, None]
    if targets.ndim == 1:
        targets = targets[np.where(listed, (np.cumsum(counts) - counts)[:, None] + position, 0)]
    classes = np.full((len(counts), 2 * len(position) + 1), blank)
    classes[:, 1::2] = np.where(listed, targets[:, : len(position)], blank)
    emissions = log_probs.moved(lambda array: np.take_along_axis(array, classes[None], 2))
    in_use = np.arange(classes.shape[1]) <= 2 * counts[:, None]
    return _Lattice(classes, where(in_use, emissions, -np.inf), steps - 1, 2 * counts)


def _shifted(array: Array, by: int, fill: float) -> Array:
    result = np.full(array.shape, fill, array.dtype)
    if by > 0:
        result[:, by:] = array[:, :-by]
    else:
        result[:, :by] = array[:, -by:]
    return result


def _paths(lattice: _Lattice, direction: int) -> Approx:
    """The log-probability of all paths into (1) or out of (-1) each state at each step."""
    count, _, states = lattice.emissions.shape
    may_skip = lattice.classes != _shifted(lattice.classes, 2 * direction, -1)
    distance = (
        np.arange(states) if direction > 0 else lattice.last_state[:, None] - np.arange(states)
    )
    entry = np.where((distance >= 0) & (distance < 2), 0.0, -np.inf)
    first_step = np.zeros_like(lattice.last_step) if direction > 0 else lattice.last_step
    value, error = np.empty(lattice.emissions.shape), np.empty(lattice.emissions.shape)
    row = lift(np.full(lattice.classes.shape, -np.inf))
    for step in range(count)[::direction]:
        near, far = (
            Approx(_shifted(row.value, by, -np.inf), _shifted(row.errors, by, 0))
            for by in (direction, 2 * direction)
        )
        arriving = log_add_exp(log_add_exp(row, near), where(may_skip, far, -np.inf))
        row = where((first_step == step)[:, None], entry, arriving) + lattice.emissions[step]
        value[step], error[step] = row.value, row.errors
    return Approx(value, error)


@rule("_ctc_loss")
def _ctc(
    log_probs: Approx, targets: Array, steps: Any, counts: Any, blank: int = 0, zero: bool = False
) -> tuple[Approx, Approx]:
    lattice = _lattice(log_probs, targets, steps, counts, blank)
    alpha = _paths(lattice, 1)
    samples = np.arange(len(lattice.classes))
    on_blank = alpha[lattice.last_step, samples, lattice.last_state]
    on_label = alpha[lattice.last_step, samples, lattice.last_state - 1]
    loss = -log_add_exp(on_blank, where(lattice.last_state > 0, on_label, -np.inf))
    # An input of no steps has one path, which spells the empty target.
    without_steps = np.where(lattice.last_state > 0, np.inf, 0.0)
    return where(lattice.last_step < 0, without_steps, loss), alpha


@rule("_ctc_loss_backward")
def _ctc_backward(
    grad: Approx,
    log_probs: Approx,
    targets: Array,
    steps: Any,
    counts: Any,
    loss: Approx,
    alpha: Approx,
    blank: int,
    zero_infinity: bool = False,
) -> Approx:
    lattice = _lattice(log_probs, targets, steps, counts, blank)
    through = alpha + _paths(lattice, -1)
    shares = exp(through + loss[:, None] - lattice.emissions)
    shares = where(np.isneginf(through.value), 0, shares)
    count, batch, _ = log_probs.shape

    def by_class(array: Array) -> Array:
        result = np.zeros(log_probs.shape)
        np.add.at(
            result,
            (np.arange(count)[:, None, None], np.arange(batch)[:, None], lattice.classes),
            array,
        )
        return result

    # Kernels add a class's states in log space, at the magnitude of the loss, one after another.
    posterior = by_class(shares.value)
    magnitude = np.abs(loss.value[:, None] - log_probs.value) + 2
    merging = posterior * by_class(np.sign(shares.value)) * magnitude * STEP
    # PyTorch returns the gradient with that of a preceding log_softmax folded in.
    slopes = exp(log_probs) - Approx(posterior, by_class(shares.errors) + merging)
    impossible = np.isinf(loss.value)[:, None]
    undefined = Approx(np.array(np.nan), np.array(np.inf))
    result = where(impossible, 0 if zero_infinity else undefined, slopes * grad[:, None])
    return where((np.arange(count)[:, None] <= lattice.last_step)[:, :, None], result, 0)
