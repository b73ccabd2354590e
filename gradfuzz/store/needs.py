"""A condition on cases: what a finding needs, and where a known issue applies."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict

from gradfuzz.model import formats as storage_formats
from gradfuzz.model.case import Case, Option
from gradfuzz.model.device_settings import SettingName, SettingValue
from gradfuzz.model.dtypes import Array, parse_dtype
from gradfuzz.model.errors import UsageError
from gradfuzz.model.operand import argument_name


def _spelt(parse: Callable[[Any], Any]) -> BeforeValidator:
    def read(value: Any) -> Any:
        try:
            return parse(value)
        except UsageError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(read)


FloatName = Annotated[Literal["float32", "float16", "bfloat16"], _spelt(parse_dtype)]
FormatNumber = Annotated[Literal[0, 3, 4, 29], _spelt(storage_formats.parse_format)]
StrideKind = Literal["permuted", "stepped", "offset", "expanded"]


class Extremes(NamedTuple):
    """All that a condition asks of a case's values."""

    non_finite: bool
    magnitude: float

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> "Extremes":
        return cls(has_non_finite(arrays), largest_magnitude(arrays))


class Needs(BaseModel):
    """Every key that is set must hold. docs/files.md describes each."""

    model_config = ConfigDict(extra="forbid")

    dtypes: list[FloatName] | None = None
    mixed_dtypes: bool | None = None
    label_dtypes: list[Annotated[str, _spelt(parse_dtype)]] | None = None
    formats: list[FormatNumber] | None = None
    strides: list[StrideKind] | None = None
    # Whose formats, strides and ranks count; by default anyone's.
    operands: list[str] | None = None
    ranks: list[int] | None = None
    # The length of the first tensor's last axis, by which kernels of rows choose their code.
    widths: list[int] | None = None
    min_width: int | None = None
    options: dict[str, list[Option]] | None = None
    except_options: dict[str, list[Option]] | None = None
    given: list[str] | None = None
    requires_grad: list[str] | None = None
    frozen: list[str] | None = None
    same_tensor: bool | None = None
    empty: bool | None = None
    broadcast: bool | None = None
    min_elements: int | None = None
    non_finite: bool | None = None
    min_magnitude: float | None = None
    settings: dict[SettingName, list[SettingValue]] | None = None

    @classmethod
    def like(cls, case: Case) -> "Needs":
        """All that can be said of a case without its values."""
        first_shape = case.operands[0].shape
        options = _options_of(case)
        strides = {kind for operand in case.operands for kind in operand.stride_kinds}
        dtypes = {operand.dtype for operand in case.inputs if operand.is_float}
        traits = {
            "dtypes": sorted(dtypes) or None,
            "mixed_dtypes": len(dtypes) > 1,
            "formats": sorted(case.private_formats) or [storage_formats.BASE],
            "strides": sorted(strides) or None,
            "ranks": [max(len(operand.shape) for operand in case.operands)],
            "widths": [first_shape[-1] if first_shape else 1],
            "options": {k: [v] for k, v in options.items() if not isinstance(v, Case)} or None,
            "empty": case.has_empty,
            "min_elements": case.elements,
            "settings": {name: [value] for name, value in case.settings.changed.items()} or None,
        }
        return cls.model_validate(traits)

    def _is_about(self, name: str) -> bool:
        return self.operands is None or not {name, argument_name(name)}.isdisjoint(self.operands)

    def unmet(self, case: Case, extremes: Callable[[], Extremes]) -> Iterator[str]:
        """The keys that do not hold, those that look at values last."""
        dtypes = {operand.dtype for operand in case.inputs if operand.is_float}
        chosen = [operand for operand in case.operands if self._is_about(operand.name)]
        private = {operand.format for operand in chosen} & set(storage_formats.PRIVATE)
        formats = private or {storage_formats.BASE}
        strides = {kind for operand in chosen for kind in operand.stride_kinds}
        shapes = {operand.shape for operand in case.inputs[:2] if operand.is_float}
        first_shape = case.operands[0].shape
        width = first_shape[-1] if first_shape else 1
        tests: dict[str, Callable[[], bool]] = {
            "dtypes": lambda: not dtypes.isdisjoint(self.dtypes or ()),
            "mixed_dtypes": lambda: (len(dtypes) > 1) == self.mixed_dtypes,
            "label_dtypes": lambda: any(o.dtype in (self.label_dtypes or ()) for o in chosen),
            "formats": lambda: not formats.isdisjoint(self.formats or ()),
            "strides": lambda: not strides.isdisjoint(self.strides or ()),
            "ranks": lambda: max((len(o.shape) for o in chosen), default=0) in (self.ranks or ()),
            "widths": lambda: width in (self.widths or ()),
            "min_width": lambda: width >= (self.min_width or 0),
            "options": lambda: all(_options_among(case, self.options)),
            "except_options": lambda: not any(_options_among(case, self.except_options)),
            "given": lambda: {o.name for o in case.inputs} >= set(self.given or ()),
            "requires_grad": lambda: (
                {o.name for o in case.inputs if o.requires_grad} >= set(self.requires_grad or ())
            ),
            "frozen": lambda: (
                {o.name for o in case.inputs if not o.requires_grad} >= set(self.frozen or ())
            ),
            "same_tensor": lambda: any(o.same_as for o in case.inputs) == self.same_tensor,
            "empty": lambda: case.has_empty == self.empty,
            "broadcast": lambda: (len(shapes) > 1) == self.broadcast,
            "min_elements": lambda: case.elements >= (self.min_elements or 0),
            "settings": lambda: all(
                getattr(case.settings, name) in values
                for name, values in (self.settings or {}).items()
            ),
            "non_finite": lambda: extremes().non_finite == self.non_finite,
            "min_magnitude": lambda: extremes().magnitude >= (self.min_magnitude or 0),
        }
        return (key for key, test in tests.items() if getattr(self, key) is not None and not test())

    def widened(self, case: Case, extremes: Callable[[], Extremes]) -> "Needs":
        """The least change after which `case` meets it."""
        traits: dict[str, list[Any]] = {
            "dtypes": [case.dtype],
            "formats": sorted(case.private_formats) or [0],
            "strides": [kind for operand in case.operands for kind in operand.stride_kinds],
        }
        update: dict[str, Any] = {}
        for key in self.unmet(case, extremes):
            if traits.get(key):
                update[key] = sorted({*getattr(self, key), *traits[key]})
            else:
                # This key cannot be widened to take the case in, so it is dropped.
                update[key] = None
        own = _options_of(case)
        if "options" in update:
            options = {
                name: values if own[name] in values else [*values, own[name]]
                for name, values in (self.options or {}).items()
                if name in own
            }
            update["options"] = options or None
        return self.model_copy(update=update)


def _options_of(case: Case) -> dict[str, Any]:
    """What a property drew for a case counts as its options too."""
    return {**case.extras, **case.options}


def _options_among(case: Case, table: dict[str, list[Option]] | None) -> Iterator[bool]:
    options = _options_of(case)
    return (options.get(name) in values for name, values in (table or {}).items())


def has_non_finite(arrays: Mapping[str, Array]) -> bool:
    return not all(np.isfinite(array).all() for array in arrays.values())


def largest_magnitude(arrays: Mapping[str, Array]) -> float:
    floats = [array for array in arrays.values() if array.dtype.kind == "f"]
    return max(float(np.fmax.reduce(np.abs(array), None, initial=0)) for array in floats)
