"""What is new and what is fixed, against an earlier run."""

from dataclasses import dataclass

from gradfuzz.store.summary import Finding


@dataclass(frozen=True)
class Changes:
    """The findings of some runs, against those of an earlier one."""

    against: str
    new: list[Finding]
    still_there: list[Finding]
    fixed: list[Finding]
    not_retested: list[Finding]

    @property
    def sections(self) -> dict[str, list[str]]:
        sections = {
            "new": self.new,
            "still there": self.still_there,
            "fixed": self.fixed,
            "not retested": self.not_retested,
        }
        return {name: list(map(_change_line, findings)) for name, findings in sections.items()}

    @property
    def tally(self) -> str:
        counts = ", ".join(f"{len(lines)} {name}" for name, lines in self.sections.items())
        return f"Against {self.against}: {counts}"


def _change_line(finding: Finding) -> str:
    # Two bugs in one op may share a title, so the case tells them apart.
    name = finding.case if finding.status == "new" else f"known: {finding.issue or finding.kind}"
    return f"{finding.title} [{name}{', flaky' * finding.flaky}]"
