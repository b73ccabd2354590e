"""What a run says of the Ascend C kernels that it launched on the emulator."""

from collections.abc import Iterable, Iterator

from gradfuzz.store.merging import merge_kernels
from gradfuzz.store.summary import KernelSummary, OpSummary, Summary

_MOST_WARNINGS_IN_BRIEF = 3


def kernel_notes(summary: Summary, *, brief: bool) -> Iterator[str]:
    """For each package, its kernels with the tiling keys that they reached. Then the warnings."""
    kernels = [kernel for kernel in _kernels(summary.ops) if kernel.reached]
    for package in dict.fromkeys(kernel.package for kernel in kernels):
        own = ", ".join(_with_keys(kernel) for kernel in kernels if kernel.package == package)
        yield f"Ascend C kernels of {package}, emulated and not run on NPU hardware: {own}"
    warnings = list(dict.fromkeys(text for each in kernels for text in each.warnings.values()))
    if brief and len(warnings) > _MOST_WARNINGS_IN_BRIEF:
        yield f"{len(warnings)} warnings about those kernels, which correct kernels get too"
    else:
        yield from (f"warning: {text}" for text in warnings)


def kernel_gaps(summary: Summary) -> Iterator[str]:
    kernels = _kernels(summary.searched_ops)
    for kernel in kernels:
        if not kernel.reached:
            yield f"not compared in the fused kernel {kernel.name} (no case launched it)"
    missed = [f"{k.name} {_listed(k.not_reached)}" for k in kernels if k.reached and k.not_reached]
    if missed:
        yield f"tiling keys not reached: {'; '.join(missed)}"


def _kernels(ops: list[OpSummary]) -> list[KernelSummary]:
    """Several ops may share one."""
    return merge_kernels(kernel for op in ops for kernel in op.kernels)


def _with_keys(kernel: KernelSummary) -> str:
    if len({*kernel.keys, *kernel.reached}) == 1:
        return kernel.name
    word = "key" if len(kernel.reached) == 1 else "keys"
    return f"{kernel.name} (tiling {word} {_listed(sorted(kernel.reached))})"


def _listed(keys: Iterable[int]) -> str:
    return ", ".join(map(str, keys))
