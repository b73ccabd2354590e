"""The fused ops: their references, faults that they must find, a model's calls, the emulator."""

from dataclasses import replace
from functools import partial, wraps
from random import Random

import pytest
from emulator_process import needs_emulator
from fake_target import checker_on
from hypothesis import Phase, find, settings

from gradfuzz.catalog import find_op, select_ops
from gradfuzz.engine.purposes import EXPERIMENT
from gradfuzz.model.op import DECLARED
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.values import arrays_of
from gradfuzz.recording.apis import bind, op_of
from gradfuzz.recording.cases import case_of
from gradfuzz.recording.seen import SeenCall, SeenTensor, UnusableCallError
from gradfuzz.strategies import cases
from gradfuzz.targets.limits import documented_limit
from gradfuzz.targets.spec import TargetInfo

FUSED = [op.name for op in select_ops("family:fused")]
attention = find_op("npu_fusion_attention").reference
rotary = find_op("npu_rotary_mul").reference
permute = find_op("npu_moe_token_permute").reference
unpermute = find_op("npu_moe_token_unpermute").reference
grouped = find_op("npu_grouped_matmul").reference
add_norm = find_op("npu_add_layer_norm").reference


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator, dtype=torch.float64).requires_grad_() for s in shapes
    ]


def test_they_run_only_when_named():
    assert len(FUSED) == 6
    assert not set(FUSED) & {op.name for op in select_ops(None)}


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"sparse_mode": 2}, ["1000", "1100"]),
        ({"sparse_mode": 3}, ["1110", "1111"]),
        ({"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, ["0110", "0011"]),
        ({"sparse_mode": 6, "prefix": (4,)}, ["1111", "1111"]),
    ],
)
def test_the_attention_reference_is_pytorchs_under_each_mode(options, shown):
    query, key, value, grad = leaves((1, 4, 2, 3), (1, 2, 4, 3), (1, 2, 4, 3), (1, 4, 2, 3))
    mask = torch.tensor([[digit == "1" for digit in row] for row in shown])
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    steps_first = [x.permute(2, 0, 1, 3).flatten(2) for x in (query, key, value, expected, grad)]
    *inputs, expected, grad = steps_first
    result = attention(*inputs, 4, "SBH", scale=0.3, compressed_mask=True, **options)
    torch.testing.assert_close(result, expected)
    gradients = (torch.autograd.grad(y, (query, key, value), grad) for y in (result, expected))
    torch.testing.assert_close(*gradients)


def test_the_attention_reference_has_the_derivative_of_its_result():
    def packed(query, key, value, sink):
        lengths = {"actual_seq_qlen": (1, 3), "actual_seq_kvlen": (2, 4)}
        return attention(query, key, value, 2, "TND", sink=sink, **lengths)

    assert torch.autograd.gradcheck(packed, leaves((3, 2, 2), (4, 1, 2), (4, 1, 1), (2,)))


def test_unpermuting_undoes_permuting():
    """The tokens, the experts and their order are those of torch_npu's own example."""
    tokens = torch.tensor([[1.0], [2.0], [3.0], [0.0]])
    copies, places = permute(tokens, torch.tensor([[0, 4], [4, 3], [4, 2], [1, 1]]))
    assert copies.flatten().tolist() == [1, 0, 0, 3, 2, 1, 2, 3]
    assert places.tolist() == [0, 5, 6, 4, 7, 3, 1, 2]
    assert torch.equal(unpermute(copies, places, torch.full((4, 2), 0.5)), tokens)


def with_gradient(x, change):
    if not x.requires_grad:
        return x
    same = x.view_as(x)
    same.register_hook(lambda grad: grad if grad is None else change(grad))
    return same


def causal_mask_in_the_wrong_corner(query, key, value, **options):
    if options.get("sparse_mode") == 3:
        options["sparse_mode"] = 2
    return attention(query, key, value, **options)


def shared_key_gradient_averaged(query, key, value, **options):
    is_shared = options["input_layout"] == "BNSD" and key.shape[1] < query.shape[1]
    share = key.shape[1] / query.shape[1] if is_shared else 1
    return attention(query, with_gradient(key, lambda grad: grad * share), value, **options)


def sine_gradient_negated_when_interleaved(input, r1, r2, rotary_mode):
    sines = with_gradient(r2, torch.neg) if rotary_mode == "interleave" else r2
    return rotary(input, r1, sines, rotary_mode)


def dropped_copies_keep_a_place(tokens, indices, num_out_tokens=None):
    copies, places = permute(tokens, indices, num_out_tokens)
    return copies, places.clamp(max=len(copies) - 1)


def last_choice_gets_no_gradient(permuted_tokens, sorted_indices, probs=None):
    if probs is not None and probs.shape[1] > 2:
        probs = with_gradient(probs, lambda grad: F.pad(grad[:, :-1], (0, 1)))
    return unpermute(permuted_tokens, sorted_indices, probs)


def empty_group_shifts_the_weights(x, weight, bias=None, group_list=None, **options):
    if options.get("group_list_type") == 1:
        group_list = group_list[(group_list == 0).argsort(stable=True)]
    return grouped(x, weight, bias, group_list, **options)


def gradient_of_the_sum_ignored(x1, x2, gamma, beta, **options):
    result, *total = add_norm(x1, x2, gamma, beta, **options)
    return result, *(with_gradient(each, torch.zeros_like) for each in total)


@pytest.mark.parametrize(
    ("name", "faulty", "result"),
    [
        ("npu_fusion_attention", causal_mask_in_the_wrong_corner, "output"),
        ("npu_fusion_attention", shared_key_gradient_averaged, "key.grad"),
        ("npu_rotary_mul", sine_gradient_negated_when_interleaved, "r2.grad"),
        ("npu_moe_token_permute", dropped_copies_keep_a_place, "output1"),
        ("npu_moe_token_unpermute", last_choice_gets_no_gradient, "probs.grad"),
        ("npu_grouped_matmul", empty_group_shifts_the_weights, "output"),
        ("npu_add_layer_norm", gradient_of_the_sum_ignored, "x1.grad"),
    ],
)
def test_a_planted_fault_is_found(name, faulty, result, monkeypatch):
    op = find_op(name)
    # With the reference's signature, it is given its tensors by name as the reference is.
    faulty = wraps(op.reference)(partial(faulty))
    for copy, implementation in {"planted": faulty, "healthy": op.reference}.items():
        own = replace(op, name=copy, implementation=implementation, built_in=False)
        monkeypatch.setitem(DECLARED, copy, own)
    checker = checker_on()

    def failures(case):
        return {(each.kind, each.result) for each in checker.check(case, EXPERIMENT).failures}

    case = find(
        cases("planted", max_elements=256),
        lambda case: ("wrong-value", result) in failures(case),
        settings=settings(max_examples=1000, deadline=None, database=None, phases=[Phase.generate]),
        random=Random(0),
    )
    assert not failures(replace(case, op="healthy"))


def seen(*shape, dtype="bfloat16"):
    return SeenTensor(shape, dtype)


def case_of_call(name, output, *args, **kwargs):
    call = SeenCall(f"NPU.{name}", args, kwargs, outputs={0: output})
    op = op_of(call.api)
    return case_of(op, bind(op, call), call)


def test_a_models_causal_attention_names_its_fixed_mask():
    query, key, mask = seen(16, 2, 32), seen(16, 2, 8), seen(2048, 2048, dtype="bool")
    arguments = (query, key, key, 4, "SBH", None, None, mask, 0.25)
    case = case_of_call("npu_fusion_attention", query, *arguments, sparse_mode=2, sync=True)
    assert case.input_names == ["query", "key", "value"]
    assert case.options["compressed_mask"]
    assert case.options["scale"] == 0.25


@pytest.mark.parametrize(
    "given", [{"keep_prob": 0.9}, {"dropout_mask": seen(64, dtype="uint8")}], ids=lambda g: min(g)
)
def test_attention_with_dropout_is_left_out_by_name(given):
    x = seen(1, 2, 4, 8)
    with pytest.raises(UnusableCallError, match=min(given)):
        case_of_call("npu_fusion_attention", x, x, x, x, 2, "BNSD", **given)


def test_dumped_indices_and_groups_are_made_valid():
    copies, places = seen(12, 8), seen(12, dtype="int32")
    case = case_of_call("npu_moe_token_unpermute", seen(6, 8), copies, places, probs=seen(6, 2))
    assert sorted(arrays_of(find_op(case.op), case)["sorted_indices"]) == list(range(12))

    options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
    options["group_list"] = seen(3, dtype="int64")
    case = case_of_call("npu_grouped_matmul", seen(12, 5), (copies,), (seen(3, 8, 5),), **options)
    sizes = arrays_of(find_op(case.op), case)["group_list"]
    assert sizes.sum() == 12
    assert sizes.min() >= 0


@pytest.mark.parametrize(
    ("width", "chip", "is_limit"),
    [(768, "Ascend910B3", False), (769, "Ascend910B3", True), (8, "Ascend310P3", True)],
)
def test_attention_may_be_refused_only_past_its_limits(width, chip, is_limit):
    x = seen(1, 2, 2 * width)
    case = case_of_call("npu_fusion_attention", x, x, x, x, 2, "BSH")
    assert bool(documented_limit(case, TargetInfo("npu", True, chip), "forward")) == is_limit


@needs_emulator
def test_the_emulator_runs_each_through_torch_npu(here):
    options = ["--cases", 20, "--seed", 1, "--max-elements", 512, "--properties", "gradients"]
    done = here.gradfuzz("run", "--target", "emulator", "--ops", "family:fused", *options)
    assert done.status == 0, done.output
    assert "not emulated" not in done.output
    assert "120 cases" in done.output
