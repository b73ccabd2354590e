"""What a session tells the recorder, which may be in another process or on another host."""

from pydantic import BaseModel

from gradfuzz.model.errors import GradfuzzError, UsageError
from gradfuzz.store.summary import Finding, OpSummary, Replayed, TargetSummary


class Update(BaseModel):
    # Sent once, when the target has started.
    target: TargetSummary | None = None
    # Names the search or replay whose earlier `op` and `findings` these replace.
    part: str = ""
    op: OpSummary | None = None
    findings: list[Finding] = []
    # The text of case files and scripts not sent before, by name.
    files: dict[str, str] = {}
    replayed: Replayed | None = None
    no_longer_failing: list[str] = []
    notes: list[str] = []
    error: str | None = None
    misused: bool = False

    @classmethod
    def of_error(cls, error: GradfuzzError) -> "Update":
        return cls(error=str(error), misused=isinstance(error, UsageError))
