"""The findings of one case with and without JIT each keep their own files."""

from fake_target import Card, scaled, wrong

from gradfuzz.commands.keep import keep
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.known import read_known


def test_a_finding_under_jit_overwrites_nothing(tmp_path):
    options = {"cases": 2, "dtypes": "fp32"}
    (plain,) = Card({"relu": wrong}).run(tmp_path, "relu", **options)[1].findings
    script = (tmp_path / plain.script).read_text()
    (jit,) = Card({"relu": wrong}, jit=True).run(tmp_path, "relu", **options)[1].findings
    assert jit.digest == plain.digest

    stem = CaseFile.read(tmp_path / plain.case).stem
    assert (plain.case, jit.case) == (f"{stem}.json", f"{stem}-jit.json")
    assert (tmp_path / plain.script).read_text() == script
    assert f"python {stem}-jit.py" in (tmp_path / jit.script).read_text()


def test_a_kept_finding_is_known_only_on_its_family_of_chips_and_its_route(tmp_path):
    card = Card({"silu": scaled(2.0)}, chip="Ascend910B3", jit=True)
    (finding,) = card.run(tmp_path, "silu", properties="gradients", cases=5)[1].new_findings
    keep(tmp_path / finding.case, tmp_path / "corpus", "doubled")
    (issue,) = read_known([tmp_path / "corpus" / "known.toml"])
    assert (issue.chips, issue.aclop, issue.case.name) == (["A2"], True, finding.case)
