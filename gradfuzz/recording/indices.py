"""Valid labels, lengths and indices, where only their smallest and largest values are known."""

from math import prod
from typing import Any

from gradfuzz.model.domains import DEFAULT_IGNORE_INDEX, class_count
from gradfuzz.model.op import Op
from gradfuzz.model.pooling import UNPOOL_RANKS, per_axis, pooling_for, pools_to
from gradfuzz.model.recipes import Recipe
from gradfuzz.recording.fused_ops import with_compressed_mask
from gradfuzz.recording.seen import SeenTensor, UnusableCallError
from gradfuzz.recording.values import integers_between
from gradfuzz.strategies.drawing import declared_specs

Arguments = dict[str, Any]
Values = Recipe | tuple[float, ...]

_CTC_LENGTHS = ("input_lengths", "target_lengths")
# Each of its lengths is written out.
_LARGEST_CTC_BATCH = 2**16


def with_usual_forms(op: Op, arguments: Arguments) -> Arguments:
    """Lengths as tensors, and window sizes as one number per axis, as our own cases have them."""
    arguments = dict(arguments)
    if op.kernel == "fusion_attention":
        return with_compressed_mask(arguments)
    if op.kernel == "ctc_loss":
        for name in _CTC_LENGTHS:
            if isinstance(lengths := arguments.get(name), tuple):
                values = tuple(map(float, lengths))
                arguments[name] = SeenTensor((len(values),), "int64", values=values)
    if rank := UNPOOL_RANKS.get(op.kernel):
        if "kernel_size" not in arguments:
            arguments |= _any_window(arguments["input"].shape[-rank:], arguments["output_size"])
        for name in ("kernel_size", "stride", "padding"):
            if name in arguments:
                arguments[name] = per_axis(arguments[name], rank)
    return arguments


def _any_window(pooled: tuple[int, ...], source: tuple[int, ...]) -> Arguments:
    """aten's unpooling takes only the output's size. This is a pooling that goes with it."""
    stride = tuple(max(whole // size, 1) for whole, size in zip(source, pooled, strict=True))
    sizes = zip(source, pooled, stride, strict=True)
    kernel = tuple(whole - (size - 1) * step for whole, size, step in sizes)
    return {"kernel_size": kernel, "stride": stride, "padding": 0}


def integers_like(op: Op, name: str, tensor: SeenTensor, arguments: Arguments, seed: int) -> Values:
    kernel, low, high = op.kernel, tensor.statistics.low, tensor.statistics.high
    if kernel == "ctc_loss":
        return _ctc_operand(name, tensor, arguments, seed)
    if kernel in UNPOOL_RANKS:
        return _unpool_indices(UNPOOL_RANKS[kernel], tensor, arguments, seed)
    if kernel and name == "target":
        return _labels(tensor, arguments, seed)
    if low is None or high is None:
        low, high = 0, 1 if tensor.dtype == "bool" else _least_high(op, name)
    return integers_between(tensor, low, high, seed)


def _least_high(op: Op, name: str) -> float:
    return min((spec.high or 0 for spec in declared_specs(op, name, is_float=False)), default=0)


def _labels(tensor: SeenTensor, arguments: Arguments, seed: int) -> Values:
    """Another label out of range is kept: it is the model's mistake, and is reported as such."""
    low, high = tensor.statistics.low, tensor.statistics.high
    ignored = arguments.get("ignore_index", DEFAULT_IGNORE_INDEX)
    last = class_count(arguments["input"].shape) - 1
    if low is None or high is None:
        return integers_between(tensor, 0, last, seed)
    if ignored not in (low, high) or 0 <= ignored <= last or low == high:
        return integers_between(tensor, low, high, seed)
    low, high = (min(0, high), high) if ignored == low else (low, max(low, last))
    return integers_between(tensor, low, high, seed, also=float(ignored))


def _ctc_operand(name: str, tensor: SeenTensor, arguments: Arguments, seed: int) -> Values:
    steps, *batch, classes = arguments["log_probs"].shape
    targets = arguments["targets"].shape
    if name == "target_lengths" and len(targets) == 1 and batch:
        # Without padding, the lengths must add up to the number of labels.
        if batch[0] > _LARGEST_CTC_BATCH:
            raise UnusableCallError(f"its batch is larger than {_LARGEST_CTC_BATCH:,}")
        each, spare = divmod(targets[0], batch[0])
        return tuple(float(each + (row < spare)) for row in range(batch[0]))
    most = {"targets": classes - 1, "input_lengths": steps, "target_lengths": targets[-1]}[name]
    low, high = tensor.statistics.low, tensor.statistics.high
    if low is None or high is None:
        low, high = 0 if name == "targets" else most, most
    elif name == "targets" and not 0 <= low <= high <= most:
        # That is padding, which may hold anything.
        low, high = 0, most
    return integers_between(tensor, low, high, seed)


def _unpool_indices(rank: int, tensor: SeenTensor, arguments: Arguments, seed: int) -> Values:
    pooling = pooling_for(rank, tensor.shape, arguments)
    if pools_to(pooling, tensor.shape):
        return Recipe("pooled", seed, pooling=pooling)
    return integers_between(tensor, 0, prod(pooling.source) - 1, seed)
