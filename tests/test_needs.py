"""The keys of a condition on cases."""

from gradfuzz.model.case import Case, Operand
from gradfuzz.store.needs import Extremes, Needs


def test_frozen_holds_of_inputs_that_are_given_and_need_no_gradient():
    x, weight, grad = (
        Operand(name, (1,), "float32", (1.0,), requires_grad=name == "weight")
        for name in ("x", "weight", "grad")
    )
    case = Case("linear", (x, weight, grad), {})

    def unmet(*names):
        return list(Needs(frozen=list(names)).unmet(case, lambda: Extremes(False, 1.0)))

    assert unmet("x") == []
    assert unmet("weight") == unmet("x", "weight") == unmet("bias") == ["frozen"]


def test_a_width_is_the_last_axis_of_the_first_tensor():
    def holds(shape, **keys):
        operands = (
            Operand("x", shape, "float32", (1.0,)),
            Operand("grad", (9,), "float32", (1.0,)),
        )
        case = Case("norm", operands, {})
        return not any(Needs(**keys).unmet(case, lambda: Extremes(False, 1.0)))

    assert holds((3, 4), widths=[2, 4], min_width=4)
    assert holds((), widths=[1])
    assert not holds((4, 3), widths=[2, 4])
    assert not holds((4, 3), min_width=4)
