"""A kink that only the rounding of an option to 16 bits moves is `imprecise`."""

import pytest
from building import case_of, kinds

# The nearest bfloat16 to 0.7 is below it, and the nearest to 0.1 above it.
BELOW_SEVEN_TENTHS, ABOVE_A_TENTH = 0.69921875, 0.10009765625
LIMITS = {"min_val": -0.7, "max_val": 0.7}


@pytest.mark.parametrize("x", [BELOW_SEVEN_TENTHS, -BELOW_SEVEN_TENTHS])
def test_hardtanh_just_inside_a_limit_passes_its_gradient_on(x):
    case = case_of("hardtanh", "bfloat16", LIMITS, input=[x], grad=[1.0])
    assert kinds(case, input=[1.0]) == []
    assert kinds(case, input=[0.0]) == ["imprecise"]
    assert kinds(case, input=[0.5]) == ["wrong-value"]


def test_one_step_further_inside_the_other_branch_is_wrong():
    case = case_of("hardtanh", "bfloat16", LIMITS, input=[0.6953125], grad=[1.0])
    assert kinds(case, input=[0.0]) == ["wrong-value"]


def test_both_passes_of_threshold_are_held_to_the_option_as_given():
    options = {"threshold": 0.1, "value": 5.0}
    case = case_of("threshold", "bfloat16", options, input=[ABOVE_A_TENTH], grad=[1.0])
    assert kinds(case, output=[ABOVE_A_TENTH], input=[1.0]) == []
    assert kinds(case, output=[5.0], input=[0.0]) == ["imprecise", "imprecise"]


def test_so_is_the_step_of_softplus():
    options = {"beta": 1.0, "threshold": 0.1}
    case = case_of("softplus", "bfloat16", options, input=[ABOVE_A_TENTH], grad=[1.0])
    assert kinds(case, input=[1.0]) == []
    assert kinds(case, input=[0.5234375]) == ["imprecise"]


def test_in_float32_an_option_may_be_rounded_as_the_cpu_does():
    case = case_of("hardtanh", "float32", LIMITS, input=[0.699999988079071], grad=[1.0])
    assert kinds(case, input=[0.0]) == []
