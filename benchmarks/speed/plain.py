"""The baseline: log_softmax under a plain Hypothesis test, as one would write it by hand.

python -m benchmarks.speed.plain EXAMPLES MOST_ELEMENTS prints the seconds that the test took.
"""

import sys
import time
from collections.abc import Callable
from math import prod

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradfuzz.model.dtypes import Array
from gradfuzz.model.pytorch import F, Tensor, torch


def agree(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> None:
    """What a hand-written test does: fp32 against float64, forward and backward."""
    results = []
    for dtype in (torch.float32, torch.float64):
        leaf = x.to(dtype).detach().requires_grad_()
        output = function(leaf)
        results.append((output.detach(), *torch.autograd.grad(output, leaf, grad.to(dtype))))
    for got, expected in zip(*results, strict=True):
        # Loose enough never to fail, so that no time goes into shrinking or messages.
        torch.testing.assert_close(got, expected.float(), rtol=1e-3, atol=1e-2)


def main(examples: int, most_elements: int) -> None:
    # Threads only slow it down on tensors this small.
    torch.set_num_threads(1)
    shapes = hnp.array_shapes(max_dims=4, max_side=16).filter(lambda s: prod(s) <= most_elements)
    arrays = hnp.arrays(np.float32, shapes, elements=st.floats(-10, 10, width=32))

    @seed(1)
    @settings(
        max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(arrays, st.integers(0, 3))
    def test(array: Array, axis: int) -> None:
        x = torch.tensor(array)
        agree(lambda leaf: F.log_softmax(leaf, axis % x.dim()), x, torch.randn_like(x))

    began = time.perf_counter()
    test()
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
