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
from gradfuzz.settings import Settings
from gradfuzz.store.corpus import SHIPPED, case_paths, corpus_folders
from gradfuzz.store.known import KNOWN_FILE

STOP = "stop"
_PATH_OPTIONS = ("preload", "op_file", "known", "corpus")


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
    channel, options, clock = sent["channel"], dict(sent["options"]), Clock()
    files = {Path(name): content for name, content in sent["files"].items()}
    root = Path("/")
    if not all(path.is_file() and path.read_bytes() == content for path, content in files.items()):
        root = Path(tempfile.mkdtemp(prefix="gradfuzz-"))
        config.add_cleanup(partial(shutil.rmtree, root, ignore_errors=True))
        for path, content in files.items():
            _under(root, path).parent.mkdir(parents=True, exist_ok=True)
            _under(root, path).write_bytes(content)
    for name in _PATH_OPTIONS:
        options[name] = [_under(root, Path(sent["folder"], path)) for path in options[name] or ()]
    for folder in options["corpus"]:
        folder.mkdir(parents=True, exist_ok=True)
    settings = Settings.parse(options, default_seconds=sent["seconds"])
    # Findings are replayed where the controller is, so they name its files, not the copies here.
    originals = {
        name: tuple(Path(sent["folder"], p) for p in sent["options"][name] or ())
        for name in ("preload", "op_file")
    }
    shown = replace(settings.target, preload=originals["preload"], op_files=originals["op_file"])

    def stop(message: object) -> None:
        clock.stop_requested = True

    # The end of the channel is a request to stop too: the controller has died.
    channel.setcallback(stop, endmarker=STOP)

    def emit(update: Any) -> None:
        if not channel.isclosed():
            channel.send(update.model_dump())

    return Runner(settings, clock, emit, sent["worker"], sent["workers"], sent["card"], shown)


def _under(root: Path, path: Path) -> Path:
    return root.joinpath(
        *(part.replace("..", "_") if root != Path("/") else part for part in path.parts[1:])
    )
