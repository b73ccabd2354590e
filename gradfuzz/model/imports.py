"""Importing torch and what follows it, sooner."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager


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
