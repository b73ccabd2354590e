"""Watching over a run: progress, checkpoints, and signals."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from gradfuzz.reports.wording import counted
from gradfuzz.run.recorder import Recorder

_TICK_SECONDS = 0.5
# In a log, a timed run prints about this many lines, with this much time between two.
_LINES_PER_RUN = 20
_LEAST_SECONDS = 10
_MOST_SECONDS = 300


@contextlib.contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Turns the signals into a request, so that no case is cut off where it could look faulty."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a hang-up is to be ignored.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {}
    for number in numbers:
        previous[number] = signal.signal(number, lambda *_: stop())
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def watching(recorder: Recorder, budget: float | None, stream: TextIO | None) -> Iterator[None]:
    """One line that updates in a terminal, or a plain line now and then in a log."""
    done = threading.Event()
    is_live = stream is not None and stream.isatty()
    live = Live(console=Console(file=stream), transient=True, auto_refresh=False)
    interval = min(max((budget or 0) / _LINES_PER_RUN, _LEAST_SECONDS), _MOST_SECONDS)

    def watch() -> None:
        due = interval
        errors_shown = 0
        while not done.wait(_TICK_SECONDS):
            recorder.checkpoint()
            if stream is not None and (recorder.elapsed or 0) >= _LEAST_SECONDS:
                # The other ops go on, maybe for hours, and the closing lines are too late to tell.
                for error in recorder.errors[errors_shown:]:
                    errors_shown += 1
                    with contextlib.suppress(OSError):
                        print(f"error: {error}", file=stream, flush=True)
            if is_live:
                live.update(Text(_progress(recorder, budget)), refresh=True)
            elif stream is not None and (recorder.elapsed or 0) >= due:
                due += interval
                with contextlib.suppress(OSError):
                    print(_progress(recorder, budget), file=stream, flush=True)

    thread = threading.Thread(target=watch, daemon=True)
    with live if is_live else contextlib.nullcontext():
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _progress(recorder: Recorder, budget: float | None) -> str:
    elapsed = recorder.elapsed
    if elapsed is None:
        return "starting the target"
    summary = recorder.summary()
    time = f"{_clock(max(0, budget - elapsed))} left" if budget else f"{_clock(elapsed)} elapsed"
    rate = summary.cases / max(elapsed, 0.001)
    found = counted(len(summary.new_findings), "new finding")
    decimals = 0 if rate >= 10 else 2
    return f"{time}, {summary.cases:,} cases, {rate:,.{decimals}f} per second, {found}"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
