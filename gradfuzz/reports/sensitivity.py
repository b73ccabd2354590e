"""How small an error a run would have detected, and the warning where that is not small."""

import math

from gradfuzz.reports.wording import SHORT_DTYPES, listed
from gradfuzz.store.summary import OpSummary, Summary

# A bound is loose if a gradient can be off by more than this. In 16 bits that is 10 to 20
# roundings, which is more than a few kernels in a row need; in fp32, a wrong fifth digit.
_LOOSEST = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}
# A built-in op's reference is tight already, so a figure near the limit only means a short run.
_LEEWAY_FOR_BUILT_INS = 4
_REMEDY = "More cases may help."
_REMEDY_FOR_OWN_OPS = (
    "If such an op is one kernel that keeps every step in fp32, say so with fused=True in "
    "gradfuzz.define. Otherwise more cases may help."
)


def is_loose(op: OpSummary, dtype: str) -> bool:
    limit = _LOOSEST.get(dtype, math.inf)
    if op.built_in:
        limit *= _LEEWAY_FOR_BUILT_INS
    return op.detectable.get(dtype, 0.0) > limit


def error_text(error: float) -> str:
    """It is rounded up to one digit, so as never to overstate what a run can detect."""
    if not error < 1:
        return ">99%"
    if error <= 0:
        return "0"
    unit = 10.0 ** math.floor(math.log10(error))
    # The quotient is rounded first, or 0.03 / 0.01 could come out a speck above 3.
    rounded = math.ceil(round(error / unit, 6)) * unit
    if rounded > _LOOSEST["float32"]:
        return f"{rounded * 100:g}%"
    return f"{rounded:.0e}".replace("e-0", "e-")


def sensitivity_of(op: OpSummary) -> str:
    return ", ".join(_in_dtype(dtype, error) for dtype, error in op.detectable.items())


def loose_bounds(summary: Summary, *, brief: bool = False) -> list[str]:
    """A replay draws nothing, so it is no measure of an op's bound."""
    entries = []
    remedy = _REMEDY
    for op in summary.searched_ops:
        errors = [_in_dtype(d, error) for d, error in op.detectable.items() if is_loose(op, d)]
        if errors:
            entries.append(f"{op.op} ({', '.join(errors)})")
        if errors and not op.built_in:
            remedy = _REMEDY_FOR_OWN_OPS
    if not entries:
        return []
    named = listed(entries, brief=brief)
    return [f"warning: the smallest detectable error is large for {named}. {remedy}"]


def _in_dtype(dtype: str, error: float) -> str:
    return f"{error_text(error)} in {SHORT_DTYPES.get(dtype, dtype)}"
