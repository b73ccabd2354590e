"""Sharing a run between its ops and its workers."""

from gradfuzz.model.op import Op

_SECONDS_PER_TURN, _MOST_ROUNDS = 5, 60


def turns(ops: list[Op], seconds: float | None) -> list[Op]:
    """A long run goes round the ops many times, so that stopping it early favours none."""
    rounds = int((seconds or 0) // (_SECONDS_PER_TURN * max(len(ops), 1)))
    return ops * min(max(rounds, 1), _MOST_ROUNDS)


def share(cases: int, worker: int, workers: int) -> int:
    return (cases + workers - 1 - worker) // workers
