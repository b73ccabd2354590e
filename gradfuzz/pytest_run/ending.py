"""How a run ends pytest's session: its closing lines and its exit status."""

from dataclasses import dataclass
from typing import Any

import pytest

from gradfuzz.store.exit_status import FOUND


@dataclass(eq=False)
class Ending:
    """A pytest plugin. It is plain data, so that an xdist worker can send it."""

    status: int
    interrupted: bool
    statistics: list[str]
    # The last is the verdict.
    lines: list[str]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.interrupted:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        elif self.status > FOUND or not session.exitstatus:
            session.exitstatus = self.status

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        sections = {"gradfuzz statistics": self.statistics, "gradfuzz": self.lines[:-1]}
        for title, lines in sections.items():
            if lines:
                terminalreporter.section(title)
                terminalreporter.write_line("\n".join(lines))

    def pytest_unconfigure(self) -> None:
        # After pytest's own last line, which does not say what the tests ran on.
        print(self.lines[-1])
