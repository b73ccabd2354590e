"""A known issue excuses only the wrong answer that it describes."""

from dataclasses import replace
from pathlib import Path

import building
import numpy as np
import pytest
from emulator_process import needs_emulator

from benchmarks.under_known import Planted, endings_under
from gradfuzz.commands.keep import keep
from gradfuzz.engine.purposes import REPLAY
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.errors import UsageError
from gradfuzz.reports.gaps import gaps
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.known import KnownIssue, read_known
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.execution import execute
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec
from tests.fake_target import Card, checker_on, raising, scaled, when

ROOT = Path(__file__).parent.parent
SHIPPED_FILES = sorted([*ROOT.glob("corpus/**/known.toml"), *ROOT.glob("examples/**/known.toml")])
VALUES = (-2.0, 0.5, 1.5)


def case_of(op, **options):
    operands = (
        Operand("input", (3,), "float32", values=VALUES, requires_grad=True),
        Operand("grad", (3,), "float32", values=(1.0, 1.0, 1.0)),
    )
    return Case(op, operands, options)


def issue_of(op, **keys):
    return KnownIssue(**{"id": "x", "reason": "r", "ops": [op], "kinds": ["wrong-value"], **keys})


def outcome_of(case, fault, issue):
    checker = checker_on(Card(faults={case.op: fault}), [issue])
    checker.check(case, REPLAY)
    (outcome,) = checker.tallies[case.op].by_property[case.property_name]
    return outcome


def known_file(folder, lines):
    path = folder / "known.toml"
    head = 'format = 2\n[[issue]]\nid = "x"\nreason = "r"\nops = ["silu"]\nkinds = ["wrong-value"]'
    path.write_text(f"{head}\n{lines}\n")
    return path


def always_tanh(case, reply, worker):
    arrays = {o.name: np.array(o.values, "float32") for o in case.operands}
    request = Request(replace(case, options={"approximate": "tanh"}), arrays)
    return execute(Adapter(TargetSpec("cpu"), Path()), request)


def on_top_of_tanh(fault):
    return lambda case, reply, worker: fault(case, always_tanh(case, reply, worker), worker)


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (always_tanh, "known"),
        (on_top_of_tanh(scaled(-1)), "failed"),
        (on_top_of_tanh(when(lambda c: c.options["approximate"] == "none", scaled(-1))), "failed"),
    ],
    ids=["alone", "both forms negated", "one form negated"],
)
def test_another_formula_excuses_only_that_formulas_answer(fault, outcome):
    issue = issue_of("gelu", same_as={"approximate": "tanh"})
    assert outcome_of(case_of("gelu", approximate="none"), fault, issue) == outcome


@pytest.mark.parametrize(
    ("keys", "fault", "outcome"),
    [
        ({"within": 0.1}, scaled(1.09), "known"),
        ({"within": 0.1}, scaled(1.11), "failed"),
        ({"within": 0.1}, scaled(np.nan), "failed"),
        ({"within": 1.5}, scaled(-1), "failed"),
        ({"observed": 1.0}, scaled(0, offset=1), "known"),
        ({"observed": 1.0}, scaled(0, offset=2), "failed"),
        ({"garbage": True}, scaled(-1), "garbage"),
        ({"garbage": True}, scaled(1), "garbage"),
        ({"garbage": True, "dtypes": ["float16"]}, scaled(1), "passed"),
        ({"garbage": True, "results": ["output"]}, scaled(-1), "failed"),
        # An entry that describes nothing means what it always has.
        ({}, scaled(-1), "known"),
    ],
)
def test_what_an_entry_says_of_the_answer_decides_the_outcome(keys, fault, outcome):
    assert outcome_of(case_of("silu"), fault, issue_of("silu", **keys)) == outcome


def test_a_result_of_a_known_wrong_shape_was_not_compared():
    def extra_axis(case, reply, worker):
        dtype, values = reply.results["output"]
        return replace(reply, results={**reply.results, "output": (dtype, values[None])})

    issue = issue_of("silu", kinds=["wrong-shape"])
    assert outcome_of(case_of("silu"), extra_axis, issue) == "garbage"


def test_a_call_that_raises_a_known_error_was_not_compared():
    issue = issue_of("silu", kinds=["error"])
    assert outcome_of(case_of("silu"), raising("no such tiling"), issue) == "garbage"


def test_garbage_is_a_gap_and_no_measure_of_the_detectable_error(tmp_path):
    known = known_file(tmp_path, 'dtypes = ["float32"]\ngarbage = true')
    status, summary = Card().run(tmp_path / "out", "silu", cases=24, known=[known])
    (op,) = summary.ops
    assert status == 0
    assert op.cell("float32", 0).compared == 0
    assert op.detectable
    assert "float32" not in op.detectable
    assert any(
        "cases (a known issue leaves nothing to compare): silu" in gap for gap in gaps(summary)
    )


def test_no_error_that_an_entry_excuses_is_called_detectable(tmp_path):
    known = known_file(tmp_path, "within = 0.25")
    _, summary = Card().run(tmp_path / "out", "silu", cases=12, known=[known])
    assert min(summary.ops[0].detectable.values()) >= 0.25


@pytest.mark.parametrize("line", ["within = 0", "within = inf", "same_as = { inplase = true }"])
def test_a_senseless_description_is_an_error(tmp_path, line):
    with pytest.raises(UsageError, match="issue 'x'"):
        read_known([known_file(tmp_path, line)])


@pytest.mark.parametrize("path", SHIPPED_FILES, ids=lambda path: path.parent.name)
def test_every_shipped_entry_for_wrong_values_says_which(path):
    def says_which(issue):
        return issue.same_as or issue.formula or issue.leeway or isinstance(issue.observed, float)

    issues = [issue for issue in read_known([path]) if "wrong-value" in issue.kinds]
    assert issues
    assert [issue.id for issue in issues if not says_which(issue)] == []


def kept_entry(tmp_path, fault, **changes):
    """What `keep --known` writes for a finding of that fault in silu."""
    out, corpus = tmp_path / "out", tmp_path / "corpus"
    _, summary = Card(faults={"silu": fault}).run(out, "silu", cases=4)
    path = out / summary.new_findings[0].case
    file = CaseFile.read(path)
    assert file.finding.examined
    file.finding = file.finding.model_copy(update=changes)
    path.write_text(file.text())
    keep(path, corpus, "r")
    return read_known([corpus / "known.toml"])[0], file.case


def test_a_kept_doubling_excuses_no_negation(tmp_path):
    issue, _ = kept_entry(tmp_path, scaled(2))
    assert outcome_of(case_of("silu"), scaled(2), issue) == "known"
    assert outcome_of(case_of("silu"), scaled(-1), issue) == "failed"


def test_a_kept_answer_with_no_relation_to_the_right_one_is_garbage(tmp_path):
    issue, _ = kept_entry(tmp_path, scaled(np.nan))
    assert issue.garbage


def test_a_kept_finding_that_was_not_examined_covers_only_its_like(tmp_path):
    issue, case = kept_entry(tmp_path, scaled(2), examined=False)
    assert outcome_of(case, scaled(2), issue) == "known"
    assert outcome_of(case_of("silu"), scaled(2), issue) == "failed"


def test_a_finding_that_a_signal_cuts_short_is_saved_as_not_examined(tmp_path):
    def doubled_then_signalled(case, reply, worker):
        card.signal_at = card.signal_at or len(card.log) + 3
        return scaled(2)(case, reply, worker)

    card = Card(faults={"silu": doubled_then_signalled})
    _, summary = card.run(tmp_path, "silu", cases=4)
    assert not CaseFile.read(tmp_path / summary.new_findings[0].case).finding.examined


@pytest.mark.parametrize(
    ("keys", "ending"),
    [({}, "hidden"), ({"within": 0.1}, "found"), ({"garbage": True}, "not compared")],
)
def test_the_benchmark_tells_an_entry_that_hides_faults(tmp_path, keys, ending):
    path = tmp_path / "case.json"
    path.write_text(CaseFile.of(case_of("silu")).text())
    issue = issue_of("silu", case=path, **keys)
    planted = Planted()
    workers = checker_on(Card(faults={"silu": scaled(1.05)})).workers
    planted.into(workers._main)
    assert set(dict(endings_under(issue, [issue], workers, planted)).values()) == {ending}


@needs_emulator
def test_an_entry_for_a_dispatch_mode_holds_only_under_one(here):
    options = {"normalized_shape": (2,)}
    case = building.case_of("layer_norm", "float16", options, input=[1.0, 2.0], grad=[1.0, 0.0])
    here.write("case.json", CaseFile.of(replace(case, property_name="forward_mode")).text())
    here.plant("pass")
    done = here.gradfuzz("replay case.json --target emulator --preload fault.py")
    assert "known issue npu-layer-norm-tangent-is-fp32" in done.output
    (issue,) = (
        issue
        for issue in read_known(SHIPPED_FILES[:1])
        if issue.id.endswith("norm-tangent-is-fp32")
    )
    assert not issue.applies_to(TargetInfo("emulator", hardware=False))
