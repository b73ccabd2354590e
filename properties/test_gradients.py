from gradfuzz.model.op import Op
from gradfuzz.pytest_run.runner import Runner


def test_gradients(fuzz: Runner, op: Op) -> None:
    """On generated cases, the output and every gradient are within the reference's bound, none is
    missing or misshapen, no input changes, and nothing raises, crashes or hangs."""
    fuzz.search(op)
