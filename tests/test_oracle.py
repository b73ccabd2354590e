from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest
from building import case_of, drawn, eager, judge, kinds

from gradfuzz.catalog import find_op, select_ops
from gradfuzz.model.case import Case, Operand, is_output
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.reference import Reference, windows
from gradfuzz.store.needs import has_non_finite, largest_magnitude

OPS = [op.name for op in select_ops(None)]
WRONG = ["wrong-value"]


def moderate(name):
    """Where PyTorch's own float64 kernels are sound: not on empty input, nor far out."""
    op = find_op(name)
    for case in drawn(name, 120, 2048 if "masked" in name else 400):
        arrays = arrays_of(op, case)
        finite = not has_non_finite(arrays) and largest_magnitude(arrays) < 200
        if finite and all(operand.elements for operand in case.operands):
            yield case, Reference(op, case, arrays)


@pytest.mark.parametrize("name", OPS)
def test_the_reference_is_eager_float64(name):
    checked = 0
    for case, reference in moderate(name):
        for result, expected in eager(case, torch.float64).items():
            ours = reference.results[result]
            close = np.isclose(ours.value, expected, rtol=1e-6, atol=1e-9, equal_nan=True)
            assert (close | ~np.isfinite(ours.errors)).all(), (case, result)
        checked += 1
    assert checked >= 30


@pytest.mark.parametrize("name", OPS)
def test_a_few_ulps_are_beyond_the_bound(name):
    ulps = {"float32": 32 * 2.0**-23, "float16": 8 * 2.0**-10, "bfloat16": 8 * 2.0**-7}
    caught, parts = set(), {True}
    for case, reference in moderate(name):
        if any(operand.requires_grad for operand in case.inputs):
            parts.add(False)
        for result, expected in reference.results.items():
            with np.errstate(all="ignore"):
                shift = ulps[case.dtype] * 2.0 ** np.floor(np.log2(np.abs(expected.value)))
            if (shift > expected.errors).any():
                caught.add((case.dtype, is_output(result)))
    assert caught == {(dtype, part) for dtype in find_op(name).dtypes for part in parts}


def test_zeros_do_not_pass_for_the_gradient_of_a_mean():
    shape = (11, 13, 12, 32)
    case = case_of("l1_loss", input=np.ones(shape), target=np.zeros(shape), grad=1.0)
    assert kinds(case, input=np.full(shape, 1 / np.prod(shape))) == []
    assert kinds(case, input=np.zeros(shape)) == WRONG


def test_form_is_checked_before_values():
    case = case_of("relu", input=[1.0], grad=[1.0])
    expectation = Expectation(find_op(case.op), case, lambda: None)
    expectation.prepare()
    results = {"output": ("float16", np.array([7.0])), "input.grad": ("float16", np.array([[7.0]]))}
    failures = expectation.compare(results, saturates=False).failures
    assert [failure.kind for failure in failures] == ["wrong-dtype", "wrong-shape"]
    (missing,) = expectation.compare({"input.grad": None}, saturates=False).failures
    assert missing.kind == "missing-gradient"


def test_a_near_miss_is_imprecise():
    case = case_of("glu", input=[2.0, 0.0], grad=[1.0])
    assert kinds(case, output=[1 + 2**-23]) == []
    assert kinds(case, output=[1 + 2**-12]) == ["imprecise"]
    assert kinds(case, output=[1 + 2**-9]) == WRONG


def test_an_exact_kink_must_follow_the_cpu():
    assert kinds(case_of("relu", input=[0.0], grad=[1.0]), input=[1]) == WRONG
    tie = case_of("l1_loss", "float16", input=[0.3], target=[0.3], grad=1.0)
    assert kinds(tie, input=[0]) == []
    assert kinds(tie, input=[1]) == WRONG
    margin = case_of("multi_margin_loss", input=[[1.0, 0.0]], target=[0], grad=1.0)
    assert kinds(margin, input=[[-0.5, 0.5]]) == WRONG


def test_a_doubtful_kink_takes_either_branch_and_nothing_else():
    options = {"threshold": 0.1, "value": 0.0}
    case = case_of("threshold", "float32", options, input=[0.1, 0.1], grad=[4.0, 4.0])
    assert kinds(case, input=[0, 4]) == []
    assert kinds(case, input=[0, 2]) == WRONG


@pytest.mark.parametrize(
    ("op", "options", "right", "other"),
    [
        ("relu", {}, 4, 0),
        ("threshold", {"threshold": 0.1, "value": 0.0}, 4, 0),
        ("hardsigmoid", {}, 0, 4 / 6),
        ("leaky_relu", {"negative_slope": 0.25}, 1, 4),
    ],
)
def test_nan_takes_the_branch_that_all_of_the_cpu_takes(op, options, right, other):
    case = case_of(op, "float16", options, input=[nan], grad=[4.0])
    assert kinds(case, input=[right]) == []
    assert kinds(case, input=[other]) == WRONG


def test_nan_takes_either_branch_where_scalar_and_vector_code_differ():
    case = case_of("hardtanh", input=[nan, nan], grad=[4.0, 4.0])
    assert kinds(case, input=[0, 4]) == []
    assert kinds(case, input=[0, 2]) == WRONG


def test_a_sum_may_mix_branches():
    operands = {"grad_output": 1.0, "input": [0.1] * 3, "grad": [1.0, 1.0, 1.0]}
    case = case_of("threshold_backward", options={"threshold": 0.1}, **operands)
    assert kinds(case, grad_output=2) == []
    assert kinds(case, grad_output=100) == WRONG


def test_inf_and_nan_from_the_input_must_agree():
    case = case_of("log_softmax", options={"dim": 0}, input=[-inf, 0.0], grad=[1.0, 1.0])
    assert kinds(case, output=[-inf, 0]) == []
    assert kinds(case, output=[nan, 0]) == WRONG
    assert kinds(case, output=[-1e38, 0]) == WRONG
    assert kinds(case_of("relu", input=[nan], grad=[1.0]), output=[0]) == WRONG


def test_overflow_is_a_finding_where_the_result_fits():
    fits = case_of("soft_margin_loss", "float16", input=[-12.0], target=[1.0], grad=1.0)
    assert kinds(fits.with_operand("target", requires_grad=False), output=inf) == WRONG
    too_large = case_of("mse_loss", "float16", input=[300.0], target=[0.0], grad=1.0)
    assert kinds(too_large, output=inf) == []
    assert kinds(too_large, output=65504) == WRONG
    assert kinds(too_large, output=65504, saturates=True) == []


def test_overflow_between_two_kernels_excuses_what_follows():
    case = case_of("l1_loss", "float16", input=[6e4, 0.0], target=[-6e4, 0.0], grad=1.0)
    assert kinds(case, output=inf) == kinds(case, output=6e4) == []


def test_a_pass_that_zeros_would_share_is_uninformative():
    assert not judge(case_of("relu", input=[-1.0], grad=[1.0]), output=[0], input=[0]).informative
    assert judge(case_of("relu", input=[1.0], grad=[1.0]), output=[1], input=[1]).informative


def test_a_long_sum_may_be_serial_in_fp32_but_not_in_fp16():
    values = np.full(10_000, 0.1, np.float32)
    case = case_of("l1_loss", options={"reduction": "sum"}, input=values, target=0.0, grad=1.0)
    assert kinds(case, output=np.cumsum(values)[-1]) == []
    assert kinds(case, output=np.cumsum(values.astype(np.float16))[-1]) == WRONG


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_pieces_find_one_wrong_element_among_two_million(dim):
    shape = (8, 513, 512)
    operands = (
        Operand("input", shape, "float32", Recipe("normal", 1), requires_grad=True),
        Operand("grad", shape, "float32", Recipe("normal", 2)),
    )
    case = Case("log_softmax", operands, {"dim": dim})
    op, right = find_op(case.op), eager(case, torch.float32)["input.grad"]
    assert len(list(windows(op, case))) > 1
    assert list(windows(replace(op, coupled_axes=None), case)) == [()]
    assert kinds(case, input=right) == []
    right[7, 512, 17] += 0.01
    (failure,) = judge(case, input=right).failures
    assert np.argwhere(failure.wrong).tolist() == [[7, 512, 17]]
    assert failure.elements[0].index == (7, 512, 17)


def test_a_probability_rounded_before_the_subtraction_is_caught():
    case = case_of("cross_entropy", "bfloat16", input=[[7.0, 0.0]], target=[0], grad=1.0)
    assert kinds(case, input=[[-9.11e-4, 9.11e-4]]) == []
    assert kinds(case, input=[[0, 9.11e-4]]) == ["imprecise"]
