"""A differential fuzzer for gradients on Huawei's Ascend NPU.

The public API is the names below and `gradfuzz.strategies`. They load on first use, because pytest
imports this package in every suite.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gradfuzz.by_hand.assertion import assert_gradients_match
    from gradfuzz.by_hand.check import check
    from gradfuzz.catalog import implements
    from gradfuzz.engine.assertions import assert_within_bound
    from gradfuzz.engine.device import Device
    from gradfuzz.model.case import Case
    from gradfuzz.model.errors import UsageError
    from gradfuzz.model.op import define
    from gradfuzz.model.operand import Operand, Repeat, Strides
    from gradfuzz.model.property import for_all
    from gradfuzz.model.recipes import Pooling, Recipe, Run
    from gradfuzz.model.steps import BoundCall

__all__ = [
    "BoundCall",
    "Case",
    "Device",
    "Operand",
    "Pooling",
    "Recipe",
    "Repeat",
    "Run",
    "Strides",
    "UsageError",
    "assert_gradients_match",
    "assert_within_bound",
    "check",
    "define",
    "for_all",
    "implements",
]

_HOMES = {
    "BoundCall": "model.steps",
    "Case": "model.case",
    "Device": "engine.device",
    "assert_within_bound": "engine.assertions",
    "for_all": "model.property",
    "UsageError": "model.errors",
    "assert_gradients_match": "by_hand.assertion",
    "check": "by_hand.check",
    "define": "model.op",
    "implements": "catalog",
    # The parts of a case, so that one that Hypothesis has printed can be pasted.
    "Operand": "model.operand",
    "Repeat": "model.operand",
    "Strides": "model.operand",
    "Pooling": "model.recipes",
    "Recipe": "model.recipes",
    "Run": "model.recipes",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradfuzz' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gradfuzz.{_HOMES[name]}"), name)
