"""Shipped entries cover the cases that have their cause, and leave their neighbours under test."""

import numpy as np
import pytest
from building import case_of
from fake_target import Card, checker_on, scaled

from gradfuzz.engine.purposes import REPLAY
from gradfuzz.model.operand import Strides
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, read_known

ISSUES = {issue.id: issue for issue in read_known([SHIPPED / KNOWN_FILE])}
MATRIX = [[1.0, 2.0], [3.0, 4.0]]
ANY_ROUTE = {"aclop": False}


def covers(name, case):
    return checker_on(Card(), []).known.covers(ISSUES[name].model_copy(update=ANY_ROUTE), case)


@pytest.mark.parametrize(
    ("tiled", "step", "is_covered"),
    [("grad", 128, True), ("grad", 127, False), ("input", 128, False)],
)
def test_a_lost_copy_needs_one_operand_that_is_tiled_and_has_a_wide_stride(tiled, step, is_covered):
    case = case_of("diff", options={"dim": 0}, input=np.ones((3, 2)), grad=MATRIX)
    case = case.with_operand("grad", strides=Strides((1, 0), (step, 1), (0, 0)))
    case = case.with_operand(tiled, format=29)
    assert covers("npu-copy-from-wide-stride-is-lost", case) == is_covered


@pytest.mark.parametrize(
    ("dim", "index", "is_covered"), [(0, 1, False), (-1, 1, True), (0, -1, True)]
)
def test_index_fill_is_avoided_only_for_what_counts_from_the_end(dim, index, is_covered):
    options = {"dim": dim, "value": 2.0}
    case = case_of("index_fill", options=options, input=MATRIX, index=[index], grad=MATRIX)
    assert covers("npu-index-fill-not-wrapped", case) == is_covered


@pytest.mark.parametrize(("start", "is_covered"), [(0, False), (1, True)])
def test_a_whole_tiled_weight_stays_under_test(start, is_covered):
    case = case_of("inner", input=MATRIX, other=MATRIX, grad=MATRIX)
    case = case.with_operand("other", format=29, strides=Strides((0, 1), (1, 1), (start, 0)))
    assert covers("npu-mm-spoils-transposed-view", case) == is_covered


@pytest.mark.parametrize(
    ("name", "case"),
    [
        (
            "npu-aclop-products-16-bit-steps",
            case_of("addmm", "bfloat16", input=MATRIX, mat1=MATRIX, mat2=MATRIX, grad=MATRIX),
        ),
        (
            "npu-matmul-rounds-each-batch",
            case_of("matmul", "bfloat16", input=[MATRIX] * 2, other=[MATRIX], grad=[MATRIX] * 2),
        ),
    ],
)
def test_a_few_roundings_excuse_no_other_answer(name, case):
    issue = ISSUES[name].model_copy(update={**ANY_ROUTE, "targets": None, "until": {}})
    checker = checker_on(Card(faults={case.op: scaled(1.25, issue.results)}), [issue])
    assert checker.known.covers(issue, case)
    assert checker.check(case, REPLAY).outcome == "failed"
