"""The line between the controller and an xdist worker, which may be on another host."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from gradfuzz.engine.clock import Clock
from gradfuzz.pytest_run.runner import Runner
from gradfuzz.run.settings import Settings
from gradfuzz.store.corpus import SHIPPED, case_paths, corpus_folders
from gradfuzz.store.known import KNOWN_FILE
from gradfuzz.store.update import Update

STOP = "stop"
_PATH_OPTIONS = ("preload", "op_file", "known", "corpus")
# By option.
Paths = dict[str, tuple[Path, ...]]


def orders(given: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The settings, with the user's files in case the worker cannot see them."""
    own = [folder for folder in corpus_folders(settings) if folder != SHIPPED]
    files = [*settings.target.preload, *settings.target.op_files, *settings.known, *case_paths(own)]
    files += [folder / KNOWN_FILE for folder in own if (folder / KNOWN_FILE).exists()]
    options = {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}
    options |= {"seed": settings.seed, "corpus": list(map(str, own))}
    return {
        "options": options,
        "seconds": settings.seconds,
        "folder": str(Path.cwd()),
        "files": {str(path.absolute()): path.read_bytes() for path in files},
    }


def join_controller(config: Any) -> Runner:
    if "gradfuzz" not in config.workerinput:
        raise pytest.UsageError(
            "under xdist, name the properties: pytest --pyargs gradfuzz.properties"
        )
    sent = config.workerinput["gradfuzz"]
    channel, clock = sent["channel"], Clock()
    theirs = {
        name: tuple(Path(sent["folder"], path) for path in sent["options"][name] or ())
        for name in _PATH_OPTIONS
    }
    ours = theirs if _are_here(sent["files"]) else _copied(theirs, sent["files"], config)
    for folder in ours["corpus"]:
        folder.mkdir(parents=True, exist_ok=True)
    settings = Settings.parse(sent["options"] | ours, default_seconds=sent["seconds"])
    # Findings are replayed where the controller is, so they name its files, not the copies here.
    shown = replace(settings.target, preload=theirs["preload"], op_files=theirs["op_file"])
    # The end of the channel is a request to stop too: the controller has died.
    channel.setcallback(lambda message: clock.request_stop(), endmarker=STOP)

    def emit(update: Update) -> None:
        if not channel.isclosed():
            channel.send(update.model_dump())

    return Runner(settings, clock, emit, sent["worker"], sent["workers"], sent["card"], shown)


def _are_here(files: Mapping[str, bytes]) -> bool:
    return all(
        Path(name).is_file() and Path(name).read_bytes() == content
        for name, content in files.items()
    )


def _copied(paths: Paths, files: Mapping[str, bytes], config: pytest.Config) -> Paths:
    """Writes the controller's files to a temporary folder, and returns where `paths` lie in it."""
    root = Path(tempfile.mkdtemp(prefix="gradfuzz-"))
    config.add_cleanup(partial(shutil.rmtree, root, ignore_errors=True))

    def moved(path: Path) -> Path:
        return root.joinpath(*(part.replace("..", "_") for part in path.parts[1:]))

    for name, content in files.items():
        copy = moved(Path(name))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return {option: tuple(map(moved, given)) for option, given in paths.items()}
