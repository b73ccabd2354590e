"""PyTorch's OpInfo inputs: `sample_inputs` and `reference_inputs`, in the three float dtypes."""

from collections.abc import Iterator
from typing import Any

from benchmarks.baselines.trial import Score
from benchmarks.faults.call import bind
from gradfuzz.model.pytorch import torch

_ENTRY_NAMES = {"softmax_backward": "_softmax_backward_data"}


def run(score: Score, seed: int) -> None:
    """Makes no attempt on an op that OpInfo has no entry for."""
    for sample in _samples(score.op, seed):
        args = (sample.input, *sample.args)
        # The kernel's last argument is the dtype, which the op takes from its operands.
        args = args[:3] if score.op == "softmax_backward" else args
        arguments = bind(score.op, *args, **sample.kwargs)
        # In training rrelu draws its slopes at random, which would pass for a false alarm.
        if not arguments.get("training"):
            score.attempt(arguments)


def _samples(op: str, seed: int) -> Iterator[Any]:
    # Importing this takes seconds.
    from torch.testing._internal.common_methods_invocations import op_db

    names = (_ENTRY_NAMES.get(op, op), f"nn.functional.{op}")
    for entry in (entry for entry in op_db if entry.name in names):
        # The reference inputs are the sample inputs, and for some ops many more.
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            if entry.supports_dtype(dtype, "cpu"):
                torch.manual_seed(seed)
                yield from entry.reference_inputs("cpu", dtype, set_seed=False)
