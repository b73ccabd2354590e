"""What some of PyTorch's functions take on trust.

The CPU says whether an edited call is valid. These would not say no, but would read or write past
the end of a tensor.
"""

import re
from collections.abc import Mapping
from math import prod
from typing import Any, TypeGuard

from gradfuzz.model.pytorch import Tensor

_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var")
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_MAX_POOL = re.compile(r"max_pool([123])d")


def check_preconditions(last_name: str, arguments: Mapping[str, Any]) -> None:
    """Raises a `ValueError` for a call that PyTorch would make, though it is invalid."""
    if last_name == "lu_unpack":
        _check_pivots(arguments.get("LU_data"), arguments.get("LU_pivots"))
    input = arguments.get("input")
    if not isinstance(input, Tensor):
        return
    by_channel = [arguments[name] for name in _BY_CHANNEL if arguments.get(name) is not None]
    if "batch_norm" in last_name:
        fit = all((each.numel(),) == input.shape[1:2] for each in by_channel)
        _require(fit, "each parameter needs one element for each channel")
    elif last_name == "native_group_norm":
        sizes = tuple(arguments.get(name) for name in ("N", "C", "HxW"))
        _require(sizes == (*input.shape[:2], prod(input.shape[2:])), "N, C and HxW must fit")
        _require(all(each.is_contiguous() for each in by_channel), "its parameters must be dense")
    elif last_name == "embedding_bag" and _is_readable(offsets := arguments.get("offsets")):
        _require(bool((offsets.flatten().diff() >= 0).all()), "offsets must not fall")
    elif last_name.startswith("as_strided"):
        is_whole = input.is_contiguous() and not input.storage_offset()
        _require(is_whole, "on a view, its result depends on the memory around that")
    elif last_name in _GATES:
        _check_recurrent(_GATES[last_name], input, arguments)
    elif pool := _MAX_POOL.search(last_name):
        _check_max_pool(input.shape[-int(pool[1]) :], arguments)


def _check_max_pool(plane: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    dilation = arguments.get("dilation", 1)
    gaps = (dilation,) if isinstance(dilation, int) else tuple(dilation)
    steps_over = any(gap > size for gap, size in zip(gaps * len(plane), plane, strict=False))
    is_padded = arguments.get("padding") not in (None, 0, (0,), (0,) * len(plane))
    _require(not (steps_over and is_padded), "a window may hold nothing but padding")
    if _is_readable(indices := arguments.get("indices")):
        inside = (indices >= 0) & (indices < prod(plane))
        _require(bool(inside.all()), "an index lies outside the input")


def _check_pivots(factors: Any, pivots: Any) -> None:
    if isinstance(factors, Tensor) and isinstance(pivots, Tensor) and factors.dim() > 1:
        expected = (*factors.shape[:-2], min(factors.shape[-2:]))
        _require(pivots.shape == expected, "each matrix needs a pivot for each step")


def _check_recurrent(gates: int, input: Tensor, arguments: Mapping[str, Any]) -> None:
    """The modules check these shapes, and the functions that they call do not."""
    states = [arguments["hx"]] if isinstance(arguments["hx"], Tensor) else arguments["hx"]
    _require(all(each.dim() == 3 for each in (input, *states)), "input and hx need three axes")
    layers = arguments["num_layers"]
    directions = 2 if arguments["bidirectional"] else 1
    batch = input.shape[0 if arguments["batch_first"] else 1]
    fit = all(state.shape[:2] == (layers * directions, batch) for state in states)
    _require(fit, "hx needs a row for each layer, direction and sequence")
    # An LSTM may project its cell's state to a narrower output.
    width, hidden = states[0].shape[2], states[-1].shape[2]
    shapes: list[tuple[int, ...]] = []
    for layer in range(layers):
        incoming = width * directions if layer else input.shape[2]
        weights = [(gates * hidden, incoming), (gates * hidden, width)]
        biases = [(gates * hidden,)] * 2 if arguments["has_biases"] else []
        projection = [(width, hidden)] if width != hidden else []
        shapes += [*weights, *biases, *projection] * directions
    _require([each.shape for each in arguments["params"]] == shapes, "its params do not fit")


def _is_readable(tensor: Any) -> TypeGuard[Tensor]:
    """Not on a device, where to read it would add calls to the one under test."""
    return type(tensor) is Tensor and tensor.device.type == "cpu"


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)
