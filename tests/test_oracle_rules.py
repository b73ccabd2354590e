"""What a reference may use: the CPU's kernel passes, and one that is 0.1% off does not."""

from functools import partial

import numpy as np
import pytest
from oracle_checks import Check, changed, normal

from gradfuzz.model.pytorch import F, torch
from gradfuzz.oracle.rules import smooth

IMAGE, HEADS, GRID = (2, 3, 7, 9), (2, 2, 7, 8), (2, 4, 5, 2)
INDEX = torch.tensor([[0, 1, 1, 2, 0, 1, 1]] * 3)
# The third query sees no key at all.
VISIBLE = (torch.arange(49).reshape(7, 7) % 3 > 0) & (torch.arange(7)[:, None] != 2)
attention = F.scaled_dot_product_attention

REFERENCES = {
    "causal attention": (partial(attention, is_causal=True), HEADS, HEADS, HEADS),
    "masked attention": (partial(attention, attn_mask=VISIBLE, scale=0.3), HEADS, HEADS, HEADS),
    "grouped attention": (partial(attention, enable_gqa=True), (2, 4, 7, 8), HEADS, HEADS),
    "unbatched attention": (attention, *[HEADS[2:]] * 3),
    "prod": (lambda x: x.prod(1), (3, 6)),
    "floor": (lambda x: (3 * x).floor() * x, IMAGE),
    "round": (lambda x: (x.round() + x.ceil() + x.trunc()) * x, IMAGE),
    "atan2": (torch.atan2, IMAGE, IMAGE),
    "topk": (lambda x: (0.3 * x).topk(3, 2, largest=False, sorted=False), IMAGE),
    "sort": (lambda x: x.sigmoid().sort().values, (3, 40)),
    "stable sort": (lambda x: x.sort(dim=2, stable=True, descending=True), IMAGE),
    "min": (lambda x: x.min(1), IMAGE),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, 1, dilation=2, return_indices=True), IMAGE),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, (3, 4), True), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), IMAGE),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    "conv2d": (partial(F.conv2d, stride=2, padding=1), IMAGE, (4, 3, 3, 3), (4,)),
    "grouped conv2d": (partial(F.conv2d, dilation=2, groups=3), IMAGE, (6, 1, 3, 3)),
    "conv_transpose2d": (partial(F.conv_transpose2d, stride=2), IMAGE, (3, 2, 3, 3)),
    "grid_sample 3-D": (partial(F.grid_sample, align_corners=True), (1, *IMAGE), (1, 2, 3, 4, 3)),
}
for how in ("sum", "mean", "prod", "amax", "amin"):
    scatter = partial(torch.scatter_reduce, reduce=how, include_self=how in ("sum", "amax"))
    REFERENCES[f"scatter_reduce {how}"] = (
        lambda x, y, f=scatter: f(x, 1, INDEX, y),
        (3, 4),
        (3, 7),
    )
for how in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
    REFERENCES[f"interpolate {how}"] = (partial(F.interpolate, scale_factor=1.7, mode=how), IMAGE)
for how in ("bilinear", "bicubic", "nearest"):
    for padding in ("zeros", "border", "reflection"):
        sample = partial(F.grid_sample, mode=how, padding_mode=padding, align_corners=False)
        REFERENCES[f"grid_sample {how} {padding}"] = (sample, IMAGE, GRID)


def check_of(name, prepare, dtype="float32"):
    function, *shapes = REFERENCES[name]
    inputs = [prepare(normal(shape, seed), seed) for seed, shape in enumerate(shapes)]
    return Check.of(lambda *tensors: function(*tensors), *inputs, dtype=dtype)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_bound_is_sound_and_tight(name):
    check = check_of(name, lambda values, position: values)
    results = check.results()
    assert check.verdicts(results) == {}
    for result, (dtype, array) in results.items():
        if dtype == "float32" and array.any():
            assert result in check.verdicts(changed(results, result, lambda x: x * 1.001))


@pytest.mark.parametrize("name", REFERENCES)
def test_ties_kinks_and_non_finite_values_raise_no_alarm(name):
    def halves(values, position):
        return np.round(2 * values) / 2

    def spoilt(values, position):
        if position == 0:
            values.flat[[1, 5, 10]] = np.nan, np.inf, -np.inf
        return values

    assert check_of(name, halves).verdicts() == {}
    assert check_of(name, spoilt).verdicts() == {}


@pytest.mark.parametrize("name", [name for name in REFERENCES if "nearest" not in name])
def test_the_cpu_is_at_worst_imprecise_in_float16(name):
    verdicts = check_of(name, lambda values, position: values, "float16").verdicts()
    assert set(verdicts.values()) <= {"imprecise"}


def test_hardswish_has_the_kinks_of_the_installed_torch(monkeypatch):
    assert Check.of(F.hardswish, [-3.0, 3.0]).verdicts() == {}
    monkeypatch.setattr(smooth, "_KINKS_ARE_ON_THE_RAMP", not smooth._KINKS_ARE_ON_THE_RAMP)
    assert Check.of(F.hardswish, [-3.0, 3.0]).verdicts() == {"x0.grad": "wrong-value"}
