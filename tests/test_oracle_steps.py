"""The oracle on other steps than one forward and backward pass, and on other signatures."""

from dataclasses import replace

import numpy as np
import pytest
from building import case_of, drawn
from oracle_checks import Check, changed, normal
from torch.autograd import forward_ad

from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.reference import NoReferenceError
from gradfuzz.store.needs import has_non_finite, largest_magnitude

WRONG = "wrong-value"


def second_derivative(call):
    call.upstream = {name: g.detach().requires_grad_() for name, g in call.upstream.items()}
    first = call.backward(call.forward(), create_graph=True)
    weights = {name: call.pattern(g) for name, g in first.items() if g is not None}
    second = call.differentiate(first, {**call.leaves, "grad": call.upstream["output"]}, weights)
    yield {f"{name}.grad2": gradient for name, gradient in second.items()}


def forward_mode(call):
    with forward_ad.dual_level():
        duals = {
            name: forward_ad.make_dual(leaf.detach(), call.pattern(leaf, index))
            for index, (name, leaf) in enumerate(call.leaves.items())
        }
        yield {"output.tangent": forward_ad.unpack_dual(call.forward(duals)["output"]).tangent}


@pytest.mark.parametrize("steps", [second_derivative, forward_mode])
@pytest.mark.parametrize(
    "name", ["l1_loss", "mse_loss", "glu_backward", "elu", "gelu", "softmax", "layer_norm"]
)
def test_other_derivatives_of_the_cpu_pass_and_doubled_ones_do_not(name, steps):
    caught = 0
    for case in drawn(name, 40, 200):
        check = Check.of_case(case, steps)
        arrays = arrays_of(check.op, case)
        if case.has_empty or has_non_finite(arrays) or largest_magnitude(arrays) > 200:
            continue
        try:
            check.expectation.prepare()
        except NoReferenceError:
            # PyTorch's second derivative of layer_norm raises for some sets of operands.
            assert name == "layer_norm"
            continue
        results = check.results()
        assert WRONG not in check.verdicts(results).values(), case
        doubled = {key: found and (found[0], 2 * found[1]) for key, found in results.items()}
        caught += WRONG in check.verdicts(doubled).values()
    assert caught >= 5


def test_a_derivative_that_pytorch_lacks_has_no_reference():
    case = case_of("multi_margin_loss", input=[[1.0, 0.5]], target=[0], grad=1.0)
    with pytest.raises(NoReferenceError, match="multi_margin_loss"):
        Check.of_case(case, second_derivative).expectation.prepare()


def test_none_stands_only_for_a_second_derivative_of_zero():
    def verdicts(function):
        return Check.of(function, [1.0, -1.0], steps=second_derivative).verdicts({"x0.grad2": None})

    assert verdicts(torch.relu) == {}
    assert verdicts(torch.tanh) == {"x0.grad2": "missing-gradient"}


def test_a_second_reading_is_held_against_the_first_and_keeps_its_name():
    check = Check.of(torch.tanh, [1.0])
    results = check.results()
    results["x0.grad@again"] = results["x0.grad"]
    assert check.verdicts(results) == {}
    assert check.verdicts(changed(results, "x0.grad@again", np.negative)) == {
        "x0.grad@again": WRONG
    }


def test_every_output_counts():
    check = Check.of(lambda x: (x.tanh(), x.sum()), [1.0, 2.0])
    assert check.verdicts() == {}
    assert check.verdicts(check.results(lambda x: (x.tanh(), x.mean()))) == {"output1": WRONG}
    assert check.verdicts(check.results(torch.tanh)) == {"output1": "wrong-shape"}
    three = check.results(lambda x: (x.tanh(), x.sum(), x))
    assert check.verdicts(three) == {"output2": "wrong-shape"}


def test_a_tensor_passed_twice_gets_both_gradients():
    case = Check.of(torch.mul, [3.0], [3.0]).case.with_operand("x1", same_as="x0")
    check = Check(Check.of(lambda a, b: a * b, [3.0], [3.0]).op, case)
    assert check.verdicts() == {}
    assert check.verdicts(check.results(lambda a, b: a * b.detach())) == {"x0.grad": WRONG}


def test_narrow_labels_are_not_mistaken_for_the_ignored_index():
    case = case_of("nll_loss", input=normal((1, 200)), target=[156], grad=1.0)
    check = Check.of_case(case.with_operand("target", dtype="uint8"))
    assert check.verdicts() == {}
    assert check.expectation.compare(check.results()).informative


@pytest.mark.parametrize(
    ("select", "valid", "invalid"),
    [
        (lambda x: x.max(1, keepdim=True), [3], [2]),
        (lambda x: x.topk(3), [3, 0, 1], [3, 3, 1]),
        (lambda x: x.sort(), [2, 3, 1, 0], [3, 2, 1, 0]),
        (lambda x: F.max_pool1d(x, 2, return_indices=True), [1, 3], [3, 3]),
    ],
)
def test_any_index_of_a_tie_passes_with_the_gradient_that_follows_it(select, valid, invalid):
    def picking(indices, routed=None):
        return lambda x: (x.gather(1, torch.tensor([routed or indices])), torch.tensor([indices]))

    check = Check.of(select, [[5.0, 5.0, 1.0, 5.0]])
    assert check.verdicts() == check.verdicts(check.results(picking(valid))) == {}
    assert check.verdicts(check.results(picking(invalid)))["output1"] == WRONG
    elsewhere = check.results()["output1"][1][0].tolist()
    assert check.verdicts(check.results(picking(valid, elsewhere))) == {"x0.grad": WRONG}


def test_an_index_within_the_bound_of_the_maximum_passes():
    def verdicts(second):
        check = Check.of(lambda x: (x * 0.3).max(0), [1.0, second], dtype="float16")
        return check.verdicts(check.results(lambda x: (x[1] * 0.3, torch.tensor(1))))

    assert verdicts(1 - 2**-11) == {}
    assert verdicts(0.99)["output1"] == WRONG


def test_a_tie_with_hidden_indices_frees_only_the_tied_elements():
    check = Check.of(lambda x: x.max(0).values, [5.0, 5.0, 1.0])
    results = check.results(lambda x: x[1])
    assert check.verdicts(results) == {}
    assert check.verdicts(changed(results, "x0.grad", lambda g: g + 1)) == {"x0.grad": WRONG}


def test_a_fused_op_is_rounded_only_at_its_end():
    def detectable(check):
        return check.expectation.compare(check.results()).detectable["output"]

    loose = Check.of(lambda x: (x + 100) * 0.5 - 50, [0.25, 1.0], dtype="float16")
    tight = Check(replace(loose.op, fused=True), loose.case)
    assert detectable(loose) > 0.1
    assert detectable(tight) == pytest.approx(2**-9, rel=0.1)


def test_detectable_is_the_error_that_is_just_caught():
    check = Check.of(lambda x: x.softmax(0), normal([9]), dtype="float16")
    exact = {"output": ("float16", torch.tensor(check.expectation.arrays["x0"]).softmax(0).numpy())}
    least = check.expectation.compare(exact).detectable["output"]
    assert check.verdicts(changed(exact, "output", lambda y: y * (1 + 0.9 * least))) == {}
    assert check.verdicts(changed(exact, "output", lambda y: y * (1 + 1.1 * least))) != {}
    dead = Check.of(torch.relu, [-1.0])
    assert dead.expectation.compare(dead.results()).detectable["x0.grad"] == np.inf


@pytest.mark.parametrize("op", ["multi_margin_loss", "multilabel_margin_loss"])
def test_a_margin_loss_may_scale_each_term_of_a_long_row_before_it_adds_them(op):
    classes = 1024
    labels = [1] if op == "multi_margin_loss" else [[1] * 40 + [-1] * (classes - 40)]
    scores = [[1.0] * classes] * 3
    case = case_of(op, options={"reduction": "mean"}, input=scores, target=labels * 3, grad=1.0)
    check = Check.of_case(case)
    results = check.results()
    assert check.verdicts(results) == {}
    spoilt = changed(results, "input.grad", lambda gradient: gradient * 1.01)
    assert check.verdicts(spoilt) == {"input.grad": "wrong-value"}
