"""The lines of a standalone script that build a case's tensors."""

import base64
import inspect
import zlib

import numpy as np

from gradfuzz.catalog import find_op
from gradfuzz.model import formats
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.dtypes import Array
from gradfuzz.model.giant import period_of
from gradfuzz.model.recipes import Recipe, cycle_length
from gradfuzz.model.values import FILLER, arrays_of, fill_with_repeats, storage_of, unexpanded
from gradfuzz.reports.text import cycle_of, literal, variable_name
from gradfuzz.targets.spec import ASCEND, TargetSpec

# Up to the first, values are always written out; up to the second, unless they repeat.
_FEW_ELEMENTS = 16
_LITERAL_ELEMENTS = 256
_MOST_ODD_ELEMENTS = 4
# The lowest level of zlib that finds long repetitions. Its default takes seconds on large indices.
_QUICK = 4

_CYCLE = """
def cycle(values, dtype, shape):
    count = math.prod(shape)
    return torch.tensor(values, dtype=dtype).repeat(count // len(values) + 1)[:count].view(shape)
"""
_ALL_BUT = """
def all_but(value, odd, dtype, shape):
    tensor = torch.full(shape, value, dtype=dtype)
    tensor.view(-1)[list(odd)] = torch.tensor(list(odd.values()), dtype=dtype)
    return tensor
"""
_UNPACK = """
def unpack(text, dtype, shape):
    raw = bytearray(zlib.decompress(zlib.decompress(base64.b64decode(text))))
    if dtype.is_floating_point:
        return torch.frombuffer(raw, dtype=torch.float32).to(dtype).view(shape)
    return torch.frombuffer(raw, dtype=torch.int64).cumsum(0).to(dtype).view(shape)
"""
# By the text that shows that a script needs it.
HELPERS = {
    "cycle(": _CYCLE,
    "all_but(": _ALL_BUT,
    "unpack(": _UNPACK,
    "fill_with_repeats(": inspect.getsource(fill_with_repeats),
}


def building(case: Case, spec: TargetSpec, *, watched: str | None) -> list[str]:
    """The `watched` operand is also kept as that, with its `storage` and the values `before`."""
    arrays = arrays_of(find_op(case.op), period_of(case))
    return [
        line
        for operand in case.operands
        for line in _operand(operand, arrays[operand.name], spec, operand.name == watched)
    ]


def _operand(operand: Operand, array: Array, spec: TargetSpec, is_watched: bool) -> list[str]:
    name = variable_name(operand.name)
    if operand.same_as:
        return [f"{name} = {variable_name(operand.same_as)}"]
    if operand.repeat or (operand.strides and operand.elements > _FEW_ELEMENTS):
        lines = _filled_in(operand, array)
    else:
        lines = [f"{name} = {_tensor(storage_of(operand, array), operand.dtype)}.to(device)"]
    if operand.format != formats.NO_CAST and spec.kind in ASCEND:
        lines.append(f"{name} = torch_npu.npu_format_cast({name}, {operand.format})")
    if is_watched:
        lines.append(f"storage, before = {name}, {name}.cpu().clone()")
    view = cut(operand, name)
    view += f".expand({operand.shape})" if operand.expanded_axes else ""
    view += ".detach().requires_grad_()" if operand.requires_grad else ""
    lines += [f"{name} = {view}"] if view != name else []
    return [*lines, f"watched = {name}"] if is_watched else lines


def cut(operand: Operand, storage: str) -> str:
    """The operand's own elements within the variable `storage`."""
    view = storage
    if strides := operand.strides:
        view += f".permute{strides.permutation}" if "permuted" in strides.kinds else ""
        if {"stepped", "offset"} & set(strides.kinds):
            cuts = (f"{s.start or ''}:{f':{s.step}' if s.step else ''}" for s in strides.window)
            view += f"[{', '.join(cuts)}]"
    return view


def _filled_in(operand: Operand, array: Array) -> list[str]:
    """The storage, and then its own values. Written out together, they would show no pattern."""
    name = variable_name(operand.name)
    shape = operand.strides.storage_shape(operand.shape) if operand.strides else operand.shape
    filler = FILLER if operand.is_float else 0
    values = _shortest(operand, unexpanded(operand, array))
    if operand.repeat:
        filling = f"fill_with_repeats({cut(operand, name)}, {values}, {operand.repeat.axis})"
    else:
        filling = f"{cut(operand, name)}.copy_({values})"
    return [
        f"{name} = torch.full({shape}, {filler}, dtype=torch.{operand.dtype})",
        filling,
        f"{name} = {name}.to(device)",
    ]


def _shortest(operand: Operand, array: Array) -> str:
    """A period of a million elements mostly holds just one cycle of its recipe, many times."""
    dtype = operand.dtype
    text = _tensor(array, dtype)
    flat = array.ravel()
    if isinstance(operand.values, Recipe) and flat.size > (length := cycle_length(operand.values)):
        once = f"cycle({_tensor(flat[:length], dtype)}.tolist(), torch.{dtype}, {array.shape})"
        if flat[length:].tobytes() == flat[:-length].tobytes():
            return min(text, once, key=len)
    return text


def _tensor(array: Array, dtype: str) -> str:
    if array.size == 0:
        return f"torch.zeros({array.shape}, dtype=torch.{dtype})"
    if array.size > _FEW_ELEMENTS and (pattern := cycle_of(array)) is not None:
        return f"cycle({literal(pattern, dtype)}, torch.{dtype}, {array.shape})"
    if array.size > _FEW_ELEMENTS and (odd := _all_but_a_few(array, dtype)):
        return odd
    if array.size <= _LITERAL_ELEMENTS:
        return f"torch.tensor({literal(array, dtype)}, dtype=torch.{dtype})"
    flat = array.ravel()
    raw = flat if array.dtype.kind == "f" else np.diff(flat.astype(np.int64), prepend=0)
    # Twice, as one pass leaves a long repetition repetitive.
    packed = base64.b64encode(zlib.compress(zlib.compress(raw.tobytes(), _QUICK), 9)).decode()
    return f'unpack("{packed}", torch.{dtype}, {array.shape})'


def _all_but_a_few(array: Array, dtype: str) -> str | None:
    """For a tensor that holds one value everywhere, but for a few odd elements."""
    flat = array.ravel()
    # By their bits, so that NaN equals NaN and -0 differs from 0.
    bits = flat.view(f"u{flat.itemsize}")
    # If so few are odd, the value is the median of the first ones.
    first = bits[: 2 * _MOST_ODD_ELEMENTS + 1]
    usual = int(np.argsort(first)[_MOST_ODD_ELEMENTS])
    odd = np.flatnonzero(bits != bits[usual])
    if len(odd) > _MOST_ODD_ELEMENTS:
        return None
    places = ", ".join(f"{index}: {literal(flat[index], dtype)}" for index in odd)
    return f"all_but({literal(flat[usual], dtype)}, {{{places}}}, torch.{dtype}, {array.shape})"
