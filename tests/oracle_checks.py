"""Holding eager PyTorch, or a variant of it, against the oracle in this process."""

import warnings

import numpy as np
from hypothesis import strategies as st

from gradfuzz.catalog import find_op
from gradfuzz.model.calling import call
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.dtypes import dtype_name
from gradfuzz.model.op import DECLARED, define
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import BoundCall, Place, forward_and_backward
from gradfuzz.model.values import host_array
from gradfuzz.oracle.expectation import Expectation


class Check:
    def __init__(self, op, case, steps=forward_and_backward):
        self.op, self.case, self.steps = op, case, steps
        self.expectation = Expectation(op, case, lambda: None, steps)

    @classmethod
    def of_case(cls, case, steps=forward_and_backward):
        return cls(find_op(case.op), case, steps)

    @classmethod
    def of(cls, function, *inputs, dtype="float32", fused=False, steps=forward_and_backward):
        """The inputs are named "x0", "x1"... The first output gets a normal upstream gradient."""
        define("checked", reference=function, arguments=st.nothing(), fused=fused)
        op = DECLARED.pop("checked")
        output = function(*map(torch.tensor, inputs))
        output = output[0] if isinstance(output, tuple) else output
        named = {f"x{index}": np.asarray(values) for index, values in enumerate(inputs)}
        operands = [
            Operand(name, a.shape, dtype, tuple(a.ravel().tolist()), requires_grad=name != "grad")
            for name, a in {**named, "grad": normal(output.shape, seed=99)}.items()
        ]
        return cls(op, Case("checked", tuple(operands), {}), steps)

    def results(self, function=None):
        """What eager PyTorch gives for `function`, by default the reference."""
        op, case, tensors = self.op, self.case, {}
        for o in case.operands:
            tensor = torch.tensor(self.expectation.arrays[o.name]).to(getattr(torch, o.dtype))
            tensors[o.name] = tensors.get(o.same_as, tensor.requires_grad_(o.requires_grad))
        bound = BoundCall(
            lambda given: call(function or op.reference, given, case.options),
            {o.name: tensors[o.name] for o in case.inputs},
            {name: tensors[o.name] for name, o in case.upstreams.items()},
            Place("cpu"),
            op.overwritten_among(case.input_names, case.options),
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return {
                name: None if t is None else (dtype_name(t.dtype), host_array(t).copy())
                for named in self.steps(bound)
                for name, t in named.items()
            }

    def verdicts(self, results=None):
        """The kind of failure, by result."""
        results = self.results() if results is None else results
        return {f.result: f.kind for f in self.expectation.compare(results).failures}


def normal(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=tuple(shape)))


def changed(results, name, change):
    dtype, array = results[name]
    return {**results, name: (dtype, np.asarray(change(array), array.dtype))}
