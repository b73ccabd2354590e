"""A right formula in 16-bit steps is `imprecise`, in whichever order it takes them."""

from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from building import case_of, kinds
from oracle_checks import Check, changed

from gradfuzz.model.dtypes import rounded
from gradfuzz.model.pytorch import F

WRONG, IMPRECISE = "wrong-value", "imprecise"


def half(values):
    return rounded(np.asarray(values, np.float64), "float16").astype(np.float64)


def multiplied_in_float16(factors):
    return reduce(lambda product, factor: half(product * factor), factors)


def spread(lowest, highest, seed):
    """Values of both signs, with sizes between these powers of ten."""
    random = np.random.default_rng(seed)
    return half(random.choice([-1, 1], 500) * 10 ** random.uniform(lowest, highest, 500))


def test_a_gate_gradient_with_a_subnormal_step_is_imprecise_but_a_doubled_one_is_wrong():
    case = case_of("glu", "float16", input=[6.0, 0.0, -7.0, 0.0], grad=[1e-4, 0.0])
    assert kinds(case, input=[1.19e-7, 0, 7.15e-7, 0]) == [IMPRECISE]
    assert kinds(case, input=[1.19e-7, 0, 2 * 5.46e-7, 0]) == [WRONG]


def test_with_no_subnormal_step_a_gate_gradient_that_is_two_percent_off_is_wrong():
    case = case_of("glu", "float16", input=[6.0, -7.0], grad=[1.0])
    assert kinds(case, input=[9.11e-4, 5.461e-3]) == []
    assert kinds(case, input=[9.11e-4, 5.461e-3 * 1.02]) == [WRONG]


def test_the_factors_of_a_gate_gradient_may_come_in_any_order():
    value, gate, grad = spread(-3, 2, seed=1), spread(-1, 1.2, seed=2), spread(-6, 2, seed=3)
    case = case_of("glu", "float16", input=np.concatenate([value, gate]), grad=grad)
    opening = half(1 / (1 + np.exp(-gate)))
    orders = [
        *permutations([value, grad, opening, half(1 - opening)]),
        *permutations([half(value - half(value * opening)), grad, opening]),
    ]
    for order in orders:
        gradient = np.concatenate([half(opening * grad), multiplied_in_float16(order)])
        assert kinds(case, input=gradient) == [IMPRECISE]


def test_the_factors_of_elus_gradient_may_come_in_any_order():
    x, grad = -np.abs(spread(-1, 1.2, seed=1)), spread(-6, 2, seed=2)
    case = case_of("elu", "float16", {"alpha": 20.0}, input=x, grad=grad)
    for order in permutations([grad, half(np.exp(x)), 20.0]):
        assert kinds(case, input=multiplied_in_float16(order)) == [IMPRECISE]
        assert kinds(case, input=multiplied_in_float16(order) * 1.02) == [WRONG]


@pytest.mark.parametrize("power", [2, 3, 2.0])
def test_a_whole_power_of_a_negative_number_may_be_rounded_before_it_cancels(power):
    def excess(x):
        return (x**power).abs() - 1

    check = Check.of(excess, [-1.01], dtype="float16", fused=True)
    results = {"output": check.results()["output"]}
    assert check.verdicts(results) == {"output": IMPRECISE}
    assert check.verdicts(changed(results, "output", lambda y: y * 1.2)) == {"output": WRONG}


def test_a_batch_norm_that_rounds_its_mean_is_imprecise():
    def batch_norm(x):
        return F.batch_norm(x, None, None, training=True)

    def verdicts(output):
        return check.verdicts({"output": ("float16", np.array(output, np.float32))})

    check = Check.of(batch_norm, [[-0.5], [-0.52]], dtype="float16")
    assert verdicts([[0.9302], [-0.9766]]) == {"output": IMPRECISE}
    assert verdicts([[0.6], [-0.6]]) == {"output": WRONG}
