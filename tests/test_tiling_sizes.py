"""Sizes as a kernel's tiling sees them: reached, kept to their time, shrunk, and missed aloud."""

from dataclasses import replace
from math import prod

import pytest
from building import ASCEND, source_of
from hypothesis import strategies as st

from gradfuzz import strategies
from gradfuzz.catalog import find_op, find_property, select_ops
from gradfuzz.engine.schedule import Task, at_once
from gradfuzz.engine.search import Search
from gradfuzz.engine.shrink import Shrinker
from gradfuzz.engine.sources import Source, support_of
from gradfuzz.model.case import GRADIENTS, LARGE
from gradfuzz.model.failure import Failure
from gradfuzz.reports.gaps import gaps
from gradfuzz.store.known import read_known
from gradfuzz.strategies.large import MEDIUM_BAND
from tests.fake_target import Card, checker_on, when

FAILURE = Failure("wrong-value", "output", "planted")
# Just enough for medium cases, which then cost little.
SMALLEST_MEDIUM = 80_000


def medium_drafts(source, count):
    return [draft for _ in range(count) for draft in source.medium.next()]


def is_medium(case):
    return MEDIUM_BAND.above < case.elements <= MEDIUM_BAND.most


def shrunk(source, fails):
    """The first medium draft that fails, as small as it gets. No kernel runs."""
    drafts = (draft for _ in range(200) for draft in source.medium.next())
    start = next(draft for draft in drafts if fails(draft.case))
    shrinker = Shrinker(source, start, FAILURE, lambda d: FAILURE if fails(d.case) else None)
    at_once(shrinker.shrink())
    return shrinker.best.case


@pytest.mark.parametrize("name", [op.name for op in select_ops(None)])
def test_every_op_has_medium_cases(name):
    (draft,) = source_of(name).medium.next()
    assert is_medium(draft.case)


def test_rows_around_the_cores_meet_widths_around_the_buffers():
    cases = [draft.case for draft in medium_drafts(source_of("relu"), 120)]
    shapes = [case.inputs[0].shape for case in cases]
    sizes = [(prod(shape[:-1]), shape[-1]) for shape in shapes]
    assert any(rows > 2048 and width > 64 and width % 8 for rows, width in sizes)
    assert any(rows > 48 and width > 8192 for rows, width in sizes)
    assert any(rows > 256 and width % 1024 == 0 for rows, width in sizes)
    for cores in (40, 48):
        assert {0, 1} <= {rows % cores for rows, width in sizes if rows > cores and width > 128}
    assert any(sum(size > 16 for size in shape) >= 3 for shape in shapes)
    assert {case.inputs[0].format for case in cases} == {-1, 3, 4, 29}
    assert any(case.inputs[0].strides for case in cases)


def test_large_cases_have_two_long_axes_and_aligned_sizes():
    source = source_of("relu")
    shapes = [source.large.next()[0].call.shape for _ in range(12)]
    assert any(sum(size > 128 for size in shape) >= 2 for shape in shapes)
    assert {prod(shape) % 256 == 0 for shape in shapes} == {True, False}


def test_ctc_targets_grow_past_a_vector():
    targets = [d.call.specs["target_lengths"] for d in medium_drafts(source_of("ctc_loss"), 30)]
    assert max(spec.high for spec in targets) > 64


def test_a_fault_of_rows_and_width_shrinks_to_its_least_shape():
    def fails(case):
        *rows, width = case.inputs[0].shape or (1,)
        return prod(rows) > 300 and width > 128

    assert shrunk(source_of("silu"), fails).inputs[0].shape == (301, 129)


def test_a_shape_that_an_op_draws_second_grows_and_shrinks():
    shapes = st.tuples(strategies.shapes(), strategies.shapes(min_rank=2, max_rank=2))
    op = replace(
        find_op("silu"),
        reference=lambda input, table: input + table.sum(),
        arguments=shapes.map(
            lambda pair: {"input": strategies.tensor(pair[0]), "table": strategies.tensor(pair[1])}
        ),
        coupled_axes=None,
    )

    def fails(case):
        rows, width = case.inputs[1].shape
        return rows > 48 and width > 256

    case = shrunk(Source(op, support_of(op, ASCEND), "tests"), fails)
    assert case.inputs[0].elements == 1
    # Such a shape shrinks by halves.
    rows, width = case.inputs[1].shape
    assert rows <= 2 * 49
    assert width <= 2 * 257


def test_slow_medium_cases_keep_to_their_share_of_a_timed_run():
    card = Card({"relu": when(is_medium, lambda case, reply, worker: replace(reply, seconds=10))})
    checker = checker_on(card)
    source = source_of("relu", SMALLEST_MEDIUM, checker.workers.info)
    search = Search(checker, source, [find_property(GRADIENTS)], [])
    checker.schedule.start(1000)
    checker.schedule.run_whole(Task(search.cases(70), "relu"))
    # Three were due by the count of cases.
    assert source.medium.turns == 1


@pytest.mark.parametrize(("max_elements", "is_a_gap"), [(2 * LARGE, True), (LARGE, False)])
def test_a_run_that_ends_before_a_large_case_says_so(tmp_path, max_elements, is_a_gap):
    _, summary = Card().run(tmp_path, "relu", time="1", max_elements=max_elements)
    gap = "not compared above 2,097,152 elements (no large case ran): relu"
    assert (gap in gaps(summary)) == is_a_gap


def test_the_sweep_goes_on_past_a_plain_case_that_only_a_known_issue_covers(tmp_path):
    source = source_of("softmax", 64, dtypes=["float16"], formats=[0])
    first, *others = source.plain("float16", 0)
    dim = first.call.options["dim"]
    assert any(other.call.options["dim"] != dim for other in others)
    known = tmp_path / "known.toml"
    known.write_text(
        'format = 2\n[[issue]]\nid = "any"\nreason = "Any answer"\nops = ["softmax"]\n'
        f'kinds = ["wrong-value"]\ngarbage = true\noptions = {{ dim = [{dim}] }}\n'
    )
    checker = checker_on(Card(), read_known([known]))
    search = Search(checker, source, [find_property(GRADIENTS)], [])
    at_once(search.sweep(1))
    assert search.tally.outcomes == {"garbage": 1, "passed": 1}
