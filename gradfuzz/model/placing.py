"""Building a case's tensors on a device: converted on the CPU, moved, cast, and only then cut.

A move would flatten a view, and a conversion on the device would be one more kernel under test.
"""

from gradfuzz.model import formats
from gradfuzz.model.dtypes import Array
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import find_op
from gradfuzz.model.operand import CallData, Operand
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import Place
from gradfuzz.model.values import arrays_of, storage_of


def on_host(operand: Operand, storage: Array) -> Tensor:
    return torch.from_numpy(storage).to(getattr(torch, operand.dtype))


def leaf_in(storage: Tensor, operand: Operand) -> Tensor:
    """The operand, as a view of the dense tensor that holds it."""
    view = storage
    if operand.strides:
        view = storage.permute(operand.strides.permutation)[operand.strides.window]
        view = view.expand(operand.shape)
    return view.detach().requires_grad_(operand.requires_grad)


def tensors_on(device: "str | torch.device", case: CallData) -> dict[str, Tensor]:
    try:
        place = Place(str(torch.device(device)))
    except (RuntimeError, TypeError) as error:
        hint = "import torch_npu first" if str(device).startswith("npu") else error
        raise UsageError(f"case.tensors({device!r}): {hint}") from None
    arrays = arrays_of(find_op(case.op), case)
    tensors: dict[str, Tensor] = {}
    for operand in case.operands:
        if operand.same_as:
            tensors[operand.name] = tensors[operand.same_as]
            continue
        host = on_host(operand, storage_of(operand, arrays[operand.name]))
        leaf = tensors[operand.name] = leaf_in(place.upload(host, operand.format), operand)
        if leaf.device.type == "npu" and place.format_of(leaf) != formats.canonical(operand.format):
            raise UsageError(
                f"case.tensors({device!r}): {operand.name} was cast to format {operand.format} and "
                f"came in format {place.format_of(leaf)}. Set torch.npu.config."
                "allow_internal_format = True; on a chip without private formats, use "
                "cases(..., formats=[0])"
            )
    return tensors
