"""For `rejects_invalid`: ways to make a valid call invalid. The CPU says which of them did."""

from gradfuzz.model.case import Case, Option
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall

MISTAKES = [
    *("dim too high", "dim too low", "unknown string", "negative float", "integer too high"),
    *("first input longer", "first input longer on every axis", "first input with another axis"),
    *("second input longer", "last input longer", "label too high", "label negative", "label huge"),
]
# Past any count of classes or places here; and past 32 bits, with a valid label in its low bits.
_LABELS = {"label too high": 2**24, "label negative": -7, "label huge": -(2**40)}


def spoilt_options(case: Case, mistake: str) -> dict[str, Option]:
    options, rank = dict(case.options), max(len(case.inputs[0].shape), 1)
    for name, value in case.options.items():
        if name == "dim" and mistake.startswith("dim"):
            options[name] = rank if mistake == "dim too high" else -rank - 1
        elif isinstance(value, str) and mistake == "unknown string" and name != "dtype":
            options[name] = f"{value}s"
        elif isinstance(value, float) and mistake == "negative float":
            options[name] = -abs(value) - 1
        elif name in ("p", "blank") and mistake == "integer too high":
            options[name] = case.inputs[0].shape[-1] + 2 if case.inputs[0].shape else 3
    return options


def spoilt_tensors(call: BoundCall, mistake: str) -> dict[str, Tensor]:
    names = list(call.inputs)
    if mistake in _LABELS:
        names = [name for name in names if call.inputs[name].dtype == torch.int64][:1]
    else:
        which = {"first": names[:1], "second": names[1:2], "last": names[2:][-1:]}
        names = which.get(mistake.partition(" ")[0], [])
    spoilt = {}
    for name in names:
        host = call.inputs[name].detach().cpu().contiguous().clone()
        if mistake in _LABELS:
            host.view(-1)[0] = _LABELS[mistake]
        elif mistake.endswith("another axis"):
            host = torch.stack([host, host, host], -1)
        else:
            host = host.reshape(host.shape or (1,))
            for axis in range(host.dim()) if mistake.endswith("every axis") else [-1]:
                host = torch.cat([host, host.narrow(axis, 0, 1)], axis)
        spoilt[name] = call.place.upload(host)
    return spoilt
