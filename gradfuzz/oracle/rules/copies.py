"""Ops that copy each element to several places, and their gradients, which add the copies up."""

from functools import partial
from typing import Any

import numpy as np

from gradfuzz.oracle.approx import Approx
from gradfuzz.oracle.rules.pooling import by_kernel, copied, summed
from gradfuzz.oracle.rules.table import EXACT, rule


def _added_up(name: str, x: Approx, *options: Any) -> Approx:
    parts = x.value, x.errors, np.abs(x.value), np.ones(x.shape)
    return summed(*(by_kernel(name, part, options) for part in parts))


_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
for _name, _gradient in {"im2col": "col2im", **{pad: f"{pad}_backward" for pad in _PADS}}.items():
    rule(_name, roundings=EXACT)(partial(copied, _name))
    rule(_gradient)(partial(_added_up, _gradient))
