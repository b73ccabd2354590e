"""Keeping the target busy, without letting timing steer a run that a seed repeats."""

from fake_target import Card, FakeTarget


def cases_run(out, **given):
    card = Card()
    _, summary = card.run(out, "glu", **given)
    return [case for case, _ in card.log], summary


def test_a_seed_gives_the_same_cases_however_soon_the_target_answers(tmp_path, monkeypatch):
    given = {"cases": 60, "properties": "gradients,repeatable,out_variants"}
    slow, _ = cases_run(tmp_path / "slow", **given)
    monkeypatch.setattr(FakeTarget, "has_answered", True)
    assert repr(cases_run(tmp_path / "quick", **given)[0]) == repr(slow)
