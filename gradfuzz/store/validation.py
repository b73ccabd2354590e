"""Checking a stored case against its op, so that a mistake in a file is never put down to a device.

The order matters: names, then sizes, then labels and lengths, and only then does a kernel run.
"""

import contextlib
import difflib
import functools
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from math import prod
from pathlib import Path
from random import Random

import hypothesis
import numpy as np
from hypothesis.errors import NoSuchExample

from gradfuzz.catalog import all_properties, find_op
from gradfuzz.model.calling import call
from gradfuzz.model.case import GRADIENTS, Case, Operand
from gradfuzz.model.domains import check_domains
from gradfuzz.model.dtypes import FLOATS, dtype_name
from gradfuzz.model.errors import UsageError
from gradfuzz.model.giant import axes_of, independent_axes, period_of
from gradfuzz.model.memory import available_bytes
from gradfuzz.model.op import Op
from gradfuzz.model.operand import argument_name
from gradfuzz.model.pytorch import Tensor, torch
from gradfuzz.model.steps import BoundCall, Place
from gradfuzz.model.values import Arrays, arrays_of, checksum
from gradfuzz.store.casefile import LARGE_ELEMENTS, MOST_ELEMENTS_BUILT, CaseFile
from gradfuzz.store.structure import total_elements

# The least that an element takes, in a 16-bit dtype.
_BYTES_PER_ELEMENT = 2
# Draws of an op's arguments in which to find a name that its reference's signature lacks.
_DRAWS = 200
# An output that is this much larger than all the operands comes from an absurd option.
_MOST_GROWTH = 16
# How many times larger a case is still computed, if its shapes alone do not clear it.
_MORE_IF_IN_DOUBT = 32


def load_case(path: Path) -> CaseFile:
    """The file's case, if its op takes it. Raises `UsageError`, naming the file and the mistake."""
    file = CaseFile.read(path)
    check_file(path, file)
    return file


def check_file(path: Path, file: CaseFile) -> None:
    """The second half of `load_case`, for a caller that first reads files to choose among them."""
    try:
        op = find_op(file.op)
        case = file.case
        for extra in _calls_given(case):
            find_op(extra.op)
        _check_given(case)
        _check_memory(case)
        arrays = _check(op, case, build=file.checksum is not None)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if file.checksum is not None and arrays is not None and file.checksum != checksum(arrays):
        raise UsageError(f"{path}: its values do not match its checksum; remove that after an edit")


def _check_given(case: Case) -> None:
    """A property that is not loaded is reported by whoever would run it."""
    if property := all_properties().get(case.property_name):
        try:
            inspect.signature(property.test).bind(case, None, **case.extras)
        except TypeError as error:
            raise UsageError(
                f'"given" does not suit the property {property.name}: {error}'
            ) from None


def check_case(op: Op, case: Case, *, most_computed: int = LARGE_ELEMENTS) -> None:
    """Raises `UsageError` unless the op takes the case. A larger one only has its shapes tried."""
    _check(op, case, build=False, most_computed=most_computed)


def _check(
    op: Op, case: Case, *, build: bool, most_computed: int = LARGE_ELEMENTS
) -> Arrays | None:
    _check_names(op, case)
    if not {operand.dtype for operand in case.inputs} & set(op.dtypes):
        raise UsageError(f"{op.name} needs an input of {' or '.join(op.dtypes)}")
    if case.repeats:
        _check_repeats(op, case)
        return _check(op, period_of(case), build=build, most_computed=most_computed)
    small = total_elements(case.plain) <= most_computed
    with _as_mistakes(op):
        check_domains(op, case)
        estimate = None
        # The meta device is asked only where it must be, as its first use costs a second.
        if not small or _may_grow(case):
            estimate = outputs_without_computing(op, case)
        if estimate is not None and _is_absurd(estimate, case):
            _check_upstreams(case, estimate)
        # The meta device runs decompositions, and some misplace an axis: the CPU has the last word.
        in_doubt = estimate is None or not _fits(case, estimate)
        compute = small or (in_doubt and case.elements <= _MORE_IF_IN_DOUBT * most_computed)
        if estimate is not None and not compute:
            _check_upstreams(case, estimate)
        arrays = arrays_of(op, case) if build or compute else None
        if compute and arrays is not None:
            _check_on_cpu(op, case, arrays)
    return arrays


def _check_repeats(op: Op, case: Case) -> None:
    spans = {(o.shape[o.repeat.axis], o.repeat.period) for o in case.operands if o.repeat}
    with _as_mistakes(op):
        is_independent = axes_of(case) in independent_axes(op, case)
    if len(spans) > 1 or not is_independent:
        raise UsageError(
            f"`repeat` must name one independent axis of {op.name}, of one length and with one "
            "period, in every operand that has that axis"
        )


@contextlib.contextmanager
def _as_mistakes(op: Op) -> Iterator[None]:
    """Whatever a reference or a constraint raises, it is the case that they could not take."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"), torch.enable_grad():
            warnings.simplefilter("ignore")
            yield
    except UsageError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if type(error) is not ValueError:
            cause = f"{type(error).__name__}: {cause}"
        raise UsageError(f"{op.name} does not take this case: {cause}") from None


def _calls_given(case: Case) -> Iterator[Case]:
    for extra in case.extras.values():
        if isinstance(extra, Case):
            yield extra
            yield from _calls_given(extra)


def _check_memory(case: Case) -> None:
    needed = total_elements(case) * _BYTES_PER_ELEMENT
    memory = available_bytes()
    if needed > memory:
        raise UsageError(
            f"too large: its tensors take at least {needed / 1e9:.1f} GB, "
            f"and this machine has {memory / 1e9:.1f} GB available"
        )


def _check_names(op: Op, case: Case) -> None:
    if not op.is_declared:
        # PyTorch's own message says what is wrong.
        return
    try:
        parameters = dict(inspect.signature(op.reference).parameters)
    except ValueError:
        parameters = {}
    operands = [argument_name(operand.name) for operand in case.inputs]
    for what, names in (("operand", operands), ("option", list(case.options))):
        for name in names:
            if name not in parameters and not _is_drawn(op, name):
                close = difflib.get_close_matches(name, parameters, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise UsageError(f"{op.name} has no {what} {name!r}{hint}")
    # Otherwise they are passed by position, and the call itself shows what is missing.
    if set(operands) <= parameters.keys():
        for name, parameter in parameters.items():
            named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            required = named and parameter.default is parameter.empty
            if required and name not in operands and name not in case.options:
                raise UsageError(f"{op.name} needs an operand or option {name!r}")


@functools.lru_cache(maxsize=256)
def _is_drawn(op: Op, name: str) -> bool:
    """Tensors may be passed by position, under names that only the op's strategy knows."""
    settings = hypothesis.settings(
        max_examples=_DRAWS,
        database=None,
        phases=[hypothesis.Phase.generate],
        verbosity=hypothesis.Verbosity.quiet,
    )
    try:
        hypothesis.find(op.arguments, lambda a: name in a, settings=settings, random=Random(0))
    except NoSuchExample:
        return False
    except Exception as error:
        raise UsageError(f"op {op.name!r}: drawing its arguments raised {error!r}") from None
    return True


def _may_grow(case: Case) -> bool:
    """Sizes among the options, or broadcasting, can make small operands give an absurd output."""
    broadcasts = len({operand.shape for operand in case.inputs}) > 1
    product = prod(max(operand.elements, 1) for operand in case.inputs)
    most_elements = product if broadcasts else case.elements
    for name, value in case.options.items():
        if name == "ignore_index":
            continue
        sizes = value if isinstance(value, tuple) else (value,)
        most_elements *= prod(abs(size) for size in sizes if isinstance(size, int) and size)
    return most_elements > MOST_ELEMENTS_BUILT


def _is_absurd(outputs: Mapping[str, Tensor], case: Case) -> bool:
    limit = max(_MOST_GROWTH * case.elements, LARGE_ELEMENTS)
    return any(output.numel() > limit for output in outputs.values())


def outputs_without_computing(op: Op, case: Case) -> dict[str, Tensor] | None:
    """Tensors with the outputs' shapes and dtypes. None if the meta device cannot run the op."""
    with contextlib.suppress(UsageError):
        return outputs_on_meta(op, case)
    return None


def outputs_on_meta(op: Op, case: Case) -> dict[str, Tensor]:
    """The same, but it raises `UsageError` with PyTorch's reason."""
    with _as_mistakes(op):
        tensors = {
            o.name: torch.empty(o.shape, dtype=getattr(torch, o.dtype), device="meta")
            for o in case.inputs
        }
        return _forward(op, case, tensors)


def _forward(op: Op, case: Case, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    inputs = {o.name: tensors[o.same_as or o.name] for o in case.inputs}
    for operand in case.inputs:
        inputs[operand.name].requires_grad_(operand.requires_grad)
    overwritten = op.overwritten_among(case.input_names, case.options)

    def reference(given: dict[str, Tensor]) -> object:
        return call(op.reference, given, case.options)

    return BoundCall(reference, inputs, {}, Place("cpu"), overwritten).forward()


def _check_on_cpu(op: Op, case: Case, arrays: Arrays) -> None:
    def tensors(*, widened: bool) -> dict[str, Tensor]:
        def dtype(operand: Operand) -> torch.dtype:
            name = "float32" if widened and operand.is_float else operand.dtype
            result: torch.dtype = getattr(torch, name)
            return result

        return {o.name: torch.tensor(arrays[o.name], dtype=dtype(o)) for o in case.inputs}

    dtypes = {operand.dtype for operand in case.inputs if operand.is_float}
    try:
        outputs = _forward(op, case, tensors(widened=False))
    except Exception as error:
        # The CPU lacks some 16-bit kernels that a device has, and mixes dtypes less than autocast.
        mixed_by_mistake = len(dtypes) > 1 and case.property_name == GRADIENTS and op.built_in
        if dtypes == {"float32"} or (mixed_by_mistake and "not implemented" not in str(error)):
            raise
        _check_upstreams(case, _forward(op, case, tensors(widened=True)), dtypes)
    else:
        _check_upstreams(case, outputs)


def _fits(case: Case, outputs: Mapping[str, Tensor]) -> bool:
    return not any(_misfits(case, outputs, set()))


def _check_upstreams(
    case: Case, outputs: Mapping[str, Tensor], dtypes: Collection[str] = ()
) -> None:
    if misfit := next(_misfits(case, outputs, dtypes), None):
        raise UsageError(misfit)


def _misfits(case: Case, outputs: Mapping[str, Tensor], dtypes: Collection[str]) -> Iterator[str]:
    """`dtypes` are those that an output may have, where the CPU could not tell."""
    for name, upstream in case.upstreams.items():
        if name not in outputs:
            yield f"there is {upstream.name}, but {case.op} has no {name}"
            continue
        shape = tuple(outputs[name].shape)
        dtype = dtype_name(outputs[name].dtype)
        if shape != upstream.shape:
            yield f"{upstream.name} has shape {upstream.shape}, but the {name} has {shape}"
        allowed = dtypes if dtypes and dtype in FLOATS else [dtype]
        if upstream.dtype not in allowed:
            expected = " or ".join(sorted(allowed))
            yield f"{upstream.name} is {upstream.dtype}, but the {name} is {expected}"
