"""A run under pytest. The controller records and reports; a runner owns a target.

Without xdist one process is both. With it every worker is a runner, and searches every op.
"""

import pytest

from gradfuzz.model.errors import UsageError
from gradfuzz.pytest_run.controller import Controller
from gradfuzz.pytest_run.link import join_controller


def register(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "large: a corpus case that only --fuzz-large replays")
    try:
        side = join_controller(config) if hasattr(config, "workerinput") else Controller(config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(side, "gradfuzz-run")
