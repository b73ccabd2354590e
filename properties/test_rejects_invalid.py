import re
from bisect import bisect_left
from dataclasses import replace
from typing import Any

from gradfuzz import Case, Device, for_all
from gradfuzz.catalog import find_op
from gradfuzz.engine.assertions import Skipped
from gradfuzz.engine.verdict import Excuse
from gradfuzz.model.failure import Failure
from gradfuzz.model.property import Falsified, NotApplicable
from gradfuzz.model.values import arrays_of
from gradfuzz.properties.mistakes import (
    JUST_TOO_HIGH,
    Mistake,
    drawable_mistakes,
    find_mistake,
    mistakes,
)
from gradfuzz.properties.spoiling import forward_with
from gradfuzz.strategies import cases
from gradfuzz.targets.cann_errors import KERNEL_FAULT

# The CPU stumbled, or lacks a kernel. Neither says that the call is invalid.
_NO_REFUSAL = re.compile(r"INTERNAL ASSERT|NotImplementedError|out of memory")
# An emulated kernel could not compute the call, which says nothing of the checks in CANN's.
_EMULATOR_GAVE_UP = re.compile(r"gradfuzz-emulator: (?:inconsistent call|internal error): (\w+)")


def can_be_spoilt(case: Case) -> bool:
    # On the aclop route each refused call brings the worker nearer to a restart.
    return not case.has_empty and not case.private_formats and bool(drawable_mistakes(case))


@for_all(cases, where=can_be_spoilt, mistake=mistakes(), share=6)
def test_rejects_invalid(case: Case, device: Device, mistake: str) -> None:
    """A call that is one step from valid raises, if it does on the CPU."""
    made = find_mistake(case, mistake)
    if made is None or (_could_fault(case, device, made) and not device.may_risk_faults):
        raise NotApplicable
    invalid = replace(case, options=made.options_of(case))
    if not _has_values(invalid) or device.on_cpu(case, forward_with).error:
        raise NotApplicable
    spoiling: dict[str, Any] = {
        "mistake": made.change,
        "name": made.input_of(case),
        "value": made.value,
    }
    if made.change == JUST_TOO_HIGH:
        spoiling["value"] = _lowest_refused(device, invalid, spoiling)
    refusal = _refusal_on_cpu(device, invalid, spoiling)
    if refusal is None:
        raise NotApplicable
    error = device.attempt(invalid, forward_with, **spoiling).error
    if error is None:
        message = f"{mistake}: the call returned, where the CPU raises {refusal}"
        raise Falsified(Failure("accepts-invalid", made.spoils, message))
    if error.message.startswith(KERNEL_FAULT):
        # The error is the emulator's own. On a card nothing would have stopped the kernel.
        message = f"{mistake}: the kernel ran, where the CPU raises {refusal}; {error.message}"
        raise Falsified(Failure("accepts-invalid", made.spoils, message))
    if gave_up := _EMULATOR_GAVE_UP.search(error.message):
        raise Skipped(Excuse("not-emulated", f"argument checks for the {gave_up[1]}"))


def _could_fault(case: Case, device: Device, mistake: Mistake) -> bool:
    """aclnn checks the shapes of PyTorch's own ops before it launches. Nothing else is known to."""
    op = find_op(case.op)
    # With JIT on, every call takes the aclop route.
    checks_shapes = op.built_in and not op.is_custom and not device.info.jit
    return not checks_shapes or mistake.may_misdirect_indices(case)


def _has_values(invalid: Case) -> bool:
    """An op's `constrain` runs in this process, and was written for valid options only."""
    try:
        arrays_of(find_op(invalid.op), invalid)
    except Exception:
        return False
    return True


def _refusal_on_cpu(device: Device, invalid: Case, spoiling: dict[str, Any]) -> str | None:
    """The CPU has a worker of its own, so a kernel that crashes on the call harms nothing here."""
    error = device.on_cpu(invalid, forward_with, **spoiling).error
    return None if error is None or _NO_REFUSAL.search(error.message) else error.message


def _lowest_refused(device: Device, invalid: Case, spoiling: dict[str, Any]) -> int:
    """The first index past the end, or the first length that is too long."""

    def is_refused(value: int) -> bool:
        return _refusal_on_cpu(device, invalid, spoiling | {"value": value}) is not None

    # Nothing can be counted that the call's largest tensor does not hold.
    values = range(invalid.elements + 1)
    # A length may also be too short, so the search starts at the valid one.
    valid = int(arrays_of(find_op(invalid.op), invalid)[spoiling["name"]].flat[0])
    return bisect_left(values, True, lo=valid if valid in values else 0, key=is_refused)
