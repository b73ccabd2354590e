"""What an op that otherwise works lacks is a finding, and so is an error in an earlier call."""

from dataclasses import replace
from functools import partial

import pytest
from building import case_of
from fake_target import Card, checker_on, raising, under, when
from test_properties import VALUES, outcome, right, softplus_with

import gradfuzz
from gradfuzz.engine.purposes import EXAMINE
from gradfuzz.model.pytorch import F
from gradfuzz.model.steps import EARLIER_CALL

SOFTPLUS = case_of("softplus", options={"beta": 2.0}, **VALUES)
AFTER_A_NEIGHBOUR = replace(
    SOFTPLUS,
    property_name="repeatable",
    extras={"neighbour": replace(SOFTPLUS, options={"beta": 1.0})},
)


def lacking(overload):
    return under("into_buffers", raising("NotImplementedError: no kernel", "stated", overload))


def falling_back(operator):
    return lambda case, reply, worker: replace(reply, fallback=operator)


def test_a_missing_overload_is_one_finding_for_all_dtypes_and_buffers(tmp_path):
    card = Card({"silu": lacking("aten::silu.out")})
    status, summary = card.run(tmp_path, "silu", properties="out_variants", cases=25)
    (finding,) = summary.new_findings
    assert (status, finding.kind, finding.result) == (1, "error", "aten::silu.out")
    assert finding.symptom.needs.dtypes is None


def test_a_missing_overload_of_a_custom_operator_is_a_gap():
    extras = {"buffer": "dense", "public": False}
    case = replace(SOFTPLUS, property_name="out_variants", extras=extras)
    checker = checker_on(Card({"softplus": lacking("npu::softplus.out")}))
    assert checker.check(case, EXAMINE).outcome == "unsupported"


@pytest.mark.parametrize(
    ("property_name", "steps", "extras"),
    [
        ("out_variants", "into_buffers", {"buffer": "dense", "public": False}),
        ("forward_mode", "push_tangents", {}),
        ("second_derivative", "differentiate_twice", {}),
    ],
)
def test_a_fallback_is_a_finding_only_if_the_plain_call_has_none(property_name, steps, extras):
    def outcome_with(fault):
        case = replace(SOFTPLUS, property_name=property_name, extras=extras)
        return checker_on(Card({"softplus": fault})).check(case, EXAMINE).outcome

    assert outcome_with(under(steps, falling_back("aten::glu_jvp"))) == "failed"
    assert outcome_with(falling_back("aten::glu_jvp")) == "fallback"
    # This one has a kernel on every backend, which chose the CPU for this call alone.
    assert outcome_with(under(steps, falling_back("aten::clone"))) == "fallback"


def test_an_op_of_pytorch_without_a_jvp_is_a_finding():
    case = case_of("softplus", **VALUES)
    assert outcome("forward_mode", case, softplus_with(right)) == {("error", "forward")}


def only_beta_2(input, beta):
    if beta != 2:
        raise RuntimeError("no tiling")
    return F.softplus(input, beta)


def test_an_error_in_the_earlier_call_fails_the_property():
    found = outcome("repeatable", SOFTPLUS, only_beta_2, **AFTER_A_NEIGHBOUR.extras)
    assert found == {("error", EARLIER_CALL)}


def test_an_own_op_need_not_take_the_options_of_a_neighbour():
    gradfuzz.implements("softplus", partial(F.softplus), name="mine")
    case = replace(SOFTPLUS, op="mine")
    neighbour = replace(case, options={"beta": 1.0})
    assert outcome("repeatable", case, only_beta_2, neighbour=neighbour) == "unsupported"


def test_an_earlier_call_without_a_reference_may_raise():
    options = {"lower": 0.25, "upper": 0.25, "training": True}
    case = case_of("rrelu", "float16", options, **VALUES)
    neighbour = replace(case, options={**options, "upper": 0.5})
    assert outcome("repeatable", case, neighbour=neighbour) == "not-applicable"


@pytest.mark.parametrize(("again", "found_by"), [(True, "gradients"), (False, "repeatable")])
def test_an_error_in_the_earlier_call_is_never_dropped(again, found_by):
    in_the_earlier_call = under("after_a_neighbour", raising("no tiling", stage=EARLIER_CALL))
    on_its_own = when(lambda case: again and case.options["beta"] == 1, raising("no tiling"))

    def fault(case, reply, worker):
        return on_its_own(case, in_the_earlier_call(case, reply, worker), worker)

    checker = checker_on(Card({"softplus": fault}))
    checker.check(AFTER_A_NEIGHBOUR, EXAMINE)
    assert [finding.case.property_name for finding in checker.findings.new] == [found_by]


def test_an_earlier_call_that_the_cpu_refuses_may_raise():
    case = case_of("elu", options={"alpha": 0.5, "inplace": True}, **VALUES)
    neighbour = replace(case, options={"alpha": -0.5, "inplace": True})
    assert outcome("repeatable", case, neighbour=neighbour) == "not-applicable"
