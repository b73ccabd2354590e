"""Only its own case closes a finding: in a run, under --against, and in `gradfuzz report`."""

import json
import shutil

import pytest
from building import case_of
from fake_target import Card, out_of_memory, raising, scaled, when, wrong

from gradfuzz.model.errors import UsageError
from gradfuzz.reports.merge import report
from gradfuzz.reports.statistics import statistics_lines
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import Summary

# Which no short run meets by chance, so that only a replay retests it.
RARE = when(lambda case: case.elements > 40, wrong)
ELSEWHERE = [({}, {"target": "decomp"}), ({"chip": "Ascend910A"}, {}), ({"jit": True}, {})]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    Card({"relu": RARE}).run(folder, "relu", cases=200)
    return folder


@pytest.fixture
def found(first_run, tmp_path):
    """A folder with one open finding, and the path of its case."""
    folder = shutil.copytree(first_run, tmp_path / "found")
    (finding,) = Summary.read(folder / "summary.json").new_findings
    return folder, folder / finding.case


def still_open(summary):
    return [finding.case for finding in summary.still_open]


def counts(changes):
    return {name: len(lines) for name, lines in changes.sections.items() if lines}


def known_file(folder, kind):
    path = folder / "known.toml"
    path.write_text(
        f'format = 2\n[[issue]]\nid = "mine"\nreason = "why"\nops = ["relu"]\nkinds = ["{kind}"]\n'
    )
    return path


@pytest.mark.parametrize(("card", "options"), ELSEWHERE)
def test_a_pass_on_another_target_chip_or_jit_mode_leaves_it_open(found, card, options):
    folder, case = found
    _, summary = Card(**card).run(folder, replay=[case], **options)
    assert (summary.replayed[0].status, still_open(summary)) == ("passes", [case.name])
    assert still_open(Card().run(folder, replay=[case])[1]) == []


def test_a_failure_on_another_target_does_not_take_its_place(found):
    folder, case = found
    text = case.read_text()
    _, summary = Card({"relu": RARE}).run(folder, replay=[case], target="decomp")
    assert (len(summary.new_findings), still_open(summary)) == (1, [case.name])
    assert case.read_text() == text


def test_another_case_of_the_same_file_name_leaves_it_open(found, tmp_path):
    folder, case = found
    namesake = tmp_path / case.name
    namesake.write_text(CaseFile.of(case_of("relu", input=[1.0], grad=[1.0])).text())
    _, summary = Card().run(folder, replay=[namesake])
    assert (summary.replayed[0].status, still_open(summary)) == ("passes", [case.name])


def test_its_case_closes_it_under_any_name_and_without_the_preload(found, tmp_path):
    folder, case = found
    copy = tmp_path / "renamed.json"
    copy.write_text(json.dumps(json.loads(case.read_text()) | {"note": "mine"}, sort_keys=True))
    assert still_open(Card().run(folder, replay=[copy], preload=[])[1]) == []


def test_a_flaky_finding_needs_all_its_passes(found, tmp_path):
    folder, case = found
    stored = json.loads((folder / "summary.json").read_text())
    stored["findings"][0]["tries"] = 5
    (folder / "summary.json").write_text(json.dumps(stored))
    for tries, left_open in ((4, [case.name]), (5, [])):
        file = CaseFile.read(case)
        file.finding.tries = tries
        (tmp_path / "copy.json").write_text(file.text())
        _, summary = Card().run(folder, replay=[tmp_path / "copy.json"])
        assert (summary.replayed[0].passes, still_open(summary)) == (tries, left_open)


def test_a_known_error_that_hides_it_leaves_it_open(found, tmp_path):
    folder, case = found
    card = Card({"relu": raising("RuntimeError: no")})
    status, summary = card.run(folder, replay=[case], known=[known_file(tmp_path, "error")])
    assert (status, still_open(summary)) == (0, [case.name])


def test_accepting_it_as_known_is_no_fix_and_nothing_new(found, tmp_path):
    folder, _ = found
    card = Card({"relu": RARE})
    known = [known_file(tmp_path, "wrong-value")]
    status, summary = card.run(folder, "relu", cases=2, known=known, against=folder)
    assert (status, still_open(summary), counts(card.changes)) == (0, [], {"still there": 1})


def test_a_finding_under_jit_is_not_fixed_by_a_run_without(tmp_path):
    Card({"relu": RARE}, jit=True).run(tmp_path / "jit", "relu", cases=200)
    for jit, change in ((False, "not retested"), (True, "fixed")):
        card = Card(jit=jit)
        card.run(tmp_path / change, "relu", cases=2, against=tmp_path / "jit")
        assert counts(card.changes) == {change: 1}
        _, lines = report([tmp_path / change], tmp_path / "jit", tmp_path / "report")
        assert f"1 {change}" in next(line for line in lines if line.startswith("Against"))


def test_a_new_finding_that_looks_like_a_known_issue_is_new(tmp_path):
    known = known_file(tmp_path, "wrong-value")
    known.write_text(known.read_text() + 'dtypes = ["float16"]\n')
    in_fp16 = when(lambda case: case.dtype == "float16", scaled(2))
    _, before = Card({"relu": in_fp16}).run(tmp_path / "a", "relu", cases=60, known=[known])
    assert [finding.status for finding in before.findings] == ["known"]
    card = Card({"relu": scaled(2)})
    _, now = card.run(tmp_path / "b", "relu", cases=60, known=[known], against=tmp_path / "a")
    assert card.changes.new == now.new_findings
    assert counts(card.changes) == {"new": 1, "still there": 1}


def test_a_report_keeps_the_open_findings_of_the_folder_that_it_goes_into(found, tmp_path):
    folder, case = found
    Card().run(tmp_path / "other", "elu", cases=2)
    for _ in range(2):
        merged, _ = report([tmp_path / "other"], None, folder)
        assert still_open(merged) == [case.name]
    again, _ = report([tmp_path / "other", folder], None, tmp_path / "third")
    assert (still_open(again), again.cases) == ([case.name], 2)
    assert Card({"relu": RARE}).run(folder, "relu", cases=1)[0] == 1


def test_a_report_closes_a_finding_by_a_later_pass_only(found, tmp_path):
    folder, case = found
    _, passed = Card().run(tmp_path / "later", replay=[case])
    earlier = passed.model_copy(update={"started": 1.0, "finished": 2.0})
    (tmp_path / "earlier.json").write_text(earlier.model_dump_json())
    kept = shutil.copytree(folder, tmp_path / "kept")
    assert still_open(report([tmp_path / "earlier.json"], None, kept)[0]) == [case.name]
    assert still_open(report([tmp_path / "later"], None, folder)[0]) == []


def test_a_report_does_not_write_over_a_summary_that_it_cannot_read(found, tmp_path):
    (tmp_path / "summary.json").write_text("{")
    with pytest.raises(UsageError, match="may list open findings"):
        report([found[0]], None, tmp_path)
    assert (tmp_path / "summary.json").read_text() == "{"


def test_statistics_of_an_op_whose_cases_all_run_out_of_memory(tmp_path):
    _, summary = Card({"relu": out_of_memory}).run(tmp_path, "relu", cases=5)
    assert summary.ops[0].cases == 0
    lines = statistics_lines(summary)
    assert lines[0].startswith("relu: 0 cases from")
    shares = [float(line.split()[1].rstrip("%,")) for line in lines if "*" in line]
    assert 0 < min(shares) <= max(shares) <= 100
