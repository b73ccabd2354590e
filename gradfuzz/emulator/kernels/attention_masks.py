"""Which scores an attention mask hides, under each of CANN's sparse modes."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from gradfuzz.emulator.errors import NotEmulated, require
from gradfuzz.emulator.kernels.common import Values, expand

_DEFAULT, _ALL, _TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX, _COMPRESSED_PREFIX = range(7)
_SIDE = 2048


@cache
def _compressed(with_prefix: bool) -> Values:
    """The mask that must be passed where the mode says what is hidden, whatever the lengths."""
    triangle = ~np.tri(_SIDE, dtype=bool)
    halves = np.broadcast_to(np.arange(_SIDE) >= _SIDE // 2, (_SIDE // 2, _SIDE))
    return np.concatenate([triangle, halves]) if with_prefix else triangle


def hidden_scores(
    mask: Values,
    shape: Sequence[int],
    mode: int,
    band: tuple[int, int],
    prefix: Sequence[int],
    packed: bool,
) -> Values:
    """`band` is how many steps a query sees before and after its own."""
    if mask is None:
        return False
    if mode not in range(7):
        raise NotEmulated(f"sparse mode {mode}")
    batch, _, queries, keys = shape
    before, after = band
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    ahead_of_last = ahead - (keys - queries)
    if mode in (_DEFAULT, _ALL, _PREFIX):
        # Packed sequences share the top left corner of one mask.
        mask = mask[..., :queries, :keys] if packed else mask
        require(mask.shape[-2:] == (queries, keys), f"the mask has shape {mask.shape}")
        hidden = expand(mask != 0, shape)
        if mode == _DEFAULT:
            # A card skips the tiles outside the band, whatever the mask says of them.
            outside = (ahead > after) | (-ahead > before)
            require(hidden[..., outside].all(), "the mask shows scores outside the band")
        return hidden
    expected = _compressed(mode == _COMPRESSED_PREFIX)
    is_compressed = mask.size == expected.size and np.array_equal(mask.squeeze(), expected)
    require(is_compressed, f"sparse mode {mode} takes a fixed mask of shape {expected.shape}")
    if mode == _TOP_LEFT:
        return ahead > 0
    if mode == _BOTTOM_RIGHT:
        return ahead_of_last > 0
    if mode == _BAND:
        return (ahead_of_last > after) | (-ahead_of_last > before)
    require(len(prefix) == batch, "there is not one prefix for each sequence")
    require(max(prefix, default=0) <= keys, "a prefix is longer than the keys")
    return (ahead_of_last > 0) & (np.arange(keys) >= np.reshape(prefix, (batch, 1, 1, 1)))
