"""Arguments that are no plain option, such as `(None, 3)`, `(0.5, 2.0)` or a tuple of slices.

A case holds one as text, the way it would stand between square brackets: "[:, 1:3, None]". A name
in it is one of the case's operands. The text is parsed, and never evaluated.
"""

import ast
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_NON_FINITE = {"inf": math.inf, "nan": math.nan}


class Name(str):
    """A variable, or other code that is written as it stands."""

    def __repr__(self) -> str:
        return str(self)


def is_subscript(option: object) -> bool:
    return isinstance(option, str) and option.startswith("[") and option.endswith("]")


def subscript_of(value: Any) -> str:
    """`value` has a `Name` in the place of each tensor."""
    if not isinstance(value, tuple) or not value:
        return f"[{_item_text(value)}]"
    trailing_comma = "," if len(value) == 1 else ""
    return f"[{', '.join(map(_item_text, value))}{trailing_comma}]"


def _item_text(item: Any) -> str:
    if item is Ellipsis:
        return "..."
    if not isinstance(item, slice):
        return repr(item)
    ends = ["" if end is None else repr(end) for end in (item.start, item.stop, item.step)]
    return ":".join(ends).removesuffix(":")


def names_in(text: str) -> set[str]:
    nodes = ast.walk(_parsed(text))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - _NON_FINITE.keys()


def value_of(text: str, operands: Mapping[str, Any]) -> Any:
    return _value(_parsed(text), {**_NON_FINITE, **operands})


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    try:
        tree = ast.parse(f"_{text}", mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r:.80} is not a subscript") from None
    if not (isinstance(tree, ast.Subscript) and isinstance(tree.value, ast.Name)):
        raise ValueError(f"{text!r:.80} is not one subscript")
    return tree.slice


def _value(node: ast.expr | None, names: Mapping[str, Any]) -> Any:
    if node is None:
        return None
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name) and node.id in names:
        return names[node.id]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand, _NON_FINITE)
    if isinstance(node, ast.Slice):
        return slice(*(_value(end, names) for end in (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple | ast.List):
        items = [_value(item, names) for item in node.elts]
        return tuple(items) if isinstance(node, ast.Tuple) else items
    raise ValueError(f"{ast.unparse(node)!r:.80} is neither plain data nor an operand")


def may_be_data(name: str, option: object) -> bool:
    """Whether an undeclared op's option may hold a model's values, as in `x * loss.item()`."""
    if isinstance(option, float):
        return option % 1 != 0 and math.isfinite(option)
    # A list within a subscript holds indices, and `new_tensor` takes its values as `data`.
    has_a_list = is_subscript(option) and re.search(r"[(\[]-?\d|\d\.", str(option)[1:]) is not None
    return has_a_list or name == "data"


def without_data(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: "#" if may_be_data(name, value) else value for name, value in options.items()}
