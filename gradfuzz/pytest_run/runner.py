"""The side of a pytest run that owns a target. The properties get it as the `fuzz` fixture."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from gradfuzz.catalog import load_op_files, select_ops
from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.session import Session
from gradfuzz.model.errors import GradfuzzError, TargetError, UsageError
from gradfuzz.model.op import DECLARED, Op
from gradfuzz.reports.wording import finding_text
from gradfuzz.run import schedule
from gradfuzz.run.progress import stop_on_signals
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import case_paths, corpus_folders
from gradfuzz.store.summary import Finding
from gradfuzz.store.update import Update
from gradfuzz.targets.spec import TargetSpec

# On a card the corpus alone could cost a timed run in compilations.
_REPLAY_SHARE_OF_TIME = 1 / 3


class Runner:
    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        emit: Callable[[Update], None],
        worker: int = 0,
        workers: int = 1,
        card: int | None = None,
        shown: TargetSpec | None = None,
    ) -> None:
        self._settings, self._clock, self._emit = settings, clock, emit
        self._worker, self._workers, self._card, self._shown = worker, workers, card, shown
        self._session = Session(settings, clock, emit, worker)
        self._turns: list[Op] = []
        self._surveyed = False
        self._reported: list[Finding] = []
        self._ended: str | None = None
        self._cleanup = contextlib.ExitStack()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "fuzz" not in metafunc.fixturenames:
            return
        settings = self._settings
        load_op_files(settings.target.op_files)
        ops = select_ops(settings.ops, settings.target.op_files)
        if "op" in metafunc.fixturenames:
            turns = schedule.turns(ops, settings.seconds)
            rounds = [
                f"-round{1 + n // len(ops)}" * (len(turns) > len(ops)) for n in range(len(turns))
            ]
            metafunc.parametrize(
                "op", turns, ids=[op.name + r for op, r in zip(turns, rounds, strict=True)]
            )
        else:
            cases = [
                case
                for path in case_paths(corpus_folders(settings))
                if (case := self._case(path, ops))
            ]
            metafunc.parametrize("case", cases[self._worker :: self._workers])

    def _case(self, path: Path, ops: list[Op]) -> object:
        try:
            file = CaseFile.read(path)
        except UsageError:
            # Its test reads it again, and fails with the reason.
            return pytest.param(path, id=path.stem)
        chosen = self._settings.ops or self._settings.target.op_files
        if chosen and file.op not in [op.name for op in ops]:
            return None
        marks = [pytest.mark.large] if file.large else []
        if file.op not in DECLARED:
            marks.append(pytest.mark.skip(reason=f"op {file.op!r} needs its --fuzz-op-file"))
        elif file.large and not self._settings.large:
            marks.append(pytest.mark.skip(reason="large: replay it with --fuzz-large"))
        elif file.case.elements > (self._settings.max_elements or file.case.elements):
            marks.append(pytest.mark.skip(reason="larger than --fuzz-max-elements"))
        return pytest.param(path, id=path.stem, marks=marks)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        ours = [item for item in session.items if "fuzz" in getattr(item, "fixturenames", ())]
        parameters = [item.callspec.params for item in ours if hasattr(item, "callspec")]
        self._turns = [given["op"] for given in parameters if isinstance(given.get("op"), Op)]
        if not ours or session.config.option.collectonly:
            return
        self._cleanup.enter_context(stop_on_signals(self._clock.request_stop))
        self._cleanup.callback(self._session.close)
        try:
            spec = self._settings.target.resolved()
            self._session.start(
                spec if self._card is None else spec.on_card(self._card), shown=self._shown
            )
        except GradfuzzError as error:
            self._ended = str(error)
            self._emit(Update.of_error(error))
        except StoppedError:
            self._ended = "interrupted"

    def pytest_sessionfinish(self) -> None:
        self._cleanup.close()

    @pytest.fixture
    def fuzz(self, request: pytest.FixtureRequest) -> "Runner":
        in_worker = self._card is not None
        if self._ended is not None:
            if not in_worker:
                request.session.shouldfail = "gradfuzz cannot go on"
            pytest.skip("gradfuzz cannot go on")
        return self

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        message = None
        try:
            yield
        except StoppedError:
            self._ended = "interrupted" if self._clock.stop_requested else None
            pytest.skip(self._ended or "out of time")
        except GradfuzzError as error:
            message = str(error)
            self._ended = message if isinstance(error, TargetError) else None
            self._emit(Update.of_error(error))
        if message is not None:
            # Outside the handler, so that pytest shows no chain of exceptions.
            pytest.fail(message, pytrace=False)

    def search(self, op: Op) -> None:
        cases = self._settings.cases
        with self._guarded():
            if not self._surveyed:
                self._surveyed = True
                self._session.survey(list(dict.fromkeys(self._turns)))
            del self._turns[: self._turns.index(op) + 1]
            share = cases and schedule.share(cases, self._worker, self._workers)
            summary, findings = self._session.search(op, cases=share, later=self._turns)
        self._fail_on(findings)
        if not summary.compared:
            pytest.skip(
                f"nothing compared: {'; '.join(summary.notes) or 'no informative case ran'}"
            )

    def replay(self, case: Path) -> None:
        budget = self._settings.seconds
        if budget and self._turns and self._clock.remaining < budget * (1 - _REPLAY_SHARE_OF_TIME):
            pytest.skip("the corpus has had its share of the time; `gradfuzz replay` runs it all")
        with self._guarded():
            entry, findings = self._session.replay(case)
        self._reported.clear()
        self._fail_on(findings)
        if entry.status == "cannot run":
            pytest.skip(f"cannot run on this target: {entry.detail}")
        if entry.status != "passes":
            pytest.xfail(entry.detail)

    def _fail_on(self, findings: list[Finding]) -> None:
        fresh = [
            finding
            for finding in findings
            if finding.fails_the_run and not any(map(finding.is_same_bug, self._reported))
        ]
        self._reported += fresh
        if fresh:
            texts = (finding_text(finding, self._settings.out) for finding in fresh)
            pytest.fail("\n\n".join(texts), pytrace=False)
