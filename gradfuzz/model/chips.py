"""The families of Ascend chips. Those of one family run the same kernels."""

import re
from typing import Literal

Family = Literal["910A", "310P", "310B", "A2", "A3", "950"]

# The names that cards give themselves. A bare "Ascend910B" is a 910A, and "Ascend910B3" an A2.
_NAMES: dict[Family, str] = {
    "910A": r"Ascend910(Premium|Pro)?[AB]",
    "310P": r"Ascend310P\d?",
    "310B": r"Ascend310B\d?",
    "A2": r"Ascend910B\d(C|-\d)?",
    "A3": r"Ascend910_93\d\d",
    "950": r"Ascend950([A-Z]{2}(_\w+)?)?",
}
FAMILIES = tuple(_NAMES)
BEFORE_950 = tuple(family for family in FAMILIES if family != "950")


def family_of(chip: str | None) -> Family | None:
    """None for anything but the name of an Ascend chip."""
    for family, pattern in _NAMES.items():
        if re.fullmatch(pattern, chip or ""):
            return family
    return None
