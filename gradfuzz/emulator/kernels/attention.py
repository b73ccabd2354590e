"""FlashAttentionScore and its gradient, in each version that torch_npu calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise

import numpy as np

from gradfuzz.emulator.errors import NotEmulated, require
from gradfuzz.emulator.kernels.attention_masks import hidden_scores
from gradfuzz.emulator.kernels.common import Values, expand, expect_shape, wide
from gradfuzz.emulator.kernels.random import generator
from gradfuzz.emulator.registry import aclnn

# A row's maximum and sum are each stored this many times, to fill a block of 32 bytes.
_COPIES = 8
# For each layout: the order of the axes batch, head, step and width, once heads are split apart.
_AXES = {"BNSD": "bnsd", "BSND": "bsnd", "BSH": "bsnd", "SBH": "sbnd", "TND": "bsnd"}


@dataclass(frozen=True)
class _Call:
    """The arguments that have a meaning here. Each version takes some of them."""

    query: Values
    key: Values
    value: Values
    pse: Values
    drop_mask: Values
    mask: Values
    prefix: Sequence[int]
    scale: float
    keep: float
    before: int
    after: int
    heads: int
    layout: str
    sparse_mode: int
    sink: Values = None
    query_ends: Sequence[int] = ()
    key_ends: Sequence[int] = ()
    statistics_layout: str = ""
    seed: int | None = None
    offset: int = 0
    grad: Values = None
    maxima: Values = None
    sums: Values = None
    result: Values = None

    def split(self, x: Values, heads: int) -> Values:
        """As (batch, head, step, width). Packed sequences count as one batch."""
        require(self.layout in _AXES, f"{self.layout!r} is not a layout")
        require(x.ndim == len(self.layout), f"shape {x.shape} is not in layout {self.layout}")
        if "H" in self.layout:
            require(heads > 0 and x.shape[2] % heads == 0, f"{x.shape} has no {heads} heads")
            x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
        elif self.layout == "TND":
            x = x[None]
        return wide(np.einsum(f"{_AXES[self.layout]}->bnsd", x))

    def joined(self, x: Values) -> Values:
        x = np.einsum(f"bnsd->{_AXES[self.layout]}", x)
        if "H" in self.layout:
            return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])
        return x[0] if self.layout == "TND" else x

    @cached_property
    def operands(self) -> tuple[Values, Values, Values]:
        """Query, key and value, split, with a key and a value for each of the query's heads."""
        query = self.split(self.query, self.heads)
        batch, heads, _, width = query.shape
        require(heads == self.heads, f"the query has {heads} heads, not {self.heads}")
        key_heads = self.key.shape[-1] // max(width, 1)
        key, value = self.split(self.key, key_heads), self.split(self.value, key_heads)
        expect_shape(key, (batch, *key.shape[1:3], width), "key")
        expect_shape(value, (*key.shape[:3], min(width, value.shape[3])), "value")
        require(key.shape[1] and heads % key.shape[1] == 0, "the key's heads do not divide")
        sharing = heads // key.shape[1]
        return query, key.repeat(sharing, 1), value.repeat(sharing, 1)

    def shared(self, grad: Values) -> Values:
        """Sums the gradient of a key or a value over the heads that share it."""
        batch, heads, steps, width = grad.shape
        key_width = self.operands[0].shape[3]
        key_heads = self.split(self.key, self.key.shape[-1] // max(key_width, 1)).shape[1]
        return self.joined(grad.reshape(batch, key_heads, heads // key_heads, steps, width).sum(2))

    @cached_property
    def sequences(self) -> list[tuple[slice, slice]]:
        """The steps of the query and of the key that attend to each other."""
        queries, keys = self.operands[0].shape[2], self.operands[1].shape[2]
        if self.layout != "TND":
            return [(slice(0, queries), slice(0, keys))]
        require(len(self.query_ends) == len(self.key_ends), "the lists of lengths differ in length")
        return list(zip(_spans(self.query_ends, queries), _spans(self.key_ends, keys), strict=True))

    def blocks(self) -> Iterator[tuple[slice, slice, Values, Values]]:
        """For each sequence: its steps, its scores, and what dropout multiplies the weights by."""
        query, key, _ = self.operands
        dropped = 0
        for number, (rows, columns) in enumerate(self.sequences):
            scores = query[:, :, rows] @ key[:, :, columns].swapaxes(2, 3)
            scores = (scores + self._bias(scores.shape)) * self.scale
            hidden = hidden_scores(
                self.mask,
                scores.shape,
                self.sparse_mode,
                (self.before, self.after),
                self.prefix[number : number + 1] if self.layout == "TND" else self.prefix,
                packed=self.layout == "TND",
            )
            # The maxima are saved in fp32, and the backward pass must find the same ones.
            scores = wide(np.where(hidden, -np.inf, scores).astype(np.float32))
            yield rows, columns, scores, self._dropout(dropped, scores.shape)
            dropped += scores.size

    def _bias(self, shape: Sequence[int]) -> Values:
        if self.pse is None:
            return 0.0
        if self.layout == "TND" or (self.pse.shape[2:3] == (1024,) and shape[2] > 1024):
            raise NotEmulated("a compressed pse")
        return expand(self.pse, shape)

    def _dropout(self, start: int, shape: Sequence[int]) -> Values:
        end = start + math.prod(shape)
        if self.keep == 1:
            return 1.0
        if self.drop_mask is not None:
            kept = np.unpackbits(self.drop_mask, bitorder="little") == 1
            require(kept.size >= end, "the dropout mask is too short")
        elif self.seed is not None:
            # The Ascend950's kernel draws the mask itself.
            kept = generator(self.seed, self.offset).random(end) < self.keep
        else:
            return 1.0
        return kept[start:end].reshape(shape) / self.keep

    @property
    def sink_score(self) -> Values:
        """A score that takes its share of each row, and has no value to attend to."""
        if self.sink is None:
            return -np.inf
        expect_shape(self.sink, (self.heads,), "sink")
        return wide(self.sink)[:, None, None]

    @cached_property
    def statistic_places(self) -> Values:
        """Where each row's statistic is stored, as (batch, head, step, 1)."""
        batch, heads, steps, _ = self.operands[0].shape
        places = np.arange(batch * heads * steps)
        if self.layout != "TND":
            return places.reshape(batch, heads, steps, 1)
        by_step = places.reshape(steps, heads).T.copy()
        if self.statistics_layout != "same_as_input":
            for rows, _ in self.sequences:
                own = places[rows.start * heads : rows.stop * heads]
                by_step[:, rows] = own.reshape(heads, rows.stop - rows.start)
        return by_step[None, :, :, None]

    def stored(self, statistic: Values) -> Values:
        flat = np.empty(statistic.size)
        flat[self.statistic_places] = statistic
        shape = self.query.shape[:2] if self.layout == "TND" else statistic.shape[:3]
        return flat.reshape(*shape, 1).repeat(_COPIES, -1)

    def loaded(self, saved: Values) -> Values:
        places = self.statistic_places
        require(saved is not None and saved.size == places.size * _COPIES, "a statistic is amiss")
        return wide(saved).ravel()[places * _COPIES]


def _spans(ends: Sequence[int], total: int) -> list[slice]:
    """Zeros at the end of the list stand for sequences that are left out."""
    bounds = [0, *ends]
    while len(bounds) > 1 and bounds[-1] == 0:
        bounds.pop()
    leaves_some_out = len(bounds) <= len(ends)
    fits = bounds[-1] <= total if leaves_some_out else bounds[-1] == total
    require(fits and sorted(bounds) == bounds, f"the lengths {ends} do not fit {total} steps")
    bounds += bounds[-1:] * (len(ends) + 1 - len(bounds))
    return [slice(start, end) for start, end in pairwise(bounds)]


def _attend(call: _Call) -> dict[str, Values]:
    query, _, value = call.operands
    result = np.zeros((*query.shape[:3], value.shape[3]))
    maxima, sums = np.zeros((2, *query.shape[:3], 1))
    for rows, columns, scores, dropout in call.blocks():
        top = np.maximum(scores.max(3, keepdims=True, initial=-np.inf), call.sink_score)
        # A row that is masked whole gives zeros.
        is_masked = top == -np.inf
        top = np.where(is_masked, 0, top)
        powers = np.exp(scores - top)
        total = powers.sum(3, keepdims=True) + np.exp(call.sink_score - top) + is_masked
        result[:, :, rows] = (powers / total * dropout) @ value[:, :, columns]
        maxima[:, :, rows], sums[:, :, rows] = top, total
    return {
        "maxima_out": call.stored(maxima),
        "sums_out": call.stored(sums),
        "result_out": call.joined(result),
    }


def _gradients(call: _Call) -> dict[str, Values]:
    """There is none for pse: CANN's manual calls that output unused, and no kernel writes it."""
    query, key, value = call.operands
    grad, result = call.split(call.grad, call.heads), call.split(call.result, call.heads)
    expect_shape(grad, (*query.shape[:3], value.shape[3]), "gradient")
    expect_shape(result, grad.shape, "saved result")
    maxima, sums = call.loaded(call.maxima), call.loaded(call.sums)
    along_result = (grad * result).sum(3, keepdims=True)
    query_grad, key_grad, value_grad = map(np.zeros_like, call.operands)
    sink_grad = np.zeros(call.heads)
    for rows, columns, scores, dropout in call.blocks():
        top, total, along = maxima[:, :, rows], sums[:, :, rows], along_result[:, :, rows]
        weights = np.exp(scores - top) / total
        weights_grad = grad[:, :, rows] @ value[:, :, columns].swapaxes(2, 3) * dropout
        scores_grad = weights * (weights_grad - along) * call.scale
        query_grad[:, :, rows] = scores_grad @ key[:, :, columns]
        key_grad[:, :, columns] = scores_grad.swapaxes(2, 3) @ query[:, :, rows]
        value_grad[:, :, columns] = (weights * dropout).swapaxes(2, 3) @ grad[:, :, rows]
        sink_grad -= (np.exp(call.sink_score - top) / total * along).sum((0, 2, 3))
    return {
        "query_grad": call.joined(query_grad),
        "key_grad": call.shared(key_grad),
        "value_grad": call.shared(value_grad),
        "sink_grad": None if call.sink is None else sink_grad,
    }


_WORDS = {
    name: word
    for word, names in {
        "tensor": "query key value grad pse drop_mask padding mask sink maxima sums weights result "
        "unused",
        "ints": "prefix query_ends key_ends start",
        "double": "scale keep",
        "int": "before after heads precision sparse_mode pse_type result_dtype seed offset",
        "string": "layout statistics_layout",
        "out": "maxima_out sums_out result_out query_grad key_grad value_grad",
        "out?": "weights_out pse_grad sink_grad unused_out",
    }.items()
    for name in names.split()
}


def _register(kernel: str, function: Callable[[_Call], dict[str, Values]], parameters: str) -> None:
    names = parameters.split()
    outputs = [name for name in names if _WORDS[name].startswith("out")]
    inputs = [name for name in names if name not in outputs]
    meaningful = {field.name for field in fields(_Call)}

    @aclnn(f"FlashAttention{kernel}", " ".join(_WORDS[name] for name in names))
    def run(*arguments: Values) -> tuple[Values, ...]:
        given = list(zip(inputs, arguments, strict=True))
        if any(name == "unused" and value is not None for name, value in given):
            raise NotEmulated("rotary parts or quantisation")
        known = {name: value for name, value in given if name in meaningful}
        # An empty list of integers may arrive as a null pointer.
        known |= {name: () for name in known if _WORDS[name] == "ints" and known[name] is None}
        results = function(_Call(**known))
        return tuple(results.get(name) for name in outputs)


_MASKS = "pse drop_mask padding mask"
_SAVED = f"grad {_MASKS} maxima sums weights result"
_ENDS = "query_ends key_ends"
_OPTIONS = "scale keep before after heads layout precision sparse_mode"
_RESULTS = "maxima_out sums_out weights_out result_out"
_GRADS = "query_grad key_grad value_grad pse_grad"

for _kernel, _parameters in {
    "Score": f"query key value {_MASKS} prefix {_OPTIONS}",
    "ScoreV3": f"query key value {_MASKS} sink prefix start start {_OPTIONS} pse_type",
    "ScoreV4": f"query key value {_MASKS} unused unused unused unused unused sink prefix {_ENDS} "
    f"start start {_OPTIONS} result_dtype pse_type statistics_layout seed offset",
    "VarLenScore": f"query key value {_MASKS} prefix {_ENDS} {_OPTIONS}",
    "VarLenScoreV4": f"query key value {_MASKS} prefix {_ENDS} {_OPTIONS} statistics_layout",
    "VarLenScoreV5": f"query unused key unused value {_MASKS} sink prefix {_ENDS} start start "
    f"{_OPTIONS} pse_type statistics_layout",
}.items():
    _register(_kernel, _attend, f"{_parameters} {_RESULTS}")

for _kernel, _parameters in {
    "ScoreGrad": f"query key value {_SAVED} prefix {_OPTIONS} {_GRADS}",
    "ScoreGradV3": f"query key value {_SAVED} sink prefix start start {_OPTIONS} pse_type {_GRADS} "
    "sink_grad",
    "ScoreGradV4": f"query key value {_SAVED} sink {'unused ' * 7} prefix {_ENDS} start start "
    "scale keep before after heads layout statistics_layout precision sparse_mode pse_type seed "
    "offset result_dtype query_grad key_grad value_grad unused_out unused_out pse_grad sink_grad",
    "UnpaddingScoreGrad": f"query key value {_SAVED} prefix {_ENDS} {_OPTIONS} {_GRADS}",
    "UnpaddingScoreGradV4": f"query key value {_SAVED} prefix {_ENDS} {_OPTIONS} {_GRADS} "
    "statistics_layout",
    "UnpaddingScoreGradV5": f"query unused key unused value {_SAVED} sink prefix {_ENDS} start "
    f"start {_OPTIONS} pse_type statistics_layout query_grad unused_out key_grad unused_out "
    "value_grad pse_grad sink_grad",
}.items():
    _register(_kernel, _gradients, _parameters)
