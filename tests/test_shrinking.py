"""Where the engine's shrinking ends. A fault here is a predicate on cases."""

import pytest
from building import ASCEND, source_of
from hypothesis import strategies as st

from benchmarks.shrinking import FAULTS, shrunk
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.strategies import shapes, tensor


@pytest.mark.parametrize(
    ("needs", "shape", "format"),
    [
        ("a tile's tail", (34,), -1),
        ("one past a power of two", (257,), -1),
        ("a buffer's size", (5001,), -1),
        ("17 channels in format 3", (1, 17, 1, 1), 3),
        ("two tiles of format 29", (17, 17), 29),
        ("a kink", (), -1),
    ],
)
def test_a_failure_shrinks_to_the_least_that_it_needs(needs, shape, format):
    fault = FAULTS[needs]
    case, _ = shrunk(source_of(fault.op, 2**14), fault.fails)
    assert (case.inputs[0].shape, case.inputs[0].format) == (shape, format)
    assert {(operand.dtype, operand.strides) for operand in case.operands} == {("float32", None)}
    assert not any(operand.format >= 0 for operand in case.operands[1:])


@pytest.mark.parametrize("name", ["cross_entropy", "log_softmax", "glu"])
def test_a_given_shape_shrinks_to_about_where_the_failure_starts(name):
    source = source_of(name, shapes=[(4096, 151936)], dtypes=["bf16"])
    case, tries = shrunk(source, lambda case: case.elements > 2**29)
    # Each try at this size takes about a minute, so bisection stops within 8%.
    assert 2**29 < case.elements < 2**29 / 0.92
    assert case.dtype == "bfloat16"
    assert tries < 60


def test_shrinking_keeps_to_what_was_asked_for_and_to_the_op_s_limits():
    source = source_of("npu_scaled_masked_softmax", dtypes=["bf16"], formats=[29])
    case, _ = shrunk(source, lambda case: case.inputs[0].shape[-1] > 70)
    assert (case.inputs[0].shape, case.dtype) == ((1, 1, 32, 96), "bfloat16")
    assert {operand.format for operand in case.operands} == {29}


def test_lists_and_aliases_shrink_and_the_claim_stays():
    lists = st.builds(lambda n, s: {"ws": [tensor(s)] * (n + 1)}, st.integers(0, 7), shapes())
    op = Op("mine", lambda ws: torch.stack(ws), torch.stack, lists)
    source = Source(op, support_of(op, ASCEND), "tests", 1000)
    drafts = (draft for _ in range(1000) for draft in source.ordinary())
    start = next(s for s in drafts if s.case.inputs[4:] and any(o.same_as for o in s.case.inputs))
    source.ordinary = lambda: [start.under("mine", {"passes": 2})]
    case, _ = shrunk(source, lambda case: len(case.inputs) >= 3)
    assert [(o.name, o.same_as) for o in case.inputs] == [(f"ws[{i}]", None) for i in range(3)]
    assert (case.property_name, case.extras) == ("mine", {"passes": 2})
