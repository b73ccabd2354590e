"""How the emulator fails: at start-up in Python, at a launch through CANN's error path."""


class EmulatorError(RuntimeError):
    """The emulator cannot start."""


class NotEmulated(Exception):
    """A kernel, or the named feature of one, has no implementation."""


class InconsistentCall(Exception):
    """The host's arguments contradict each other; what CANN would do with them is unknown."""


class CheckedMistake(Exception):
    """An inconsistent call that aclnn is known to refuse. The message is the emulator's."""


class UnsupportedDtype(Exception):
    """The emulated chip has no kernel for the named CANN dtype."""


class Refused(Exception):
    """aclnn does not take these arguments. The message is CANN's."""


class KernelFault(Exception):
    """A package's Ascend C kernel has done what no correct one does."""


def require(condition: object, problem: str) -> None:
    """Reject the current launch as inconsistent unless `condition` holds."""
    if not condition:
        raise InconsistentCall(problem)
