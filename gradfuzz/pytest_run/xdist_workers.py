"""One run for all of xdist's workers.

That a user's test module holds a property shows only once the workers have collected it, when it is
too late to turn xdist off. Each has all the tests, and will be asked for the outcome of some.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from gradfuzz.store.files import write_atomically
from gradfuzz.store.summary import Summary


def once_for_all_workers(config: Any, conduct: Callable[[], Summary]) -> Summary:
    """The first worker to get here conducts the run, and the others wait for its summary."""
    # xdist gives each local worker a folder of its own within one that they share.
    own_folder = config.option.basetemp
    folder = Path(own_folder).parent if own_folder else Path(tempfile.gettempdir())
    path = folder / f"gradfuzz-{config.workerinput['testrunuid']}.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_atomically(path, json.dumps(conduct().model_dump()))
    return Summary.read(path)
