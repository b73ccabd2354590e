from pathlib import Path
from typing import Any


def test_corpus(gradfuzz_run: Any, case: Path) -> None:
    """Every stored case passes, or fails only as a known issue says."""
    gradfuzz_run.replay(case)
