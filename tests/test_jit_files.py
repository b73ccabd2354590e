"""The findings of one case with and without JIT each keep their own files."""

from fake_target import Card, wrong

from gradfuzz.store.casefile import CaseFile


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
