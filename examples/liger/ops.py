"""Three of Liger-Kernel's ops, for --op-file. Only the worker imports Liger."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import gradfuzz
from gradfuzz.strategies import shapes, tensor

LIGER = "liger_kernel.transformers.functional"
# The corpus beside this file accounts for these two only.
DTYPES = [torch.float32, torch.float16]


def few_rows(shape: tuple[int, ...]) -> bool:
    """The interpreter takes milliseconds a row, so thousands of them would look like a hang."""
    return prod(shape[:-1]) <= 18


def rows_and_labels(arguments: Mapping[str, Any]) -> bool:
    """Liger documents logits of shape (rows, classes), and class indices as the target."""
    shape = arguments["input"].shape
    return len(shape) == 2 and not arguments["target"].is_float and few_rows(shape)


gradfuzz.implements(
    "cross_entropy",
    f"{LIGER}:liger_cross_entropy",
    name="liger_cross_entropy",
    where=rows_and_labels,
    dtypes=DTYPES,
    # To save memory, Liger stores the gradient over the logits.
    overwrites=["input"],
)

# Liger's softmax takes no dim: it is always the last.
gradfuzz.define(
    "liger_softmax",
    reference=lambda x: F.softmax(x, -1),
    implementation=f"{LIGER}:liger_softmax",
    arguments=st.fixed_dictionaries({"x": shapes().filter(few_rows).map(tensor)}),
    dtypes=DTYPES,
    coupled_axes=[-1],
)


def fits_swiglu(shape: tuple[int, ...]) -> bool:
    """Liger refuses a row longer than its largest block, and names that limit."""
    return few_rows(shape) and prod(shape[-1:]) <= 65536


gradfuzz.define(
    "liger_swiglu",
    reference=lambda a, b: F.silu(a) * b,
    implementation=f"{LIGER}:liger_swiglu",
    arguments=shapes().filter(fits_swiglu).map(lambda s: {"a": tensor(s), "b": tensor(s)}),
    dtypes=DTYPES,
    # Its README's "in-place replacement": each gradient is stored over its input.
    overwrites=["a", "b"],
    coupled_axes=(),
)
