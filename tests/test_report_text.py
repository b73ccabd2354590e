from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest
from building import case_of

from gradfuzz.model.calling import call
from gradfuzz.model.case import Strides
from gradfuzz.model.failure import Failure
from gradfuzz.model.recipes import Recipe
from gradfuzz.reports.text import call_text, describe, title

WRONG = Failure("wrong-value", "output", "1 of 2 elements")
PAIR = case_of("add_relu", x=[1.0, 2.0], y=[1.0, 2.0], grad=[1.0, 1.0])


@pytest.mark.parametrize(
    ("kind", "result", "expected"),
    [
        ("wrong-value", "output", "wrong output"),
        ("wrong-value", "output.grad", "wrong gradient of output"),
        ("wrong-shape", "output1", "wrong shape of output1"),
        ("wrong-value", "input.grad@again", "wrong gradient of input (again)"),
        ("imprecise", "ws[1].grad2", "imprecise second derivative of ws[1]"),
        ("wrong-value", "output.tangent", "wrong JVP of output"),
        ("mutated-input", "weight", "weight was modified"),
        ("biased", "input.grad", "biased gradient of input"),
        ("accepts-invalid", "forward", "an invalid call is accepted"),
        ("leak", "call", "memory leak"),
        ("crash", "backward", "crash"),
    ],
)
def test_a_title_says_what_went_wrong(kind, result, expected):
    assert title(Failure(kind, result, "")) == expected


def test_values_that_are_not_finite_are_always_shown():
    values = np.linspace(-1, 1, 40).reshape(4, 10)
    values[0, 1], values[2, 3], values[3, 1:7] = nan, nan, -inf
    text = describe(case_of("relu", input=values, grad=np.ones((4, 10))), WRONG, "cpu", {})
    assert "from -1 to 1, nan at [0, 1] and [2, 3], -inf at [3, 1] and 5 more places" in text


def test_a_huge_operand_is_described_without_being_built():
    recipe = Recipe("uniform", placed=((-1, inf),))
    strides = Strides((1, 0), (1, 2), (0, 0))
    case = PAIR.with_operand("x", shape=(2**18, 2**17), values=recipe, strides=strides)
    text = describe(case, WRONG, "cpu", {})
    assert "strides (1, 524288)  uniform from" in text
    assert "some inf" in text


def test_a_property_and_its_earlier_call_are_shown_by_what_differs():
    earlier = replace(PAIR.with_operand("x", format=3), options={"through_fused": True})
    case = replace(PAIR, property_name="repeatable", extras={"earlier": earlier, "times": 2})
    assert describe(case, WRONG, "cpu", {}).splitlines()[5:8] == [
        "  property repeatable",
        "  earlier  add_relu(x, y, through_fused=True) with x float32 (2,) format 3 NC1HWC0",
        "  times    2",
    ]


def test_a_tensor_passed_twice_is_shown_once():
    text = describe(PAIR.with_operand("y", same_as="x"), WRONG, "cpu", {})
    assert "  y     the same tensor as x\n" in text


def test_members_of_a_list_are_one_argument():
    def function(x, bias=None, ws=()):
        return x, ws

    tensors = {"x": [1.0], "ws[0]": [2.0], "ws[1]": [3.0]}
    assert call(function, tensors, {}) == ([1.0], [[2.0], [3.0]])
    case = case_of("mine", **tensors, grad=[1.0])
    assert call_text(function, "f", case) == "f(x, ws=[ws_0, ws_1])"
