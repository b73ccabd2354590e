"""The failures that end in a short message rather than a traceback."""

import os
import traceback


class GradfuzzError(Exception):
    """A problem that the user can mend. The text names the cause and the remedy."""


class UsageError(GradfuzzError):
    """A bad option, declaration or file: exit status 2."""


class TargetError(GradfuzzError):
    """The target did not start, or did not come back: exit status 3."""


class UnhealthyError(TargetError):
    """It started, and then failed a plain copy. A neighbour's crash can cause that for a moment."""


def own_error(error: BaseException, op: str | None = None) -> GradfuzzError:
    """One line that a user can send us, in place of a traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1:]
    place = "".join(f" at {os.path.basename(at.filename)}:{at.lineno}" for at in frame)
    cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    subject = f", in {op}" if op else ""
    return GradfuzzError(f"a bug in gradfuzz itself{subject}{place}: {cause}")
