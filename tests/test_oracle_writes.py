"""Writes in place, through views and by repeated indices."""

import numpy as np
import pytest
from oracle_checks import Check, changed, normal

from gradfuzz import UsageError, assert_gradients_match
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.pytorch import torch

REPEATED = torch.tensor([2, 0, 2])


def into_a_slice(x, y):
    result = x.clone()
    result[1:, ::2] = y[:2, :2] * 3
    return result


def seen_through_an_older_view(x, y):
    base = x * 2
    view = base.t()[1:]
    base[0].mul_(y[0])
    return view + 1


def into_a_copy_of_a_view(x, y):
    base = x * 2
    base.t().contiguous().add_(y.t())
    base.t().reshape(-1).zero_()
    return base


def through_a_view_that_needs_the_strides(x, y):
    base = x.t() * 2
    base.t().view(-1)[3:7].add_(y[0])
    return base


def into_zeros(x, y):
    result = torch.zeros(4, 4, dtype=x.dtype)
    result[:3].index_add_(0, REPEATED, x)
    result[3] = y[0]
    return result


def by_a_mask(x, y):
    result = x.clone()
    result[y > 0] = y[y > 0].sin()
    result[x < -1] = 0.1
    return result


def with_a_cast(x, y):
    return x.clone().copy_(y[0].float() / 3) * x


WRITES = [
    into_a_slice,
    seen_through_an_older_view,
    into_a_copy_of_a_view,
    through_a_view_that_needs_the_strides,
    into_zeros,
    by_a_mask,
    with_a_cast,
    lambda x, y: x.clone().addcmul_(x, y).cumsum_(1),
    lambda x, y: x[1:].as_strided((3, 2), (1, 2)) * y[0, 0].detach().item(),
]
CAUGHT = {"float32": 1e-5, "float16": 2e-2, "bfloat16": 0.15}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", WRITES)
def test_the_cpu_passes_and_an_error_of_scale_does_not(function, dtype):
    check = Check.of(function, normal((3, 4), 1), normal((3, 4), 2), dtype=dtype)
    results = check.results()
    assert check.verdicts(results) == {}
    for name in ("output", "x0.grad"):
        assert name in check.verdicts(changed(results, name, lambda a: a * (1 + CAUGHT[dtype])))


def test_a_write_into_a_tensor_from_outside_is_named():
    outside = torch.zeros(2)
    with pytest.raises(UsageError, match="copy_ into a tensor that was made outside"):
        assert_gradients_match(lambda x: outside.copy_(x.detach()) * x, torch.ones(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.index_put((REPEATED,), y),
        lambda x, y: x.index_copy(0, REPEATED, y),
        lambda x, y: x.scatter(0, REPEATED, y),
        lambda x, y: x.put(REPEATED, y),
    ],
)
def test_any_of_several_writes_may_win_but_one_must(function):
    check = Check.of(function, [50.0, 60.0, 70.0], [1.0, 2.0, 3.0])

    def verdict(*output):
        return check.verdicts({"output": ("float32", np.array(output, np.float32))})

    assert verdict(2, 60, 3) == verdict(2, 60, 1) == {}
    assert verdict(2, 60, 70) == verdict(3, 60, 3) == {"output": "wrong-value"}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, index: x.index_put((index,), y, accumulate=True),
        lambda x, y, index: x.index_add(0, index, y),
        lambda x, y, index: x.put(index, y, accumulate=True),
        lambda x, y, index: x.scatter_reduce(0, index, y, "sum"),
        lambda x, y, index: x.index_reduce(0, index, y, "prod"),
        lambda x, y, index: x[index] * y,
    ],
)
def test_a_lost_repeat_of_an_index_is_wrong(function, dtype):
    index = torch.tensor([1, 0, 1, 1, 1, 1])
    x, y = np.array([1.3, 1.7]), np.linspace(1.4, 1.9, 6)
    check = Check.of(lambda x, y: function(x, y, index), x, y, dtype=dtype)
    assert check.verdicts() == {}
    results = check.results(lambda x, y: function(x, y, index.where(torch.arange(6) != 3, 0)))
    name = "output" if results["output"][1].size == 2 else "x0.grad"
    assert check.verdicts(results)[name] == "wrong-value"
