"""The emulator's access to device memory, exercised on NumPy buffers."""

import numpy as np
import pytest
from emulator_process import needs_emulator, output_of, spawn

from gradfuzz.emulator import dtypes, layouts
from gradfuzz.emulator.errors import InconsistentCall
from gradfuzz.emulator.operands import Operand


def operand(memory, shape, storage_shape=None, storage_format=2, **view):
    storage_shape = memory.shape if storage_shape is None else storage_shape
    address = memory.ctypes.data
    return Operand(0, 0, storage_format, shape, storage_shape, address, memory.nbytes, **view)


def test_writes_go_through_strides():
    memory = np.zeros(5, np.float32)
    operand(memory, (2,), strides=(2,), offset=1).write(np.array([7.0, 8.0]))
    assert memory.tolist() == [0, 7, 0, 8, 0]


@pytest.mark.parametrize(
    ("description", "problem"),
    [
        ({"shape": (5,), "storage_shape": (5,)}, "outside a buffer of 4"),
        ({"shape": (2,), "strides": (3,), "offset": 1}, "outside a buffer of 4"),
        ({"shape": (2,), "strides": (1,), "offset": -1}, "outside a buffer of 4"),
        ({"shape": (2,), "strides": (-1,)}, "stride is negative"),
        ({"shape": (2,), "storage_format": 3}, "contradicts shape"),
        ({"shape": (1, 1, 1, 1, 1), "storage_format": 4}, "cannot hold shape"),
    ],
)
def test_contradictory_descriptions_are_refused(description, problem):
    memory = np.zeros(4, np.float32)
    with pytest.raises(InconsistentCall, match=problem):
        operand(memory, **description).read()


def test_a_result_of_another_shape_is_refused():
    memory = np.zeros(6, np.float32)
    with pytest.raises(InconsistentCall, match="the result has shape"):
        operand(memory, (2, 3)).write(np.ones((3, 2)))


def test_bfloat16_rounds_to_nearest_even():
    half_ulp = 2.0**-8
    values = np.array([1 + half_ulp, 1 + 3 * half_ulp, -3.4e38, np.nan], np.float32)
    rounded = dtypes.decode(dtypes.encode(values, dtypes.BFLOAT16), dtypes.BFLOAT16)
    assert np.array_equal(rounded, [1, 1 + 4 * half_ulp, -np.inf, np.nan], equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 17, 2, 5), (17, 3, 16, 33), (16, 32, 15, 1)])
@pytest.mark.parametrize("storage_format", [3, 4, 29])
def test_axes_shorter_than_a_tile_are_stored_as_if_padded_with_zeros(storage_format, shape):
    tiling = layouts.tiling(storage_format, shape, 4)
    values = np.arange(1.0, np.prod(shape) + 1).reshape(shape)
    padded = np.zeros(tiling.padded)
    padded[tuple(map(slice, shape))] = values
    storage = np.full(tiling.storage_shape, np.nan)
    tiling.pack(values, storage)
    assert np.array_equal(
        storage.ravel(), padded.reshape(tiling.split).transpose(tiling.order).ravel()
    )
    assert np.array_equal(tiling.unpack(storage), values)
    # A kernel that moves data may have one buffer for its input and its output.
    tiling.pack(tiling.unpack(storage), storage)
    assert np.array_equal(tiling.unpack(storage), values)


@needs_emulator
def test_the_shim_converts_every_half_and_every_tie_as_numpy_does():
    code = """
        from gradfuzz import emulator
        emulator.start()
        import numpy as np
        from gradfuzz.emulator import halves

        every = np.arange(2**16, dtype=np.uint16).view(np.float16)
        wide = every.astype(np.float32)
        # An odd count, and a view, so that the tail and the copy are tried too.
        others = np.concatenate([wide, (wide[1:] + wide[:-1]) / 2, wide * np.float32(1.001)])[::-1]
        print(np.array_equal(halves.widened(every), wide, equal_nan=True))
        print(np.array_equal(halves.narrowed(others), others.astype(np.float16), equal_nan=True))
    """
    assert output_of(spawn(code)).split() == ["True", "True"]
