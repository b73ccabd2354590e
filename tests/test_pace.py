"""Keeping the target busy, without letting timing steer a run that a seed repeats."""

from dataclasses import replace

import pytest
from fake_target import Card, FakeTarget

from gradfuzz.oracle.expectation import Expectation


def cases_run(out, card=None, **given):
    card = card or Card()
    _, summary = card.run(out, "glu", **given)
    return [case for case, _ in card.log], summary


def working_for(seconds):
    """Of the tenth of a second that each case takes."""
    return Card({"glu": lambda case, reply, worker: replace(reply, seconds=seconds)})


def test_a_seed_gives_the_same_cases_however_soon_the_target_answers(tmp_path, monkeypatch):
    given = {"cases": 60, "properties": "gradients,repeatable,out_variants"}
    slow, _ = cases_run(tmp_path / "slow", **given)
    monkeypatch.setattr(FakeTarget, "has_answered", True)
    assert repr(cases_run(tmp_path / "quick", **given)[0]) == repr(slow)


@pytest.mark.parametrize(
    ("budget", "seconds", "has_more"),
    [({"time": "20"}, 0.01, True), ({"time": "20"}, 0.09, False), ({"cases": 200}, 0.01, False)],
)
def test_only_an_idle_target_in_a_timed_run_gets_more_layouts(tmp_path, budget, seconds, has_more):
    cases, summary = cases_run(tmp_path, working_for(seconds), **budget)
    references = {repr(Expectation.key_of(case)) for case in cases}
    assert (len(cases) > 2 * len(references)) == has_more
    assert summary.ops[0].outcomes["passed"] > 100
