"""Ops that move elements, but also scale, combine or round them."""

import numpy as np
import pytest
from oracle_checks import Check, changed, normal

from gradfuzz import assert_gradients_match
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.pytorch import F, torch

pytestmark = pytest.mark.filterwarnings("ignore:The reduce argument of torch.scatter")

ROWS = torch.tensor([2, 0, 1])
PLACES = torch.tensor([[1, 0, 3, 2], [0, 2, 1, 3], [3, 1, 2, 0]])


def scatter_reducing(reduce, source=None):
    """PyTorch has no derivative for these, so they are a factor that needs none."""

    def function(x, y):
        given = y.detach() if source is None else source
        return x.detach().scatter(1, PLACES, given, reduce=reduce) * y

    return function


REFERENCES = {
    "index_add": lambda x, y: x.index_add(0, ROWS, y),
    "index_add, subtracting": lambda x, y: x.index_add(0, ROWS, y, alpha=-1),
    "index_add, scaled down": lambda x, y: x.index_add(0, ROWS, y, alpha=0.001),
    "index_add in place": lambda x, y: x.clone().index_add_(0, ROWS, y, alpha=-2.3),
    "scatter, adding": scatter_reducing("add"),
    "scatter, multiplying": scatter_reducing("multiply"),
    "scatter, adding a number": scatter_reducing("add", 0.3),
    "scatter, multiplying by a number": scatter_reducing("multiply", -0.3),
    "scatter of a fraction": lambda x, y: x.scatter(1, PLACES[:, :2], 0.1),
    "scatter of a large whole number": lambda x, y: x.clone().scatter_(1, PLACES[:, :2], 2**12 + 1),
    "masked_fill with a large whole number": lambda x, y: x.masked_fill(PLACES > 1, -10001),
    "clamp to a large whole number": lambda x, y: x.clamp(min=2**12 + 1),
    "padding with a fraction": lambda x, y: F.pad(x, (1, -1), value=0.1),
    "slice_scatter that casts": lambda x, y: x.slice_scatter(y[:2].float() / 3, 0, 1),
}
# The least error of scale that must show. It is a few roundings in each dtype.
CAUGHT = {"float32": 2e-6, "float16": 8e-3, "bfloat16": 6e-2}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", REFERENCES)
def test_the_cpu_passes_and_a_few_roundings_more_do_not(name, dtype):
    check = Check.of(REFERENCES[name], normal((3, 4), 1), normal((3, 4), 2), dtype=dtype)
    results = check.results()
    assert check.verdicts(results) == {}
    scaled = changed(results, "output", lambda output: output * (1 + CAUGHT[dtype]))
    assert "output" in check.verdicts(scaled)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.index_add(0, ROWS[1:2], y, alpha=-1),
        lambda x, y: x.index_add(0, ROWS[1:2], y, alpha=0.001),
        lambda x, y: x.scatter(0, ROWS[1:2], y, reduce="add"),
    ],
)
def test_the_assertion_passes_on_one_element(function):
    assert_gradients_match(function, torch.tensor([0.1]), torch.tensor([0.7]))


def test_a_tensor_without_a_derivative_leaves_the_others_checked():
    def function(x, y, weight):
        return x.scatter(0, ROWS[1:2], y, reduce="add") * weight

    def detached(x, y, weight):
        return function(x, y, weight.detach())

    with pytest.raises(AssertionError, match=r"missing-gradient in args\[2\]"):
        assert_gradients_match(detached, *torch.ones(3, 1), reference=function)


@pytest.mark.parametrize("name", ["scatter of a fraction", "padding with a fraction"])
def test_elements_that_are_only_moved_must_still_be_exact(name):
    check = Check.of(REFERENCES[name], normal((3, 4), 1), normal((3, 4), 2))

    def next_up(output):
        return np.where(output == np.float32(0.1), output, np.nextafter(output, np.inf))

    assert check.verdicts(changed(check.results(), "output", next_up)) == {"output": "imprecise"}


def test_a_running_total_may_overflow_only_if_its_terms_can():
    def total(x, y):
        return x.scatter_add(0, torch.tensor([0, 0]), y)

    infinite = {"output": ("float32", np.array([np.inf], np.float32))}
    assert Check.of(total, [3e38], [3e38, -3e38]).verdicts(infinite) == {}
    assert Check.of(total, [1e38], [1e38, -1e38]).verdicts(infinite) == {"output": "wrong-value"}
