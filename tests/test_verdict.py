"""What a verdict means, one symptom at a time. The engine runs in process, on a fake target."""

import json
from dataclasses import replace

import pytest
from building import case_of
from fake_target import (
    Card,
    at_calls,
    crash,
    hang,
    leak,
    out_of_memory,
    raising,
    scaled,
    when,
    wrong,
)

from gradfuzz.commands.keep import keep
from gradfuzz.reports.gaps import gaps
from gradfuzz.reports.merge import report
from gradfuzz.store.casefile import CaseFile, Recorded

REFUSED = raising("RuntimeError: not implemented for DT_BFLOAT16", "stated")


def found(summary):
    return sorted((finding.op, finding.kind) for finding in summary.new_findings)


def in_bf16(fault):
    return when(lambda case: case.dtype == "bfloat16", fault)


def stored(folder, name="case.json", values=(1.0, 2.0), **finding):
    case = case_of("relu", input=list(values), grad=[1.0] * len(values))
    recorded = {"kind": "wrong-value", "result": "input.grad", "message": "", "target": "cpu"}
    file = CaseFile.of(case, finding=Recorded(**recorded | finding) if finding else None)
    (folder / name).write_text(file.text())
    return folder / name


def test_a_healthy_target_is_green_and_never_restarted(tmp_path):
    card = Card(restart_seconds=15)
    status, summary = card.run(tmp_path, "relu,elu,softmax", time="20", properties=None)
    assert (status, card.starts) == (0, 0)
    assert all(op.outcomes["passed"] >= 10 for op in summary.ops)


@pytest.mark.parametrize("signal_at", [None, 1])
def test_a_crash_stays_when_the_run_ends_before_it_is_confirmed(tmp_path, signal_at):
    card = Card({"relu": at_calls({0}, crash)}, restart_seconds=45, signal_at=signal_at)
    status, summary = card.run(tmp_path, "relu", time="20")
    (finding,) = summary.new_findings
    assert (status, finding.kind, finding.confirmed) == (1, "crash", False)
    assert "unconfirmed" in finding.report
    assert CaseFile.read(tmp_path / finding.case).finding.kind == "crash"


def test_what_the_survey_saw_is_reported_though_no_time_is_left(tmp_path):
    ops = ["relu", "elu", "selu", "celu", "relu6"]
    status, summary = Card(dict.fromkeys(ops, in_bf16(wrong))).run(
        tmp_path, ",".join(ops), time="6"
    )
    assert (status, found(summary)) == (1, sorted((op, "wrong-value") for op in ops))


def test_a_replay_that_is_wrong_once_is_flaky(tmp_path):
    card = Card({"relu": at_calls({0}, wrong)})
    status, summary = card.run(tmp_path / "out", replay=[stored(tmp_path)])
    assert (status, summary.replayed[0].status, summary.findings[0].flaky) == (1, "fails", True)


def test_a_flaky_finding_is_fixed_only_after_enough_passes(tmp_path):
    path = stored(tmp_path, flaky=True, tries=50)
    assert Card({"relu": at_calls({49}, wrong)}).run(tmp_path / "a", replay=[path])[0] == 1
    card = Card()
    assert (card.run(tmp_path / "b", replay=[path])[0], len(card.log)) == (0, 50)


@pytest.mark.parametrize(
    "fault",
    [
        raising("RuntimeError: launch failed"),
        raising("RuntimeError: error code is 500002", "implied"),
        in_bf16(raising("RuntimeError: launch failed")),
        raising("RuntimeError: aclnnReluBackward not in libopapi.so", "stated", "backward"),
        when(lambda case: len(case.inputs[0].shape) == 5, REFUSED),
        when(lambda case: case.elements >= 4, out_of_memory),
    ],
)
def test_an_error_without_evidence_of_a_limit_is_a_finding(tmp_path, fault):
    status, summary = Card({"relu": fault}).run(tmp_path, "relu,elu", cases=200)
    assert (status, found(summary)) == (1, [("relu", "error")])


@pytest.mark.parametrize(
    "fault", [REFUSED, in_bf16(REFUSED), in_bf16(raising("error code is 500002", "implied"))]
)
def test_a_refusal_is_a_gap_and_is_learnt_in_a_few_tries(tmp_path, fault):
    card = Card({"relu": fault})
    status, summary = card.run(tmp_path, "relu,elu", cases=60)
    assert (status, found(summary)) == (0, [])
    assert any("refused" in gap and "relu" in gap for gap in gaps(summary))
    # The case and three probes, and then one in 64 of those that are left out.
    retries = summary.ops[0].cell("bfloat16", 0).outcomes["unsupported"] // 64
    assert sum(case.dtype == "bfloat16" and not true for case, true in card.log) <= 4 + retries


def test_only_a_large_case_may_run_out_of_memory(tmp_path):
    card = Card({"relu": when(lambda case: case.elements > 2**21, out_of_memory)})
    status, summary = card.run(tmp_path, "relu", cases=30, max_elements=None)
    assert (status, summary.ops[0].outcomes["out-of-memory"] > 0) == (0, True)


def test_a_leak_is_named_and_hides_no_other_bug(tmp_path):
    card = Card({"relu": leak, "elu": wrong})
    status, summary = card.run(tmp_path, "selu,relu,elu", cases=20)
    assert (status, found(summary)) == (1, [("elu", "wrong-value"), ("relu", "leak")])
    path = tmp_path / next(f.case for f in summary.findings if f.kind == "leak")
    assert card.run(tmp_path / "a", replay=[path])[1].replayed[0].status == "still fails"
    assert Card().run(tmp_path / "b", replay=[path])[1].replayed[0].status == "passes"


def test_an_op_that_time_did_not_reach_is_status_3(tmp_path):
    status, summary = Card().run(tmp_path, "relu,elu,selu", time="1")
    assert (status, summary.ops[0].compared > 0) == (3, True)
    assert any("not reached" in gap and "selu" in gap for gap in gaps(summary))


def test_a_hang_leaves_the_other_ops_their_survey(tmp_path):
    status, summary = Card({"relu": hang}).run(tmp_path, "relu,elu", time="8", timeout="8")
    assert (status, found(summary)) == (1, [("relu", "hang")])
    assert summary.ops[1].compared


def test_a_hang_that_outlasts_the_run_is_still_seen(tmp_path):
    card = Card({"relu": at_calls({30}, hang)})
    status, summary = card.run(tmp_path, "relu", time="5", timeout="600")
    assert (status, found(summary)) == (1, [("relu", "hang")])


def test_an_error_of_our_own_is_status_3_and_keeps_what_was_found(tmp_path, monkeypatch):
    monkeypatch.setattr("gradfuzz.engine.shrink.Shrinker.shrink", lambda self: 1 / 0)
    status, summary = Card({"relu": wrong}).run(tmp_path, "relu,elu", cases=20)
    assert (status, found(summary)) == (3, [("relu", "wrong-value")])
    assert "a bug in gradfuzz itself, in relu" in summary.errors[0]
    assert summary.ops[1].cases == 20


def test_an_open_finding_is_tried_first_and_survives_runs_of_other_ops(tmp_path):
    rare = when(lambda case: case.elements > 40, wrong)
    (finding,) = Card({"relu": rare}).run(tmp_path, "relu", cases=200)[1].new_findings
    status, summary = Card().run(tmp_path, "elu", cases=2)
    assert (status, summary.still_open) == (0, [finding])
    card = Card({"relu": rare})
    assert card.run(tmp_path, "relu", cases=1, seed=2)[0] == 1
    assert card.log[0][0] == CaseFile.read(tmp_path / finding.case).case
    status, summary = Card().run(tmp_path, "relu", cases=3)
    assert (status, summary.still_open, summary.replayed[0].status) == (0, [], "passes")


def test_fixed_means_that_the_very_case_passed(tmp_path):
    first = tmp_path / "first"
    Card({"relu": when(lambda case: case.elements > 40, wrong)}).run(first, "relu", cases=200)
    Card().run(tmp_path / "short", "relu", cases=5)
    lines = report([tmp_path / "short"], first, tmp_path / "report")[1]
    assert any("0 fixed, 1 not retested" in line for line in lines)
    card = Card(versions={"torch": "2.14.0"})
    assert card.run(tmp_path / "upgraded", "relu", cases=5, against=first)[0] == 0
    assert (len(card.changes.fixed), card.changes.versions) == (1, ("torch 2.13.0", "torch 2.14.0"))


def test_a_cell_that_is_no_longer_supported_fails_the_upgrade_check(tmp_path):
    Card().run(tmp_path / "old", "relu", cases=30)
    card = Card({"relu": in_bf16(REFUSED)})
    assert card.run(tmp_path / "plain", "relu", cases=2)[0] == 0
    status, summary = card.run(tmp_path / "new", "relu", cases=2, against=tmp_path / "old")
    assert (status, summary.lost_cells) == (1, ["relu in bfloat16, format 0: refused"])


def test_one_bug_in_several_results_is_one_finding_and_green_once_kept(tmp_path):
    card = Card({"elu": scaled(1.5, ["output", "input.grad"])})
    (finding,) = card.run(tmp_path / "out", "elu", cases=150)[1].new_findings
    keep(tmp_path / "out" / finding.case, tmp_path / "corpus", "half too much")
    known = {"corpus": [tmp_path / "corpus"]}
    assert card.run(tmp_path / "a", replay=[tmp_path / "out" / finding.case], **known)[0] == 0
    assert card.run(tmp_path / "b", "elu", cases=150, **known)[0] == 0


def test_corpus_cases_that_one_bug_fails_add_no_findings(tmp_path):
    paths = [stored(tmp_path, f"{n}.json", [1.0] * n) for n in (30, 40, 50)]
    _, summary = Card({"relu": wrong}).run(tmp_path / "out", "relu", cases=20, replay=paths)
    assert [(f.elements, f.shrunk) for f in summary.new_findings] == [(1, True)]
    assert [entry.status for entry in summary.replayed] == ["fails"] * 3
    assert len(list((tmp_path / "out").glob("relu-*"))) == 2


def test_a_bug_that_every_property_meets_is_one_finding(tmp_path):
    _, summary = Card({"elu": wrong}).run(tmp_path, "elu", cases=80, properties=None)
    assert [(f.property_name, f.kind) for f in summary.new_findings] == [
        ("gradients", "wrong-value")
    ]


@pytest.mark.parametrize(
    ("trigger", "needs"),
    [
        (
            lambda c: c.inputs[0].shape and c.inputs[0].shape[c.options["dim"]] > 32,
            "an axis longer than 32",
        ),
        (lambda case: case.elements > 32, "more than 32 elements"),
    ],
)
def test_needs_names_size_when_size_is_the_trigger(tmp_path, trigger, needs):
    card = Card({"softmax": when(trigger, wrong)})
    (finding,) = card.run(tmp_path, "softmax", cases=300, max_elements=200)[1].new_findings
    assert f"needs    {needs};" in finding.report
    assert (
        "except_options"
        not in json.loads((tmp_path / finding.case).read_text())["finding"]["needs"]
    )


ISSUE = """format = 1
[[issue]]
id = "mine"
reason = "known"
ops = ["relu"]
kinds = ["wrong-value"]
until = { torch = "2.13.0" }
case = "case.json"
"""


@pytest.mark.parametrize(
    ("fault", "status"), [(wrong, 0), (when(lambda case: case.elements > 2, wrong), 1)]
)
def test_a_known_issue_holds_on_a_newer_release_while_its_case_fails(tmp_path, fault, status):
    stored(tmp_path)
    (tmp_path / "known.toml").write_text(ISSUE)
    card = Card({"relu": fault}, versions={"torch": "2.14.0"})
    got, summary = card.run(tmp_path / "out", "relu", cases=40, known=[tmp_path / "known.toml"])
    says_so = "known issue mine excuses nothing on torch 2.14.0: its case passes" in summary.notes
    assert (got, says_so) == (status, bool(status))


def test_a_stored_wrong_value_issue_covers_what_is_now_imprecise(tmp_path):
    stored(tmp_path)
    (tmp_path / "known.toml").write_text(ISSUE)
    card = Card({"relu": when(lambda case: case.dtype == "float32", scaled(1 + 2**-14))})
    assert found(card.run(tmp_path / "a", "relu", cases=30)[1]) == [("relu", "imprecise")]
    assert card.run(tmp_path / "b", "relu", cases=30, known=[tmp_path / "known.toml"])[0] == 0


def test_a_warning_costs_no_restart(tmp_path):
    fault = when(lambda case: case.dtype == "float32", scaled(1 + 2**-14))
    card = Card({"relu": fault}, restart_seconds=15)
    status, summary = card.run(tmp_path, "relu", time="30", imprecise="warn")
    assert (status, len(summary.warnings), card.starts) == (0, 1, 0)
    path = tmp_path / summary.warnings[0].case
    assert card.run(tmp_path / "strict", replay=[path])[0] == 1


def test_a_bad_file_leaves_the_others_to_replay(tmp_path):
    (tmp_path / "bad.json").write_text("{")
    status, summary = Card().run(tmp_path / "out", replay=[tmp_path / "bad.json", stored(tmp_path)])
    assert (status, [entry.status for entry in summary.replayed]) == (2, ["passes"])


def test_an_interrupted_replay_is_not_green(tmp_path):
    paths = [stored(tmp_path, f"{n}.json", [1.0] * n) for n in (1, 2)]
    assert Card(signal_at=0).run(tmp_path / "out", replay=paths)[0] == 3


def test_a_warning_does_not_make_a_known_issue_new_under_another_property(tmp_path):
    def near_miss_and_wrong(case, reply, worker):
        return wrong(case, scaled(1 + 2**-14, ["output"])(case, reply, worker), worker)

    stored(tmp_path)
    (tmp_path / "known.toml").write_text(ISSUE + 'results = ["input.grad"]')
    given = {"known": [tmp_path / "known.toml"], "imprecise": "warn", "dtypes": "fp32"}
    card = Card({"relu": near_miss_and_wrong})
    _, summary = card.run(tmp_path, "relu", cases=30, properties="repeatable", **given)
    assert (found(summary), len(summary.warnings)) == ([], 1)


def test_a_flaky_fault_is_one_finding_across_properties(tmp_path):
    card = Card({"elu": at_calls(range(0, 10**9, 3), wrong)})
    _, summary = card.run(tmp_path, "elu", cases=80, properties=None)
    assert [(f.property_name, f.flaky) for f in summary.new_findings] == [("gradients", True)]


def test_one_case_of_an_op_that_falls_back_is_followed_by_the_other_dtypes(tmp_path):
    card = Card({"relu": lambda case, reply, worker: replace(reply, fallback="aten::relu")})
    status, summary = card.run(tmp_path, "relu,elu", cases=1)
    assert (status, summary.ops[0].compared, len(summary.ops[0].cells)) == (0, 0, 3)
