"""`gradfuzz keep`: from a finding to a regression case and, if asked, a known issue."""

import contextlib
import re
from pathlib import Path
from typing import Any

from gradfuzz.catalog import all_ops
from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import NUMERIC
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.files import write_atomically
from gradfuzz.store.known import KNOWN_FILE, add_known
from gradfuzz.targets.spec import ASCEND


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
        needs = {"needs": file.finding.needs, "own_op": file.finding.own_op}
        failures = [
            file.finding,
            *(other.model_copy(update=needs) for other in file.finding.others),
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
    if file.op not in all_ops() or finding.own_op:
        entry["own_op"] = True
    # On other values the same wrong formula is off by less.
    entry["kinds"] = list(NUMERIC) if finding.kind == "wrong-value" else [finding.kind]
    entry["results"] = [finding.result, *finding.also]
    if finding.kind == "error":
        # The longest stretch that holds no size, dtype or address.
        stretches = re.split(
            r"(?i)[-\[(]*\d[\w.,\])]*|\b(?:dt_)?(?:b?float|half|double)\w*", finding.message
        )
        entry["error"] = max(stretches, key=len).strip()
    entry["targets"] = list(ASCEND) if finding.target == "emulator" else [finding.target]
    needs = finding.needs.model_dump(mode="json", exclude_none=True)
    # TOML has no null, so a cure by leaving an option out cannot be written down.
    cures = {
        k: [v for v in values if v is not None]
        for k, values in needs.pop("except_options", {}).items()
    }
    cures = {option: values for option, values in cures.items() if values}
    return entry | needs | ({"except_options": cures} if cures else {})
