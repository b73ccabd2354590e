"""Random fills. They follow the host's seed, but the draws are NumPy's and not CANN's."""

import numpy as np

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values
from gradfuzz.emulator.registry import Kind, aclnn


def generator(seed: int, offset: int) -> np.random.Generator:
    # Both are unsigned 64-bit numbers that arrive as signed ones.
    return np.random.default_rng([seed % 2**64, offset % 2**64])


@aclnn("InplaceNormal", "inout float float int int", Kind.MOVE)
def normal(x: Values, mean: float, deviation: float, seed: int, offset: int) -> Values:
    return mean + deviation * generator(seed, offset).standard_normal(x.shape)


@aclnn("InplaceUniform", "inout double double int int", Kind.MOVE)
def uniform(x: Values, low: float, high: float, seed: int, offset: int) -> Values:
    return low + (high - low) * generator(seed, offset).random(x.shape, np.float32)


@aclnn("InplaceRandom", "inout int int int int", Kind.MOVE)
def integers(x: Values, low: int, high: int, seed: int, offset: int) -> Values:
    require(low < high, f"there is no integer from {low} up to {high}")
    return generator(seed, offset).integers(low, high, x.shape)


@aclnn("InplaceBernoulli", "inout scalar int int", Kind.MOVE)
def bernoulli(x: Values, probability: float, seed: int, offset: int) -> Values:
    return generator(seed, offset).random(x.shape) < probability
