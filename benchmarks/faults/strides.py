"""Kernels that take strided memory for dense."""

from benchmarks.faults.call import Call
from benchmarks.faults.fault import Cause, wrong_call, wrong_gradient, wrong_output
from benchmarks.faults.tensors import is_expanded, is_permuted, read_as_dense
from gradfuzz.model.pytorch import Tensor, torch


@wrong_gradient(
    "relu",
    Cause.STRIDES,
    "pytorch/pytorch issue 175188",
    needs=["permuted input"],
    when=lambda call: is_permuted(call.input),
    elements=4,
    witness=lambda: {"input": torch.tensor([[0.0, 1.0], [0.0, 0.0]]).T},
)
def relu_backward_misreads_permuted_input(call: Call, upstream: Tensor, right: Tensor) -> Tensor:
    return call.gradient(upstream, input=read_as_dense(call.input))


@wrong_output(
    "log_softmax_backward",
    Cause.STRIDES,
    "pytorch/pytorch PR 139740",
    needs=["strided saved output"],
    when=lambda call: not call.output.is_contiguous(),
    elements=2,
    witness=lambda: {
        "grad_output": torch.ones(2),
        "output": torch.tensor([0.0, 1.0, 2.0])[::2],
        "dim": 0,
    },
)
def log_softmax_backward_misreads_strided_output(call: Call, right: Tensor) -> Tensor:
    return call.run(output=read_as_dense(call.output))


@wrong_output(
    "mse_loss",
    Cause.STRIDES,
    "pytorch/pytorch PR 125696",
    needs=["permuted input", "reduction none"],
    when=lambda call: is_permuted(call.input) and call.reduction == "none",
    elements=4,
    witness=lambda: {
        "input": torch.tensor([[0.0, 1.0], [0.0, 0.0]]).T,
        "target": torch.zeros(2, 2),
        "reduction": "none",
    },
)
def mse_writes_strided_result_as_dense(call: Call, right: Tensor) -> Tensor:
    return read_as_dense(right)


@wrong_gradient(
    "cross_entropy",
    Cause.STRIDES,
    "ROCm/TransformerEngine PR 623",
    needs=["reduction none", "expanded upstream gradient"],
    when=lambda call: call.reduction == "none",
    elements=4,
    witness=lambda: {
        "input": torch.zeros(2, 2),
        "target": torch.tensor([0, 0]),
        "reduction": "none",
        "grad": torch.tensor(1.0).expand(2),
    },
)
def cross_entropy_backward_misreads_expanded_upstream(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(read_as_dense(upstream)) if is_expanded(upstream) else right


@wrong_gradient(
    "leaky_relu",
    Cause.STRIDES,
    "pytorch/pytorch issue 123178",
    needs=["1-D input", "expanded upstream gradient"],
    when=lambda call: call.input.ndim == 1,
    elements=2,
    witness=lambda: {"input": torch.ones(2), "grad": torch.tensor(1.0).expand(2)},
)
def leaky_relu_backward_misreads_expanded_vector(
    call: Call, upstream: Tensor, right: Tensor
) -> Tensor:
    return call.gradient(read_as_dense(upstream)) if is_expanded(upstream) else right


@wrong_call(
    "multi_margin_loss",
    Cause.STRIDES,
    "hicann/ops-nn f6b57d93a",
    needs=["strided labels"],
    when=lambda call: not call.target.is_contiguous(),
    elements=4,
    witness=lambda: {"input": torch.zeros(2, 2), "target": torch.tensor([0, 0, 1])[::2]},
)
def multi_margin_misreads_strided_labels(call: Call) -> Tensor:
    return call.run(target=read_as_dense(call.target.cpu()).to(call.target.device))
