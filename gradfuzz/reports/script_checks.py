"""The lines of a standalone script that tell whether its failure is still there."""

from typing import NamedTuple

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case
from gradfuzz.model.failure import FATAL, NUMERIC, Failure
from gradfuzz.oracle.form import MORE_OUTPUTS
from gradfuzz.reports.script_tensors import cut

_EXPECT = """
def expect(name, tensor, index, *answers):
    \"""Each answer is a right value, and how far rounding may take a result from it.\"""
    got = tensor.detach().cpu()[index].item()
    largest = torch.finfo(tensor.dtype).max if tensor.is_floating_point() else inf
    if not any(
        got == value
        or abs(got - value) <= bound
        or (math.isnan(value) and not math.isfinite(got))
        or (abs(value) + bound > largest and got * value > 0 and abs(got) >= largest)
        for value, bound in answers
    ):
        value, bound = answers[0]
        raise AssertionError(f"{name}{list(index)} is {got}, expected {value} +- {bound}")
"""
_EXPECT_NO_LEAN = """
def expect_no_lean(name, tensor, elements):
    got = tensor.detach().cpu()
    errors = [(abs(value) - abs(got[index].item())) / unit for index, value, unit in elements]
    lean = sum(errors) / len(errors)
    if not abs(lean) <= 1:
        raise AssertionError(f"{name} leans {lean:.2f} times as far as rounding explains")
"""
# Each is keyed by the text that shows that a script needs it.
HELPERS = {"expect(": _EXPECT, "expect_no_lean(": _EXPECT_NO_LEAN}


class Assertion(NamedTuple):
    """Two expressions, which a script and a test each assert in their own way."""

    condition: str
    message: str


Line = str | Assertion


def checks(case: Case, failure: Failure, result: str) -> list[Line]:
    """`result` is the text of what went wrong. What raises, crashes or hangs needs no check."""
    name = ascii(failure.result)
    kind = failure.kind
    if kind in NUMERIC:
        return [
            f"expect({name}, {result}, {e.index}, {', '.join(map(str, e.expected))})"
            for e in failure.elements
        ]
    if kind == "biased":
        elements = [(e.index, *e.expected[0]) for e in failure.elements]
        return [f"expect_no_lean({name}, {result}, {elements})"]
    if kind == "mutated-input":
        return _unchanged(case, failure.result)
    if kind == "accepts-invalid":
        return ['raise AssertionError("the invalid call was accepted")']
    if kind == "violation":
        # Only this complaint counts, since the steps may also complain of a known issue.
        ours = failure.result, failure.message.partition(":")[0]
        return [
            f"broken = [c for c in call.complaints if (c[0], c[1].partition(':')[0]) == {ours!a}]",
            Assertion("not broken", "broken"),
        ]
    if kind in ("error", "leak", *FATAL):
        return []
    if failure.message == MORE_OUTPUTS:
        return [Assertion(f"{result} is None", ascii(MORE_OUTPUTS))]
    lines: list[Line] = [Assertion(f"{result} is not None", ascii(f"{failure.result} is missing"))]
    attribute = {"wrong-shape": "shape", "wrong-dtype": "dtype"}.get(kind)
    right = failure.message.partition(", expected ")[2]
    if attribute and right:
        got = f"{result}.{attribute}"
        if attribute == "dtype":
            right = f"torch.{right}"
        lines.append(Assertion(f"{got} == {right}", f"({name}, 'has {attribute}', {got})"))
    return lines


def _unchanged(case: Case, name: str) -> list[Line]:
    operand = next(operand for operand in case.operands if operand.name == name)
    lines: list[Line] = [
        Assertion(
            f"watched.shape == {operand.shape}", f"({name!a}, 'now has shape', watched.shape)"
        ),
        "after = storage.cpu()",
    ]
    if name in find_op(case.op).overwritten_among(case.input_names, case.options):
        lines += [
            "# The call may write to the view, but not around it.",
            f"{cut(operand, 'before')}.copy_({cut(operand, 'after')})",
        ]
    same = "torch.equal(after.nan_to_num(123), before.nan_to_num(123))"
    return [*lines, Assertion(same, ascii(f"{name} was modified"))]
