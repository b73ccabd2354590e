"""Known issues and limits that hold for every op that has no declaration."""

from dataclasses import replace

import pytest
from building import ASCEND, case_of
from fake_target import Card, checker_on, scaled

from gradfuzz.engine.purposes import REPLAY
from gradfuzz.store.known import KnownIssue
from gradfuzz.targets.limits import documented_limit

VALUES = {"input": [0.5, 1.5], "grad": [1.0, 1.0]}


def outcome_of(op, fault, **keys):
    issue = KnownIssue(id="x", reason="r", ops=["family:torch"], kinds=["wrong-value"], **keys)
    checker = checker_on(Card(faults={op: fault}), [issue])
    return checker.check(case_of(op, **VALUES), REPLAY).outcome


def negated_on_the_cpu(case, reply, worker):
    return replace(scaled(-1)(case, reply, worker), fallback="aten::sin")


@pytest.mark.parametrize(("op", "outcome"), [("sin", "known"), ("silu", "failed")])
def test_the_family_leaves_out_declared_ops(op, outcome):
    assert outcome_of(op, scaled(-1)) == outcome


def test_an_entry_for_fallbacks_excuses_nothing_that_ran_on_the_device():
    assert outcome_of("sin", negated_on_the_cpu, fallback=True) == "fallback"
    assert outcome_of("sin", scaled(-1), fallback=True) == "failed"


@pytest.mark.parametrize(
    ("op", "format", "is_limit"), [("angle", 3, True), ("angle", -1, False), ("silu", 3, False)]
)
def test_lacking_an_aclop_form_is_a_limit_only_of_a_tiled_undeclared_op(op, format, is_limit):
    case = case_of(op, **VALUES).with_operand("input", format=format)
    error = f"RuntimeError: Current operator {op} do not support internal format."
    assert bool(documented_limit(case, ASCEND, "forward", error)) == is_limit
