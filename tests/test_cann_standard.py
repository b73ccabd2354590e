"""CANN's precision standard is reported beside our verdict, and never decides it."""

from math import inf, nan

import numpy as np
import pytest
from building import case_of, judge

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.failure import CannStandard
from gradfuzz.model.recipes import Recipe
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.reference import windows
from gradfuzz.reports.text import describe_standard
from gradfuzz.store.casefile import CaseFile


def zeros_for_a_mean(count, dtype):
    case = case_of("l1_loss", dtype, input=np.ones(count), target=np.zeros(count), grad=1.0)
    (failure,) = judge(case, input=np.zeros(count)).failures
    return failure


def standard_of(got, right, dtype="float32"):
    """relu leaves these values as they are."""
    case = case_of("relu", dtype, input=np.array(right, float), grad=np.ones(len(right)))
    (failure,) = judge(case, output=got).failures
    return failure.cann_standard


def test_the_manuals_example():
    failure = zeros_for_a_mean(64, "bfloat16")
    assert failure.kind == "wrong-value"
    assert failure.cann_standard == CannStandard("2026-07-15", 1.0, True, 1 / 64)
    line = "standard 2026-07-15 would pass it: 100% match, largest error 0.0156"
    assert describe_standard(failure.cann_standard) == line


@pytest.mark.parametrize(
    ("dtype", "count"), [("bfloat16", 64), ("float16", 512), ("float32", 65536)]
)
def test_zeros_pass_it_from_a_size_on(dtype, count):
    assert zeros_for_a_mean(count, dtype).cann_standard.passes
    assert not zeros_for_a_mean(count * 7 // 8, dtype).cann_standard.passes


@pytest.mark.parametrize(
    ("wrong", "error", "passes"), [(2, 2.0**-7, True), (3, 2.0**-7, False), (1, 2.0**-6, False)]
)
def test_one_in_a_hundred_may_be_off_up_to_the_cap(wrong, error, passes):
    standard = standard_of([1 + error] * wrong + [1] * (200 - wrong), [1] * 200)
    assert standard == CannStandard("2026-07-15", (200 - wrong) / 200, passes, error)


def test_the_cap_is_32_ulps_of_a_large_value():
    assert standard_of([2.0**23 + 32], [2.0**23]).passes
    assert not standard_of([2.0**23 + 33], [2.0**23]).passes


def test_inf_and_nan_match_only_themselves():
    assert standard_of([inf, nan, 1, 3], [inf, nan, 1, 2]).matched == 0.75
    standard = standard_of([nan] + [1] * 199, [1] * 200)
    assert (standard.max_error, standard.passes) == (None, False)


def test_the_pieces_of_a_large_result_that_pass_are_counted_too():
    shape = (600, 1000)
    operands = (Operand(name, shape, "float32", Recipe("normal", 1)) for name in ("input", "grad"))
    case = Case("relu", tuple(operands), {})
    assert len(list(windows(find_op("relu"), case))) > 1
    expected = Expectation(find_op("relu"), case, lambda: None)
    output = np.maximum(expected.arrays["input"], 0)
    output[-3:] += 0.008
    (failure,) = expected.compare({"output": ("float32", output)}).failures
    assert failure.cann_standard.matched == pytest.approx(0.995)
    assert failure.cann_standard.passes


ZEROS = """
import torch.nn.functional as F

right = F.l1_loss
F.l1_loss = lambda input, target, **options: right(input.detach() + 0 * input, target, **options)
"""


def test_a_finding_that_it_would_pass_still_fails_the_run(here):
    case = case_of("l1_loss", "bfloat16", input=np.full(64, 0.3), target=np.zeros(64), grad=1.0)
    path = here.write("mean.json", CaseFile.of(case).text())
    options = "--target=cpu", "--preload", here.write("zeros.py", ZEROS), "--out=findings"
    done = here.gradfuzz("replay", path, *options)
    assert done.status == 1, done.output
    assert "CANN     standard 2026-07-15 would pass it: 100% match" in done.output
    (finding,) = done.new
    # The case is the user's own, so the error has one digit.
    shared = {"version": "2026-07-15", "matched": 1.0, "max_error": 0.02, "passes": True}
    assert finding["cann_standard"] == shared
