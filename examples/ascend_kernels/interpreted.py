"""Tells an op file whether its kernels will be interpreted, and so need smaller cases.

Cases are drawn in the fuzzer, which the preload never touches.
"""

import os
from importlib import metadata

# Without Triton-Ascend nothing can compile these kernels.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" or not any(
    metadata.distributions(name="triton-ascend")
)
