"""The declarations of mx_driving's ops. Its kernels run under `make ascend-c`."""

import numpy as np
import pytest

from gradfuzz.catalog import find_op, properties_for, select_ops, select_properties
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.cases import draw_style, support_for
from gradfuzz.strategies.drawing import Origin, call_from
from gradfuzz.strategies.seeded import drawn
from gradfuzz.strategies.shapes import Wanted

OPS = [op.name for op in select_ops("family:driving")]


def reference(name, *arguments, **options):
    tensors = [torch.tensor(each) if isinstance(each, list) else each for each in arguments]
    return find_op(f"driving_{name}").reference(*tensors, **options)


def small_case(op, seed):
    support = support_for(op)
    call = call_from(Origin(seed, Wanted(500)), op, support)
    return call.case(drawn(lambda draw: draw_style(draw, call, support), seed))


@pytest.mark.parametrize("name", OPS)
def test_drawn_cases_are_valid_and_have_a_bound(name):
    op = find_op(name)
    for seed in range(4):
        case = small_case(op, seed)
        check_case(op, case)
        Expectation(op, case, lambda: None).prepare()
        arrays = arrays_of(op, case)
        mended = op.constrain(dict(arrays), case.options) if op.constrain else {}
        for operand, values in mended.items():
            np.testing.assert_array_equal(values, arrays[operand])


def test_they_run_only_when_asked_for_and_only_with_the_package(here):
    assert len(OPS) >= 15
    assert not set(OPS) & {op.name for op in select_ops(None)}
    done = here.gradfuzz("run --target cpu --ops driving_hypot,relu --cases 2")
    assert set(done.op("driving_hypot")["outcomes"]) == {"absent"}


def test_invalid_calls_are_made_only_when_asked_for():
    op = find_op("driving_hypot")
    for selection, is_made in ((None, False), ("rejects_invalid", True)):
        chosen = properties_for(op, select_properties(selection), selection)
        assert any(each.name == "rejects_invalid" for each in chosen) == is_made


def test_scatters_reduce_the_rows_of_an_index():
    rows, index = [[1.0] * 8, [5.0] * 8, [-2.0] * 8], [2, 2, 0]
    assert reference("scatter_add", rows, index, -1, 3)[:, 0].tolist() == [-2, 0, 6]
    assert reference("scatter_mean", rows, index, 0, 3)[:, 0].tolist() == [-2, 0, 3]
    assert reference("scatter_max", rows, index, 3)[:, 0].tolist() == [-2, 0, 5]
    sums, places = reference("dynamic_scatter", rows, [[1, 0, 0], [1, 0, 0], [0, 9, 9]], "sum", 2)
    assert (sums[:, 0].tolist(), places.tolist()) == ([-2, 6], [[0, 9, 9], [1, 0, 0]])


def test_points_land_in_the_cells_that_their_coordinates_name():
    pooled = reference("bev_pool", [[7.0]], [[3, 4, 2, 1]], (2, 3, 4, 5))
    assert pooled.nonzero().tolist() == [[1, 0, 2, 3, 4]]
    xyz = [[[2, 1, 0], [2, 1, 1], [2, 1, 2], [-1, 0, 0]]]
    pooled = reference("voxel_pooling_train", [[[1.0], [2.0], [4.0], [8.0]]], xyz, (3, 2, 2))
    assert pooled.tolist() == [[[[0, 0, 0], [0, 0, 3]]]]


@pytest.mark.parametrize(
    ("x", "value"), [(-1.25, 0), (-1, 1), (-0.5, 1), (0.25, 1.5), (2, 3), (2.25, 0)]
)
def test_a_border_reaches_one_pixel_past_the_map(x, value):
    features = torch.tensor([1.0, 3.0]).expand(1, 4, 1, 2)
    boxes = torch.tensor([x, 0.0, x, 0.0]).expand(1, 2, 4)
    assert reference("border_align", features, boxes, 2).unique().tolist() == [value]


def test_a_region_turns_about_its_centre():
    columns = torch.arange(5.0).expand(1, 1, 5, 5)
    options = {"spatial_scale": 1.0, "sampling_ratio": 0, "pooled_size": (2, 1), "aligned": False}
    roi = [[0.0, 2, 2, 1, 4, np.pi / 2]]
    for clockwise, means in ((False, [1, 3]), (True, [3, 1])):
        pooled = reference("roi_align_rotated", columns, roi, clockwise=clockwise, **options)
        assert pooled.flatten().tolist() == pytest.approx(means)


def test_a_reference_keeps_edits_within_the_documented_limits():
    with pytest.raises(ValueError, match="multiples of 4"):
        reference("grid_sampler3d_v1", torch.ones(1, 3, 1, 1, 1), torch.ones(1, 1, 1, 1, 3))


@pytest.mark.parametrize("result", ["output", "input.grad"])
def test_a_sample_right_on_a_pixel_has_a_tight_bound(result):
    arrays = {"input": np.ones((1, 4, 3, 3)), "grid": np.zeros((1, 2, 1, 2))}
    arrays["grad"] = np.ones((1, 4, 2, 1))
    operands = tuple(
        Operand(name, array.shape, "float32", tuple(array.ravel()), requires_grad=name == "input")
        for name, array in arrays.items()
    )
    options = {"padding_mode": "zeros", "align_corners": True}
    case = Case("driving_grid_sampler2d_v2", operands, options)
    right = {"output": arrays["grad"], "input.grad": np.zeros((1, 4, 3, 3))}
    right["input.grad"][..., 1, 1] = 2
    expectation = Expectation(find_op(case.op), case, lambda: None)
    expectation.prepare()
    assert not expectation.compare({result: ("float32", right[result])}).failures
    assert expectation.compare({result: ("float32", right[result] * 1.01)}).failures


def test_a_sample_that_rounding_takes_past_a_pixel_may_have_some_of_the_next():
    operands = (
        Operand("input", (1, 4, 1, 3), "float32", (0.0, 1.0, 1e6), requires_grad=True),
        Operand("grid", (1, 1, 1, 2), "float32", (-1e-8, 0.0)),
        Operand("grad", (1, 4, 1, 1), "float32", (1.0,)),
    )
    options = {"padding_mode": "zeros", "align_corners": True}
    case = Case("driving_grid_sampler2d_v2", operands, options)
    expectation = Expectation(find_op(case.op), case, lambda: None)
    expectation.prepare()
    assert not expectation.compare({"output": ("float32", np.full((1, 4, 1, 1), 1.1))}).failures
