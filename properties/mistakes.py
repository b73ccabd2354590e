"""For `rejects_invalid`: ways to make a valid call invalid. The CPU says which of them did."""

from collections.abc import Callable
from functools import partial

from hypothesis import strategies as st

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case, Option
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.model.steps import BoundCall

# Each with what it spoils. A missing check of one of those five is one finding.
MISTAKES = {
    **dict.fromkeys(["dim too high", "dim too low"], "dim"),
    **dict.fromkeys(["unknown string", "negative float", "integer too high"], "option"),
    **dict.fromkeys(["first input longer", "second input longer", "last input longer"], "shape"),
    **dict.fromkeys(["first input longer on every axis", "first input with another axis"], "shape"),
    **dict.fromkeys(["label too high", "label negative", "label huge"], "label"),
    **dict.fromkeys(["first input above 1", "second input above 1"], "probability"),
}
# Past any count of classes or places here; and past 32 bits, with a valid label in its low bits.
_LABELS = {"label too high": 2**24, "label negative": -7, "label huge": -(2**40)}


def mistakes() -> st.SearchStrategy[Callable[[Case], str]]:
    """Functions from a case to a mistake that can be made in it."""
    return st.permutations(list(MISTAKES)).map(lambda order: partial(_first_possible, order))


def _first_possible(order: list[str], case: Case) -> str:
    dtypes = {operand.name: operand.dtype for operand in case.inputs}
    # No other op of PyTorch's looks at the range of its floats.
    if find_op(case.op).reference is not F.binary_cross_entropy:
        order = [mistake for mistake in order if MISTAKES[mistake] != "probability"]
    return next(
        mistake
        for mistake in order
        if names_to_spoil(dtypes, mistake) or spoilt_options(case, mistake) != case.options
    )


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


def names_to_spoil(dtypes: dict[str, str], mistake: str) -> list[str]:
    """One of the inputs, or none."""
    names, labels = list(dtypes), [name for name in dtypes if dtypes[name] in ("int64", "int32")]
    which = {"first": names[:1], "second": names[1:2], "last": names[2:][-1:], "label": labels[:1]}
    if mistake == "label huge" and labels and dtypes[labels[0]] == "int32":
        return []
    return which.get(mistake.partition(" ")[0], [])


def spoilt_tensors(call: BoundCall, mistake: str) -> dict[str, Tensor]:
    dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in call.inputs.items()}
    spoilt = {}
    for name in names_to_spoil(dtypes, mistake):
        host = call.inputs[name].detach().cpu().contiguous().clone()
        if mistake in _LABELS:
            host.view(-1)[0] = _LABELS[mistake]
        elif mistake.endswith("above 1"):
            host.view(-1)[0] = 2
        elif mistake.endswith("another axis"):
            host = torch.stack([host, host, host], -1)
        else:
            host = host.reshape(host.shape or (1,))
            for axis in range(host.dim()) if mistake.endswith("every axis") else [-1]:
                host = torch.cat([host, host.narrow(axis, 0, 1)], axis)
        spoilt[name] = call.place.upload(host)
    return spoilt
