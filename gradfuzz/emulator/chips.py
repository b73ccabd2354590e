"""The chips the emulator can pose as."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    has_bfloat16: bool
    saturates: bool
    jit_by_default: bool


CHIP_BY_NAME = {
    chip.name: chip
    for chip in (
        Chip("Ascend910B3", has_bfloat16=True, saturates=False, jit_by_default=False),
        Chip("Ascend910A", has_bfloat16=False, saturates=True, jit_by_default=True),
        Chip("Ascend310P3", has_bfloat16=False, saturates=True, jit_by_default=True),
    )
}
