"""Giant cases, with the thresholds lowered so that they are tiny."""

import runpy
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from building import source_of
from fake_target import Card, checker_on

from gradfuzz.catalog import find_op
from gradfuzz.engine.assertions import located
from gradfuzz.engine.search import Search
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats, giant
from gradfuzz.model.case import Case, Operand, Repeat, Strides
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import UsageError
from gradfuzz.model.memory import available_bytes
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import array_of
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.giant import GiantExpectation
from gradfuzz.reports.script_tensors import HELPERS, building
from gradfuzz.run.finding_files import summary_and_files
from gradfuzz.run.giants import Giants, check_shape, formats_left_out
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.validation import load_case
from gradfuzz.strategies.draft import Draft
from gradfuzz.targets import giant as giant_tensors
from gradfuzz.targets import room
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.execution import execute
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec

CPU = TargetInfo("cpu", False, dtypes=FLOATS)
OPS = [
    *("relu", "gelu", "add_relu", "threshold_backward", "log_softmax", "softmax_backward", "glu"),
    *("glu_backward", "layer_norm", "rms_norm", "npu_rms_norm", "npu_add_rms_norm", "nll_loss"),
    *("cross_entropy", "npu_cross_entropy_loss", "npu_softmax_cross_entropy_with_logits"),
    *("multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss", "kl_div"),
    *("mse_loss", "huber_loss", "binary_cross_entropy_with_logits"),
]


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(giant, "GIANT_ELEMENTS", 100)
    monkeypatch.setattr(giant, "PERIOD_ELEMENTS", 100)
    monkeypatch.setattr(giant_tensors, "CHUNK_ELEMENTS", 200)


def repeating_cases(op, shape, count):
    source = source_of(op, target=CPU, shapes=[shape])
    cases = [draft.case for _ in range(count) for draft in source.ordinary()[::2]]
    return [case for case in cases if case.repeats]


def simple_case(op="relu", shape=(50, 8), strides=None, **options):
    operands = (
        Operand("input", shape, "float32", Recipe("uniform", 1, 1, 2), -1, strides, True),
        Operand("grad", shape, "float32", Recipe("uniform", 2)),
    )
    return giant.repeating(find_op(op), Case(op, operands, options))


class Faulty(Adapter):
    """Hands the forward pass's tensors to `fault`, which may return another output."""

    def __init__(self, fault=lambda tensors, output: None):
        super().__init__(TargetSpec("cpu"), None)
        self.fault = fault

    def forward(self, function, tensors, options):
        output = super().forward(function, tensors, options)
        other = self.fault(tensors, output)
        return output if other is None else other


def failures_of(case, adapter):
    expected = GiantExpectation(find_op(case.op), case, lambda: None)
    reply = execute(adapter, Request(case, expected.arrays))
    found = expected.compare(reply.results).failures
    return [*reply.failures, *(located(failure, case, reply) for failure in found)]


def written_out(case):
    """The same case for the ordinary oracle, which knows nothing of repeats."""
    whole = replace(case, operands=tuple(replace(o, repeat=None) for o in case.operands))
    arrays = Expectation(find_op(case.op), case, lambda: None).arrays
    return Expectation(find_op(case.op), whole, lambda: None, arrays=arrays)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:reduction")
@pytest.mark.parametrize("op", OPS)
def test_the_period_gives_the_reference_of_the_whole(lowered, op):
    cases = repeating_cases(op, (46, 10), 6)
    if op in ("cross_entropy", "layer_norm", "kl_div", "multilabel_soft_margin_loss"):
        cases += repeating_cases(op, (2, 4, 37), 3)
    assert len(cases) >= 6
    for case in cases:
        whole = written_out(case)._reference().results
        ours = GiantExpectation(find_op(op), case, lambda: None)._reference().results
        for name, right in ((name, result) for name, result in whole.items() if result):
            got = ours[name]
            if repeat := giant.repeat_in(case, name, right.shape):
                places = np.arange(right.shape[repeat.axis]) % repeat.period
                got = got[0].moved(lambda array: array.take(places, repeat.axis))  # noqa: B023
            known = np.isfinite(right.errors) & np.isfinite(got.errors) & np.isfinite(right.value)
            slack = 1e-3 * right.errors + 1e-9 * np.abs(right.value)
            assert (np.abs(got.value - right.value) <= slack)[known].all(), (name, case)
            # No false alarm from a tighter bound, and nothing hidden by a far wider one.
            assert (got.errors >= right.errors / 2)[known].all(), (name, case)
            usual = known & (right.errors > 1e-9)
            assert (got.errors <= 30 * right.errors)[usual].all(), (name, case)


@pytest.mark.parametrize("shape", [(50, 8), (2, 300), (1000,)])
@pytest.mark.parametrize("wrong", [-1.0, 1e3, float("nan")])
def test_one_wrong_element_is_found_at_its_real_index(lowered, shape, wrong):
    case = simple_case(shape=shape)
    assert case.repeats
    assert failures_of(case, Faulty()) == []
    for flat in (0, np.prod(shape) // 2, np.prod(shape) - 1):
        index = tuple(map(int, np.unravel_index(flat, shape)))
        spoil = Faulty(lambda _, output, index=index: output.data.__setitem__(index, wrong))
        failure = failures_of(case, spoil)[0]
        assert (failure.kind, failure.result) == ("wrong-value", "output")
        assert [element.index for element in failure.elements] == [index]
        assert f"{list(index)} is {wrong:g}" in failure.message


def test_repeats_may_differ_within_the_bound(lowered):
    def nudge(_, output):
        output.data[30:] = output.data[30:].nextafter(torch.tensor(0.0))

    assert failures_of(simple_case("softmax", dim=1), Faulty(nudge)) == []


def test_an_index_that_wraps_at_a_power_of_two_is_seen(lowered):
    for power in (32, 64, 128, 256):

        def wrap(_, output, power=power):
            flat = output.data.view(-1)
            flat.copy_(flat[torch.arange(len(flat)) % power])

        assert failures_of(simple_case(), Faulty(wrap))[0].kind == "wrong-value"


@pytest.mark.parametrize("steps", [(0, 1), (1, 0), (0, 0)])
def test_an_expanded_input_passes(lowered, steps):
    assert failures_of(simple_case(strides=Strides((0, 1), steps, (0, 0))), Faulty()) == []


def test_a_wrong_shape_is_reported_as_it_is(lowered):
    (failure,) = failures_of(simple_case(), Faulty(lambda _, output: output[:39]))
    assert failure.message == "shape is (39, 8), expected (50, 8)"


def test_a_changed_input_is_seen_inside_its_view_and_around_it(lowered):
    case = simple_case(strides=Strides((1, 0), (1, 1), (2, 0)))
    assert failures_of(case, Faulty()) == []
    inside = Faulty(lambda tensors, _: tensors["input"].data.__setitem__((49, 3), 9))
    assert "[49, 3] was" in failures_of(case, inside)[0].message
    before = Faulty(
        lambda tensors, _: tensors["input"].data.as_strided((), (), 0).zero_() * 0 or None
    )
    assert "outside the view" in failures_of(case, before)[0].message


def test_a_finding_has_a_file_that_loads_and_a_script_that_fails_alike(
    lowered, tmp_path, monkeypatch
):
    case = simple_case(strides=Strides((1, 0), (1, 1), (2, 0)))
    relu = torch.nn.functional.relu
    failure = failures_of(case, Faulty(lambda _, output: output.data.__setitem__(-1, 0)))[0]
    found = checker_on().findings.new_finding(Verdict(case, failures=(failure,)), failure)
    finding, files = summary_and_files(found, TargetSpec("cpu"), CPU)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert load_case(tmp_path / finding.case).case == case
    assert "repeats every 11 on axis 0" in finding.report
    threads = torch.get_num_threads()
    runpy.run_path(str(tmp_path / finding.script))
    skipping = lambda x: relu(x).index_fill(0, torch.tensor(49), 0)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "relu", skipping)
    with pytest.raises(AssertionError, match=r"output\[49, 0\] is 0.0"):
        runpy.run_path(str(tmp_path / finding.script))
    torch.set_num_threads(threads)


def test_a_script_builds_the_same_values_from_one_cycle_of_a_recipe(lowered):
    case = simple_case("softmax", (9, 200_000), dim=1)
    lines = building(case, TargetSpec("cpu"), watched=None)
    assert "cycle(unpack(" in lines[1]
    names = {"device": "cpu", "torch": torch, "Tensor": torch.Tensor}
    exec("\n".join(["import base64, math, zlib", *HELPERS.values(), *lines]), names)
    assert np.array_equal(names["input"].detach().numpy(), array_of(case.inputs[0]))


@pytest.mark.parametrize(
    ("repeat", "mistake"), [(Repeat(1, 3), "independent axis"), (Repeat(0, 49), "two periods")]
)
def test_a_file_may_repeat_only_an_independent_axis(lowered, tmp_path, repeat, mistake):
    text = CaseFile.as_it_is(simple_case("softmax", dim=1)).text()
    ours, theirs = (f'"axis": {r.axis}, "period": {r.period}' for r in (Repeat(0, 11), repeat))
    (tmp_path / "case.json").write_text(text.replace(ours, theirs))
    with pytest.raises(UsageError, match=mistake):
        load_case(tmp_path / "case.json")


def test_what_cannot_fit_is_refused_with_the_size_and_the_limit(monkeypatch):
    monkeypatch.setattr(room, "available_bytes", lambda: 8 * 10**9)
    settings = Settings.parse({"target": "cpu"})

    def check(op, shape):
        support = source_of(op, target=CPU, dtypes=["bf16"]).support
        check_shape(find_op(op), support, shape, settings, CPU)

    check("log_softmax", (4096, 151936))
    with pytest.raises(UsageError, match=r"2,147,614,720 elements .* 8.0 GB is available"):
        check("log_softmax", (16385, 131072))
    with pytest.raises(UsageError, match="no independent axis"):
        check("log_softmax", (2**28,))
    with pytest.raises(UsageError, match=r"65,536,000,000 elements .* no independent axis"):
        check("ctc_loss", (64, 2_000_000, 512))


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "use"),
    [
        ("0::/a/b", "a", "memory.max", "memory.current"),
        ("4:memory:/a/b", "memory/a", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_an_enclosing_cgroup_limits_the_memory(
    tmp_path, monkeypatch, membership, folder, limit, use
):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000 * 1024))
    files = {
        "proc/self/cgroup": f"{membership}\n",
        f"sys/fs/cgroup/{folder}/b/{limit}": "max\n",
        f"sys/fs/cgroup/{folder}/{use}": "1000\n",
        f"sys/fs/cgroup/{folder}/{limit}": "5000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 4000
    (tmp_path / name).write_text("max\n")
    assert available_bytes(tmp_path) == 9000 * 1024


def test_a_format_that_was_asked_for_is_held_or_named():
    assert formats.can_hold(3, (4096, 3, 64, 64))
    support = source_of("relu", formats=[0, 4], shapes=[(1, 1, 4096, 4096)]).support
    (note,) = formats_left_out(support)
    assert "format 4: it would pad that to 4,294,967,296 elements" in note


@pytest.mark.parametrize(
    ("options", "has_giants"),
    [
        ({"time": "8h"}, True),
        ({"time": "59m"}, False),
        ({"cases": "9"}, False),
        ({"time": "8h", "max_elements": "1000000000000"}, False),
    ],
)
def test_only_long_runs_have_giant_cases(options, has_giants):
    assert Giants.are_wanted(Settings.parse(options)) == has_giants


def test_giant_cases_get_a_small_share_of_a_long_run(tmp_path, monkeypatch):
    card, wishes = Card(), []

    def half_a_minute(giants, search, shape, number):
        wishes.append((search.op, shape))
        card.now += 30
        search.tally.summary.cases += 1

    def ten_seconds_each(search, quota):
        while True:
            card.now += 10
            yield

    monkeypatch.setattr(Giants, "draft", half_a_minute)
    monkeypatch.setattr(Search, "cases", ten_seconds_each)
    card.run(tmp_path, "cross_entropy,relu", time="1h", max_elements=None)
    assert wishes[0] == ("cross_entropy", (4096, 151936))
    assert any(np.prod(shape) > 2**31 for _, shape in wishes)
    assert 0.03 * 3600 < 30 * len(wishes) < 0.06 * 3600


def test_a_giant_shape_has_few_cases_by_default_and_says_what_they_take():
    settings = Settings.parse({"target": "cpu", "shape": ["4096x151936"]})
    assert settings.cases == giant.GIANT_CASES
    assert "622,329,856 elements takes roughly" in settings.heading()


OWN_OPS = """
    import torch
    import gradfuzz
    from gradfuzz.model import giant
    from gradfuzz.strategies import shapes, tensor

    giant.GIANT_ELEMENTS = giant.PERIOD_ELEMENTS = 500
    giant.SLOW_ELEMENTS = 1000


    def doubled(x):
        return x * 2


    def skips_its_tail(x):
        return (x * 2).masked_fill(torch.arange(x.numel()).view(x.shape) >= 4096, 12345)


    for name, rank in (("rows", 2), ("line", 1)):
        gradfuzz.define(
            name,
            reference=doubled,
            implementation=skips_its_tail,
            arguments=shapes(min_rank=rank, max_rank=rank).map(lambda s: {"x": tensor(s)}),
            coupled_axes=(),
        )
"""


def test_a_run_bisects_a_giant_failure_and_names_the_op_that_lacks_the_shape(here):
    here.write("ops.py", OWN_OPS)
    # In a process of its own, since the op file lowers the thresholds for good.
    command = "-m gradfuzz run --target cpu --op-file ops.py --shape 1000x40 --cases 1 --seed 0"
    done = here.python(*command.split())
    assert "Traceback" not in done.output, done.output
    assert done.status == 1, done.output
    (finding,) = done.new
    assert 4096 < finding["elements"] < 1.1 * 4096
    assert finding["shrunk"]
    assert "repeat" in done.case(finding)["operands"][0]
    assert done.op("line")["outcomes"] == {"unfit-shape": 1}
    assert "'line' cannot take the shape 1000x40" in done.output


def test_a_models_giant_call_repeats_and_so_do_its_neighbours(lowered):
    source = source_of("log_softmax", target=CPU)
    case = simple_case("log_softmax", (500, 8), dim=1)
    draft = Draft.of(source.op, case)
    assert draft.case == case
    others = [other.case for (other,) in islice(source.neighbours([case]), 6)]
    assert all(other.repeats for other in others if other.inputs[0].shape == (500, 8))
    assert any(other.repeats for other in others)


@pytest.mark.parametrize("op", ["log_softmax", "cross_entropy"])
def test_every_other_giant_case_has_values_that_show_a_misplaced_result(op):
    source = source_of(op, target=CPU, dtypes=["bf16"], shapes=[(4096, 151936)])
    cases = [source.ordinary()[0].case for _ in range(6)]
    assert all(case.inputs[0].requires_grad and not case.inputs[0].expanded_axes for case in cases)
    for case in cases[::2]:
        assert len(np.unique(array_of(giant.shortened(case.inputs[0])))) > 100


def test_a_long_run_draws_what_fits_and_notes_what_does_not(monkeypatch):
    monkeypatch.setattr(room, "available_bytes", lambda: 8 * 10**9)
    checker = checker_on()
    search = Search(checker, source_of("relu", target=CPU), [], [])
    giants = Giants(Settings.parse({"time": "8h", "seed": "1"}), [search], checker)
    draft = giants.draft(search, (4096, 151936), 1)
    assert (draft.case.repeats, search.tally.summary.notes) == (True, [])
    assert draft.case.dtype != "float32"
    assert giants.draft(search, (16385, 131072), 2) is None
    assert "for lack of memory" in search.tally.summary.notes[0]
