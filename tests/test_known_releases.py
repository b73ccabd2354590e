"""On which releases a known issue holds. The engine runs in process, on a fake target."""

import pytest
import tomli
from building import case_of
from fake_target import Card, healthy, when, wrong

from gradfuzz.store import known
from gradfuzz.store.casefile import CaseFile

ISSUE = """
format = 2

[[issue]]
id = "mine"
reason = "known"
ops = ["relu"]
kinds = ["wrong-value"]
until = { torch_npu = "2.9.1" }
case = "case.json"
"""
FIXED = 'fixed = { torch_npu = "2.12.0" }\n'
# Another bug, which the entry's conditions cover and its case does not show.
LOOKALIKE = when(lambda case: case.elements > 2, wrong)


@pytest.fixture
def run(tmp_path):
    def run(version, fault, text=ISSUE):
        case = case_of("relu", input=[1.0, 2.0], grad=[1.0, 1.0])
        (tmp_path / "case.json").write_text(CaseFile.of(case).text())
        (tmp_path / "known.toml").write_text(text)
        card = Card({"relu": fault}, versions={"torch": "2.13.0", "torch_npu": version})
        return card.run(tmp_path / "out", "relu", cases=8, known=[tmp_path / "known.toml"])

    return run


@pytest.mark.parametrize("version", ["2.7.1", "2.9.1.post2", "2.9.1+gitabc", "2.10.0"])
def test_on_any_other_release_an_entry_holds_only_while_its_case_fails(run, version):
    assert run(version, wrong)[0] == 0
    status, summary = run(version, LOOKALIKE)
    assert status == 1
    assert summary.notes == [
        f"known issue mine excuses nothing on torch_npu {version}: its case passes"
    ]


def test_an_entrys_case_of_another_op_does_not_make_the_run_owe_that_op(tmp_path):
    case = case_of("relu", input=[1.0, 2.0], grad=[1.0, 1.0])
    (tmp_path / "case.json").write_text(CaseFile.of(case).text())
    (tmp_path / "known.toml").write_text(ISSUE.replace('["relu"]', '["relu", "relu6"]'))
    card = Card({"relu": wrong, "relu6": wrong}, versions={"torch": "2.7.1", "torch_npu": "2.7.1"})
    status, summary = card.run(tmp_path / "out", "relu6", cases=8, known=[tmp_path / "known.toml"])
    assert (status, [op.op for op in summary.ops]) == (0, ["relu6"])


@pytest.mark.parametrize(("installed", "status"), [({"mx_driving": "26.2.0"}, 0), ({}, 1)])
def test_an_entry_about_mx_driving_holds_only_where_that_is_installed(tmp_path, installed, status):
    (tmp_path / "known.toml").write_text(
        ISSUE.replace('torch_npu = "2.9.1"', 'mx_driving = "26.2.0"')
    )
    case = case_of("relu", input=[1.0, 2.0], grad=[1.0, 1.0])
    (tmp_path / "case.json").write_text(CaseFile.of(case).text())
    card = Card({"relu": wrong}, versions={"torch": "2.13.0", **installed})
    assert card.run(tmp_path / "out", "relu", cases=8, known=[tmp_path / "known.toml"])[0] == status


def test_shipped_entries_lose_only_the_ops_that_an_older_torch_lacks(monkeypatch):
    path = known.SHIPPED / known.KNOWN_FILE
    written = [entry["ops"] for entry in tomli.loads(path.read_text(encoding="utf-8"))["issue"]]
    assert [issue.ops for issue in known.read_known([path])] == written
    op_named = known.op_named
    monkeypatch.setattr(known, "op_named", lambda op: None if op == "glu" else op_named(op))
    left = [[op for op in ops if op != "glu"] for ops in written]
    monkeypatch.setattr(known, "_check_names", lambda place, issue: None)
    assert [issue.ops for issue in known.read_known([path])] == list(filter(None, left))


def test_a_case_that_is_right_once_by_chance_does_not_end_its_entry(run):
    def fault(case, reply, worker):
        lucky = case.inputs[0].values == (1.0, 2.0) and not spared
        spared.extend([case] if lucky else [])
        return (healthy if lucky else wrong)(case, reply, worker)

    spared = []
    assert (run("2.7.1", fault)[0], len(spared)) == (0, 1)


@pytest.mark.parametrize(("version", "status"), [("2.7.1", 0), ("2.10.0", 1)])
def test_an_entry_without_a_case_holds_up_to_its_release(run, version, status):
    assert run(version, wrong, ISSUE.replace('case = "case.json"', ""))[0] == status


@pytest.mark.parametrize(("version", "status"), [("2.11.0", 0), ("2.12.0", 1), ("2.13.0", 1)])
def test_a_bug_that_comes_back_after_its_fix_is_new(run, version, status):
    assert run(version, wrong, ISSUE + FIXED)[0] == status


@pytest.mark.parametrize(
    ("version", "text", "is_news"),
    [
        ("2.7.1", ISSUE, False),
        ("2.9.1+gitabc", ISSUE, True),
        ("2.10.0", ISSUE, True),
        ("2.9.1", ISSUE + FIXED, True),
        ("2.10.0", ISSUE + FIXED, False),
        ("2.13.0", ISSUE + FIXED, False),
    ],
)
def test_a_passing_case_is_mentioned_only_where_its_bug_was_expected(run, version, text, is_news):
    status, summary = run(version, healthy, text)
    assert (status, summary.notes, summary.no_longer_failing) == (0, [], ["mine"] * is_news)
