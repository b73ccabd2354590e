"""The side of a pytest run that records what is found, and reports it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import pytest

from gradfuzz.catalog import load_op_files, select_ops
from gradfuzz.engine.clock import Clock
from gradfuzz.plugin import FUZZ_OPTIONS
from gradfuzz.pytest_run.distributor import Distributor
from gradfuzz.pytest_run.runner import Runner
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.run.options import PROFILES
from gradfuzz.run.progress import stop_on_signals, watching
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.settings import Settings
from gradfuzz.store.corpus import known_issues
from gradfuzz.store.summary import Summary


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        names = [name.replace("-", "_") for name in FUZZ_OPTIONS]
        given = {name: config.getoption(f"fuzz_{name}") for name in names}
        if given["seed"] is None:
            given["seed"] = config.getoption("hypothesis_seed", None)
        seconds = PROFILES.get(config.getoption("hypothesis_profile", None))
        settings = self._settings = Settings.parse(given, default_seconds=seconds)
        load_op_files(settings.target.op_files)
        select_ops(settings.ops, settings.target.op_files)
        known_issues(settings)
        self._recorder = Recorder(settings.out, settings.target.name, [settings.seed])
        self._summary: Summary | None = None
        self._last_line = ""
        # Taken now, since pytest redirects the descriptor while tests run.
        self._stream = open(os.dup(1), "w")  # noqa: SIM115
        config.add_cleanup(self._stream.close)
        if settings.workers > 1 and not config.option.tx:
            config.option.tx = ["popen"] * settings.workers
        self._stopper: Distributor | Clock
        if config.option.tx:
            config.option.dist, config.option.maxworkerrestart = "each", "0"
            self._stopper = Distributor(given, settings, self._recorder)
            config.pluginmanager.register(self._stopper)
        else:
            self._stopper = Clock()
            config.pluginmanager.register(Runner(settings, self._stopper, self._recorder.absorb))

    def pytest_report_header(self) -> str:
        return f"gradfuzz: {self._settings.heading()}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            relay: Any = getattr(self._stopper, "relay_stop", lambda: None)
            stack.enter_context(stop_on_signals(self._stopper.request_stop))
            seconds = self._settings.seconds
            stack.enter_context(
                watching(self._recorder, seconds, self._stream, under_pytest=True, on_tick=relay)
            )
            return (yield)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._recorder.elapsed is None and not self._recorder.summary().errors:
            # No property was selected.
            return
        self._summary = self._recorder.finish(interrupted=self._stopper.stop_requested)
        if self._stopper.stop_requested:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        elif self._summary.exit_status and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary is not None:
            *lines, self._last_line = closing_lines(
                self._summary, self._settings.out, with_findings=False
            )
            terminalreporter.section("gradfuzz")
            for line in lines:
                terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        # After pytest's own last line, which does not say what the tests ran on.
        if self._last_line:
            print(self._last_line)
