from collections import Counter

import numpy as np
import pytest
from building import case_of

from gradfuzz.engine.tally import Tally
from gradfuzz.engine.verdict import Verdict
from gradfuzz.oracle.compare import Comparison
from gradfuzz.targets.messages import Reply

CASE = case_of("prelu", input=[1.0], weight=[1.0], grad=[1.0])


def new_tally():
    return Tally("prelu")


def detectable(*cases, dtype="float32", value=1.0):
    """Each case gives the smallest error that it would have shown, by result."""
    tally = new_tally()
    for errors in cases:
        reply = Reply(results=dict.fromkeys(errors, (dtype, np.full(1, value))))
        comparison = Comparison(informative={"output"}, detectable=errors)
        tally.count(Verdict(CASE, reply=reply, comparison=comparison), [])
    return tally.snapshot().detectable


@pytest.mark.parametrize(
    ("cases", "error"),
    [
        # A case without the weight's gradient says nothing of a fault in it.
        ([{"input.grad": 1e-6}, {"input.grad": 1e-5, "weight.grad": 1e-3}], 1e-3),
        (
            [{"input.grad": 1e-6, "weight.grad": 0.5}, {"input.grad": 0.5, "weight.grad": 1e-5}],
            1e-5,
        ),
        ([{"output": 0.5, "input.grad": 1e-6}], 1e-6),
        ([{"input.grad": 0.0}], 2**-24),
        ([{"input.grad": 1e-6, "weight.grad": np.inf}], 1),
    ],
)
def test_the_error_caught_is_that_of_the_least_sensitive_gradient_at_its_best(cases, error):
    assert detectable(*cases) == {"float32": error}


def test_a_gradient_in_another_dtype_says_nothing_of_this_one():
    assert detectable({"input.grad": 1e-3}, dtype="float16") == {}


def test_a_gradient_that_is_always_zero_has_no_relative_error():
    assert detectable({"input.grad": 1e-6, "weight.grad": np.inf}, value=0.0) == {"float32": 1e-6}


def test_a_property_that_was_not_reached_is_told_from_one_that_does_not_apply():
    tally = new_tally()
    tally.by_property.update(autocast=Counter(), unbiased=Counter())
    tally.declined.add("unbiased")
    assert tally.snapshot().properties == {"autocast": {}, "unbiased": {"not-applicable": 1}}
