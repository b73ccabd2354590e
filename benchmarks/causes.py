"""The causes of the known issues. docs/findings.md is their one list: each row there is a cause."""

from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "findings.md"
OUTRIGHT = "Outright bugs"


@dataclass(frozen=True)
class Cause:
    # The headings that its row stands under. A cause that is not counted has no category.
    code: str
    category: str | None
    # The ids of its known issues. The first is the one that shows it best.
    entries: tuple[str, ...]


def read_causes() -> list[Cause]:
    causes, code, category, is_listing = [], "", None, False
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            code, category = line.removeprefix("## "), None
        elif line.startswith("### "):
            category = line.removeprefix("### ")
        elif is_listing and line.startswith("| "):
            causes.append(Cause(code, category, tuple(line.split("|")[1].strip().split(", "))))
        is_listing = line.startswith("| Entries |") or (is_listing and line.startswith("|"))
    return causes
