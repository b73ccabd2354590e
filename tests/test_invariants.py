"""A failure is never replaced, and a refusal is built only from evidence.

tests/test_retest.py has the third invariant: only its own case closes a finding.
"""

from dataclasses import replace

import numpy as np
import pytest
from building import case_of
from fake_target import (
    Card,
    at_calls,
    checker_on,
    crash,
    near_miss,
    out_of_memory,
    raising,
    scaled,
    under,
    when,
    wrong,
    wrong_in,
)

from gradfuzz.engine.purposes import EXAMINE, SEARCH
from gradfuzz.store.known import KnownIssue

SECOND_PASS = "input.grad@second pass"
REFUSED = raising("RuntimeError: not implemented for DT_BFLOAT16", "stated")
CAST_FAILS = raising("RuntimeError: error code is 500002", "implied", "cast")
RELU = case_of("relu", input=[1.0, 2.0], grad=[1.0, 3.0])
RELU_IN_BF16 = case_of("relu", "bfloat16", input=[1.0, 2.0], grad=[1.0, 3.0])
TWICE = replace(RELU, property_name="backward_twice")


def issue(kind, **keys):
    return KnownIssue(id="mine", reason="known", ops=["relu"], kinds=[kind], **keys)


def found(findings):
    return sorted((finding.op, finding.property_name, finding.kind) for finding in findings)


def test_a_warning_on_the_plain_call_hides_no_wrong_value_under_another_property(tmp_path):
    card = Card({"relu": under("backward_twice", wrong_in(SECOND_PASS))}, imprecise={"relu"})
    given = {"properties": "gradients,backward_twice", "dtypes": "fp32", "imprecise": "warn"}
    status, summary = card.run(tmp_path, "relu", cases=40, **given)
    assert (status, found(summary.new_findings)) == (1, [("relu", "backward_twice", "wrong-value")])
    assert found(summary.warnings) == [("relu", "gradients", "imprecise")]


def test_known_lost_precision_hides_no_wrong_value_under_another_property():
    card = Card({"relu": under("backward_twice", wrong_in(SECOND_PASS))}, imprecise={"relu"})
    verdict = checker_on(card, [issue("imprecise")]).check(TWICE, EXAMINE)
    assert [(f.kind, f.result) for f in verdict.unexcused] == [("wrong-value", SECOND_PASS)]
    assert [(f.kind, f.result) for f in verdict.issues] == [("imprecise", "input.grad")]


def test_a_known_wrong_output_hides_no_wrong_gradient_under_another_property():
    def fault(case, reply, worker):
        return wrong_in(SECOND_PASS)(case, wrong_in("output")(case, reply, worker), worker)

    known = [issue("wrong-value", results=["output"])]
    verdict = checker_on(Card({"relu": fault}), known).check(TWICE, EXAMINE)
    assert [failure.result for failure in verdict.unexcused] == [SECOND_PASS]


def test_what_the_plain_call_shows_too_is_its_finding_and_stays_in_the_verdict():
    checker = checker_on(Card({"relu": wrong}))
    verdict = checker.check(TWICE, SEARCH)
    assert (verdict.case, verdict.outcome) == (TWICE, "failed")
    assert [finding.case for finding in checker.findings.new] == [RELU]


def test_a_lean_is_a_finding_though_each_error_is_only_a_warning():
    values = np.linspace(0.5, 3, 600)
    case = case_of("mish", "bfloat16", input=values, grad=np.linspace(1, 2, 600) ** 3)
    checker = checker_on(Card({"mish": scaled(1.05)}), imprecise_warns=True)
    checker.check(replace(case, property_name="unbiased"), SEARCH)
    kinds = {(f.case.property_name, f.failure.kind) for f in checker.findings.new}
    assert kinds == {("gradients", "imprecise"), ("unbiased", "biased")}


def test_one_failed_cast_excuses_nothing(tmp_path):
    in_bf16 = when(lambda case: case.dtype == "bfloat16", wrong)
    first = at_calls({0}, CAST_FAILS)
    card = Card({"relu": lambda c, r, w: in_bf16(c, first(c, r, w), w), "elu": in_bf16})
    _, summary = card.run(tmp_path, "relu,elu", cases=20, dtypes="bf16")
    assert [(op, kind) for op, _, kind in found(summary.new_findings)] == [
        ("elu", "wrong-value"),
        ("relu", "error"),
        ("relu", "wrong-value"),
    ]
    assert not any(op.outcomes.get("unsupported") for op in summary.ops)


def test_a_cast_that_plain_cases_cannot_make_is_learnt_once_for_all_ops(tmp_path):
    fault = when(lambda case: case.dtype == "bfloat16", CAST_FAILS)
    card = Card({"relu": fault, "elu": fault})
    status, summary = card.run(tmp_path, "relu,elu", cases=30)
    assert (status, all(op.outcomes["unsupported"] for op in summary.ops)) == (0, True)
    assert {case.op for case, true in card.log if not true} == {"relu"}


@pytest.mark.parametrize(("refusal", "restart_seconds"), [("stated", 0.05), ("implied", 15)])
def test_an_error_that_sticks_to_its_worker_is_no_refusal(refusal, restart_seconds):
    trigger = at_calls({1}, lambda case, reply, worker: worker.update(stuck=1) or reply)

    def sticky(case, reply, worker):
        trigger(case, reply, worker)
        return raising("RuntimeError: unsupported", refusal)() if worker["stuck"] else reply

    checker = checker_on(Card({"relu": sticky}, restart_seconds=restart_seconds))
    assert checker.check(RELU, SEARCH).passed
    assert checker.check(RELU_IN_BF16, SEARCH).outcome == "failed"


def test_a_pass_revokes_a_refusal_and_what_was_refused_becomes_a_finding(tmp_path):
    card = Card({"relu": when(lambda case: case.dtype == "bfloat16", at_calls(range(4), REFUSED))})
    status, summary = card.run(tmp_path, "relu", cases=200)
    assert (status, found(summary.new_findings)) == (1, [("relu", "gradients", "error")])
    assert summary.ops[0].cell("bfloat16", 0).outcomes["passed"]


def test_a_near_miss_alone_is_only_a_warning(tmp_path):
    given = {"properties": None, "dtypes": "fp32", "imprecise": "warn"}
    status, summary = Card({"relu": near_miss}).run(tmp_path, "relu", cases=40, **given)
    assert (status, found(summary.warnings)) == (0, [("relu", "gradients", "imprecise")])


def test_a_known_crash_under_one_property_leaves_the_others_their_cases(tmp_path):
    (tmp_path / "known.toml").write_text(
        'format = 2\n[[issue]]\nid = "mine"\nreason = "known"\nops = ["relu"]\n'
        'kinds = ["crash"]\nproperties = ["backward_twice"]\n'
    )
    card = Card({"relu": under("backward_twice", crash)}, restart_seconds=15)
    given = {"properties": "gradients,backward_twice", "known": [tmp_path / "known.toml"]}
    _, summary = card.run(tmp_path, "relu", cases=40, **given)
    outcomes = summary.ops[0].properties
    assert (summary.cases, outcomes["backward_twice"]["garbage"]) == (40, 1)
    assert "avoided" not in outcomes["gradients"]


@pytest.mark.parametrize("ending", ["deadline", "signal"])
def test_the_end_of_the_run_loses_no_failure_that_a_property_has_yet_to_raise(ending):
    card = Card({"silu": wrong})
    checker = checker_on(card)
    if ending == "deadline":
        checker.workers.clock.end = 0.05
    else:
        card.signal_at = 0
    case = replace(RELU, op="silu", property_name="out_variants")
    checker.check(replace(case, extras={"buffer": "dense", "public": False}), SEARCH)
    assert [finding.failure.kind for finding in checker.findings.new] == ["wrong-value"]


def test_a_refusal_in_base_formats_excuses_nothing_in_a_format_that_works():
    square = case_of("relu", "bfloat16", input=[[1.0, 2.0]] * 2, grad=[[1.0, 3.0]] * 2)
    tiled = square.with_operand("input", format=29).with_operand("grad", format=29)

    def only_tiled(case, reply, worker):
        if not case.private_formats:
            return REFUSED(case, reply, worker)
        return replace(reply, downgraded=[])

    card = Card({"relu": only_tiled})
    checker = checker_on(card)
    assert checker.check(square, SEARCH).outcome == "unsupported"
    assert checker.check(tiled, SEARCH).outcome == "passed"
    card.faults["relu"] = REFUSED
    assert checker.check(tiled, SEARCH).outcome == "failed"


def test_an_op_whose_cases_are_all_known_to_run_out_of_memory_is_given_up(tmp_path):
    (tmp_path / "known.toml").write_text(
        'format = 2\n[[issue]]\nid = "mine"\nreason = "known"\nops = ["relu"]\nkinds = ["error"]\n'
    )
    known = [tmp_path / "known.toml"]
    status, summary = Card({"relu": out_of_memory}).run(tmp_path, "relu", cases=5, known=known)
    assert (status, summary.cases) == (3, 0)


def test_a_wrong_value_stays_open_while_its_case_is_only_imprecise(tmp_path):
    given = {"cases": 5, "dtypes": "fp32", "imprecise": "warn"}
    (finding,) = Card({"relu": wrong}).run(tmp_path, "relu", **given)[1].new_findings
    _, summary = Card(imprecise={"relu"}).run(tmp_path, "relu", **given)
    assert summary.still_open == [finding]
