"""A hand-written test with gradfuzz's oracle in place of a tolerance. Run it with pytest."""

import pytest

import gradfuzz

# In your own tests, `import torch`. This one also works where torch_npu is installed without CANN.
from gradfuzz.pytorch import F, Tensor, torch


def mean_distance(input: Tensor, target: Tensor) -> Tensor:
    return (input.float() - target.float()).abs().mean().to(input.dtype)


def operands(dtype: torch.dtype) -> list[Tensor]:
    """Add `.npu()` or a format cast here: the assertion takes tensors as they are."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(110, 55, generator=generator).to(dtype) for _ in range(2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_mean_distance_is_l1_loss(dtype: torch.dtype) -> None:
    gradfuzz.assert_gradients_match(mean_distance, *operands(dtype), reference=F.l1_loss)


def test_a_lost_gradient_is_noticed() -> None:
    """The true gradient is so small that an absolute tolerance of 1e-3 would accept zeros."""

    def forgetful(input: Tensor, target: Tensor) -> Tensor:
        return mean_distance(input.detach() + 0 * input, target)

    with pytest.raises(AssertionError, match=r"wrong-value in args\[0\]\.grad"):
        gradfuzz.assert_gradients_match(forgetful, *operands(torch.float16), reference=F.l1_loss)
