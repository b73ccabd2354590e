"""Cases for tests, by hand and from the strategies."""

import warnings
from functools import cache

import numpy as np

from gradfuzz.catalog import find_op
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.model.calling import call
from gradfuzz.model.case import OUTPUT, UPSTREAM, Case, Operand, gradient_of
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.targets.spec import TargetInfo

ASCEND = TargetInfo("emulator", False, dtypes=FLOATS, formats=(3, 4, 29))


def case_of(op, dtype="float32", options=None, **values):
    """Each keyword is an operand's values; the last is `grad`."""
    operands = []
    for name, given in values.items():
        array = np.asarray(given)
        is_float = array.dtype.kind == "f"
        operands.append(
            Operand(
                name,
                array.shape,
                dtype if is_float else "int64",
                tuple(array.astype(float).ravel().tolist()),
                requires_grad=is_float and name != UPSTREAM,
            )
        )
    return Case(op, tuple(operands), options or {})


def judge(case, *, saturates=False, **results):
    """Compares made-up results, named `output` or after the input whose gradient they are."""
    given = {
        name if name == OUTPUT else gradient_of(name): (case.dtype, np.array(values, np.float32))
        for name, values in results.items()
    }
    expectation = Expectation(find_op(case.op), case, lambda: None)
    expectation.prepare()
    return expectation.compare(given, saturates=saturates)


def kinds(case, **results):
    return [failure.kind for failure in judge(case, **results).failures]


def eager(case, dtype):
    """PyTorch's own results, on contiguous tensors of `dtype`."""
    op = find_op(case.op)
    tensors = {name: torch.tensor(array) for name, array in arrays_of(op, case).items()}
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
    wanted = [o.name for o in case.inputs if o.requires_grad and not o.same_as]
    leaves = {name: tensors[name].requires_grad_() for name in wanted}
    options = {name: value for name, value in case.options.items() if name != "dtype"}
    inputs = {o.name: tensors[o.same_as or o.name].clone() for o in case.inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        returned = call(op.reference, inputs, options)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    named = {f"{OUTPUT}{index or ''}": output for index, output in enumerate(outputs)}
    if leaves:
        roots = [named[name] for name in case.upstreams]
        weights = [tensors[upstream.name] for upstream in case.upstreams.values()]
        gradients = torch.autograd.grad(roots, list(leaves.values()), weights)
        named |= zip(map(gradient_of, leaves), gradients, strict=True)
    return {name: tensor.detach().double().numpy() for name, tensor in named.items()}


def source_of(name, max_elements=None, target=ASCEND, **narrowed):
    op = find_op(name)
    return Source(op, support_of(op, target, **narrowed), "tests", max_elements)


@cache
def drawn(name, count, max_elements=None, target_kind="emulator"):
    target = ASCEND if target_kind == "emulator" else TargetInfo("cpu", False, dtypes=FLOATS)
    source, cases = source_of(name, max_elements, target), []
    while len(cases) < count:
        cases += [draft.case for draft in source.ordinary()]
    return cases[:count]
