"""What format 1 can hold. These sets are the first release's, and must never grow."""

from collections.abc import Mapping
from typing import Any

from gradfuzz.model.case import UPSTREAM, Operand
from gradfuzz.model.recipes import Recipe

MOST_STORED_ELEMENTS = 2**27

_FILE_KEYS = {"format", "op", "note", "large", "options", "operands", "checksum", "finding"}
_OPERAND_KEYS = {"name", "shape", "dtype", "values", "format", "strides", "requires_grad"}
_DTYPES = {"float32", "float16", "bfloat16", "int64", "int32", "bool"}
_RECIPE_KEYS = {
    *("distribution", "seed", "scale", "offset", "low", "high"),
    *("specials", "rate", "placed", "pooling"),
}
_DISTRIBUTIONS = {"uniform", "normal", "whole", "spread", "choice", "pooled"}
_FINDING_KEYS = {"kind", "result", "message", "also", "target", "flaky", "needs"}
KINDS = {
    *("wrong-value", "imprecise", "wrong-shape", "wrong-dtype", "missing-gradient"),
    *("mutated-input", "error", "crash", "hang"),
}
_ISSUE_KEYS = {
    *("id", "reason", "ops", "kinds", "results", "error", "alongside", "observed", "same_as"),
    *("aclop", "avoid", "targets", "until", "case", "own_op"),
}
CONDITION_KEYS = {
    *("dtypes", "mixed_dtypes", "formats", "strides", "operands", "ranks", "options"),
    *("except_options", "given", "requires_grad", "empty", "broadcast", "min_elements"),
    *("non_finite", "min_magnitude"),
}


def holds_call(data: Mapping[str, Any], operands: tuple[Operand, ...]) -> bool:
    """`data` is a case file as it is written, without the keys that have their defaults."""
    return (
        data.keys() <= _FILE_KEYS
        and operands[-1].name == UPSTREAM
        and all(map(_holds_operand, data["operands"], operands))
    )


def holds_finding(finding: Mapping[str, Any] | None) -> bool:
    return finding is None or (
        finding.keys() <= _FINDING_KEYS
        and finding["kind"] in KINDS
        and finding.get("needs", {}).keys() <= CONDITION_KEYS
    )


def holds_issue(entry: Mapping[str, Any]) -> bool:
    return entry.keys() <= _ISSUE_KEYS | CONDITION_KEYS and set(entry["kinds"]) <= KINDS


def _holds_operand(data: Mapping[str, Any], operand: Operand) -> bool:
    if not (data.keys() <= _OPERAND_KEYS and operand.name.isidentifier()):
        return False
    if isinstance(operand.values, Recipe) and not (
        data["values"].keys() <= _RECIPE_KEYS and operand.values.distribution in _DISTRIBUTIONS
    ):
        return False
    largest = max(operand.elements, operand.stored_elements, *operand.shape)
    return operand.dtype in _DTYPES and largest <= MOST_STORED_ELEMENTS
