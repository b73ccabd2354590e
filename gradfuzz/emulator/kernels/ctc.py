"""Connectionist temporal classification, vectorised over samples and label positions."""

import numpy as np

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, expect_indices, expect_shape, wide
from gradfuzz.emulator.registry import aclnn, aclop

# Before the 950, the host allocates the rows of log_alpha in multiples of this many elements.
_ALPHA_ALIGNMENT = 8


class _Lattice:
    """The states of each sample's alignments: its labels, with a blank around each."""

    def __init__(
        self,
        log_probs: Values,
        targets: Values,
        input_lengths: Values,
        target_lengths: Values,
        blank: int,
    ) -> None:
        require(log_probs.ndim == 3, f"the input has shape {log_probs.shape}, not (T, N, C)")
        steps, samples, classes = log_probs.shape
        self.input_lengths = np.asarray(input_lengths, np.int64).ravel()
        target_lengths = np.asarray(target_lengths, np.int64).ravel()
        expect_shape(self.input_lengths, (samples,), "list of input lengths")
        expect_shape(target_lengths, (samples,), "list of target lengths")
        expect_indices(self.input_lengths, steps + 1)
        require(np.all(target_lengths >= 0), "a target length is negative")
        require(0 <= blank < classes, f"blank {blank} is not one of {classes} classes")

        labels = _padded_labels(targets, target_lengths, blank)
        expect_indices(labels, classes)
        self.states = np.full((samples, 2 * labels.shape[1] + 1), blank)
        self.states[:, 1::2] = labels
        # Counted back from each sample's closing blank; negative in the padding.
        remaining = 2 * target_lengths[:, None] - np.arange(self.states.shape[1])
        self.final = (remaining == 0) | (remaining == 1)
        # A blank may be skipped unless it separates equal labels.
        self.can_skip = self.states[:, 2:] != self.states[:, :-2]
        emitted = np.take_along_axis(wide(log_probs), self.states[None], 2)
        self.emitted = np.where(remaining >= 0, emitted, -np.inf)

    def forward(self) -> tuple[Values, Values]:
        """The negative log-likelihoods, and log alpha with shape (T, N, states)."""
        steps, samples, width = self.emitted.shape
        # Row 0 precedes the input, so that an empty input still matches an empty target.
        alpha = np.full((steps + 1, samples, width), -np.inf)
        alpha[0, :, 0] = 0
        alpha[1:2, :, :2] = self.emitted[:1, :, :2]
        for step in range(1, steps):
            alpha[step + 1] = _advance(alpha[step], self.can_skip) + self.emitted[step]
        last = alpha[self.input_lengths, np.arange(samples)]
        likelihood = np.logaddexp.reduce(np.where(self.final, last, -np.inf), axis=1)
        return -likelihood, alpha[1:]

    def backward(self) -> Values:
        """Log beta, which like log alpha includes the emission at its own step."""
        beta = np.empty_like(self.emitted)
        later = np.full(self.states.shape, -np.inf)
        for step in reversed(range(len(beta))):
            onward = _advance(later[:, ::-1], self.can_skip[:, ::-1])[:, ::-1]
            is_last = (self.input_lengths == step + 1)[:, None]
            closing = np.where(self.final, self.emitted[step], -np.inf)
            later = beta[step] = np.where(is_last, closing, onward + self.emitted[step])
        return beta


def _advance(paths: Values, can_skip: Values) -> Values:
    """The log-probability of reaching each state by staying, stepping or skipping a blank."""
    reached = paths.copy()
    reached[:, 1:] = np.logaddexp(reached[:, 1:], paths[:, :-1])
    reached[:, 2:] = np.logaddexp(reached[:, 2:], np.where(can_skip, paths[:, :-2], -np.inf))
    return reached


def _padded_labels(targets: Values, lengths: Values, blank: int) -> Values:
    require(targets.dtype.kind in "iu", "the targets are not integers")
    longest = lengths.max(initial=0)
    used = np.arange(longest) < lengths[:, None]
    labels = np.full(used.shape, blank)
    if targets.ndim == 1:
        require(targets.size >= lengths.sum(), "the targets are shorter than their lengths")
        labels[used] = targets[: lengths.sum()]
    else:
        fits = targets.ndim == 2 and len(targets) == len(lengths) and targets.shape[1] >= longest
        require(fits, f"targets of shape {targets.shape} do not suit their lengths")
        labels[used] = targets[:, :longest][used]
    return labels


def ctc_unaligned(
    log_probs: Values,
    targets: Values,
    input_lengths: Values,
    target_lengths: Values,
    blank: int,
    zero_infinity: bool,
) -> tuple[Values, Values]:
    losses, alpha = _Lattice(log_probs, targets, input_lengths, target_lengths, blank).forward()
    if zero_infinity:
        losses[losses == np.inf] = 0
    return losses, alpha.transpose(1, 0, 2)


@aclnn("CtcLoss", "tensor tensor ints ints int bool out out")
def ctc(*arguments: Values) -> tuple[Values, Values]:
    losses, alpha = ctc_unaligned(*arguments)
    padding = [(0, 0), (0, 0), (0, -alpha.shape[2] % _ALPHA_ALIGNMENT)]
    return losses, np.pad(alpha, padding, constant_values=-np.inf)


@aclop("CTCLossV2")
def ctc_aclop(
    log_probs: Values,
    targets: Values,
    input_lengths: Values,
    target_lengths: Values,
    *,
    blank: int,
    zero_infinity: bool,
) -> tuple[Values, Values]:
    # On this route the attribute also carries the longest target, as a multiple of C.
    blank -= int(target_lengths.max(initial=0)) * log_probs.shape[-1]
    return ctc(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity)


@aclnn("CtcLossBackward", "tensor tensor tensor ints ints tensor tensor int bool out")
@aclop("CTCLossV2Grad")
def ctc_backward(
    grad: Values,
    log_probs: Values,
    targets: Values,
    input_lengths: Values,
    target_lengths: Values,
    saved_losses: Values,
    _saved_alpha: Values,
    blank: int,
    zero_infinity: bool,
) -> Values:
    """PyTorch's gradient, which assumes that `log_probs` came from a log_softmax."""
    lattice = _Lattice(log_probs, targets, input_lengths, target_lengths, blank)
    steps, samples, _ = log_probs.shape
    expect_shape(grad.ravel(), (samples,), "gradient")
    expect_shape(saved_losses.ravel(), (samples,), "saved loss")
    # The saved logarithms were rounded, which exponentiating would magnify: recompute them.
    losses, alpha = lattice.forward()

    visits = np.full(log_probs.shape, -np.inf)
    where = (np.arange(steps)[:, None, None], np.arange(samples)[:, None], lattice.states)
    np.logaddexp.at(visits, where, alpha + lattice.backward())
    log_probs = wide(log_probs)
    slopes = np.exp(log_probs) - np.exp(visits + losses[:, None] - log_probs)

    active = np.arange(steps)[:, None] < lattice.input_lengths
    if zero_infinity:
        active &= losses != np.inf
    return np.where(active[:, :, None], slopes * grad.reshape(samples, 1), 0.0)
