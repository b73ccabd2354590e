"""What is generated for a user's dtypes, formats, shapes and signatures."""

from dataclasses import replace

import numpy as np
import pytest
from building import ASCEND, source_of
from hypothesis import strategies as st

from gradfuzz import UsageError
from gradfuzz.catalog import select_ops
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.model import formats
from gradfuzz.model.dtypes import parse_dtype
from gradfuzz.model.formats import parse_format
from gradfuzz.model.op import Op
from gradfuzz.model.property import Property
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of
from gradfuzz.strategies import shapes, tensor
from gradfuzz.strategies.outputs import HUGE

PAIRS = shapes(min_rank=1, min_size=1).map(lambda s: {"x": tensor(s), "y": tensor(s)})


def own(reference, arguments, max_elements=None, narrowed=None, **declared):
    op = Op("mine", reference, reference, arguments, **declared)
    return Source(op, support_of(op, ASCEND, **narrowed or {}), "tests", max_elements)


def cases_of(source, calls):
    return [draft.case for _ in range(calls) for draft in source.ordinary()]


def test_spellings_are_understood():
    assert {parse_dtype(x) for x in ("fp16", "half", "torch.float16", torch.half)} == {"float16"}
    assert {parse_format(x) for x in (29, "29", "nz", "FRACTAL_NZ")} == {29}
    with pytest.raises(UsageError, match=r"'fp8'.*bfloat16"):
        parse_dtype("fp8")
    with pytest.raises(UsageError, match=r"'NHWC1'.*FRACTAL_NZ"):
        parse_format("NHWC1")


def test_only_the_dtypes_and_formats_asked_for_are_generated():
    source = source_of("cross_entropy", dtypes=["fp16"], formats=["NZ"])
    cases = cases_of(source, 40) + [draft.case for draft in source.large.next()]
    assert {o.dtype for case in cases for o in case.inputs if o.is_float} == {"float16"}
    assert {case.inputs[0].format for case in cases} == {29}
    assert all((o.format == 29) == (len(o.shape) > 1) for c in cases for o in c.operands[1:])
    assert not any(case.private_formats for case in cases_of(source_of("relu", formats=[0]), 20))


def test_an_op_may_take_only_a_private_format():
    source = own(torch.add, PAIRS, 1000, formats=(29,), base_formats=False)
    assert {o.format for case in cases_of(source, 20) for o in case.operands} == {29}
    assert source_of("npu_swiglu", formats=[29]).ordinary() == []


@pytest.mark.parametrize("name", [op.name for op in select_ops(None)])
def test_every_op_takes_a_given_shape(name):
    shape = {"max_unpool3d": (2, 3, 4, 6), "npu_scaled_masked_softmax": (1, 3, 32, 64)}.get(
        name, (2, 3, 6) if name == "max_unpool2d" else (7, 6)
    )
    source = source_of(name, shapes=[shape])
    assert {case.inputs[0].shape for case in cases_of(source, 3)} == {shape}
    assert {draft.call.shape for draft in source.plain("float32", 0)} == {shape}


def test_given_shapes_take_turns_and_reach_an_op_that_doubles_an_axis():
    doubled = shapes(min_rank=1, scale=2).map(lambda s: {"x": tensor((*s[:-1], 2 * s[-1]))})
    source = own(lambda x: x.chunk(2, -1)[0], doubled, narrowed={"shapes": [(3, 10), (8,)]})
    assert [source.ordinary()[0].call.shape for _ in range(3)] == [(3, 10), (8,), (3, 10)]


@pytest.mark.parametrize(
    ("name", "upstreams"),
    [("log_softmax", {(4096, 151936)}), ("cross_entropy", {(), (4096,)}), ("ctc_loss", {()})],
)
def test_a_huge_shape_is_drawn_without_building_it(name, upstreams, monkeypatch):
    full = torch.full

    def modest(shape, *arguments, device, **keywords):
        assert device == "meta" or np.prod(shape) <= HUGE
        return full(shape, *arguments, device=device, **keywords)

    monkeypatch.setattr(torch, "full", modest)
    cases = cases_of(source_of(name, shapes=[(4096, 151936)], formats=[29]), 8)
    assert {(case.inputs[0].shape, case.inputs[0].format) for case in cases} == {
        ((4096, 151936), 29)
    }
    assert {case.upstream.shape for case in cases} == upstreams


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("glu", {"shapes": [(3, 5)]}, "cannot take the shape 3x5"),
        ("max_unpool3d", {"shapes": [(4, 4)]}, "cannot take the shape 4x4"),
        ("relu", {"shapes": [(8,)], "formats": [29]}, "shape 8 in format 29"),
        ("relu", {"shapes": [(8, 8)], "max_elements": 10}, "64 elements, and the limit is 10"),
    ],
)
def test_a_shape_that_cannot_be_had_is_refused(name, keywords, message):
    with pytest.raises(UsageError, match=message):
        source_of(name, **keywords)


def test_an_op_with_only_large_calls_is_served_or_refused():
    def only(shape, max_elements=None):
        return own(torch.relu, st.just({"input": tensor(shape)}), max_elements)

    assert only((2048, 2048)).ordinary()[0].case.elements == 2048**2
    assert only((2048, 2048), 1000).ordinary() == []
    with pytest.raises(UsageError, match=r"16,777,216 elements.*5,242,880"):
        only((4096, 4096)).ordinary()


@pytest.mark.parametrize("name", ["relu", "cross_entropy", "ctc_loss", "max_unpool2d", "glu"])
def test_every_cell_gets_the_same_plain_calls(name):
    source = source_of(name)
    calls = [draft.call.arguments for draft in source.plain("float32", formats.BASE)]
    assert len(calls) == 3
    for format in formats.PRIVATE:
        drafts = source_of(name).plain(source.support.dtypes[-1], format)
        assert [draft.call.arguments for draft in drafts] == calls
        for case in (draft.case for draft in drafts):
            assert (case.dtype, case.inputs[0].format) == (source.support.dtypes[-1], format)
            assert 0 < case.inputs[0].elements < 100
            assert [o.name for o in case.operands if o.requires_grad] == [case.inputs[0].name]
            assert not any(operand.strides for operand in case.operands)


def test_extras_are_seeded():
    strategy = st.none() | st.integers(0, 99)
    first, second = source_of("relu"), source_of("relu")
    mine = Property("mine", print, extras={"extra": strategy})
    draft = first.plain("float32", 0)[0]
    values = [first.under(mine, draft).extras["extra"] for _ in range(20)]
    assert values == [second.under(mine, draft).extras["extra"] for _ in range(20)]
    assert None in values
    assert len(set(values)) > 4


def test_each_live_output_gets_an_upstream_gradient_or_none():
    def reference(x, y):
        return x * y, x.argmax(-1), y.detach(), x.sum(-1).float()

    cases = cases_of(own(reference, PAIRS, 100), 40)
    used = {tuple(grad.name for grad in case.upstreams.values()) for case in cases}
    assert used == {("grad", "grad3"), ("grad",), ("grad3",)}
    for case in (case for case in cases if "output3" in case.upstreams):
        grad = case.upstreams["output3"]
        assert (grad.shape, grad.dtype) == (case.inputs[0].shape[:-1], "float32")


def test_a_list_becomes_one_operand_for_each_member():
    lists = st.integers(0, 2).map(lambda n: {"ws": [tensor((3,))] * (n + 1)})
    cases = cases_of(own(lambda ws: torch.cat(ws), lists), 20)
    assert {case.inputs[-1].name for case in cases} == {"ws[0]", "ws[1]", "ws[2]"}
    assert all(case.upstream.shape == (3 * len(case.inputs),) for case in cases)


def test_one_tensor_is_passed_twice_only_where_that_is_valid():
    def aliased(arguments=PAIRS, **declared):
        cases = cases_of(own(lambda x, y: x * y, arguments, 100, **declared), 80)
        return [case for case in cases if case.inputs[1].same_as]

    assert aliased()
    for x, y in (case.inputs for case in aliased(mixed_dtypes=True)):
        assert replace(y, name="x", same_as=None) == x
    assert not aliased(overwrites=("y",))
    assert not aliased(st.just({"x": tensor((4,)), "y": tensor((4,), low=0.0)}))
    assert not aliased(constrain=lambda arrays, options: {"y": np.full_like(arrays["y"], 0.3)})


@pytest.mark.parametrize("dtypes", [["fp32", "fp16"], ["fp16"]])
def test_every_long_sum_is_also_run_on_values_whose_sum_is_exact(dtypes):
    source = own(torch.sum, st.just({"input": tensor((5001,))}), narrowed={"dtypes": dtypes})
    for _ in range(10):
        cases = cases_of(source, 1)
        if "fp32" in dtypes:
            values = arrays_of(source.op, cases[-1])["input"]
            assert cases[-1].dtype == "float32"
            assert set(values.ravel()) <= {0, 1, 2}
        else:
            assert {case.dtype for case in cases} == {"float16"}
