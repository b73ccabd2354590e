"""From a model's call to its neighbours, and to a minimal case."""

from itertools import islice

import pytest
from building import drawn, eager, source_of

from gradfuzz.catalog import find_op
from gradfuzz.engine.schedule import at_once
from gradfuzz.engine.shrink import Shrinker
from gradfuzz.model.case import Case, Operand, Strides
from gradfuzz.model.failure import Failure
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.draft import Draft

VALUES = Recipe("normal", 3, 10.0, 25.0, 0.5, 50.0)


def scores(shape, **options):
    rows = (shape[0], *shape[2:])
    labels = Recipe("whole", 1, 1.0, 1.0, specials=(-100.0,), rate=0.25)
    operands = (
        Operand("input", shape, "bfloat16", VALUES, requires_grad=True),
        Operand("target", rows, "int64", labels),
        Operand("weight", (shape[1],), "bfloat16", VALUES),
        Operand("grad", (), "bfloat16", (1.0,)),
    )
    return Case("cross_entropy", operands, {"ignore_index": -100, "reduction": "mean", **options})


def around(case, count, **narrowed):
    source = source_of(case.op, **narrowed)
    return [draft.case for (draft,) in islice(source.neighbours([case]), count)]


# One op for each way in which operands and options depend on each other.
KINDS_OF_OP = ["glu_backward", "huber_loss", "kl_div", "nll_loss", "multilabel_margin_loss"]
KINDS_OF_OP += ["ctc_loss", "max_unpool2d", "prelu", "rrelu", "layer_norm", "npu_rms_norm"]


@pytest.mark.parametrize("name", KINDS_OF_OP)
def test_a_stored_case_is_run_as_it_is_and_has_valid_neighbours(name):
    for case in drawn(name, 24, 3000)[1::16]:
        case = CaseFile.of(case).case
        assert Draft.of(find_op(name), case).case == case
        for neighbour in around(case, 6):
            check_case(find_op(name), CaseFile.of(neighbour).case)
            assert eager(neighbour, torch.float32)


def test_neighbours_differ_in_one_thing_and_keep_the_range_of_values():
    case = scores((32, 32, 5), label_smoothing=0.13)
    found = around(case, 90)
    assert found[:12] == around(case, 12)
    traits = {
        "dtype": lambda case: case.dtype,
        "shape": lambda case: case.inputs[0].shape,
        "options": lambda case: case.options,
        "layout": lambda case: [(o.format, o.strides) for o in case.operands],
    }
    changed = [tuple(k for k, trait in traits.items() if trait(n) != trait(case)) for n in found]
    assert set(changed) == {(), *((name,) for name in traits)}
    assert {31, 33} <= {neighbour.inputs[0].shape[1] for neighbour in found}
    assert {3, 4, 29} <= {neighbour.inputs[0].format for neighbour in found}
    for neighbour in found:
        values = arrays_of(find_op(case.op), neighbour)["input"]
        assert 0.5 <= values.min() < 25 < values.max() <= 50


def test_neighbours_keep_to_what_was_asked_for():
    case = scores((8, 20), label_smoothing=0.13)
    found = around(case, 12, dtypes=["fp16"], formats=["NZ"])
    assert {(n.dtype, n.inputs[0].format) for n in found} == {("float16", 29)}


def test_neighbours_keep_to_a_kernels_documented_sizes():
    case = drawn("npu_scaled_masked_softmax", 24, 3000)[0]
    assert all(size % 32 == 0 for n in around(case, 30) for size in n.inputs[0].shape[2:])


def test_ragged_ctc_labels_stay_valid_whatever_is_varied():
    operands = (
        Operand("log_probs", (9, 3, 5), "float32", (-1.609375,), requires_grad=True),
        Operand("targets", (7,), "int64", (1.0, 4.0)),
        Operand("input_lengths", (3,), "int64", (9.0, 8.0, 7.0)),
        Operand("target_lengths", (3,), "int64", (1.0, 2.0, 4.0)),
        Operand("grad", (), "float32", (1.0,)),
    )
    case = Case("ctc_loss", operands, {"blank": 0, "reduction": "sum", "zero_infinity": False})
    shapes = {neighbour.inputs[0].shape for neighbour in around(case, 40)}
    assert all(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True))


def shrunk(case, fails):
    failure = Failure("wrong-value", "output", "")

    def failure_of(draft):
        check_case(draft.call.op, draft.case)
        return failure if fails(draft.case) else None

    source = source_of(case.op)
    shrinker = Shrinker(source, Draft.of(source.op, case), failure, failure_of)
    at_once(shrinker.shrink())
    return shrinker.best.case


def test_a_recorded_call_shrinks_and_keeps_an_option_that_is_never_drawn():
    def fails(case):
        shape = case.inputs[0].shape
        return case.options["label_smoothing"] == 0.13 and len(shape) == 2 and shape[1] > 777

    assert shrunk(scores((48, 1000), label_smoothing=0.13), fails).inputs[0].shape == (1, 778)


def test_a_recorded_call_shrinks_and_keeps_its_own_values_and_strides():
    case = scores((48, 100), label_smoothing=0.0)
    case = case.with_operand("input", strides=Strides((0, 1), (1, 5), (0, 0)))

    def fails(case):
        scores = case.inputs[0]
        stepped = scores.strides and scores.strides.steps[-1] == 5
        return stepped and arrays_of(find_op(case.op), case)["input"].max(initial=0) > 20

    assert shrunk(case, fails).elements == 1
