import pytest

from gradfuzz.plugin import activate


def pytest_configure(config: pytest.Config) -> None:
    # For a command line that reaches this folder without naming it.
    activate(config)
