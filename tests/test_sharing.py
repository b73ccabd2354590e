"""A summary can be sent on: it holds no values of a model, and no paths of the machine."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from fake_target import Card, raising, when, wrong
from test_asked_for import RUN, WRONG_AT_777, store

from gradfuzz.catalog import find_op
from gradfuzz.model.values import arrays_of
from gradfuzz.reports.merge import report
from gradfuzz.reports.publish import write_reports
from gradfuzz.reports.wording import finding_text
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import OpSummary, Replayed, Summary, TargetSummary

TELLTALE = 31337.25
FEW = {"cases": 2, "dtypes": "fp32"}


def has_telltale(case):
    return (arrays_of(find_op(case.op), case)["input"] == TELLTALE).any()


def summaries_in(folder):
    paths = [folder / "summary.json", *folder.glob("runs/**/*.json")]
    return "\n".join(path.read_text() for path in paths)


def assert_nothing_leaks(folder):
    text = summaries_in(folder)
    assert [word for word in ("31337", "alice", "secret", str(folder.parent)) if word in text] == []


@pytest.fixture
def model(tmp_path):
    """A recorded call and a preload, in a folder whose name has a space."""
    call = store(tmp_path / "alice secret/call.json", value=TELLTALE)
    (call.parent / "bug.py").touch()
    return {"like": call, "preload": [call.parent / "bug.py"], **FEW}


@pytest.mark.parametrize(
    "fault", [wrong, raising("RuntimeError: cannot tile 31337.25 in /home/alice/secret/k.cc")]
)
def test_values_and_paths_stay_out_of_every_summary_and_still_reach_the_user(
    tmp_path, model, fault
):
    card = Card({"relu": when(has_telltale, fault)})
    out = tmp_path / "out"
    status, summary = card.run(out, "relu", **model)
    (finding,) = summary.findings
    file = CaseFile.read(out / finding.case)
    assert (status, has_telltale(file.case), file.finding.own_values) == (1, True, True)
    assert_nothing_leaks(out)

    merged, lines = report([out], None, tmp_path / "report")
    assert_nothing_leaks(tmp_path / "report")
    assert "31337.25" in finding_text(merged.findings[0], out)
    assert shlex.quote(str(model["preload"][0])) in "\n".join(lines)
    assert report([tmp_path / "report", out], None, tmp_path / "twice")[0].cases == summary.cases

    # A run of another op carries it over, and one without --like retests it.
    _, other = card.run(out, "silu", **FEW)
    assert other.still_open[0].replay_options == finding.replay_options
    assert_nothing_leaks(out)
    card.run(tmp_path / "later", "relu", against=out, **FEW)
    assert (card.changes.new, len(card.changes.still_there)) == ([], 1)
    assert_nothing_leaks(tmp_path / "later")


def test_a_summary_that_was_sent_alone_can_be_reported_on(tmp_path, model):
    Card({"relu": when(has_telltale, wrong)}).run(tmp_path / "out", "relu", **model)
    sent = shutil.copy(tmp_path / "out/summary.json", tmp_path)
    text = "\n".join(report([tmp_path / sent], None, tmp_path / "report")[1])
    assert "they stay in the case file" in text
    assert "--preload '<path>/bug.py'" in text


def test_a_failure_that_needs_no_values_of_the_model_is_shown_whole(tmp_path, model):
    _, summary = Card({"relu": wrong}).run(tmp_path / "out", "relu", **model)
    (tmp_path / "out/summary.private").unlink()
    (shared,) = Summary.read(tmp_path / "out/summary.json").findings
    assert shared.report == summary.findings[0].report
    assert_nothing_leaks(tmp_path / "out")


def test_errors_and_notes_quote_neither(tmp_path):
    summary = Summary(
        target=TargetSummary(name="cpu", hardware=False),
        errors=["/data/alice secret/a.json: float16 cannot hold the value 31337000.0"],
        notes=["Left out: Functional.nll_loss 3: target holds 31337", "see /home/alice/log"],
        unreached=["/data/alice secret/a.json"],
    )
    write_reports(summary, tmp_path / "out")
    assert_nothing_leaks(tmp_path / "out")
    assert "Functional.nll_loss 3: target holds #" in summaries_in(tmp_path / "out")


REFUSAL = "RuntimeError: EZ1001 cannot tile 31337.25, error code is 161002"


def test_a_refusal_quotes_no_value(tmp_path):
    detail = f"unsupported: {REFUSAL}"
    notes = [f"refused: {REFUSAL}", f"autocast: out of memory: {REFUSAL}", "no format 29"]
    cannot_run = {"op": "relu", "status": "cannot run", "own_values": True}
    summary = Summary(
        target=TargetSummary(name="cpu", hardware=False),
        ops=[OpSummary(op="relu", notes=notes)],
        replayed=[
            Replayed(path="a", detail=detail, **cannot_run),
            Replayed(path="b", detail="it needs format 29", **cannot_run),
        ],
    )
    write_reports(summary, tmp_path / "out")
    assert_nothing_leaks(tmp_path / "out")
    shared = Summary.read(tmp_path / "out/summary.json")
    assert shared.ops[0].notes[::2] == [notes[0].replace("31337.25", "#"), "no format 29"]
    assert shared.replayed[1].detail == "it needs format 29"
    assert "31337.25" in (tmp_path / "out/report.html").read_text()


def test_a_run_whose_calls_are_refused_quotes_no_value(tmp_path, model):
    card = Card({"relu": raising(REFUSAL, refusal="stated")})
    _, summary = card.run(tmp_path / "out", "relu", **model)
    assert f"refused: {REFUSAL}" in summary.ops[0].notes
    assert_nothing_leaks(tmp_path / "out")
    report([tmp_path / "out"], None, tmp_path / "report")
    assert_nothing_leaks(tmp_path / "report")


def test_a_finding_of_the_first_release_keeps_its_values_to_itself(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "format2/findings", tmp_path / "out")
    stored = json.loads((out / "summary.json").read_text())
    (old,) = stored["findings"]
    head = old["report"].split("\n")[:2]
    layout = "  input  float32 (1, 18) format 29 FRACTAL_NZ"
    needs = "  needs    format 29 on input"
    body = [f"{layout}  all 31337.25", "  it is 0, expected 31337.25", needs]
    old["report"] = "\n".join([*head, *body])
    old["symptom"]["extremes"] = [False, TELLTALE]
    stored["replayed"] = [{"path": "a", "op": "relu", "status": "fails", "detail": body[1]}]
    (out / "summary.json").write_text(json.dumps(stored))

    report([out], None, tmp_path / "report")
    assert_nothing_leaks(tmp_path / "report")
    # The second run reads what the first wrote, and no longer the old summary.
    for _ in range(2):
        _, summary = Card().run(out, "silu", **FEW)
        assert summary.still_open[0].report == old["report"]
        assert_nothing_leaks(out)
    (shared,) = json.loads((out / "summary.json").read_text())["still_open"]
    assert shared["report"].split("\n") == [*head, layout, "  it is #, expected #", needs]


def test_export_says_that_it_wrote_the_models_values(here):
    store(here.folder / "call.json")
    preload = f"--preload {here.plant(WRONG_AT_777)}"
    (finding,) = here.gradfuzz(f"{RUN} --like call.json --cases 1 {preload}").new
    done = here.gradfuzz(f"export findings/{finding['case']} {preload}")
    assert (done.status, "which may be your model's" in done.output) == (0, True), done.output
