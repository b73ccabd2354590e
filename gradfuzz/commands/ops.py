"""`gradfuzz ops`: each op with what its strategy varies, learnt by drawing from it."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from gradfuzz.catalog import all_ops, load_op_files
from gradfuzz.model import formats
from gradfuzz.model.op import TORCH_FAMILY, Op
from gradfuzz.strategies.drawing import examples_of

_VALUES_LISTED = 4


def list_ops(op_files: Iterable[Path]) -> None:
    load_op_files(op_files)
    print("Every op varies shapes, values and the upstream gradient. * has its gradient checked.")
    for family in dict.fromkeys(op.family for op in all_ops().values()):
        print(f"\nfamily:{family}")
        for op in (op for op in all_ops().values() if op.family == family):
            print(f"  {op.name}")
            print(
                textwrap.fill(
                    "; ".join(_varied(op)), 100, initial_indent=" " * 6, subsequent_indent=" " * 6
                )
            )
    print(f"\nfamily:{TORCH_FAMILY}")
    print("  Every differentiable PyTorch op that OpInfo has samples of, by its last name:")
    print("  conv2d, cumsum, embedding, matmul... They need no declaration.")


def _varied(op: Op) -> list[str]:
    calls = examples_of(op)
    tensors: dict[str, bool] = {}
    options: dict[str, dict[object, None]] = {}
    for call in calls:
        for name, spec in call.specs.items():
            tensors[name] = tensors.get(name, False) or (spec.is_float and spec.differentiable)
        for name, value in call.options.items():
            options.setdefault(name, {})[value] = None
    ranks = [len(call.shape) for call in calls] or [0]
    parts = [", ".join(f"{name}*" if checked else name for name, checked in tensors.items())]
    lowest, highest = min(ranks), max(ranks)
    parts.append(f"rank {lowest}" if lowest == highest else f"rank {lowest}-{highest}")
    for name, values in options.items():
        parts.append(
            f"{name}={'|'.join(sorted(map(str, values)))}"
            if len(values) <= _VALUES_LISTED
            else name
        )
    parts.append(", ".join(op.dtypes) + (" (also mixed)" if op.mixed_dtypes else ""))
    taken = (formats.BASE, *op.formats) if op.base_formats else op.formats
    parts.append(f"formats {', '.join(map(str, taken))}")
    return [*parts, "strides"] if op.strided else parts
