from pathlib import Path

from gradfuzz.pytest_run.runner import Runner


def test_corpus(fuzz: Runner, case: Path) -> None:
    """Every stored case passes, or fails only as a known issue says."""
    fuzz.replay(case)
