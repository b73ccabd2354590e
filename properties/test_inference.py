from collections.abc import Iterator
from dataclasses import replace

from hypothesis import strategies as st

from gradfuzz import BoundCall, Case, Device, for_all
from gradfuzz.engine.assertions import bound_failures
from gradfuzz.model.failure import NUMERIC, Failure
from gradfuzz.model.property import Falsified
from gradfuzz.model.pytorch import torch
from gradfuzz.model.steps import Named
from gradfuzz.strategies import cases

_MODES = ["no_grad", "inference_mode"]


def evaluate(call: BoundCall, mode: str) -> Iterator[Named]:
    inputs = call.mapped_inputs(torch.Tensor.detach)
    with getattr(torch, mode)():
        outputs = call.forward(inputs)
    yield outputs


def naming(mode: str, failure: Failure) -> Failure:
    if failure.kind not in NUMERIC:
        return failure
    return replace(failure, message=f"under {mode}, {failure.message}")


# The order is drawn, so that a known issue in one mode does not always hide the other.
@for_all(cases, first=st.sampled_from(_MODES), share=8)
def test_inference(case: Case, device: Device, first: str) -> None:
    """With no tensor that needs a gradient, under `no_grad` and under `inference_mode`, the output
    is still within the bound."""
    for mode in dict.fromkeys([first, *_MODES]):
        run = device.attempt(case, evaluate, compilable=True, mode=mode).succeeded()
        if failures := bound_failures(run):
            raise Falsified(*(naming(mode, failure) for failure in failures))
