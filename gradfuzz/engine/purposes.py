"""Why a case is run, and what follows from that."""

from dataclasses import dataclass
from typing import Protocol

from gradfuzz.engine.verdict import Verdict
from gradfuzz.model.case import Case
from gradfuzz.strategies.draft import Draft


@dataclass(frozen=True)
class Purpose:
    # Its outcome goes into the run's counts.
    counts: bool = False
    # A failure that has no excuse becomes a finding.
    records: bool = True
    # Excuses are looked for, and a worker that the case has spoilt is replaced.
    excuses: bool = True
    # It is left out if a known issue says to avoid it.
    avoids: bool = True
    # It is left out if it would only meet a refusal or a costly finding again, or if it needs more
    # than this process's part of the memory.
    saves_time: bool = False
    # A refusal is left for the caller to weigh, who is gathering the evidence for one.
    believes_refusals: bool = False


# A case from an op's source.
SEARCH = Purpose(counts=True, saves_time=True)
# A stored case that the run was given.
REPLAY = Purpose(counts=True, avoids=False)
# A known issue's own case, or a case that has failed, once more and as it is.
RETRY = Purpose(avoids=False)
# A valid edit of a case that has failed.
EXAMINE = Purpose()
# A plain case that asks whether the target takes a dtype and a format at all.
PROBE = Purpose(believes_refusals=True)
# A case that nobody vouches for, or whose caller reports the failure itself.
EXPERIMENT = Purpose(records=False)
# A run on behalf of another case's failure, which stays a finding unless this run excuses it.
EVIDENCE = Purpose(records=False, excuses=False, avoids=False)


class Check(Protocol):
    """`Checker.check`, for the parts of the checker that have cases of their own to run."""

    def __call__(
        self,
        case: Case,
        purpose: Purpose,
        *,
        draft: Draft | None = None,
        role: str = "main",
        timeout: float | None = None,
    ) -> Verdict: ...
