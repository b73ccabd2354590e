"""The emulator's access to device memory, exercised on NumPy buffers."""

import numpy as np
import pytest

from gradfuzz.emulator import dtypes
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
