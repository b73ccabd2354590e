from dataclasses import replace

import numpy as np
import pytest
from building import ASCEND, drawn, eager, source_of

from gradfuzz import UsageError, strategies
from gradfuzz.catalog import find_op, select_ops
from gradfuzz.model import formats
from gradfuzz.model.dtypes import INTEGERS
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Pooling, Recipe, Run, expand
from gradfuzz.model.values import arrays_of, checksum, expansions_hold
from gradfuzz.store.needs import has_non_finite
from gradfuzz.store.structure import check_structure

OPS = [op.name for op in select_ops(None)]


@pytest.mark.parametrize("name", OPS)
def test_the_cpu_accepts_every_case(name):
    for case in drawn(name, 80, 2048 if "masked" in name else 400):
        results = eager(case, torch.float64)
        assert all(results[name].shape == grad.shape for name, grad in case.upstreams.items())
        check_structure(case)
        assert all(formats.takes_rank(o.format, len(o.shape)) for o in case.operands)
        assert expansions_hold(case, arrays_of(find_op(name), case))
        assert case.elements <= 2048


@pytest.mark.parametrize("name", OPS)
def test_every_op_has_large_cases(name):
    drafts = source_of(name).large.next()
    assert drafts
    assert all(2**21 < draft.case.elements < 2**23 for draft in drafts)


def test_large_cases_take_turns_through_dtypes_and_formats():
    source = source_of("relu")
    cases = [draft.case for _ in range(10) for draft in source.large.next()]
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
    assert 0.5 < np.mean([not case.private_formats for case in cases]) < 0.75
    for position in (0, -1):
        operands = [case.operands[position] for case in cases]
        assert {operand.format for operand in operands} == set(formats.ALL)
        assert len({kind for operand in operands for kind in operand.stride_kinds}) == 4
    assert max(o.stored_elements for case in cases for o in case.operands) <= 2**25


def test_a_weight_is_tiled_where_the_input_has_too_many_axes_for_that():
    tall = [case for case in drawn("prelu", 600, 500) if len(case.inputs[0].shape) > 4]
    assert sum(case.inputs[1].format in (3, 4) for case in tall) >= len(tall) / 6 > 1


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
    source = source_of("relu", 100, replace(ASCEND, dtypes=("float32", "float16"), saturates=True))
    cases = [draft.case for _ in range(150) for draft in source.ordinary()]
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


def test_runs_pad_mask_and_fill_whole_blocks():
    def covered(pattern, shape):
        return expand(Recipe("uniform", 3, run=Run(pattern, 9.0)), shape, "float32") == 9

    assert covered("causal", (2, 2, 3)).tolist() == [[[0, 0, 1], [0, 0, 0]]] * 2
    padded = covered("leading", (50, 20))
    assert (padded == (np.arange(20) < padded.sum(1, keepdims=True))).all()
    assert padded.sum(1).min() < 5 < 15 < padded.sum(1).max() < 20
    assert set(covered("blocks", (40, 16)).sum(1)) == {0, 16}


@pytest.mark.parametrize(
    ("format", "rank", "axes"), [(3, 4, [1]), (4, 4, [0]), (4, 4, [0, 1]), (29, None, [-2, -1])]
)
def test_tiles_are_crossed_and_filled_often(format, rank, axes):
    firsts = [case.inputs[0] for case in drawn("log_softmax", 3000) if not case.has_empty]
    shapes = {o.shape for o in firsts if o.format == format and rank in (None, len(o.shape))}
    assert sum(all(shape[axis] > 16 for axis in axes) for shape in shapes) >= 30
    assert sum(all(shape[axis] % 16 == 0 for axis in axes) for shape in shapes) >= 3


def test_shapes_as_models_have_them_are_reached():
    shapes = [case.inputs[0].shape for case in drawn("log_softmax", 3000, None, "cpu")]
    assert any(sum(size > 16 for size in shape) >= 3 for shape in shapes)
    assert any(len(s) == 2 and 20 <= s[0] <= 48 and s[1] % 256 == 0 < s[1] for s in shapes)
    assert any(len(s) > 1 and s[-1] in (32000, 50257, 151936) for s in shapes)
    assert np.mean([np.prod(shape) for shape in shapes]) < 30_000


def test_runs_and_exact_sums_are_reached():
    scores = [arrays_of(find_op(c.op), c) for c in drawn("log_softmax", 3000) if c.elements < 5000]
    rows = [a["input"] for a in scores if a["input"].ndim > 1 and min(a["input"].shape) > 4]
    assert any(
        np.isneginf(x[..., :3]).all(-1).any() and np.isfinite(x[..., -1]).all() for x in rows
    )
    assert any(np.isneginf(x[..., 0, -3:]).all() and np.isfinite(x[..., -1, :]).all() for x in rows)
    assert any(a["grad"].size > 1000 and set(a["grad"].flat) == {1, 2} for a in scores)
    for case in drawn("nll_loss", 1500, 1000):
        target = arrays_of(find_op("nll_loss"), case)["target"].ravel()
        tiles = target[: target.size // 16 * 16].reshape(-1, 16) == -100
        if tiles.all(1).any() and not tiles.all():
            return
    pytest.fail("no whole tile of labels was ignored")


def test_label_dtypes_and_empty_ctc_targets_are_reached():
    assert {case.inputs[1].dtype for case in drawn("nll_loss", 1500, 1000)} == {"int64", "uint8"}
    cases = drawn("ctc_loss", 600, 400)
    assert {case.inputs[1].dtype for case in cases} == set(INTEGERS) - {"bool"}
    lengths = [arrays_of(find_op("ctc_loss"), case)["target_lengths"] for case in cases]
    assert any(not each.any() for each in lengths)
    assert any(each.any() and not each.all() for each in lengths)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: strategies.tensor(3), "3 is not a shape"),
        (lambda: strategies.tensor((2,), low=1, high=0), "low=1"),
        (lambda: strategies.tensor((2,), dtype=torch.int64), "labels"),
        (lambda: strategies.labels((2,), classes=0), "classes=0"),
        (lambda: strategies.labels((2,), classes=3, also=[-1], dtype="uint8"), "cannot hold -1"),
        (lambda: strategies.shapes(min_rank=3, max_rank=2), "min_rank=3"),
    ],
)
def test_a_mistake_is_named(mistake, named):
    with pytest.raises(UsageError, match=named):
        mistake()
