"""Case files: JSON that replays without Hypothesis, and whose loading runs no code."""

import hashlib
import json
import re
from math import prod
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from gradfuzz.catalog import find_op
from gradfuzz.model import formats
from gradfuzz.model.case import UPSTREAM, Case, Operand, Option
from gradfuzz.model.dtypes import FLOATS, INTEGERS
from gradfuzz.model.failure import Failure, Kind
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of, checksum, with_exact_values
from gradfuzz.store.condition import Condition
from gradfuzz.store.files import FORMAT, read_json

# Above this a case stays out of a default replay.
_LARGE_ELEMENTS = 5_000_000
_MOST_STORED_ELEMENTS = 2**27
_MOST_AXES = 16


class Recorded(BaseModel):
    """How the case failed when it was saved."""

    model_config = ConfigDict(extra="forbid")

    kind: Kind
    result: str
    message: str
    # The other results that were wrong with it.
    also: list[str] = []
    target: str
    flaky: bool = False
    needs: Condition = Condition()

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, self.result, self.message)


class CaseFile(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")

    format: int = FORMAT
    op: str
    note: str | None = None
    large: bool = False
    options: dict[str, Option] = {}
    operands: tuple[Operand, ...]
    # Of the values, where some come from a recipe.
    checksum: str | None = None
    finding: Recorded | None = None

    @classmethod
    def of(cls, case: Case, **fields: Any) -> "CaseFile":
        op = find_op(case.op)
        case = with_exact_values(op, case)
        recipes = any(isinstance(operand.values, Recipe) for operand in case.operands)
        return cls(
            op=case.op,
            large=case.elements > _LARGE_ELEMENTS,
            options=case.options,
            operands=case.operands,
            checksum=checksum(arrays_of(op, case)) if recipes else None,
            **fields,
        )

    @classmethod
    def read(cls, path: Path) -> "CaseFile":
        return read_json(path, cls)

    @property
    def case(self) -> Case:
        return Case(self.op, self.operands, self.options)

    @property
    def stem(self) -> str:
        """A name that two runs share only if they saved the same case failing in the same way."""
        failure = self.finding and (self.finding.kind, self.finding.result)
        identity = repr((self.operands, self.options, failure)).encode()
        return f"{self.op}-{hashlib.sha256(identity).hexdigest()[:8]}"

    def text(self) -> str:
        """One line for each operand."""
        data = json.loads(self.model_dump_json(exclude_defaults=True))
        data = {"format": self.format, **data}
        operands = ",\n".join(f"    {json.dumps(operand)}" for operand in data["operands"])
        texts = {key: json.dumps(value) for key, value in data.items()}
        texts["operands"] = f"[\n{operands}\n  ]"
        return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in texts.items()) + "\n}\n"

    @field_validator("options")
    @classmethod
    def _read_non_finite_options(cls, options: dict[str, Option]) -> dict[str, Option]:
        spelt = ("Infinity", "-Infinity", "NaN")
        return {k: float(v) if isinstance(v, str) and v in spelt else v for k, v in options.items()}

    @model_validator(mode="after")
    def _check(self) -> "CaseFile":
        names = [operand.name for operand in self.operands]
        if len(names) < 2 or names[-1] != UPSTREAM or not self.operands[-1].is_float:
            raise ValueError(
                f"the operands must be the inputs, then a float one named {UPSTREAM!r}"
            )
        every_name = [*names, *self.options]
        for name in (self.op, *every_name):
            # Names are written into scripts.
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or every_name.count(name) > 1:
                raise ValueError(f"the name {name!r} is repeated or is not an identifier")
        for operand in self.operands:
            if problem := _problem(operand):
                raise ValueError(f"operand {operand.name!r}: {problem}")
        return self


def _problem(operand: Operand) -> str | None:
    rank, strides, values = len(operand.shape), operand.strides, operand.values
    if operand.dtype not in (*FLOATS, *INTEGERS):
        return f"unknown dtype {operand.dtype!r}"
    if operand.requires_grad and not operand.is_float:
        return "only floats can require a gradient"
    if rank > _MOST_AXES or not all(0 <= size <= _MOST_STORED_ELEMENTS for size in operand.shape):
        return f"shape {list(operand.shape)!s:.80} is impossible or too large"
    if operand.format not in formats.ALL:
        return f"format {operand.format} is not one of {formats.ALL}"
    if not formats.takes_rank(operand.format, rank):
        return f"format {operand.format} cannot hold a tensor of rank {rank}"
    if strides and not (
        sorted(strides.order) == list(range(rank))
        and len(strides.steps) == len(strides.starts) == rank
        and min((*strides.steps, *strides.starts), default=0) >= 0
    ):
        return f"its strides do not describe a view of rank {rank}"
    elements = max(operand.elements, operand.stored_elements)
    if isinstance(values, Recipe) and values.pooling:
        planes = prod(operand.shape[: -len(values.pooling.source)])
        elements = max(elements, planes * prod(values.pooling.source))
    if elements > _MOST_STORED_ELEMENTS:
        return f"too large: {elements:,} elements, and the limit is {_MOST_STORED_ELEMENTS:,}"
    if isinstance(values, Recipe):
        return "its recipe has nothing to choose from" if _is_hollow(values) else None
    if len(values) != operand.elements and not 0 < len(values) < operand.elements:
        return f"{len(values)} values do not fit shape {list(operand.shape)}"
    return None


def _is_hollow(recipe: Recipe) -> bool:
    needs = {"choice": recipe.specials, "pooled": recipe.pooling}
    return not needs.get(recipe.distribution, True)
