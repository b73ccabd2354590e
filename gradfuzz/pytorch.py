"""Public: torch, imported in a way that also works where torch_npu is installed without CANN."""

from gradfuzz.model.pytorch import F, Tensor, torch

__all__ = ["F", "Tensor", "torch"]
