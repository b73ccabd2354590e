"""Making a valid case of a call that was seen."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

from gradfuzz.model import formats
from gradfuzz.model.calling import DTYPE_OPTIONS
from gradfuzz.model.case import UPSTREAM, Case, Operand, Option
from gradfuzz.model.dtypes import FLOATS, INTEGERS, dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import repeating
from gradfuzz.model.op import Op
from gradfuzz.recording.indices import Values, integers_like, with_usual_forms
from gradfuzz.recording.seen import SeenCall, SeenTensor, UnusableCallError
from gradfuzz.recording.values import floats_like
from gradfuzz.store.structure import MOST_ELEMENTS_IF_LARGE, check_structure, total_elements
from gradfuzz.store.validation import check_case, outputs_on_meta
from gradfuzz.strategies.drawing import declared_specs

Arguments = dict[str, Any]

# A larger call is checked on the meta device, so that reading a model's calls builds none of them.
MOST_ELEMENTS_COMPUTED = 2**16


def case_of(op: Op, arguments: Arguments, call: SeenCall) -> Case:
    """`arguments` are the call's, under the op's names. Raises `UnusableCallError`."""
    try:
        candidates = list(_readings(op, with_usual_forms(op, arguments), call))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        # A dump can hold anything in any place, such as a number where a tensor belongs.
        raise UnusableCallError(f"its arguments do not fit {op.name}") from None
    problems = []
    for case in candidates:
        try:
            check_structure(case)
            if total_elements(case) > MOST_ELEMENTS_IF_LARGE:
                raise ValueError(f"it has more than {MOST_ELEMENTS_IF_LARGE:,} elements")
            check_case(op, case, most_computed=MOST_ELEMENTS_COMPUTED)
            repeated = repeating(op, case)
            # The meta device does not notice every mismatch of a giant call's shapes.
            check_structure(repeated)
        except (ValueError, UsageError) as error:
            problems.append(str(error))
        else:
            return repeated
    raise UnusableCallError(problems[0])


def _readings(op: Op, arguments: Arguments, call: SeenCall) -> Iterator[Case]:
    """The cases that the call may have been, the likeliest first."""
    tensors, options = _tensors_and_options(arguments)
    inputs = tuple(_inputs(op, tensors, arguments))
    outputs = call.outputs or _outputs_of(op, inputs, options)
    first = outputs.get(0)
    if first is None or first.dtype not in FLOATS:
        raise UnusableCallError(f"its output is {first.dtype if first else 'not a tensor'}")
    upstreams = {
        index: _upstream(index, output, call.upstreams.get(index), seed=len(inputs) + index)
        for index, output in outputs.items()
        if index == 0 or (index in call.upstreams and output.dtype in FLOATS)
    }
    for kernel_inputs in _with_and_without_autocast(op, inputs, first.dtype, call):
        yield Case(op.name, (*kernel_inputs, *upstreams.values()), options)
        if len(upstreams) > 1:
            # The API may return statistics that the op's reference does not.
            yield Case(op.name, (*kernel_inputs, upstreams[0]), options)


def _with_and_without_autocast(
    op: Op, inputs: tuple[Operand, ...], output_dtype: str, call: SeenCall
) -> list[tuple[Operand, ...]]:
    """The inputs as they were passed, or as autocast cast them, the likelier first."""
    dtypes = {operand.dtype for operand in inputs if operand.is_float}
    if dtypes <= {output_dtype} or not call.may_be_autocast:
        return [inputs]
    cast = tuple(replace(o, dtype=output_dtype) if o.is_float else o for o in inputs)
    # A case runs without autocast, where mixed dtypes are an error unless the op takes them.
    needs_autocast = len(dtypes) > 1 and not op.mixed_dtypes
    return [cast, inputs] if needs_autocast else [inputs, cast]


def _tensors_and_options(arguments: Arguments) -> tuple[dict[str, SeenTensor], dict[str, Option]]:
    tensors: dict[str, SeenTensor] = {}
    options: dict[str, Option] = {}
    for name, value in arguments.items():
        items = value if isinstance(value, tuple | list) else None
        if isinstance(value, SeenTensor):
            tensors[name] = value
        elif items and all(isinstance(item, SeenTensor) for item in items):
            tensors |= {f"{name}[{index}]": item for index, item in enumerate(items)}
        elif items is not None and all(isinstance(item, int) for item in items):
            options[name] = tuple(items)
        elif name == "dtype" and str(value).startswith("torch.") and value not in DTYPE_OPTIONS:
            raise UnusableCallError(f"it computes in {dtype_name(value)}")
        elif isinstance(value, bool | int | float | str):
            options[name] = value
        else:
            raise UnusableCallError(f"a case cannot hold its argument {name!r}")
    if unknown := {tensor.dtype for tensor in tensors.values()} - {*FLOATS, *INTEGERS}:
        raise UnusableCallError(f"it has a tensor of {min(unknown)}")
    return tensors, options


def _inputs(op: Op, tensors: Mapping[str, SeenTensor], arguments: Arguments) -> Iterator[Operand]:
    firsts: dict[int | None, Operand] = {}
    for seed, (name, tensor) in enumerate(tensors.items()):
        if tensor.identity is not None and (first := firsts.get(tensor.identity)):
            yield replace(first, name=name, same_as=first.name)
            continue
        values: Values
        if tensor.values is not None or not prod(tensor.shape):
            values = tensor.values or ()
        elif tensor.dtype in FLOATS:
            dim = arguments.get("dim", -1)
            row = tensor.shape[dim % len(tensor.shape)] if tensor.shape and type(dim) is int else 1
            declared = next(iter(declared_specs(op, name, is_float=True)), None)
            values = floats_like(tensor, declared, seed, row)
        else:
            values = integers_like(op, name, tensor, arguments, seed)
        firsts[tensor.identity] = _operand(name, tensor, values)
        yield firsts[tensor.identity]


def _upstream(index: int, output: SeenTensor, seen: SeenTensor | None, seed: int) -> Operand:
    # In a dump it may belong to one step of a composite op, and then has another shape.
    if seen is None or seen.shape != output.shape:
        seen = SeenTensor(output.shape, output.dtype)
    seen = replace(seen, dtype=output.dtype, requires_grad=False)
    exact = seen.values if prod(seen.shape) else ()
    values = floats_like(seen, None, seed, prod(seen.shape)) if exact is None else exact
    return _operand(f"{UPSTREAM}{index or ''}", seen, values)


def _operand(name: str, tensor: SeenTensor, values: Values) -> Operand:
    known = tensor.format in formats.PRIVATE and formats.takes_rank(
        tensor.format, len(tensor.shape)
    )
    format = tensor.format if known else formats.NO_CAST
    requires_grad = tensor.requires_grad and tensor.dtype in FLOATS
    return Operand(name, tensor.shape, tensor.dtype, values, format, tensor.strides, requires_grad)


def _outputs_of(
    op: Op, inputs: tuple[Operand, ...], options: dict[str, Option]
) -> dict[int, SeenTensor]:
    """For a call that never returned, or was only written down."""
    placeholder = Operand(UPSTREAM, (), "float32", (1.0,))
    try:
        outputs = outputs_on_meta(op, Case(op.name, (*inputs, placeholder), options))
    except UsageError as error:
        raise UnusableCallError(str(error)) from None
    seen = (SeenTensor(tuple(t.shape), dtype_name(t.dtype)) for t in outputs.values())
    return dict(enumerate(seen))
