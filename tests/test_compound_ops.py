"""The compound ops, and SyncBatchNorm's steps."""

import pytest
from emulator_process import needs_emulator
from torch.testing import assert_close

from gradfuzz.catalog import find_op, select_ops
from gradfuzz.model.pytorch import F, torch

FAMILIES = "family:compound,family:sync_batch_norm"
OPS = [op.name for op in select_ops(FAMILIES)]


def reference(name):
    return find_op(name).reference


def doubles(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def test_they_run_only_when_named():
    assert len(OPS) == 15
    assert not set(OPS) & {op.name for op in select_ops(None)}


def test_the_written_out_backward_of_group_norm_swish_is_its_derivative():
    input, weight, bias = (each.requires_grad_() for each in doubles((2, 4, 3), (4,), (4,)))
    arguments = input, 2, weight, bias, 1e-3, 1.702
    assert torch.autograd.gradcheck(reference("npu_group_norm_swish"), arguments)


def test_sync_batch_norms_steps_on_two_cards_make_one_batch_norm():
    input, weight, bias, grad = doubles((5, 3, 4), (3,), (3,), (5, 3, 4))
    leaves = [each.clone().requires_grad_() for each in (input, weight, bias)]
    running = torch.zeros(3).double(), torch.ones(3).double()
    updated = [each.clone() for each in running]
    expected = F.batch_norm(leaves[0], *updated, *leaves[1:], training=True, eps=0.5)
    gradients = torch.autograd.grad(expected, leaves, grad)

    def by_card(statistic):
        return torch.stack([statistic(part.movedim(1, 0).flatten(1)) for part in input.split(3)])

    counts = torch.tensor([12, 8])
    mean, invstd = reference("batch_norm_gather_stats_with_counts")(
        input,
        by_card(lambda rows: rows.mean(1)),
        by_card(lambda rows: (rows.var(1, correction=0) + 0.5).rsqrt()),
        counts=counts,
        momentum=0.1,
        eps=0.5,
    )
    sums = by_card(lambda rows: rows.sum(1)), by_card(lambda rows: rows.square().sum(1))
    gathered = reference("npu_batch_norm_gather_stats_update")(
        input, *sums, *running, 0.1, 0.5, counts
    )
    assert_close(gathered, (mean, invstd, *updated))
    output = reference("batch_norm_elemt")(input, weight, bias, mean=mean, invstd=invstd, eps=0.5)
    assert_close(output, expected)
    saved = grad, input, mean, invstd, weight
    sum_dy, sum_dy_xmu, *of_affine = reference("batch_norm_backward_reduce")(*saved)
    totals = {"sum_dy": sum_dy, "sum_dy_xmu": sum_dy_xmu, "count": counts}
    of_input = reference("batch_norm_backward_elemt")(*saved, **totals)
    assert_close((of_input, *of_affine), gradients)


def test_clipped_swiglu_clips_both_halves_and_stops_after_the_last_group():
    x = torch.tensor([[9.0, -9.0, 0.0, 5.0]] * 3)
    options = {"alpha": 100.0, "limit": 2.0, "group_index": torch.tensor([1, 1])}
    assert reference("npu_clipped_swiglu")(x, **options).tolist() == [[-2, 0], [-2, 0], [0, 0]]


def test_a_quantised_norm_is_rounded_and_saturates():
    ones, gamma = torch.ones(1, 3), torch.tensor([1.3, 100.0, -100.0])
    scales, zero_points = torch.full((3,), 0.5), torch.tensor([4, 0, 0])
    result, total = reference("npu_add_rms_norm_quant")(ones, ones, gamma, scales, zero_points)
    assert (result.tolist(), total.tolist()) == ([[7, 127, -128]], [[2, 2, 2]])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_fused_cross_entropy_smooths_labels_as_pytorchs_does(reduction):
    input, weight = doubles((4, 5), (5,))
    tensors = input, torch.tensor([0, 3, 2, 3]), weight.abs()
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.25}
    expected = F.cross_entropy(*tensors, **options).reshape(-1)
    assert_close(reference("npu_cross_entropy_loss")(*tensors, **options), expected)


@needs_emulator
def test_the_emulator_runs_each_through_torch_npu(here):
    options = "--cases=10", "--max-elements=512", "--properties=gradients"
    done = here.gradfuzz("run", "--target=emulator", f"--ops={FAMILIES}", *options)
    assert done.status == 0, done.output
    assert all(done.op(name)["outcomes"]["passed"] for name in OPS)
