"""The plugin's working part, loaded only once a property has been collected."""

import sys
from collections.abc import Generator, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from gradfuzz.catalog import adopt, all_ops, find_property, select_properties
from gradfuzz.model.case import GRADIENTS
from gradfuzz.model.errors import UsageError
from gradfuzz.pytest_run.ending import Ending
from gradfuzz.pytest_run.outcomes import Outcomes
from gradfuzz.pytest_run.xdist_workers import once_for_all_workers
from gradfuzz.reports.statistics import statistics_lines
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.run.options import FUZZ_OPTIONS, PROFILES
from gradfuzz.run.plan import Plan, why_left_out
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.session import conduct
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import case_paths, corpus_folders, is_shipped
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.store.summary import Summary


class Controller:
    def __init__(self, config: pytest.Config, gateways: list[str]) -> None:
        names = [name.replace("-", "_") for name in FUZZ_OPTIONS]
        given = {name: config.getoption(f"fuzz_{name}") for name in names}
        if given["seed"] is None:
            given["seed"] = config.getoption("hypothesis_seed", None)
        profile = config.getoption("hypothesis_profile", None)
        self._plan = Plan.of(Settings.parse(given, default_seconds=PROFILES.get(profile)))
        self._ops, self._gateways = self._plan.chosen_ops(), gateways
        self.outcomes: Outcomes | None = None
        self._ending: Ending | None = None
        self._config = config

    def pytest_report_header(self) -> str:
        return f"gradfuzz: {self._plan.settings.heading()}"

    def parametrize(self, metafunc: pytest.Metafunc, property_name: str | None) -> None:
        """Test ids name only the op or the case, so they are the same under every budget."""
        if property_name is None:
            paths = case_paths(corpus_folders(self._plan.settings.corpus))
            metafunc.parametrize("case", [case for case in map(self._case, paths) if case])
            return
        ops = self._ops
        if not find_property(property_name).built_in:
            ops = self._adopt(metafunc.module) or ops
        metafunc.parametrize("op", ops)

    def _adopt(self, module: Any) -> list[str]:
        """A user's test module is an op file too: workers and replays need what it declares."""
        path, settings = Path(module.__file__).resolve(), self._plan.settings
        adopt(module)
        if path not in [file.resolve() for file in settings.target.op_files]:
            target = replace(settings.target, op_files=(*settings.target.op_files, path))
            self._plan.settings = replace(settings, target=target)
        return [] if settings.ops else [name for name, op in all_ops().items() if op.source == path]

    def _case(self, path: Path) -> object:
        settings = self._plan.settings
        try:
            file = CaseFile.read(path)
        except UsageError:
            # The loop reads it again, and reports the reason.
            return pytest.param(path, id=path.stem)
        is_narrowed = settings.ops or settings.target.op_files or settings.like
        # The shipped corpus also has cases of many ops that run only when they are named.
        if file.op not in self._ops and (is_narrowed or is_shipped(path)):
            return None
        marks = [pytest.mark.large] if file.large else []
        if reason := why_left_out(path, file, settings, "--fuzz-"):
            marks.append(pytest.mark.skip(reason=reason))
        return pytest.param(path, id=path.stem, marks=marks)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[Any]) -> None:
        if self._plan.settings.properties:
            try:
                chosen = {each.name for each in select_properties(self._plan.settings.properties)}
            except UsageError as error:
                raise pytest.UsageError(str(error)) from None
            others = [item for item in items if _property_of(item) not in (None, *chosen)]
            config.hook.pytest_deselected(items=others)
            items[:] = [item for item in items if _property_of(item) in (None, *chosen)]
        # A finding's minimal case is printed first, and the corpus cases that fail by it last.
        items.sort(
            key=lambda item: (_stored_case_of(item) is not None, _property_of(item) != GRADIENTS)
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        if not session.config.option.collectonly and not session.testsfailed:
            try:
                self._run([item for item in session.items if not item.get_closest_marker("skip")])
            except UsageError as error:
                raise pytest.UsageError(str(error)) from None
        return (yield)

    def _run(self, items: list[Any]) -> None:
        plan, searches = self._plan, dict[str, list[str]]()
        for item in items:
            if property_name := _property_of(item):
                searches.setdefault(item.callspec.params["op"], []).append(property_name)
        plan.search(searches)
        plan.replay(filter(None, map(_stored_case_of, items)))
        if not (searches or plan.owed_cases or plan.calls_left_out):
            return
        if hasattr(self._config, "workerinput"):
            summary = once_for_all_workers(self._config, self._conduct_for_xdist)
            self.outcomes = Outcomes(summary, plan)
        else:
            summary, ending = self._conduct(with_findings=False)
            self.outcomes = Outcomes(summary, plan)
            self._ending = ending
            self._config.pluginmanager.register(ending)

    def _conduct_for_xdist(self) -> Summary:
        # No one process knows which findings the tests have shown, so the ending has them all.
        summary, ending = self._conduct(with_findings=True)
        self._config.workeroutput["gradfuzz"] = asdict(ending)  # type: ignore[attr-defined]
        return summary

    def _conduct(self, *, with_findings: bool) -> tuple[Summary, Ending]:
        recorder = Recorder(self._plan)
        summary = conduct(self._plan, recorder, gateways=self._gateways, progress=sys.stdout)
        lines = closing_lines(
            summary,
            recorder.folder,
            with_findings=with_findings,
            changes=recorder.changes(summary),
            verbose=self._config.get_verbosity() > 0,
        )
        wants_statistics = self._config.getoption("hypothesis_show_statistics", False)
        return summary, Ending(
            status=exit_status_of(summary).status,
            interrupted=summary.ending == "interrupted",
            statistics=statistics_lines(summary) if wants_statistics else [],
            lines=lines,
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any) -> Generator[None, Any, Any]:
        """Where CI is set, pytest's short summary repeats a whole message: give it the headline."""
        report = yield
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash is not None and "gradfuzz_run" in getattr(item, "fixturenames", ()):
            crash.message = crash.message.partition("\n")[0]
        return report

    def pytest_sessionfinish(self) -> None:
        """The ending shows the findings that no test has."""
        if self.outcomes and self._ending:
            self._ending.lines[:0] = self.outcomes.unprinted()


def _property_of(item: Any) -> str | None:
    return getattr(getattr(item, "function", None), "gradfuzz_property", None)


def _stored_case_of(item: Any) -> Path | None:
    if _property_of(item) or "gradfuzz_run" not in getattr(item, "fixturenames", ()):
        return None
    path = item.callspec.params["case"]
    return path if isinstance(path, Path) else None
