"""`inference` and `fake_tensors` against planted faults, and what each must let pass."""

from dataclasses import replace

import pytest
from building import case_of
from fake_target import Card, checker_on, crash, scaled, under
from test_properties import VALUES, in_numpy, outcome, own_softplus, softplus_with, verdict_on

from gradfuzz.engine.purposes import EXPERIMENT
from gradfuzz.model.pytorch import F, torch
from gradfuzz.store.known import KnownIssue

__all__ = ["own_softplus"]

MODES = ["no_grad", "inference_mode"]
SOFTPLUS = case_of("softplus", **VALUES)


@pytest.mark.parametrize("mode", MODES)
def test_inference_sees_a_loss_that_is_computed_only_for_a_gradient(mode):
    def lazy(input):
        return F.softplus(input) * input.requires_grad

    assert outcome("gradients", SOFTPLUS, lazy) == set()
    assert outcome("inference", SOFTPLUS, first=mode) == set()
    assert outcome("inference", SOFTPLUS, lazy, first=mode) == {("wrong-value", "output")}


@pytest.mark.parametrize("first", MODES)
@pytest.mark.parametrize("faulty", MODES)
def test_each_case_sees_a_fault_of_either_mode_and_names_it(first, faulty):
    def kernel(input):
        mode = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
        return F.softplus(input) * (torch.is_grad_enabled() or mode != faulty)

    case = replace(SOFTPLUS, property_name="inference", extras={"first": first})
    (failure,) = verdict_on(case, kernel).failures
    assert failure.message.startswith(f"under {faulty}, ")


@pytest.mark.parametrize("mode", MODES)
def test_inference_reads_an_in_place_result_from_its_input(mode):
    case = case_of("relu", options={"inplace": True}, **VALUES)
    assert outcome("inference", case, first=mode) == set()
    assert outcome("inference", case, lambda input, inplace: input.relu(), first=mode)


@pytest.mark.parametrize(
    ("in_training", "in_inference", "is_excused"),
    [(1.01, 1.01, True), (1.0, 1.01, True), (1.01, -1.0, False)],
)
def test_a_known_wrong_output_is_known_under_inference_and_no_other_is(
    in_training, in_inference, is_excused
):
    def kernel(input):
        return F.softplus(input) * (in_training if input.requires_grad else in_inference)

    about = {"ops": ["softplus"], "kinds": ["wrong-value"], "results": ["output"]}
    issue = KnownIssue(id="high", reason="It is 1% high.", within=0.02, **about)
    case = replace(SOFTPLUS, property_name="inference", extras={"first": "no_grad"})
    verdict = verdict_on(case, kernel, [issue], EXPERIMENT)
    assert [failure.result for failure in verdict.failures] == ["output"]
    assert (not verdict.unexcused) == is_excused
    assert not verdict.shown_by_plain


def test_a_fault_of_inference_is_one_shrunk_finding(tmp_path):
    card = Card({"silu": under("evaluate", scaled(0.0, names=("output",)))})
    status, summary = card.run(tmp_path, "silu", properties="gradients,inference", cases=30)
    (finding,) = summary.new_findings
    outline = finding.symptom.outline
    assert (status, outline.property_name, outline.elements) == (1, "inference", 1)


@pytest.fixture
def softplus_whose_metas_give():
    """A pair of custom kernels, each with a meta kernel, or with none for None."""
    library = torch.library.Library("gradfuzz_test", "FRAGMENT")

    def declare(output, gradient):
        library.define("forward(Tensor x) -> Tensor")
        library.define("gradient(Tensor grad, Tensor x) -> Tensor")
        library.impl("forward", F.softplus, "CPU")
        library.impl("gradient", lambda grad, x: grad * x.sigmoid(), "CPU")
        library.impl("forward", output, "Meta")
        if gradient:
            library.impl("gradient", lambda grad, x: gradient(x), "Meta")
        kernels = torch.ops.gradfuzz_test

        class Softplus(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return kernels.forward(x)

            @staticmethod
            def backward(ctx, grad):
                return kernels.gradient(grad, *ctx.saved_tensors)

        return lambda input: Softplus.apply(input)

    yield declare
    library._destroy()


def in_fp16(x):
    return torch.empty_like(x, dtype=torch.float16)


def with_an_axis_more(x):
    return x.new_empty(1, *x.shape)


IN_OUTPUT = {("violation", "output")}
IN_GRADIENT = {("violation", "gradfuzz_test::gradient")}


@pytest.mark.parametrize(
    ("output", "gradient", "expected"),
    [
        (torch.empty_like, torch.empty_like, set()),
        (in_fp16, torch.empty_like, IN_OUTPUT),
        (with_an_axis_more, torch.empty_like, IN_OUTPUT),
        # Autograd casts and sums these to fit the leaf, so that the leaf's gradient looks right.
        (torch.empty_like, in_fp16, IN_GRADIENT),
        (torch.empty_like, with_an_axis_more, IN_GRADIENT),
        (torch.empty_like, None, "unsupported"),
        (in_fp16, None, IN_OUTPUT),
    ],
)
def test_meta_kernels_are_held_to_the_real_ones(
    own_softplus, softplus_whose_metas_give, output, gradient, expected
):
    case = own_softplus(softplus_whose_metas_give(output, gradient))
    assert outcome("gradients", case) == set()
    assert outcome("fake_tensors", case) == expected


def looking_at_values(input):
    return F.softplus(input) if input.isfinite().all() else input


def asking_for_an_address(input):
    input.data_ptr()
    return F.softplus(input)


@pytest.mark.parametrize(
    "kernel", [softplus_with(in_numpy), looking_at_values, asking_for_an_address]
)
def test_an_op_that_needs_data_is_a_named_gap(own_softplus, kernel):
    verdict = verdict_on(replace(own_softplus(kernel), property_name="fake_tensors"))
    assert verdict.outcome == "unsupported"
    assert verdict.detail.startswith("it cannot run under fake tensors: ")


def test_an_own_op_that_crashes_only_on_fake_tensors_is_a_gap(own_softplus):
    case = replace(own_softplus(lambda input: F.softplus(input)), property_name="fake_tensors")

    def on_fakes(case, reply, worker):
        has_fakes = worker["steps"] in ("real_then_fake", "only_fake")
        return crash(case, reply, worker) if has_fakes else reply

    def verdict_with(fault):
        return checker_on(Card({"mine": fault})).check(case, EXPERIMENT)

    assert verdict_with(on_fakes).outcome == "unsupported"
    assert verdict_with(crash).outcome == "failed"
    # Fake tensors alone do no harm here, so it was the real pass that died.
    once = verdict_with(under("real_then_fake", crash))
    assert (once.outcome, once.request.steps[1]) == ("failed", "real_then_fake")


def test_on_hardware_a_custom_kernel_gets_no_fake_tensors_without_risky(own_softplus):
    own = own_softplus(lambda input: F.softplus(input))
    checker = checker_on(Card())
    checker.workers.may_risk_faults = False
    custom, stock = (
        checker.check(replace(case, property_name="fake_tensors"), EXPERIMENT)
        for case in (own, SOFTPLUS)
    )
    assert (custom.outcome, custom.request, stock.outcome) == ("unsupported", None, "passed")
    assert "--risky" in custom.detail


def test_a_misshapen_real_result_is_the_plain_calls_finding():
    def real_is_fp16(input):
        is_fake = isinstance(input, torch._subclasses.FakeTensor)
        return F.softplus(input) if is_fake else F.softplus(input).half()

    case = replace(SOFTPLUS, property_name="fake_tensors")
    verdict = verdict_on(case, real_is_fp16, purpose=EXPERIMENT)
    assert {failure.kind for failure in verdict.failures} == {"wrong-dtype"}
    assert verdict.shown_by_plain == set(verdict.failures)


def test_a_case_of_fake_tensors_does_not_pass_with_wrong_real_values():
    assert outcome("fake_tensors", SOFTPLUS, lambda input: -F.softplus(input)) == {
        ("wrong-value", "output"),
        ("wrong-value", "input.grad"),
    }
