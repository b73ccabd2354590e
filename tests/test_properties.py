"""What each property of derivatives, autocast and repeated calls sees, and what it lets pass."""

import ast
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from building import case_of
from fake_target import FakeTarget, checker_on
from hypothesis import strategies as st

import gradfuzz
from gradfuzz import emulator
from gradfuzz.catalog import find_op
from gradfuzz.engine.purposes import EVIDENCE, EXPERIMENT
from gradfuzz.model.op import DECLARED
from gradfuzz.model.pytorch import F, torch
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.known import KnownIssue, read_known
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.fallbacks import Fallbacks

forward_ad = torch.autograd.forward_ad
SHIPPED = read_known([Path(gradfuzz.__file__).parent / "corpus/known.toml"])
VALUES = {"input": [-1.0, 0.5, 2.0], "grad": [1.0, 2.0, -1.0]}


class Faulty(FakeTarget):
    """Runs `kernel` in place of the op, unless it stands for the untouched CPU."""

    kernel = None

    def collect(self, timeout):
        with pytest.MonkeyPatch.context() as patch:
            if self.kernel and not self.spec.reference:
                patch.setattr(Adapter, "implementation", lambda *_: self.kernel)
            return super().collect(timeout)


def verdict_on(case, kernel=None, issues=(), purpose=EVIDENCE):
    def launch(*arguments):
        target = Faulty(*arguments)
        target.kernel = kernel
        return target

    return checker_on(issues=issues, target=launch).check(case, purpose)


def outcome(property_name, case, kernel=None, **extras):
    verdict = verdict_on(replace(case, property_name=property_name, extras=extras), kernel)
    if verdict.gap:
        return verdict.gap.outcome
    return {(failure.kind, failure.result) for failure in verdict.failures}


def softplus_with(backward):
    class Softplus(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.sigmoid = x.sigmoid()
            return F.softplus(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx, grad, *ctx.saved_tensors)

    return lambda input: Softplus.apply(input)


def right(ctx, grad, x):
    return grad * x.sigmoid()


def from_a_constant(ctx, grad, x):
    return grad * ctx.sigmoid


def in_numpy(ctx, grad, x):
    return torch.from_numpy(grad.numpy() * ctx.sigmoid.numpy())


def half_from_a_constant(ctx, grad, x):
    return grad * (ctx.sigmoid + x.sigmoid()) / 2


def using_up_its_sigmoid(ctx, grad, x):
    return ctx.sigmoid.mul_(grad).clone()


def forgetting_its_sigmoid(ctx, grad, x):
    return grad * vars(ctx).pop("sigmoid")


@pytest.fixture
def own_softplus():
    def declare(kernel):
        gradfuzz.define("mine", reference=F.softplus, implementation=kernel, arguments=st.just({}))
        return case_of("mine", **VALUES)

    yield declare
    del DECLARED["mine"]


@pytest.mark.parametrize(
    ("property_name", "backward", "expected"),
    [
        ("second_derivative", right, set()),
        ("second_derivative", from_a_constant, "unsupported"),
        ("second_derivative", in_numpy, "unsupported"),
        ("second_derivative", half_from_a_constant, {("wrong-value", "input.grad2")}),
        ("forward_mode", right, "unsupported"),
        ("backward_twice", in_numpy, set()),
        ("backward_twice", using_up_its_sigmoid, {("wrong-value", "input.grad@second pass")}),
        ("backward_twice", forgetting_its_sigmoid, {("error", "backward")}),
    ],
)
def test_a_custom_kernel_may_lack_a_derivative_but_not_give_a_wrong_one(
    own_softplus, property_name, backward, expected
):
    case = own_softplus(softplus_with(backward))
    assert outcome("gradients", case) == set()
    assert outcome(property_name, case) == expected


def dropping_the_tangent(input):
    return F.softplus(forward_ad.unpack_dual(input).primal)


def test_a_dropped_tangent_is_a_bug_only_in_an_op_of_pytorch(own_softplus):
    assert outcome("forward_mode", own_softplus(dropping_the_tangent)) == "unsupported"
    assert outcome("forward_mode", case_of("softplus", **VALUES), dropping_the_tangent) == {
        ("missing-gradient", "output.tangent")
    }


def test_a_second_derivative_that_an_op_of_pytorch_lacks_is_a_bug():
    case = case_of("softplus", **VALUES)
    assert outcome("second_derivative", case, softplus_with(in_numpy)) == {("error", "backward")}


def test_the_weights_of_opposite_gradients_do_not_cancel():
    case = case_of("mse_loss", input=[1.0, 2.0], target=[0.5, 0.0], grad=1.0)
    verdict = verdict_on(replace(case, property_name="second_derivative"))
    assert verdict.passed
    assert verdict.reply.results["input.grad2"][1].all()


def test_the_pole_of_a_second_derivative_may_have_either_sign_at_minus_zero():
    case = case_of("binary_cross_entropy", input=[-0.0, 0.25], target=[0.5, 0.5], grad=1.0)
    assert outcome("second_derivative", case) == set()


@pytest.mark.parametrize(("indices", "expected"), [([0, 3], set()), ([1, 1], "not-applicable")])
def test_tangents_are_not_sent_into_a_race_for_one_place(indices, expected):
    values = {"input": [[1.0, 1.0]], "indices": [indices], "grad": [[1.0] * 4]}
    case = case_of("max_unpool1d", options={"kernel_size": (2,)}, **values)
    assert outcome("forward_mode", case) == expected


def test_a_jvp_that_raises_is_a_bug_even_if_its_error_says_jvp():
    def raising(input):
        raise RuntimeError("the jvp has another shape")

    case = case_of("softplus", **VALUES)
    assert outcome("forward_mode", case, raising) == {("error", "forward")}


def test_a_missing_tangent_may_be_real_zeros_which_inf_turns_into_nan():
    def dense_zeros(grad_output, output, dim):
        output = forward_ad.make_dual(output, torch.zeros_like(output))
        return find_op(case.op).reference(grad_output, output, dim)

    values = {"grad_output": [-np.inf, 1.0], "output": [0.5, 0.5], "grad": [1.0, 1.0]}
    case = case_of("log_softmax_backward", options={"dim": 0}, **values)
    case = case.with_operand("output", requires_grad=False)
    assert outcome("forward_mode", case) == outcome("forward_mode", case, dense_zeros) == set()


def test_autocast_sees_an_op_that_it_forgot_to_cast_for():
    def uncast(input, weight):
        with torch.autocast("cpu", enabled=False):
            return F.prelu(input, weight)

    case = case_of("prelu", "bfloat16", input=[-1.0], weight=[0.25], grad=[1.0])
    assert outcome("autocast", case, in_fp32="all but the first") == set()
    assert outcome("autocast", case, uncast, in_fp32="all but the first") == {("error", "forward")}


def test_under_autocast_a_result_may_be_fp32_but_not_the_other_16_bit_dtype():
    def coming_in(dtype):
        return outcome("autocast", case, lambda input: input.relu().to(dtype), in_fp32="none")

    case = case_of("relu", "bfloat16", **VALUES)
    assert coming_in(torch.float32) == set()
    assert coming_in(torch.float16) == {("wrong-dtype", "output")}


@pytest.mark.parametrize(("result", "excused"), [("output", True), ("input.grad", False)])
def test_autocast_has_the_known_issues_of_the_fp32_call_that_it_makes(result, excused):
    def kernel(input):
        return F.softplus(input) + (input.dtype == torch.float32)

    about = {"ops": ["softplus"], "kinds": ["wrong-value"], "dtypes": ["float32"]}
    issue = KnownIssue(id="fp32", reason="It adds 1.", results=[result], **about)
    case = replace(case_of("softplus", "float16", **VALUES), property_name="autocast")
    case = replace(case, extras={"in_fp32": "all"})
    verdict = verdict_on(case, kernel, [issue], EXPERIMENT)
    assert verdict.failures
    assert (not verdict.unexcused) == excused


@pytest.mark.parametrize("property_name", ["second_derivative", "forward_mode"])
@pytest.mark.parametrize(("result", "excused"), [("input.grad", True), ("output", False)])
def test_a_known_wrong_gradient_excuses_the_derivatives_that_follow_from_it(
    property_name, result, excused
):
    def kernel(input):
        return 2 * F.softplus(input) - F.softplus(input.detach())

    about = {"ops": ["softplus"], "kinds": ["wrong-value"], "results": [result]}
    issue = KnownIssue(id="twice", reason="It is doubled.", **about)
    case = replace(case_of("softplus", **VALUES), property_name=property_name)
    verdict = verdict_on(case, kernel, [issue], EXPERIMENT)
    assert {failure in verdict.issues for failure in verdict.failures} == {excused}


def test_repeatable_sees_a_cache_keyed_without_an_option():
    def cached(input, beta):
        return F.softplus(input, betas.setdefault(input.shape, beta))

    betas, case = {}, case_of("softplus", options={"beta": 2.0}, **VALUES)
    earlier = replace(case, options={"beta": 1.0})
    assert outcome("repeatable", case, neighbour=earlier) == set()
    assert ("wrong-value", "output") in outcome("repeatable", case, cached, neighbour=earlier)


def test_unbiased_sees_a_truncating_cast():
    def truncating(input):
        wide = F.softplus(input.float())
        cut = (wide.detach().view(torch.int32) & ~0xFFFF).view(torch.float32)
        return (wide + (cut - wide.detach())).bfloat16()

    values = torch.randn(4096, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    case = case_of("softplus", "bfloat16", input=values, grad=np.ones(4096))
    assert outcome("gradients", case, truncating) == outcome("unbiased", case) == set()
    assert outcome("unbiased", case, truncating) == {("biased", "output")}


def test_zeros_for_a_missing_tangent_do_not_count_as_a_fallback():
    fallbacks = Fallbacks()
    notice = "The operator 'aten::_efficientzerotensor' will fall back to run on the CPU."
    assert fallbacks.after_case("mse_loss", notice) is None
    assert fallbacks.after_case("mse_loss", "") is None


def emulator_texts():
    for path in Path(emulator.__file__).parent.rglob("*.py"):
        # The words of a refusal are CANN's.
        if path.name == "refusals.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_no_known_issue_for_a_card_needs_the_emulators_words():
    texts, issues = list(emulator_texts()), [i for i in SHIPPED if i.error and "npu" in i.targets]
    assert texts
    assert issues
    for issue in issues:
        assert not [text for text in texts if issue.error in text], issue.id
        # A message may be put together from parts, and a stored case has it whole.
        if issue.case and (finding := CaseFile.read(issue.case).finding):
            assert issue.error not in finding.message.partition("gradfuzz-emulator")[2], issue.id
