"""Case files: JSON that replays without Hypothesis, and whose loading runs no code."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gradfuzz.catalog import find_op
from gradfuzz.model.case import GRADIENTS, Case, Operand, Option
from gradfuzz.model.chips import Family
from gradfuzz.model.device_settings import BASELINE, DeviceSettings
from gradfuzz.model.dtypes import parse_dtype
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure, Kind
from gradfuzz.model.formats import parse_format
from gradfuzz.model.giant import period_of
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import EXACT_ELEMENTS, arrays_of, checksum, with_exact_values
from gradfuzz.store.digest import digest_of
from gradfuzz.store.files import NEWEST_FORMAT, read_json
from gradfuzz.store.needs import Needs
from gradfuzz.store.structure import (
    MOST_ELEMENTS,
    MOST_ELEMENTS_IF_LARGE,
    check_structure,
    total_elements,
)

# Above this a case stays out of a default replay.
LARGE_ELEMENTS = 5_000_000
# A case with a larger tensor is stored as it is: building it takes gigabytes.
MOST_ELEMENTS_BUILT = 2**27
_MOST_TRIES = 100_000
_KEY_ORDER = (
    "format",
    "op",
    "property",
    "note",
    "large",
    "settings",
    "options",
    "operands",
    "given",
)


class Recorded(BaseModel):
    """How the case failed when it was saved."""

    model_config = ConfigDict(extra="forbid")

    kind: Kind
    result: str
    message: str
    # The other results that were wrong with it.
    also: list[str] = []
    target: str
    # On Ascend targets: the chip's family, and whether JIT was on.
    chip: Family | None = None
    jit: bool = False
    flaky: bool = False
    # How many passes it takes to call a flaky finding fixed.
    tries: int | None = Field(default=None, ge=1, le=_MOST_TRIES)
    needs: Needs = Needs()
    # False if it was not shrunk and explained to the end, so that it may need more than `needs`.
    examined: bool = True
    # The largest `Failure.off_by` of its wrong values. None if that is unknown or has no limit.
    off_by: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    # Whether the op came from an op file, and took the place of a built-in one of its name.
    own_op: bool = False
    # Whether its values may be those of the user's model.
    own_values: bool = False
    # How else the same case failed.
    others: "list[Recorded]" = []

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, self.result, self.message)


class StoredCase(BaseModel):
    """A case as a file has it: the file's own, or one that it was given."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings")

    op: str
    property_name: str = Field(default=GRADIENTS, alias="property")
    options: dict[str, Option] = {}
    operands: tuple[Operand, ...]
    given: "dict[str, Option | StoredCase]" = {}

    @property
    def case(self) -> Case:
        extras = {k: v.case if isinstance(v, StoredCase) else v for k, v in self.given.items()}
        return Case(self.op, self.operands, self.options, self.property_name, extras)

    @field_validator("options", "given")
    @classmethod
    def _read_non_finite_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        spelt = ("Infinity", "-Infinity", "NaN")
        return {name: float(value) if value in spelt else value for name, value in options.items()}

    @field_validator("operands", mode="before")
    @classmethod
    def _read_operands(cls, operands: Any) -> Any:
        if not isinstance(operands, list):
            return operands
        read: list[Any] = []
        for operand in operands:
            read.append(_spelt_out(operand, read) if isinstance(operand, dict) else operand)
        return read

    @model_validator(mode="after")
    def _check_structure(self) -> "StoredCase":
        check_structure(self.case)
        return self


class CaseFile(StoredCase):
    format: int = NEWEST_FORMAT
    note: str | None = None
    large: bool = False
    settings: DeviceSettings = BASELINE
    # It covers all the values, and is there only if some come from a recipe.
    checksum: str | None = None
    finding: Recorded | None = None

    @property
    def case(self) -> Case:
        return super().case.with_settings(self.settings)

    @classmethod
    def of(cls, case: Case, **fields: Any) -> "CaseFile":
        op = find_op(case.op)
        of_values = None
        if case.repeats:
            of_values = checksum(arrays_of(op, period_of(case)))
        elif case.elements <= MOST_ELEMENTS_BUILT:
            if any(operand.elements <= EXACT_ELEMENTS for operand in case.operands):
                case = with_exact_values(op, case)
            if any(isinstance(operand.values, Recipe) for operand in case.operands):
                of_values = checksum(arrays_of(op, case))
        return cls.as_it_is(case, checksum=of_values, **fields)

    @classmethod
    def as_it_is(cls, case: Case, **fields: Any) -> "CaseFile":
        """The values are not built, so the file keeps its recipes and has no checksum."""
        large = case.elements > LARGE_ELEMENTS or total_elements(case) > MOST_ELEMENTS
        return cls(**_fields_of(case), large=large, settings=case.settings, **fields)

    @classmethod
    def read(cls, path: Path) -> "CaseFile":
        """Checks the structure alone. `validation.load_case` also checks it against its op."""
        return read_json(path, cls)

    @property
    def digest(self) -> str:
        """Two files share it only if their call, property, `given` and settings are the same."""
        return digest_of(self._data())

    @property
    def stem(self) -> str:
        """Two runs share it only if the same case failed in the same way on one kind of target."""
        parts = [self.digest]
        if self.finding is not None:
            parts += [self.finding.kind, self.finding.result, self.finding.target]
        identity = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        # JIT reaches other kernels, so its finding must not take the files of one without it.
        suffix = "-jit" if self.finding and self.finding.jit else ""
        return f"{self.op}-{identity[:8]}{suffix}"

    def text(self) -> str:
        """One line for each operand, and for each thing given."""
        data = self._data()
        texts = {key: json.dumps(value) for key, value in data.items()}
        operands = ",\n".join(f"    {json.dumps(operand)}" for operand in data["operands"])
        texts["operands"] = f"[\n{operands}\n  ]"
        if self.given:
            given = ",\n".join(f'    "{k}": {json.dumps(v)}' for k, v in data["given"].items())
            texts["given"] = f"{{\n{given}\n  }}"
        return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in texts.items()) + "\n}\n"

    def _data(self) -> dict[str, Any]:
        """What is written."""
        data = json.loads(self.model_dump_json(exclude_defaults=True, by_alias=True))
        data = _shortened(data) | {"format": NEWEST_FORMAT}
        return {key: data[key] for key in _KEY_ORDER if key in data} | data

    @model_validator(mode="after")
    def _check_settings(self) -> "CaseFile":
        if self.case.settings != self.settings:
            raise ValueError("settings: a tensor in format 3, 4 or 29 needs internal_formats")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> "CaseFile":
        total = total_elements(self.case)
        limit = MOST_ELEMENTS_IF_LARGE if self.large else MOST_ELEMENTS
        if total > limit:
            unless = "" if self.large else ' unless the file says "large": true'
            raise ValueError(
                f"too large: its tensors have {total:,} elements in all, "
                f"and the limit is {limit:,}{unless}"
            )
        return self


def _fields_of(case: Case) -> dict[str, Any]:
    operands = {operand.name: operand for operand in case.operands}
    for name, operand in operands.items():
        if operand.same_as in operands:
            operands[name] = replace(operands[operand.same_as], name=name, same_as=operand.same_as)
    given = {k: _given(v) if isinstance(v, Case) else v for k, v in case.extras.items()}
    return {
        "op": case.op,
        "options": case.options,
        "operands": tuple(operands.values()),
        "property": case.property_name,
        "given": given,
    }


def _given(case: Case) -> StoredCase:
    if case.elements <= LARGE_ELEMENTS:
        # An op's constraint may fail in any way on a call that is invalid on purpose.
        with contextlib.suppress(Exception):
            case = with_exact_values(find_op(case.op), case)
    return StoredCase(**_fields_of(case))


def _shortened(data: dict[str, Any]) -> dict[str, Any]:
    """Leaves an operand that is passed again with just the two names."""
    data["operands"] = [
        {"name": o["name"], "same_as": o["same_as"]} if "same_as" in o else o
        for o in data["operands"]
    ]
    for given in data.get("given", {}).values():
        if isinstance(given, dict):
            _shortened(given)
    return data


def _spelt_out(operand: dict[str, Any], earlier: list[Any]) -> dict[str, Any]:
    """Gives it the usual names for its dtype and format, and all that `same_as` stands for."""
    if (first_name := operand.get("same_as")) is not None:
        named = (o for o in earlier if isinstance(o, dict) and o.get("name") == first_name)
        first = next(named, None)
        if first is None:
            raise ValueError(f"same_as must name an earlier input, not {first_name!r:.80}")
        operand = {**first, **operand}
    spellings: dict[str, Callable[[str], object]] = {"dtype": parse_dtype, "format": parse_format}
    spelt = dict(operand)
    for key, parse in spellings.items():
        # An unknown word is reported later, with the operand's name.
        with contextlib.suppress(UsageError):
            if isinstance(operand.get(key), str):
                spelt[key] = parse(operand[key])
    return spelt
