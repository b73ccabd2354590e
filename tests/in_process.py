"""Runs a command in the test's own process, so that it does not wait for torch to be imported.

The command sees the folder, arguments and environment that a new process would. Afterwards the
ops, properties and modules that it loaded are forgotten. Its workers are real processes.
"""

import contextlib
import gc
import os
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest

from gradfuzz import catalog, cli
from gradfuzz.model.calling import resolve
from gradfuzz.model.op import DECLARED, IMPORTING
from gradfuzz.model.property import PROPERTIES

# What `python -m MODULE` calls. Each reads its arguments from `sys.argv`.
MAINS = {"gradfuzz": cli.main, "pytest": pytest.main}


def run_module(module, args, folder, environment):
    """The exit status and the output of `python -m MODULE ARG...`."""
    with (
        tempfile.TemporaryFile("a+", buffering=1, errors="backslashreplace") as output,
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(os.environ, environment),
        catalog_restored(),
        _imports_from(folder),
    ):
        patch.chdir(folder)
        patch.setattr(sys, "argv", [module, *map(str, args)])
        # pytest's hook would turn a thread's traceback into a warning.
        patch.setattr(threading, "excepthook", threading.__excepthook__)
        with _printing_to(output), pytest.raises(SystemExit) as ending:
            sys.exit(MAINS[module]())
        # A command freezes all that exists once it has imported its code.
        gc.unfreeze()
        output.seek(0)
        return int(ending.value.code or 0), output.read()


@contextlib.contextmanager
def catalog_restored():
    """Forgets the ops, properties and op files that are declared within."""
    # The built-in ones are declared only once, so they must not be among the forgotten.
    catalog.all_ops()
    catalog.all_properties()
    with contextlib.ExitStack() as stack:
        for registry in (DECLARED, IMPORTING, PROPERTIES, catalog._loaded):
            stack.enter_context(mock.patch.dict(registry))
        stack.callback(catalog.find_steps.cache_clear)
        stack.callback(resolve.cache_clear)
        yield


@contextlib.contextmanager
def _imports_from(folder):
    """Afterwards, forgets the modules of `folder` and of any other that joined the search path."""
    path_before, modules_before = list(sys.path), set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        joined = set(sys.path) - set(path_before)
        sys.path[:] = path_before
        for name in set(sys.modules) - modules_before:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if any(map(file.is_relative_to, joined)):
                del sys.modules[name]


@contextlib.contextmanager
def _printing_to(file):
    """The descriptors are redirected too, since the processes that a command starts use those."""
    with contextlib.ExitStack() as stack:
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.enter_context(contextlib.redirect_stdout(file))
        stack.enter_context(contextlib.redirect_stderr(file))
        yield
