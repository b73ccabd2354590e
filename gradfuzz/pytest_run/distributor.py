"""Handing a run to xdist's workers, and hearing back from them."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pytest

from gradfuzz.pytest_run.link import STOP, orders
from gradfuzz.run.recorder import Recorder
from gradfuzz.run.settings import Settings
from gradfuzz.store.update import Update


class Distributor:
    # What pytest registers it as.
    __name__ = "gradfuzz-distributor"

    def __init__(self, given: Mapping[str, Any], settings: Settings, recorder: Recorder) -> None:
        self._orders, self._recorder = orders(given, settings), recorder
        self._channels: list[Any] = []
        self._workers = 0
        self._cards: Counter[str] = Counter()
        self.stop_requested = False

    def request_stop(self) -> None:
        self.stop_requested = True

    def relay_stop(self) -> None:
        """Called from a thread: a signal handler could interrupt a send that is under way."""
        while self.stop_requested and self._channels:
            with contextlib.suppress(OSError):
                self._channels.pop().send(STOP)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._workers = len(specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        host, worker = _remote_host(node.gateway.spec), self._cards.total()
        channel = node.gateway.newchannel()
        channel.setcallback(lambda data: self._absorb(Update.model_validate(data), worker, host))
        self._channels.append(channel)
        place = {"worker": worker, "workers": self._workers, "card": self._cards[host]}
        node.workerinput["gradfuzz"] = {**self._orders, **place, "channel": channel}
        self._cards[host] += 1

    def _absorb(self, update: Update, worker: int, host: str) -> None:
        if host:
            # Every host has a card 0, so the target alone does not say where to replay.
            for finding in update.findings:
                finding.report = f"{finding.report.rstrip()}\n  host     {host}"
        self._recorder.absorb(update, worker)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and not self.stop_requested:
            cause = str(error).strip().rpartition("\n")[2]
            self._recorder.absorb(Update(error=f"worker {node.gateway.id} was lost: {cause}"))


def _remote_host(spec: Any) -> str:
    """Empty for a worker on this host."""
    if spec.ssh:
        return str(spec.ssh.rpartition(" ")[2].rpartition("@")[2])
    return str((spec.socket or "").rpartition(":")[0])
