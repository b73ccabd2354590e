"""What a loop tells the recorder, which may be in another process or on another host."""

import json

from pydantic import BaseModel

from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.store.summary import FindingSummary, OpSummary, Replayed, TargetSummary


class Update(BaseModel):
    # Sent once, when the target has started.
    target: TargetSummary | None = None
    # These two replace what the same worker said of that op before.
    op: OpSummary | None = None
    findings: list[FindingSummary] = []
    # The text of case files and scripts not sent before, by name.
    files: dict[str, str] = {}
    replayed: Replayed | None = None
    # The stored cases that have been tried.
    settled: list[str] = []
    # A model's calls that have been tried, by number: why each was not compared, or None if it was.
    calls: dict[int, str | None] = {}
    no_longer_failing: list[str] = []
    notes: list[str] = []
    # The worker's card, named apart from every other host's, and when that was at work.
    card: str = ""
    busy_spans: list[tuple[float, float]] = []
    error: str | None = None
    misused: bool = False

    def to_wire(self) -> str:
        """Plain ASCII, which holds even the surrogates that stand for undecodable bytes."""
        return json.dumps(self.model_dump())

    @classmethod
    def from_wire(cls, text: str) -> "Update":
        return cls.model_validate(json.loads(text))

    @classmethod
    def of_error(cls, error: GradfuzzError) -> "Update":
        return cls(error=str(error), misused=isinstance(error, UsageError))
