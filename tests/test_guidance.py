"""The tiling's guidance, on a fake target whose kernel has its key from the shape."""

from dataclasses import replace

from fake_target import Card

from gradfuzz.emulator.packages.launches import Launch
from gradfuzz.engine.guidance import kind_of

LAUNCH = Launch("Relu", "toy", 0, (0, 1), 1, {})


def test_launches_differ_in_kind_by_tails_and_loops_but_not_by_other_sizes():
    def kind(blocks=8, **tiling):
        fields = {"tail": 8, "copyLoops": 2, "total": 100, **tiling}
        return kind_of(replace(LAUNCH, blocks=blocks, tiling=fields))

    assert kind() == kind(blocks=9, tail=64, copyLoops=5, total=7)
    others = [kind(tail=0), kind(tail=3), kind(copyLoops=1), kind(blocks=1), kind(blocks=40)]
    assert len({kind(), *others}) == 6


def run(out, key_of):
    def tiled(case, reply, worker):
        return replace(reply, launches=[replace(LAUNCH, key=key_of(case))] if key_of else [])

    card = Card({"relu": tiled})
    _, summary = card.run(out, "relu", cases=60, max_elements=2000)
    return [case for case, _ in card.log], summary


def test_a_case_that_reaches_a_new_key_is_edited_further(tmp_path):
    def is_rare(case):
        return len(case.inputs[0].shape) == 3

    def shapes(cases):
        return {case.inputs[0].shape for case in cases if is_rare(case)}

    blind, _ = run(tmp_path / "blind", None)
    guided, summary = run(tmp_path / "guided", lambda case: int(is_rare(case)))
    assert len(shapes(guided)) > 2 * len(shapes(blind)) > 0
    assert summary.ops[0].kernels[0].reached[1] == sum(map(is_rare, guided))
    assert max(case.elements for case in guided) <= 2000


def test_a_seed_repeats_a_guided_run(tmp_path):
    first, second = (run(tmp_path / name, lambda case: case.elements % 5)[0] for name in "ab")
    assert repr(first) == repr(second)
