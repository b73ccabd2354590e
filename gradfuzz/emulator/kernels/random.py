"""Random fills and dropout. The draws follow the host's seed, but are NumPy's and not CANN's."""

import math

import numpy as np

from gradfuzz.emulator.errors import require
from gradfuzz.emulator.kernels.common import Values, joint_shape, wide
from gradfuzz.emulator.operands import Operand
from gradfuzz.emulator.registry import Kind, aclnn

_MASK_BLOCK_BITS = 128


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
@aclnn("InplaceBernoulliTensor", "inout tensor int int", Kind.MOVE)
def bernoulli(x: Values, probability: Values, seed: int, offset: int) -> Values:
    return generator(seed, offset).random(x.shape) < probability


@aclnn("NormalTensorTensor", "tensor tensor int int out", Kind.MOVE)
@aclnn("NormalTensorFloat", "tensor float int int out", Kind.MOVE)
@aclnn("NormalFloatTensor", "float tensor int int out", Kind.MOVE)
def normal_around(mean: Values, deviation: Values, seed: int, offset: int) -> Values:
    return mean + deviation * generator(seed, offset).standard_normal(joint_shape(mean, deviation))


@aclnn("NormalFloatFloat", "float float int int out", Kind.RAW)
def normal_fill(mean: float, deviation: float, seed: int, offset: int, out: Operand) -> None:
    out.write(normal_around(np.full(out.shape, mean), deviation, seed, offset))


@aclnn("SimThreadExponential", "inout _int double int int", Kind.MOVE)
def exponential(x: Values, rate: float, seed: int, offset: int) -> Values:
    return generator(seed, offset).exponential(1 / rate, x.shape)


@aclnn("Randperm", "int int int out", Kind.MOVE)
def permutation(count: int, seed: int, offset: int) -> Values:
    return generator(seed, offset).permutation(count)


@aclnn("Multinomial", "tensor int bool int int out", Kind.MOVE)
def multinomial(weights: Values, count: int, replace: bool, seed: int, offset: int) -> Values:
    require(replace or count <= weights.shape[-1], "there are more draws than categories")
    # Each category arrives after a time that is exponential in its weight, and the first wins.
    races = count if replace else 1
    shape = (*weights.shape[:-1], races, weights.shape[-1])
    times = generator(seed, offset).exponential(size=shape) / weights[..., np.newaxis, :]
    return times.argmin(-1) if replace else times[..., 0, :].argsort(-1)[..., :count]


def _draw_mask(length: int, probability: float, seed: int, offset: int) -> Values:
    """`length` bytes with a bit for each element, lowest first. A set bit keeps its element."""
    kept = generator(seed, offset).random(8 * length, np.float32) >= probability
    return np.packbits(kept, bitorder="little")


def kept_by(mask: Values, shape: tuple[int, ...]) -> Values:
    """Which elements of a tensor of `shape` a dropout mask keeps."""
    count = math.prod(shape)
    require(mask.dtype == np.uint8, "the mask does not hold bytes")
    require(8 * mask.size >= count, f"a mask of {mask.size} bytes is too short for shape {shape}")
    return np.unpackbits(mask.ravel(), count=count, bitorder="little").reshape(shape).astype(bool)


@aclnn("DropoutGenMask", "ints double int int out", Kind.RAW)
@aclnn("DropoutGenMaskV2", "ints double int int _dtype out", Kind.RAW)
def dropout_mask(
    shape: list[int], probability: float, seed: int, offset: int, out: Operand
) -> None:
    length = math.prod(out.shape)
    require(8 * length >= math.prod(shape), f"{length} bytes are too few for shape {shape}")
    out.write(_draw_mask(length, probability, seed, offset).reshape(out.shape))


@aclnn("DropoutDoMask", "tensor tensor double out")
def apply_dropout_mask(x: Values, mask: Values, probability: float) -> Values:
    require(0 <= probability <= 1, f"{probability} is not a probability")
    scale = 1 / (1 - probability) if probability < 1 else 0.0
    return wide(x) * (kept_by(mask, x.shape) * scale)


@aclnn("DropoutV3Grad", "tensor tensor double out")
def dropout_backward(grad: Values, mask: Values, scale: float) -> Values:
    return np.where(kept_by(mask, grad.shape), wide(grad) * scale, 0.0)


@aclnn("DropoutV3", "tensor _tensor double int int out out")
def dropout(x: Values, probability: float, seed: int, offset: int) -> tuple[Values, Values]:
    blocks = -(-x.size // _MASK_BLOCK_BITS)
    mask = _draw_mask(blocks * _MASK_BLOCK_BITS // 8, probability, seed, offset)
    return apply_dropout_mask(x, mask, probability), mask
