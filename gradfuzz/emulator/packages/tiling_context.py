"""The argument of a tiling function, laid out byte for byte as CANN 8.5 and 9.0 do.

A package has CANN's accessors inlined, so it reads these offsets directly. All else is zero.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

from gradfuzz.emulator.errors import NotEmulated

_ND = 2
_MOST_AXES = 25
_SHAPE_BYTES = 248
_TENSOR_BYTES = 752
_WORKSPACE_SLOTS = 16
# The cells in which the function leaves its answers.
_OUTPUT_CELLS = 9
_KEY, _BLOCKS, _DATA, _WORKSPACES = 0, 1, 3, 4


class TensorFacts(NamedTuple):
    dtype: int
    # None for an optional tensor that is absent.
    shape: tuple[int, ...] | None
    address: int


def vector(format: str, values: Sequence[float]) -> bytes:
    """CANN's form of a list, whose elements have this `struct` format."""
    return struct.pack(f"<2Q40x{len(values)}{format}", len(values), len(values), *values)


class TilingContext:
    def __init__(
        self,
        op: str,
        inputs: Sequence[TensorFacts],
        outputs: Sequence[TensorFacts],
        attributes: Sequence[bytes],
        *,
        data_capacity: int,
        deterministic: bool,
    ) -> None:
        # Everything that the context points to.
        self._blocks: list[ctypes.Array[ctypes.c_char]] = []
        self._data = self._block(bytes(data_capacity))
        self._workspaces = self._block(
            struct.pack(f"<2Q40x{8 * _WORKSPACE_SLOTS}x", _WORKSPACE_SLOTS, 0)
        )
        # Any address will do, since the stand-in for the platform has no state.
        platform = self._address(bytes(64))
        tensors = [self._tensor(tensor) for tensor in (*inputs, *outputs)]
        given = [*tensors, 0, platform, 0, int(deterministic)]
        answers = [0] * _OUTPUT_CELLS
        answers[_DATA] = self._address(
            struct.pack("<3Q40x", data_capacity, 0, ctypes.addressof(self._data))
        )
        answers[_WORKSPACES] = ctypes.addressof(self._workspaces)
        cells = [self._block(struct.pack("<Q8x", value)) for value in (*given, *answers)]
        self._answers = cells[len(given) :]

        header = struct.Struct("<3Q8xQ")
        context = self._block(bytes(header.size) + _pointers(list(map(ctypes.addressof, cells))))
        self.address = ctypes.addressof(context)
        first_answer = self.address + header.size + 8 * len(given)
        node = self._node(op, inputs, outputs, attributes)
        header.pack_into(context, 0, len(given), len(answers), node, first_answer)

    @property
    def key(self) -> int:
        return ctypes.c_uint64.from_buffer(self._answers[_KEY]).value

    @property
    def blocks(self) -> int:
        return ctypes.c_uint32.from_buffer(self._answers[_BLOCKS]).value

    @property
    def data(self) -> bytes:
        return self._data.raw

    @property
    def workspace_bytes(self) -> int:
        count, first = struct.unpack_from("<8xQ40xQ", self._workspaces)
        return int(first) if count else 0

    def _block(self, content: bytes) -> ctypes.Array[ctypes.c_char]:
        # The spare zeros end a string, and widen an attribute that is read as a larger type.
        self._blocks.append(ctypes.create_string_buffer(content, len(content) + 8))
        return self._blocks[-1]

    def _address(self, content: bytes) -> int:
        return ctypes.addressof(self._block(content))

    def _tensor(self, tensor: TensorFacts) -> int:
        if tensor.shape is None:
            return 0
        rank = len(tensor.shape)
        if rank > _MOST_AXES:
            raise NotEmulated(f"more than {_MOST_AXES} axes")
        content = bytearray(_TENSOR_BYTES)
        # The logical shape, and then that of the storage.
        for offset in (0, _SHAPE_BYTES):
            struct.pack_into(f"<Q{rank}q", content, offset, rank, *tensor.shape)
        struct.pack_into("<2i", content, 536, _ND, _ND)
        struct.pack_into("<iQ", content, 636, tensor.dtype, tensor.address)
        return self._address(bytes(content))

    def _node(
        self,
        op: str,
        inputs: Sequence[TensorFacts],
        outputs: Sequence[TensorFacts],
        attributes: Sequence[bytes],
    ) -> int:
        name = self._address(op.encode())
        values = self._address(_pointers([self._address(value) for value in attributes]))
        # Only our own stand-in reads this part.
        attribute_list = struct.pack("<2Q", len(attributes), values)
        counts = len(inputs), len(inputs), len(outputs), len(outputs)
        parts = [struct.pack("<7Q24x", name, name, *counts, len(attribute_list))]
        parts += _instances(inputs)
        parts += [struct.pack("<i4x2i128x", each.dtype, _ND, _ND) for each in (*inputs, *outputs)]
        parts += [attribute_list, *_instances(outputs)]
        return self._address(b"".join(parts))


def _instances(tensors: Sequence[TensorFacts]) -> list[bytes]:
    """For each parameter: where its tensors start, and how many it has."""
    return [struct.pack("<2I40x", at, each.shape is not None) for at, each in enumerate(tensors)]


def _pointers(addresses: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(addresses)}Q", *addresses)
