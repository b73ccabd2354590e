"""`gradfuzz keep`: from a finding to a regression case and, if asked, a known issue."""

import contextlib
import re
from pathlib import Path
from typing import Any

from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.op import op_named
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.files import write_atomically
from gradfuzz.store.known import KNOWN_FILE, add_known
from gradfuzz.store.needs import Needs
from gradfuzz.targets.spec import ASCEND

# Rounding hides a part of an error, so the same fault can measure a little more in another case.
_MARGIN = 1.5
# A negated result is off by this much. What is further off has no relation to the right value.
_MOST_OFF_BY = 2


def keep(path: Path, corpus: Path, reason: str | None) -> None:
    file = CaseFile.read(path)
    stem = _stem_in(corpus, file)
    name = f"{stem}.json"
    entries = []
    if reason is not None:
        if not reason.strip():
            raise UsageError("--known needs a reason: say what causes the failure")
        if file.finding is None:
            raise UsageError(
                f"{path} records no failure; keep the copy that `gradfuzz replay` saves"
            )
        # The case is to be green, so what else it shows is accepted too, with the same needs.
        keys = ("needs", "examined", "off_by", "own_op", "chip", "jit")
        shared = {key: getattr(file.finding, key) for key in keys}
        failures = [
            file.finding,
            *(other.model_copy(update=shared) for other in file.finding.others),
        ]
        for number, failure in enumerate(failures, 1):
            suffix = f"-{number}" if number > 1 else ""
            entries.append(_entry(file, failure, reason) | {"id": stem + suffix, "case": name})
    try:
        add_known(corpus / KNOWN_FILE, entries)
        write_atomically(corpus / name, file.text())
    except OSError as error:
        raise UsageError(f"cannot write to {corpus}: {error.strerror}") from None
    print(f"kept {corpus / name}")
    for entry in entries:
        print(f"accepted as known issue {entry['id']} in {corpus / KNOWN_FILE}")
        if "within" in entry:
            print(f"  it excuses relative errors of up to {entry['within']:g} (`within`)")
        if "garbage" in entry:
            print("  it excuses any answer, so its cases will count as not compared (`garbage`)")
    if file.finding and entries and not file.finding.examined:
        print("  the finding was not fully examined, so only cases like this one are covered")


def _stem_in(corpus: Path, file: CaseFile) -> str:
    """A finding that was kept before keeps the name that it has there, so that it is replaced."""
    for kept in sorted(corpus.glob(f"{file.op}-{'[0-9a-f]' * 8}.json")):
        with contextlib.suppress(UsageError):
            if CaseFile.read(kept).stem == file.stem:
                return kept.stem
    return file.stem


def _entry(file: CaseFile, finding: Recorded, reason: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": file.stem, "reason": reason, "ops": [file.op]}
    if file.property_name != GRADIENTS:
        entry["properties"] = [file.property_name]
    # A user's op may have a built-in op's name.
    if not op_named(file.op) or finding.own_op:
        entry["own_op"] = True
    # On other values the same wrong formula is off by less.
    entry["kinds"] = list(NUMERIC) if finding.kind == "wrong-value" else [finding.kind]
    entry["results"] = [finding.result, *finding.also]
    if finding.kind == "wrong-value":
        entry |= _wrong_answer(finding.off_by)
    if finding.kind == "error":
        # The longest stretch that holds no size, dtype or address.
        stretches = re.split(
            r"(?i)[-\[(]*\d[\w.,\])]*|\b(?:dt_)?(?:b?float|half|double)\w*", finding.message
        )
        entry["error"] = max(stretches, key=len).strip()
    entry["targets"] = list(ASCEND) if finding.target == "emulator" else [finding.target]
    if finding.chip:
        entry["chips"] = [finding.chip]
    if finding.jit:
        entry["aclop"] = True
    if finding.examined:
        return entry | _as_toml(finding.needs)
    # Any trait of the case may be what brings the failure on.
    return entry | _as_toml(finding.needs) | _as_toml(_traits(file, finding))


def _traits(file: CaseFile, finding: Recorded) -> Needs:
    """Those that a need limits to some operands are left as that need has them."""
    traits = Needs.like(file.case)
    if finding.needs.operands is None:
        return traits
    return traits.model_copy(update={"formats": None, "strides": None, "ranks": None})


def _wrong_answer(off_by: float | None) -> dict[str, Any]:
    if off_by is None or off_by > _MOST_OFF_BY:
        return {"garbage": True}
    return {"within": float(f"{off_by * _MARGIN:.2g}")}


def _as_toml(needs: Needs) -> dict[str, Any]:
    """TOML has no null, so that an option is left out cannot be written down."""
    keys = needs.model_dump(mode="json", exclude_none=True)
    for key in ("options", "except_options"):
        table = {}
        for option, values in keys.pop(key, {}).items():
            written = [value for value in values if value is not None]
            if written:
                table[option] = written
        if table:
            keys[key] = table
    return keys
