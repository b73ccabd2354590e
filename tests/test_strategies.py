from dataclasses import replace

import numpy as np
import pytest
from building import ASCEND, drawn, eager, sampler_of

from gradfuzz import UsageError, strategies
from gradfuzz.catalog import find_op, select_ops
from gradfuzz.engine.drawing import Drawer, Origin
from gradfuzz.model import formats
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Pooling, Recipe, expand
from gradfuzz.model.values import arrays_of, checksum, expansions_hold
from gradfuzz.store.condition import has_non_finite

OPS = [op.name for op in select_ops(None)]


@pytest.mark.parametrize("name", OPS)
def test_the_cpu_accepts_every_case(name):
    for case in drawn(name, 120, 2048 if "masked" in name else 400):
        assert eager(case, torch.float64)["output"].shape == case.upstream.shape
        assert all(formats.takes_rank(o.format, len(o.shape)) for o in case.operands)
        assert expansions_hold(case, arrays_of(find_op(name), case))
        assert case.elements <= 2048


@pytest.mark.parametrize("name", OPS)
def test_every_op_has_large_cases(name):
    samples = sampler_of(name).large()
    assert samples
    assert all(2**21 < sample.case.elements < 2**23 for sample in samples)


def test_large_cases_take_turns_through_dtypes_and_formats():
    sampler = sampler_of("relu")
    cases = [sample.case for _ in range(10) for sample in sampler.large()]
    assert cases[0].dtype != "bfloat16"
    pairs = {(case.dtype, case.inputs[0].format) for case in cases}
    assert {dtype for dtype, format in pairs if format == -1} == set(ASCEND.dtypes)
    assert {format for _, format in pairs} == {-1, 3, 4, 29}
    assert any(case.inputs[0].strides for case in cases)


def test_shapes_formats_and_strides_are_reached():
    cases = drawn("log_softmax", 3000)
    shapes = [case.inputs[0].shape for case in cases]
    assert {len(shape) for shape in shapes} == set(range(9))
    assert {0, 1, 15, 16, 17, 257} <= {size for shape in shapes for size in shape}
    assert any(
        c.elements and c.inputs[0].shape and c.inputs[0].shape[c.options["dim"]] > 65536
        for c in cases
    )
    assert {case.options["dim"] >= 0 for case in cases} == {True, False}
    assert 0.5 <= np.mean([not case.private_formats for case in cases]) < 0.75
    for position in (0, -1):
        operands = [case.operands[position] for case in cases]
        assert {operand.format for operand in operands} == set(formats.ALL)
        assert len({kind for operand in operands for kind in operand.stride_kinds}) == 4
    assert max(o.stored_elements for case in cases for o in case.operands) <= 2**25


def test_labels_and_their_options_are_reached():
    cases = drawn("nll_loss", 1500, 1000)
    assert any(case.inputs[1].strides for case in cases)
    assert any(case.inputs[1].format == 29 for case in cases)
    ignored = {
        case.options["ignore_index"] - case.inputs[0].shape[min(1, len(case.inputs[0].shape) - 1)]
        for case in cases
    }
    assert {-1, 0, 1} <= ignored


def test_values_are_reached():
    op, cases = find_op("smooth_l1_loss"), drawn("smooth_l1_loss", 1500, 1000)
    values = [arrays_of(op, case) for case in cases]
    inputs = np.concatenate([arrays["input"].ravel() for arrays in values])
    assert np.isnan(inputs).any()
    assert {0, np.inf, -np.inf} <= set(inputs)
    assert np.abs(inputs[np.isfinite(inputs)]).max() > 1e7
    assert np.abs(inputs[np.isfinite(inputs) & (inputs != 0)]).min() < 1e-9
    assert any((arrays["input"] == arrays["target"]).any() for arrays in values)
    assert any(arrays["grad"].size > 100 and (arrays["grad"] > 0).all() for arrays in values)
    assert any(case.inputs[0].dtype != case.inputs[1].dtype for case in cases)
    assert any(case.inputs[0].shape != case.inputs[1].shape for case in cases)
    assert {0.0, 1000.0} <= {case.options["beta"] for case in cases}


def test_a_chip_gets_only_what_it_has():
    sampler = sampler_of(
        "relu", 100, replace(ASCEND, dtypes=("float32", "float16"), saturates=True)
    )
    cases = [sample.case for _ in range(150) for sample in sampler.ordinary()]
    assert {case.dtype for case in cases} == {"float32", "float16"}
    assert not any(has_non_finite(arrays_of(find_op("relu"), case)) for case in cases)


def test_duplicate_unpool_indices_carry_equal_values():
    duplicates = 0
    for case in drawn("max_unpool3d", 300, 2000):
        arrays = arrays_of(find_op(case.op), case)
        plane = int(np.prod(arrays["input"].shape[-3:]))
        for values, indices in zip(
            *(arrays[n].reshape(-1, plane) for n in ("input", "indices")), strict=True
        ):
            _, first, inverse = np.unique(indices, return_index=True, return_inverse=True)
            duplicates += len(first) < plane
            np.testing.assert_array_equal(values, values[first][inverse])
    assert duplicates > 20


def test_recipes_never_change():
    """Stored cases depend on these bits."""
    arrays = {
        name: expand(Recipe(name, 7, 3.0, 1.0, specials=(0.5, 9.0), rate=0.1), (5000,), dtype)
        for name, dtype in zip(
            ("uniform", "normal", "whole", "spread", "choice"),
            ("float32", "float16", "int64", "bfloat16", "float32"),
            strict=True,
        )
    }
    pooled = Recipe("pooled", 7, pooling=Pooling((9,), (3,), (2,), (0,)))
    assert checksum({**arrays, "pooled": expand(pooled, (2, 4), "int64")}) == "3171da343567f543"


def test_a_call_shrinks_to_the_smallest_that_fails():
    drawer, seen = Drawer(find_op("softmax")), []

    def fails(call):
        shape = call.specs["input"].shape
        return len(shape) >= 2 and shape[-1] > 16 and not seen.append(call)

    origin = next(
        o
        for o in map(Origin, range(500))
        if fails(call := drawer.draw(o)) and call.input_elements > 500
    )
    drawer.shrink(origin, fails)
    assert seen[-1].specs["input"].shape == (1, 17)
    assert seen[-1].options == {"dim": -1}


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: strategies.tensor(3), "3 is not a shape"),
        (lambda: strategies.tensor((2,), low=1, high=0), "low=1"),
        (lambda: strategies.tensor((2,), dtype=torch.int64), "labels"),
        (lambda: strategies.labels((2,), classes=0), "classes=0"),
        (lambda: strategies.shapes(min_rank=3, max_rank=2), "min_rank=3"),
    ],
)
def test_a_mistake_is_named(mistake, named):
    with pytest.raises(UsageError, match=named):
        mistake()
