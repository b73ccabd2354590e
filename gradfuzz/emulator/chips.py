"""The chips the emulator can pose as."""

from dataclasses import dataclass

from gradfuzz.model.chips import Family


@dataclass(frozen=True)
class Chip:
    name: str
    family: Family
    has_bfloat16: bool
    saturates: bool
    jit_by_default: bool


CHIP_BY_NAME = {
    chip.name: chip
    for chip in (
        Chip("Ascend910B3", "A2", has_bfloat16=True, saturates=False, jit_by_default=False),
        Chip("Ascend910A", "910A", has_bfloat16=False, saturates=True, jit_by_default=True),
        Chip("Ascend310P3", "310P", has_bfloat16=False, saturates=True, jit_by_default=True),
        Chip("Ascend950", "950", has_bfloat16=True, saturates=False, jit_by_default=False),
    )
}
