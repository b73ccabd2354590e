"""The bounds of layers: PyTorch's kernels pass, and small faults in them do not."""

from functools import partial

import numpy as np
import pytest
from oracle_checks import Check, changed, normal
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradfuzz import UsageError, assert_gradients_match
from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.pytorch import F, torch
from gradfuzz.oracle import attention as written_out
from gradfuzz.properties.test_forward_mode import push_tangents
from gradfuzz.properties.test_second_derivative import differentiate_twice

IMAGE = (2, 3, 7, 9)
WORDS = torch.tensor([4, 1, 1, 0, 4, 1, 2])
BAGS = torch.tensor([0, 3, 3])
attention = F.scaled_dot_product_attention


def bag(weight, factors=None, **options):
    return F.embedding_bag(WORDS, weight, BAGS, per_sample_weights=factors, **options)


def fractional_pool(x):
    samples = torch.linspace(0.05, 0.95, 12, dtype=x.dtype).reshape(2, 3, 2)
    return F.fractional_max_pool2d(x, 2, 4, _random_samples=samples)


def resized(mode, size):
    return partial(F.interpolate, size=size, mode=mode, antialias=True)


LAYERS = {
    "embedding": (partial(F.embedding, WORDS, padding_idx=0), (5, 3)),
    "embedding by frequency": (partial(F.embedding, WORDS, scale_grad_by_freq=True), (5, 3)),
    "weighted bag": (partial(bag, mode="sum", padding_idx=2), (5, 3), (7,)),
    "mean bag": (partial(bag, mode="mean", padding_idx=1), (5, 3)),
    "max bag": (partial(bag, mode="max"), (5, 3)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (3,), (3,)),
    "instance norm": (F.instance_norm, IMAGE),
    "group norm": (lambda x, w: F.group_norm(x, 3, w), IMAGE, (3,)),
    "bilinear": (F.bilinear, (4, 3), (4, 5), (2, 3, 5)),
    "reflection": (partial(F.pad, pad=(2, 1, 0, 3), mode="reflect"), IMAGE),
    "replication": (partial(F.pad, pad=(4, -1, 2, 0), mode="replicate"), IMAGE),
    "unfold": (partial(F.unfold, kernel_size=3, padding=1, stride=2), IMAGE),
    "fold": (partial(F.fold, output_size=(4, 5), kernel_size=2), (2, 8, 12)),
    "antialiased bilinear": (resized("bilinear", (3, 14)), IMAGE),
    "antialiased bicubic": (resized("bicubic", (10, 4)), IMAGE),
    "fractional pool": (fractional_pool, IMAGE),
    "shrinks": (lambda x: F.softshrink(x, 0.3) + F.hardshrink(x), IMAGE),
    "dropout": (partial(F.dropout, p=0.3), IMAGE),
    "dropout by channel": (partial(F.dropout2d, p=0.3), (9, 8, 2, 2)),
    "alpha dropout": (partial(F.alpha_dropout, p=0.3, training=True), IMAGE),
    "native dropout": (lambda x: torch.native_dropout(x, 0.3, True), IMAGE),
}


def check_of(function, *shapes, **options):
    torch.manual_seed(0)
    inputs = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    return Check.of(lambda *tensors: function(*tensors), *inputs, **options)


def call_of(op, options, dtype="float32", steps=(), frozen=(), **shapes):
    """Of an op that has no declaration."""
    operands = []
    for seed, (name, shape) in enumerate(shapes.items()):
        values = normal(shape, seed) ** (2 if name == "running_var" else 1)
        wanted = name not in ("grad", *frozen)
        operands.append(Operand(name, shape, dtype, tuple(values.flat), requires_grad=wanted))
    return Check(find_op(op), Case(op, tuple(operands), options), *steps)


def without_tail(array):
    array = array.copy()
    array.flat[np.flatnonzero(array)[-1]] = 0
    return array


def assert_sound_and_tight(check, factor=1.001):
    results = check.results()
    assert check.verdicts(results) == {}
    for name, (dtype, array) in results.items():
        if dtype == "float32" and array.any():
            assert name in check.verdicts(changed(results, name, lambda x: x * factor))
            assert check.verdicts(changed(results, name, without_tail))


@pytest.mark.parametrize("name", LAYERS)
def test_the_bound_is_sound_and_tight(name):
    assert_sound_and_tight(check_of(*LAYERS[name]))


def test_rounding_a_scale_factor_may_change_the_nearest_pixel_at_a_border_alone():
    def by(factor):
        return partial(F.interpolate, scale_factor=factor)

    # Result 17 lies on the border between pixels 9 and 10.
    check = check_of(by(1.7), (1, 1, 11))
    below, above = (check.results(by(factor)) for factor in (1.6999996, 1.7000004))
    assert (below["output"][1] != above["output"][1]).sum() == 1
    assert check.verdicts(below) == check.verdicts(above) == {}
    assert set(check.verdicts(check.results(by(1.64)))) == {"output", "x0.grad"}


def test_a_lost_repeated_index_fails():
    check = check_of(partial(F.embedding, WORDS), (5, 3))
    last_write_wins = np.zeros((5, 3))
    last_write_wins[WORDS] = check.expectation.arrays["grad"]
    results = changed(check.results(), "x0.grad", lambda _: last_write_wins)
    assert check.verdicts(results) == {"x0.grad": "wrong-value"}


@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_are_compared(training):
    statistics = {"running_mean": (3,), "running_var": (3,)}
    options = {"training": training}
    assert_sound_and_tight(
        call_of("batch_norm", options, frozen=statistics, input=IMAGE, **statistics, grad=IMAGE)
    )


def test_a_running_variance_without_bessels_correction_fails():
    statistics = {"running_mean": (3,), "running_var": (3,)}
    check = call_of(
        "batch_norm", {"training": True}, frozen=statistics, input=IMAGE, **statistics, grad=IMAGE
    )
    arrays = check.expectation.arrays
    biased = 0.9 * arrays["running_var"] + 0.1 * arrays["input"].var((0, 2, 3))
    assert list(check.verdicts(changed(check.results(), "output2", lambda _: biased))) == [
        "output2"
    ]


def grouped_attention(dtype="float32", steps=(), **options):
    queries, keys = (2, 4, 9, 8), (2, 2, 9, 8)
    shapes = {"query": queries, "key": keys, "value": keys}
    if not options.get("is_causal"):
        shapes["attn_mask"] = (4, 1, 9)
    options["enable_gqa"] = True
    return call_of(attention.__name__, options, dtype, steps, **shapes, grad=queries)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_attention_has_one_bound_for_every_kernel(backend, dtype):
    check = grouped_attention(dtype, is_causal=True)
    with sdpa_kernel(SDPBackend.MATH):
        check.expectation.prepare()
    with sdpa_kernel(backend):
        assert_sound_and_tight(check)


@pytest.mark.parametrize("steps", [(), (push_tangents,), (differentiate_twice,)])
def test_attention_goes_through_the_heads_a_few_at_a_time(steps, monkeypatch):
    monkeypatch.setattr(written_out, "_SCORES_AT_ONCE", 3 * 81)
    with sdpa_kernel(SDPBackend.MATH):
        assert_sound_and_tight(grouped_attention(steps=steps), factor=1.01)


def test_an_lstm_has_a_bound_though_the_cpu_runs_it_as_one_kernel():
    def arguments():
        torch.manual_seed(0)
        weights = [weight.detach() for weight in torch.nn.LSTM(3, 4).parameters()]
        state = [torch.randn(1, 2, 4), torch.randn(1, 2, 4)]
        return torch.randn(3, 2, 3), state, weights, True, 1, 0.0, True, False, False

    def scaled(*given):
        return tuple(output * 1.001 for output in torch.lstm(*given))

    assert_gradients_match(torch.lstm, *arguments())
    with pytest.raises(AssertionError, match="in output"):
        assert_gradients_match(scaled, *arguments(), reference=torch.lstm)


def dropped_out(keep, keep_gradient=None, scale=1 / 0.9):
    """The verdicts on a dropout of 0.1 that keeps those elements, and whose input is partly 0."""
    x = np.where(np.arange(len(keep)) % 3, normal(keep.shape), 0)
    check = Check.of(lambda x: F.dropout(x, 0.1), x)
    arrays = check.expectation.arrays
    output = arrays["x0"] * keep * scale
    gradient = arrays["grad"] * (keep if keep_gradient is None else keep_gradient) * scale
    return check.verdicts({"output": ("float32", output), "x0.grad": ("float32", gradient)})


def test_dropout_is_held_against_the_mask_that_it_drew():
    first, second = np.random.default_rng(0).random((2, 3000)) < 0.9
    assert dropped_out(first) == dropped_out(second) == {}
    assert dropped_out(first, second) == {"x0.grad": "wrong-value"}
    assert dropped_out(first, scale=1) == {"output": "wrong-value", "x0.grad": "wrong-value"}


def test_a_mask_that_chance_rules_out_fails():
    noise = np.random.default_rng(0).random(3000)
    tail_is_zero = (noise < 0.9) & (np.arange(3000) < 3000 - 32)
    for keep in (noise < 0.8, noise < 0.1, noise < 1, noise < 0, tail_is_zero):
        assert dropped_out(keep) == {"output": "biased"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x).sum(0),
        lambda x: F.dropout(x) @ x,
        lambda x: F.dropout(F.dropout(x)),
        lambda x: attention(x, x, x, dropout_p=0.5),
    ],
)
def test_a_draw_that_the_output_does_not_show_has_no_bound(function):
    with pytest.raises(UsageError, match="cannot follow"):
        check_of(function, (6, 6)).verdicts()


def test_an_undeclared_op_that_draws_for_itself_has_no_bound():
    options = {"kernel_size": 2, "output_size": 3}
    check = call_of("fractional_max_pool2d", options, input=IMAGE, grad=(2, 3, 3, 3))
    with pytest.raises(UsageError, match="random numbers"):
        check.expectation.prepare()


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("native_batch_norm", {"weight": torch.ones(1), "training": True, "momentum": 0.1}),
        ("native_group_norm", {"N": 2, "C": 3, "HxW": 64, "group": 1}),
        ("max_pool2d", {"kernel_size": 2, "padding": 1, "dilation": 8}),
        ("embedding_bag", {"weight": torch.ones(2, 2), "offsets": torch.tensor([0, 3, 0])}),
    ],
)
def test_a_call_that_would_run_past_a_tensor_is_not_made(op, arguments):
    with pytest.raises(ValueError, match=r"channel|must|padding"):
        find_op(op).reference(input=torch.ones(IMAGE), **arguments)
