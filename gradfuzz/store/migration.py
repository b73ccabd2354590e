"""Working out what the summaries of earlier releases do not say, as they are read."""

import re
from pathlib import Path
from typing import Any

from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import FLAKY_TRIES
from gradfuzz.store.digest import digest_of
from gradfuzz.store.files import read_json_data

# A finding's title ends in a label such as "on emulator (posing as Ascend910B3, JIT, not NPU
# hardware)". Under Triton's interpreter the label has a sentence instead, and does not match.
_LABEL = re.compile(
    r" on [\w:]+ \((?:posing as )?(?P<chip>(?!JIT|not NPU)[^,()]+)?"
    r"(?:, )?(?P<jit>JIT)?(?:, )?(?:not NPU hardware)?\)$"
)


def chip_and_jit(title: str) -> tuple[str | None, bool] | None:
    """None if the finding's title does not tell."""
    label = _LABEL.search(title)
    if label is None:
        return None
    return label["chip"], label["jit"] is not None


def digest_and_tries(case_file: Path) -> tuple[str, int]:
    """A damaged file has no digest, so nothing closes its finding."""
    try:
        data = read_json_data(case_file)
    except UsageError:
        return "", 1
    match data.get("finding"):
        case {"tries": int(tries)}:
            return digest_of(data), tries
        case {"flaky": True}:
            return digest_of(data), FLAKY_TRIES
    return digest_of(data), 1


def with_bad_device_as_error(summary: Any) -> Any:
    """Format 1 counted failures on a device that had gone bad, and made no findings of them."""
    match summary:
        case {"ops": list(ops)} if any(map(_has_unattributed, ops)):
            errors = summary.get("errors", [])
            if isinstance(errors, list):
                return {**summary, "errors": [*errors, "the device went bad"]}
    return summary


def _has_unattributed(op: Any) -> bool:
    return isinstance(op, dict) and bool(op.get("unattributed"))
