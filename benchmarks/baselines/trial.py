"""The check that both baselines make: forward and backward against float64, by `assert_close`."""

import warnings
from dataclasses import dataclass, field

from benchmarks.faults import Fault
from benchmarks.faults.call import Call
from gradfuzz.catalog import find_op
from gradfuzz.model.op import Arguments, Function
from gradfuzz.model.pytorch import Tensor, torch

Results = dict[str, Tensor | None]
# PyTorch has no derivative for these.
_CONSTANTS = {
    "binary_cross_entropy": ["weight"],
    "binary_cross_entropy_with_logits": ["weight", "pos_weight"],
    "cross_entropy": ["weight"],
    "multi_margin_loss": ["weight"],
    "nll_loss": ["weight"],
    "soft_margin_loss": ["target"],
}


def results(op: str, kernel: Function, arguments: Arguments, upstream: Tensor | None) -> Results:
    """The output, the gradients, and the inputs afterwards. Upstream defaults to ones."""
    call = Call(op, kernel, arguments)
    copies = {id(tensor): _copy(tensor) for tensor in call.tensors.values()}
    leaves = {name: copies[id(tensor)] for name, tensor in call.tensors.items()}
    wanted = {
        name: leaf.requires_grad_()
        for name, leaf in leaves.items()
        if leaf.is_floating_point() and name not in _CONSTANTS.get(op, [])
    }
    in_place = bool(arguments.get("inplace"))
    operands = {name: leaf.clone() for name, leaf in leaves.items()} if in_place else leaves
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output = call.run(**operands)
        upstream = torch.ones_like(output) if upstream is None else upstream.to(output.dtype)
        gradients = torch.autograd.grad(output, list(wanted.values()), upstream, allow_unused=True)
    found: Results = {f"{name}.grad": grad for name, grad in zip(wanted, gradients, strict=True)}
    found |= {f"{name} afterwards": leaf.detach() for name, leaf in leaves.items()}
    return {"output": output.detach(), **found}


def _copy(tensor: Tensor) -> Tensor:
    """A clone would close the gaps of a stepped or expanded view."""
    storage = tensor.untyped_storage().clone()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(storage, *layout)


@dataclass
class Score:
    """One baseline's record on one op."""

    op: str
    faults: list[Fault]
    inputs: int = 0
    # Inputs that fail with no fault planted. They cannot count towards finding one.
    false_alarms: int = 0
    # By fault: how many inputs it took.
    found: dict[str, int] = field(default_factory=dict)

    def attempt(self, arguments: Arguments, upstream: Tensor | None = None) -> None:
        """The upstream gradient defaults to a random one."""
        kernel = find_op(self.op).reference
        self.inputs += 1
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                output = Call(self.op, kernel, {**arguments, **_out_of_place(arguments)}).run()
            upstream = torch.randn_like(output) if upstream is None else upstream
            widened = {name: _widened(value) for name, value in arguments.items()}
            expected = results(self.op, kernel, widened, upstream)
        except (RuntimeError, ValueError, IndexError):
            self.false_alarms += 1
            return

        def passes(tested: Function) -> bool:
            try:
                actual = results(self.op, tested, arguments, upstream)
                assert actual["output"] is not None
                assert actual["output"].dtype == output.dtype
                for name, got in actual.items():
                    want = expected[name]
                    want = want if got is None or want is None else want.to(got.dtype)
                    torch.testing.assert_close(got, want, equal_nan=True)
            except (AssertionError, RuntimeError, TypeError):
                return False
            return True

        if not passes(kernel):
            self.false_alarms += 1
            return
        for fault in self.faults:
            if fault.name not in self.found and not passes(fault.planted_in(kernel)):
                self.found[fault.name] = self.inputs


def _out_of_place(arguments: Arguments) -> Arguments:
    return {"inplace": False} if "inplace" in arguments else {}


def _widened(value: object) -> object:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
