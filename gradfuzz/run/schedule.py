"""Sharing a run between its ops and its workers."""

from gradfuzz.targets.spec import TargetInfo

# A turn is at least this long, and a run has at most this many rounds of them.
_SECONDS_PER_TURN, _MOST_ROUNDS = 5, 60
# One op of each family, with a hand-written test in Ascend's own suites. Where compiling is slow,
# these get every dtype and format first.
FOREMOST = ("l1_loss", "log_softmax_backward", "glu", "add_relu", "max_unpool3d")
# The part of compiling's share that sweeps may use. The rest is for generated cases.
_PART_FOR_FOREMOST, _PART_FOR_OTHERS = 0.9, 0.6


def turns(ops: list[str], seconds: float | None) -> list[str]:
    """A long run goes round the ops many times, so that stopping it early favours none."""
    rounds = int((seconds or 0) // (_SECONDS_PER_TURN * max(len(ops), 1)))
    return ops * min(max(rounds, 1), _MOST_ROUNDS)


def quick_first(ops: list[str], info: TargetInfo) -> list[str]:
    return sorted(ops, key=lambda op: op in info.always_aclop)


def sweeps(ops: list[str]) -> list[tuple[str, float]]:
    foremost = [(op, _PART_FOR_FOREMOST) for op in ops if op in FOREMOST]
    return foremost + [(op, _PART_FOR_OTHERS) for op in ops if op not in FOREMOST]


def share(cases: int, worker: int, workers: int) -> int:
    return (cases + workers - 1 - worker) // workers
