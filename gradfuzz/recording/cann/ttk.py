"""Reading TTK's files: a table with one case to a row, whose cells are Python literals."""

import ast
import csv
import math
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from gradfuzz.model import formats
from gradfuzz.recording.cann.written import (
    BadCase,
    WrittenCase,
    between,
    check_spelling,
    number,
    tensor_of,
)
from gradfuzz.recording.seen import SeenTensor, Statistics
from gradfuzz.recording.tensors import strides_like

Row = dict[str, str]

_KERNEL_COLUMN, _API_COLUMN = "op_name", "api_name"
_OPTIONAL_COLUMNS = (
    *("attributes", "is_enabled", "input_data_ranges", "input_formats", "input_ori_shapes"),
    *("tensor_view_strides", "tensor_view_offsets", "output_tensor_indexes"),
)
_DELIMITERS = ",;\t"
# A title or a few remarks may stand above the header.
_LAST_LINE_FOR_HEADER = 20
# What a bound of None stands for.
_DEFAULT_LOW, _DEFAULT_HIGH = -2.0, 2.0
_CONSTANTS = {"inf": math.inf, "nan": math.nan, "true": True, "false": False, "none": None}
_IS_ENABLED = dict.fromkeys(("", "true", "1", "1.0", "yes", "y"), True)
_IS_ENABLED |= dict.fromkeys(("false", "0", "0.0", "no", "n"), False)
_PRIVATE_FORMATS = {formats.NAMES[format]: format for format in formats.PRIVATE}


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def is_ttk(text: str) -> bool:
    return _header_of(text.split("\n", _LAST_LINE_FOR_HEADER)) is not None


def cases_in(text: str) -> Iterator[WrittenCase | BadCase]:
    """All but those that are switched off. Raises `ValueError` for a missing or misspelt header."""
    lines = [f"{line}\n" for line in text.split("\n")]
    header = _header_of(lines)
    if header is None:
        raise ValueError(f"a TTK file needs a column {_KERNEL_COLUMN} or {_API_COLUMN}")
    check_spelling(header.columns, _OPTIONAL_COLUMNS)
    for line, cells in _records(lines, header):
        place = f"line {line}"
        try:
            row = _row(header, cells)
            if _is_a_case(row) and _is_enabled(row):
                yield _case(place, row)
        except (ValueError, OverflowError) as error:
            yield BadCase(place, str(error))


def _header_of(lines: list[str]) -> _Header | None:
    for line, text in enumerate(islice(lines, _LAST_LINE_FOR_HEADER), 1):
        for delimiter in _DELIMITERS:
            names = (name.strip(' \t\n"') for name in text.lower().split(delimiter))
            columns = [name.replace(" ", "_") for name in names]
            if len(columns) > 1 and {_KERNEL_COLUMN, _API_COLUMN} & {*columns}:
                return _Header(line, delimiter, columns)
    return None


def _records(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    """Each with the number of its first line. One whose quotes are broken is None.

    Each gets a reader of its own, so that an open quote does not swallow the rows after it.
    """
    done = header.line
    while done < len(lines):
        rest = (lines[index] for index in range(done, len(lines)))
        reader = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            yield done + 1, None
            done += 1
        else:
            yield done + 1, cells
            done += reader.line_num


def _row(header: _Header, cells: list[str] | None) -> Row:
    if cells is None:
        raise ValueError("its quotes do not pair up")
    # A Chinese keyboard types full-width commas and brackets.
    cells = [unicodedata.normalize("NFKC", cell).strip() for cell in cells]
    if any(cells[len(header.columns) :]):
        raise ValueError("it has more cells than the header; put quotes round a cell with commas")
    return dict(zip(header.columns, cells, strict=False))


def _is_a_case(row: Row) -> bool:
    """A spreadsheet may also have empty rows, a total, or a row of remarks."""
    return any(map(row.get, (_KERNEL_COLUMN, _API_COLUMN, "input_shapes", "tensor_view_shapes")))


def _is_enabled(row: Row) -> bool:
    word = row.get("is_enabled", "")
    if word.lower() not in _IS_ENABLED:
        raise ValueError(f"is_enabled must be TRUE or FALSE, not {word!r:.40}")
    return _IS_ENABLED[word.lower()]


def _case(place: str, row: Row) -> WrittenCase:
    name = row.get(_API_COLUMN) or row.get(_KERNEL_COLUMN)
    if not name:
        raise ValueError(f"it has no {_KERNEL_COLUMN} or {_API_COLUMN}")
    attributes = _cell(row, "attributes") or {}
    if not (isinstance(attributes, dict) and all(isinstance(key, str) for key in attributes)):
        raise ValueError("attributes must be a dict with names for keys")
    attributes = {key: _frozen(value) for key, value in attributes.items()}
    if row.get(_API_COLUMN):
        return WrittenCase(place, name, _inputs_of_api(row), attributes)
    layout = str(_entry(_listed(row, "input_formats"), 0) or "ND")
    return WrittenCase(place, name, _inputs_of_kernel(row), attributes, layout)


def _inputs_of_kernel(row: Row) -> tuple[SeenTensor | None, ...]:
    shapes = _listed(row, "input_shapes", required=True)
    stored_as = _listed(row, "input_formats")
    original_shapes = _listed(row, "input_ori_shapes")
    private = [_PRIVATE_FORMATS.get(str(_entry(stored_as, at))) for at in range(len(shapes))]
    for index, format in enumerate(private):
        if format is not None and index < len(original_shapes):
            # The shape that is given is that of the tiles. PyTorch knows only the original one.
            shapes[index] = original_shapes[index]
    tensors = _tensors(shapes, _listed(row, "input_dtypes", required=True), row)
    return tuple(
        replace(tensor, format=format) if tensor and format else tensor
        for tensor, format in zip(tensors, private, strict=True)
    )


def _inputs_of_api(row: Row) -> tuple[SeenTensor | None, ...]:
    shapes = _listed(row, "tensor_view_shapes", required=True)
    tensors = _tensors(shapes, _listed(row, "tensor_dtypes", required=True), row)
    offsets = _listed(row, "tensor_view_offsets")
    for index, strides in enumerate(_listed(row, "tensor_view_strides")[: len(tensors)]):
        if (tensor := tensors[index]) and strides:
            tensors[index] = _strided(tensor, strides, _entry(offsets, index) or 0)
    outputs = _listed(row, "output_tensor_indexes")
    places = [at for at in range(len(tensors)) if at in outputs or at - len(tensors) in outputs]
    # An API's outputs come last, and one that is absent is not listed among them. What an in-place
    # API writes to is its first input too.
    first_output = min((at for at in places if at > 0), default=len(tensors))
    return tuple(tensors[:first_output])


def _strided(tensor: SeenTensor, strides: Any, offset: Any) -> SeenTensor:
    fits = isinstance(strides, list | tuple) and len(strides) == len(tensor.shape)
    if not (fits and all(type(each) is int and each >= 0 for each in (*strides, offset))):
        raise ValueError(f"the strides {strides!r:.60} do not suit the shape {tensor.shape}")
    return replace(tensor, strides=strides_like(tensor.shape, tuple(strides), offset))


def _tensors(shapes: list[Any], dtypes: list[Any], row: Row) -> list[SeenTensor | None]:
    ranges = _listed(row, "input_data_ranges")
    if ranges and any(isinstance(entry, int | float) for entry in ranges):
        # "((-1, 1))" lacks the comma that would make it a list of ranges.
        ranges = [ranges]
    # So does "(512)" lack the comma that would make it a shape.
    shapes = [(shape,) if type(shape) is int else shape for shape in shapes]
    return [
        None if shape is None else tensor_of(shape, _entry(dtypes, at), _values(_entry(ranges, at)))
        for at, shape in enumerate(shapes)
    ]


def _values(given: Any) -> Statistics:
    """A low, a high, and then any values that must occur."""
    given = given or (None, None)
    if not isinstance(given, list | tuple) or len(given) < 2:
        raise ValueError(f"a range must be (low, high), not {given!r:.60}")
    low = _DEFAULT_LOW if given[0] is None else number(given[0])
    high = _DEFAULT_HIGH if given[1] is None else number(given[1])
    return between(low, high, [number(value) for value in given[2:]])


def _entry(entries: list[Any], index: int) -> Any:
    """A single one stands for all."""
    if len(entries) == 1:
        return entries[0]
    return entries[index] if index < len(entries) else None


def _listed(row: Row, column: str, *, required: bool = False) -> list[Any]:
    value = _cell(row, column)
    if value is None and required:
        raise ValueError(f"it has no {column}")
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _cell(row: Row, column: str) -> Any:
    text = row.get(column) or "None"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, mode="eval")
        return ast.literal_eval(_NamedConstants().visit(tree))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"{column} is not plain data: {text!r:.60}") from None


class _NamedConstants(ast.NodeTransformer):
    """Reads `inf`, `np.nan` and `float("-inf")` as the values that they name."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        word = node.id.lower()
        return ast.Constant(_CONSTANTS[word]) if word in _CONSTANTS else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_constant = isinstance(node.value, ast.Name) and node.attr in ("inf", "nan")
        return ast.Constant(_CONSTANTS[node.attr]) if is_constant else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value)], keywords=[]):
                return ast.Constant(number(value))
        return node


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
