"""For `rejects_invalid`: the mistakes that a call's arguments allow, by their types and roles.

Nothing here knows whether a mistake makes the call invalid. The CPU says so.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Literal

from hypothesis import strategies as st

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case, Operand, Option
from gradfuzz.model.op import BUILT_IN, Op
from gradfuzz.model.pytorch import F
from gradfuzz.properties.spoiling import spoilt_axis, spoilt_option

# The missing checks of one of these are one finding.
Spoils = Literal["dim", "option", "shape", "dtype", "label", "probability"]

JUST_TOO_HIGH = "just too high"
# What goes into a tensor's first element. "too high" is past any count of classes or places here,
# and "huge" is past 32 bits, with a valid label in its low bits.
_VALUES = {"too high": 2**24, "negative": -7, "huge": -(2**40), "above 1": 2}
_LABEL_DTYPES = ("int64", "int32")
# A reference in plain torch may raise by accident, as for a rank that the kernel flattens or a
# number that it divides by. After these changes there is no result that a kernel could mean.
_WRONG_FOR_ANY_KERNEL = {
    "shape": ("longer", "shorter", "with a row more", "with a row less"),
    "dim": ("too high", "too low"),
    "label": (JUST_TOO_HIGH,),
    "option": ("unknown",),
}
_SHORTENINGS = ("shorter", "with a row less", "empty")


@dataclass(frozen=True)
class Mistake:
    spoils: Spoils
    # One input, or one or more options.
    arguments: tuple[str, ...]
    change: str

    @property
    def value(self) -> int:
        """What it puts in an input's first element, if it changes values."""
        return _VALUES.get(self.change, 0)

    def input_of(self, case: Case) -> str:
        """The name of the input that it spoils, which is empty if it spoils options."""
        return self.arguments[0] if self.arguments[0] in case.input_names else ""

    def options_of(self, case: Case) -> dict[str, Option]:
        options = dict(case.options)
        for name in options.keys() & self.arguments:
            if self.spoils == "dim":
                options[name] = spoilt_axis(case, self.change)
            else:
                options[name] = spoilt_option(case, options[name], self.change)
        return options

    def may_misdirect_indices(self, case: Case) -> bool:
        """Whether a value may be out of range, which no check of shapes would notice."""
        if self.spoils in ("label", "probability"):
            return True
        if all(operand.is_float for operand in case.inputs):
            return False
        # Valid indices point outside a tensor that has shrunk, and lists such as max_unpool's
        # kernel_size decide how large the output is.
        sets_a_size = any(
            isinstance(case.options.get(name), int | tuple) for name in self.arguments
        )
        return self.change in _SHORTENINGS or (self.spoils == "option" and sets_a_size)


def mistakes() -> st.SearchStrategy[Callable[[Case], str]]:
    """Functions from a case to the name of a mistake that can be made in it."""
    # Bytes are drawn evenly, where integers would favour a few small ones.
    return st.binary(min_size=4, max_size=4).map(lambda seed: partial(_chosen, seed))


def _chosen(seed: bytes, case: Case) -> str:
    """Each change is as likely as any other, and the choice stays while the case shrinks."""

    def luck(*words: str) -> float:
        return Random(f"{seed.hex()} {words}").random()

    drawable = drawable_mistakes(case)
    return max(
        drawable,
        key=lambda name: (luck(drawable[name].spoils, drawable[name].change), luck(name)),
        # A case that has shrunk may allow none.
        default="",
    )


def find_mistake(case: Case, name: str) -> Mistake | None:
    """None if the case does not allow it, as after an edit."""
    return (_by_argument(case) | _by_position(case)).get(name)


def drawable_mistakes(case: Case) -> dict[str, Mistake]:
    """One that has two names goes by its position, which is what stored known issues call it."""
    op = find_op(case.op)
    by_position = _by_position(case)
    names = {mistake: name for name, mistake in by_position.items()}
    drawable = {names.get(mistake, name): mistake for name, mistake in _by_argument(case).items()}
    if not _is_pytorchs(op):
        return {
            name: mistake
            for name, mistake in drawable.items()
            if mistake.change in _WRONG_FOR_ANY_KERNEL.get(mistake.spoils, ())
        }
    # No other op of PyTorch's looks at the range of its floats.
    takes_probabilities = op.reference is F.binary_cross_entropy
    return drawable | {
        name: mistake
        for name, mistake in by_position.items()
        if takes_probabilities or mistake.spoils != "probability"
    }


def _is_pytorchs(op: Op) -> bool:
    """Whether it is one of the built-in ops that PyTorch defines, or a user's version of one."""
    return any(
        op.reference is built_in.reference
        for built_in in BUILT_IN.values()
        if not built_in.is_torch_npus
    )


def _by_argument(case: Case) -> dict[str, Mistake]:
    """Named for the argument and the change, as in "weight shorter"."""
    changes = {operand.name: _changes_to_tensor(operand) for operand in case.inputs}
    changes |= {name: _changes_to_option(case, name) for name in case.options}
    return {
        f"{name} {change}": Mistake(spoils, (name,), change)
        for name in changes
        for spoils, change in changes[name]
    }


def _changes_to_tensor(operand: Operand) -> Iterator[tuple[Spoils, str]]:
    """No axis has length 1 before or after, since aclnn broadcasts more than the CPU does.

    Nor does a float change its dtype: aclnn promotes and takes many that the CPU has no kernel for.
    """
    width = operand.shape[-1] if operand.shape else 1
    rows = operand.shape[0] if len(operand.shape) > 1 else 1
    suits = {
        "longer": width > 1,
        "shorter": width > 2,
        "empty": width > 1,
        "with a row more": rows > 1,
        "with a row less": rows > 2,
        # The new last axis has length 3, which must not line up with the other operands' last.
        "with another axis": width not in (1, 3),
    }
    yield from (("shape", change) for change in suits if suits[change])
    if operand.dtype in _LABEL_DTYPES:
        yield "label", JUST_TOO_HIGH
        yield "label", "negative"
        yield "dtype", "as floats"


def _changes_to_option(case: Case, name: str) -> Iterator[tuple[Spoils, str]]:
    value = case.options[name]
    # Any ignore_index is valid, and another one only turns the ignored labels into bad ones.
    if isinstance(value, bool) or value in (None, ()) or name in ("dtype", "ignore_index"):
        return
    names_an_axis = name in ("dim", "axis", *(find_op(case.op).coupled_axes or ()))
    if isinstance(value, str):
        yield "option", "unknown"
    elif isinstance(value, int) and names_an_axis:
        yield "dim", "too high"
        yield "dim", "too low"
    else:
        yield from (("option", change) for change in ("negative", "zero", "too high"))
    if isinstance(value, tuple):
        yield "option", "with an entry more"
        yield "option", "with an entry less"


def _by_position(case: Case) -> dict[str, Mistake]:
    """Named for the argument's place or type. Case files and known issues rely on these names."""
    inputs = tuple(case.input_names)
    first, second, last = inputs[:1], inputs[1:2], inputs[2:][-1:]
    labels = [operand for operand in case.inputs if operand.dtype in _LABEL_DTYPES][:1]
    label = tuple(operand.name for operand in labels)
    wide_label = tuple(operand.name for operand in labels if operand.dtype == "int64")

    def options(chosen: Callable[[str, Option], bool]) -> tuple[str, ...]:
        return tuple(name for name, value in case.options.items() if chosen(name, value))

    dim = options(lambda name, value: name == "dim")
    strings = options(lambda name, value: isinstance(value, str) and name != "dtype")
    floats = options(lambda name, value: isinstance(value, float))
    integers = options(lambda name, value: name in ("p", "blank") and value is not None)
    named = {
        "dim too high": Mistake("dim", dim, "too high"),
        "dim too low": Mistake("dim", dim, "too low"),
        "unknown string": Mistake("option", strings, "unknown"),
        "negative float": Mistake("option", floats, "negative"),
        "integer too high": Mistake("option", integers, "too high"),
        "first input longer": Mistake("shape", first, "longer"),
        "second input longer": Mistake("shape", second, "longer"),
        "last input longer": Mistake("shape", last, "longer"),
        "first input longer on every axis": Mistake("shape", first, "longer on every axis"),
        "first input with another axis": Mistake("shape", first, "with another axis"),
        "label too high": Mistake("label", label, "too high"),
        "label negative": Mistake("label", label, "negative"),
        "label huge": Mistake("label", wide_label, "huge"),
        "first input above 1": Mistake("probability", first, "above 1"),
        "second input above 1": Mistake("probability", second, "above 1"),
    }
    return {name: mistake for name, mistake in named.items() if mistake.arguments}
