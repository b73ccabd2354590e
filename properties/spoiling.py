"""For `rejects_invalid`: making one change to an argument. Scripts embed the part for tensors."""

from collections.abc import Iterator

from gradfuzz.model.case import Case, Option
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Named


def forward_with(
    call: BoundCall, mistake: str = "", name: str = "", value: int = 0
) -> Iterator[Named]:
    """One forward pass, in which the input of that name, if any, is spoilt."""
    spoilt = {}
    if name:
        host = call.inputs[name].detach().cpu().contiguous().clone()
        spoilt[name] = call.place.upload(spoilt_tensor(host, mistake, value).contiguous())
    call.forward(spoilt)
    yield {}


def spoilt_tensor(tensor: Tensor, change: str, value: int) -> Tensor:
    """A change that is not to the shape or the dtype puts `value` in the first element."""
    if change == "longer":
        return longer(tensor.reshape(tensor.shape or (1,)), -1)
    if change == "longer on every axis":
        tensor = tensor.reshape(tensor.shape or (1,))
        for axis in range(tensor.dim()):
            tensor = longer(tensor, axis)
        return tensor
    if change == "with a row more":
        return longer(tensor, 0)
    if change == "shorter":
        return tensor[..., :-1]
    if change == "with a row less":
        return tensor[:-1]
    if change == "empty":
        return tensor[..., :0]
    if change == "with another axis":
        return torch.stack([tensor, tensor, tensor], -1)
    if change == "as floats":
        return tensor.float()
    tensor.view(-1)[0] = value
    return tensor


def longer(tensor: Tensor, axis: int) -> Tensor:
    return torch.cat([tensor, tensor.narrow(axis, 0, 1)], axis)


def spoilt_axis(case: Case, change: str) -> int:
    rank = max(len(case.inputs[0].shape), 1)
    return rank if change == "too high" else -rank - 1


def spoilt_option(case: Case, value: Option, change: str) -> Option:
    if isinstance(value, str):
        return f"{value}s"
    if isinstance(value, tuple):
        return _spoilt_list(value, change)
    assert value is not None
    if change == "negative":
        return -abs(value) - 1
    if change == "zero":
        return type(value)(0)
    if isinstance(value, int):
        # Past the classes, which are on the last axis wherever an option names one.
        shape = case.inputs[0].shape
        return shape[-1] + 2 if shape else 3
    # Past 1, which no share may be, and past any upper bound that another option gives.
    return max(abs(each) for each in case.options.values() if isinstance(each, int | float)) + 2.0


def _spoilt_list(entries: tuple[int, ...], change: str) -> tuple[int, ...]:
    *others, last = entries
    endings = {
        "with an entry more": [last, last],
        "with an entry less": [],
        "too high": [last + 1],
        "negative": [-1],
        "zero": [0],
    }
    return (*others, *endings[change])
