"""What `assert_gradients_match` takes and returns, beyond one tensor in and one out."""

from collections import namedtuple
from types import SimpleNamespace

import pytest

from gradfuzz import UsageError, assert_gradients_match
from gradfuzz.model.pytorch import F, torch

Pair = namedtuple("Pair", "scale w")


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X, W = values(3, 4), values(3, 4, seed=1)


@pytest.mark.parametrize(
    ("holder", "member", "label"),
    [
        ([W], lambda ws: ws[0], r"args\[1\]\[0\]"),
        ({"a": (2, [W])}, lambda ws: ws["a"][1][0], r"args\[1\]\['a'\]\[1\]\[0\]"),
        (Pair(2.0, W), lambda ws: ws.w, r"args\[1\]\[1\]"),
    ],
)
def test_a_nested_tensor_has_its_gradient_checked(holder, member, label):
    def product(x, ws):
        return x * member(ws)

    assert_gradients_match(product, X, holder)
    with pytest.raises(AssertionError, match=rf"^missing-gradient in {label}\.grad"):
        assert_gradients_match(lambda x, ws: x * member(ws).detach(), X, holder, reference=product)


@pytest.mark.parametrize("holder", [SimpleNamespace(w=[W]), {W}, torch.nn.PReLU()])
def test_a_tensor_that_cannot_be_reached_is_not_skipped(holder):
    with pytest.raises(UsageError, match=r"other\[0\] is a .* would go unchecked"):
        assert_gradients_match(lambda x, other: x * 2, X, other=[holder])


def both(x):
    return x * 2, x.exp()


def test_each_output_is_checked_with_its_own_gradient():
    assert_gradients_match(both, X)
    with pytest.raises(AssertionError, match="wrong-value in output1"):
        assert_gradients_match(lambda x: (x * 2, x.exp() + 1), X, reference=both)
    with pytest.raises(AssertionError, match="output1"):
        assert_gradients_match(lambda x: x * 2, X, reference=both)

    def forgetful(x):
        return x * 2, x.exp().detach()

    assert_gradients_match(forgetful, X, reference=both, grad=(W, None))
    for grad in (None, (W, W), (None, W)):
        with pytest.raises(AssertionError, match=r"args\[0\]\.grad"):
            assert_gradients_match(forgetful, X, reference=both, grad=grad)


def test_an_output_without_an_upstream_gradient_may_get_zeros_or_be_skipped():
    def plain(x, y):
        return x * y, 2 * x

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, slope):
            ctx.save_for_backward(x, y)
            ctx.slope = slope
            return plain(x, y)

        @staticmethod
        def backward(ctx, first, second):
            x, y = ctx.saved_tensors
            return first * y + ctx.slope * second, first * x, None

    x, y = torch.ones(2), torch.tensor([3.0, torch.inf])
    only_second = {"reference": plain, "grad": (None, torch.ones(2))}
    assert_gradients_match(lambda x, y: Fused.apply(x, y, 2), x, y, **only_second)
    assert_gradients_match(lambda x, y: plain(x, y), x, y, **only_second)
    with pytest.raises(AssertionError, match=r"wrong-value in args\[0\]\.grad: 1 of 2"):
        assert_gradients_match(lambda x, y: Fused.apply(x, y, 3), x, y, **only_second)


def largest(x):
    return x.max(-1)


@pytest.mark.parametrize(
    ("grad", "cause"),
    [
        (X[:, 0], "there are 2 outputs"),
        ((X[:, 0],), "grad has 1 entries"),
        ((None, None), "at least one"),
        ((X, None), r"grad has shape \(3, 4\), but the output has \(3,\)"),
        ((None, X[:, 0]), "output1 is int64"),
    ],
)
def test_a_grad_that_does_not_fit_is_bad_usage(grad, cause):
    with pytest.raises(UsageError, match=cause):
        assert_gradients_match(largest, X, grad=grad)


def test_an_index_must_point_at_a_maximum():
    def picking(index):
        return lambda x: (x[:, index], torch.tensor([index]))

    tied = torch.tensor([[5.0, 1.0, 5.0]])
    assert_gradients_match(picking(0), tied, reference=largest)
    assert_gradients_match(picking(2), tied, reference=largest)
    with pytest.raises(AssertionError, match="wrong-value in output1"):
        assert_gradients_match(lambda x: (x[:, 0], torch.tensor([1])), tied, reference=largest)


def test_a_tensor_passed_twice_arrives_as_one():
    def forgets_aliasing(a, b):
        return a * (b.detach() if a is b else b)

    assert_gradients_match(torch.mul, X, X)
    assert_gradients_match(forgets_aliasing, X, X.clone(), reference=torch.mul)
    with pytest.raises(AssertionError, match=r"^wrong-value in args\[0\]\.grad[^\n]*$"):
        assert_gradients_match(forgets_aliasing, X, X, reference=torch.mul)


def test_a_fused_kernel_may_round_only_its_results():
    def stepwise(x):
        return (x + 3) * F.sigmoid(x) - 3 * F.sigmoid(x)

    x = values(64).bfloat16()
    assert_gradients_match(stepwise, x)
    assert_gradients_match(F.silu, x, reference=stepwise, fused=True)
    with pytest.raises(AssertionError, match="in output"):
        assert_gradients_match(stepwise, x, fused=True)


def test_a_fused_kernel_rounds_each_gradient_of_a_tensor_passed_twice():
    def reference(a, b):
        return a * 1.001 - b

    def kernel(a, b):
        return reference(a.float(), b.float()).to(a.dtype)

    # The two gradients all but cancel, after each was written in bf16.
    x = values(8).bfloat16()
    assert_gradients_match(kernel, x, x, reference=reference, fused=True)
    with pytest.raises(AssertionError, match="grad"):
        assert_gradients_match(
            lambda a, b: kernel(a, b.detach()), x, x, reference=reference, fused=True
        )
