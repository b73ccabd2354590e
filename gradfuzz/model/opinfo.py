"""The entries of OpInfo, PyTorch's own table of ops and their sample calls."""

import warnings
from functools import cache
from typing import Any

import hypothesis

from gradfuzz.model.pytorch import torch
from gradfuzz.model.torch_functions import TorchFunction, function_in

_NAMESPACES = {"nn.functional": "F", "torch.ops.aten": "aten"}
# Where an entry's name has none.
_USUAL_NAMESPACES = ("torch", "Tensor", "aten")


@cache
def differentiable_entries() -> list[Any]:
    """OpInfo's entries that are differentiable in float32. Importing them takes seconds."""
    # PyTorch's test modules load a Hypothesis profile of their own.
    profile = hypothesis.settings.get_current_profile_name()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    hypothesis.settings.load_profile(profile)
    differentiable = (entry for entry in op_db if entry.supports_autograd)
    return [entry for entry in differentiable if entry.supports_dtype(torch.float32, "cpu")]


@cache
def entries_by_op() -> dict[str, list[Any]]:
    entries: dict[str, list[Any]] = {}
    for entry in differentiable_entries():
        if function := function_of(entry):
            entries.setdefault(function.name, []).append(entry)
    return entries


def function_of(entry: Any) -> TorchFunction | None:
    path, _, last_name = entry.name.removesuffix(".default").rpartition(".")
    if path == "sparse":
        return None
    namespaces = [_NAMESPACES.get(path, path)] if path else _USUAL_NAMESPACES
    return next(filter(None, (function_in(each, last_name) for each in namespaces)), None)
