"""Importing torch and what follows it, safely and sooner."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_is_the_fuzzer = False


def keep_autoload_off() -> None:
    """For the fuzzer's own processes, which must outlive a broken torch_npu in order to report it.

    The environment is left alone, since a user's script may inherit it.
    """
    global _is_the_fuzzer
    _is_the_fuzzer = True


@contextmanager
def autoload_only_where_safe() -> Iterator[None]:
    """torch loads torch_npu at its first import or never, and without CANN that import raises."""
    # CANN's set_env.sh sets this.
    if os.environ.get("ASCEND_HOME_PATH") and not _is_the_fuzzer:
        yield
        return
    before = os.environ.get(_AUTOLOAD)
    os.environ[_AUTOLOAD] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_AUTOLOAD]
        else:
            os.environ[_AUTOLOAD] = before


@contextmanager
def lasting_imports() -> Iterator[None]:
    """What is imported lives as long as the process, so looking for garbage in it is wasted.

    That saves a fifth of the time now, and more in every later collection and at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_for_backward() -> None:
    """What the first backward pass with a given gradient would import."""
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
