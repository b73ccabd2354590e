"""The failures that end in a short message rather than a traceback."""


class GradfuzzError(Exception):
    """A problem that the user can mend. The text names the cause and the remedy."""


class UsageError(GradfuzzError):
    """A bad option, declaration or file: exit status 2."""


class TargetError(GradfuzzError):
    """The target did not start, or did not come back: exit status 3."""
