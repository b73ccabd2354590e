"""The compound ops."""

from emulator_process import needs_emulator

from gradfuzz.catalog import find_op, select_ops
from gradfuzz.model.pytorch import torch

COMPOUND = [op.name for op in select_ops("family:compound")]


def test_they_run_only_when_named():
    assert len(COMPOUND) == 7
    assert not set(COMPOUND) & {op.name for op in select_ops(None)}


def test_the_written_out_backward_of_group_norm_swish_is_its_derivative():
    generator = torch.Generator().manual_seed(0)
    input, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 4, 3), (4,), (4,))
    )
    reference = find_op("npu_group_norm_swish").reference
    assert torch.autograd.gradcheck(reference, (input, 2, weight, bias, 1e-3, 1.702))


@needs_emulator
def test_the_emulator_runs_each_through_torch_npu(here):
    options = "--cases=10", "--max-elements=512", "--properties=gradients"
    done = here.gradfuzz("run", "--target=emulator", "--ops=family:compound", *options)
    assert done.status == 0, done.output
    assert all(done.op(name)["outcomes"]["passed"] for name in COMPOUND)
