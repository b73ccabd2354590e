import json
from dataclasses import replace
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
from building import case_of, drawn

from gradfuzz import UsageError
from gradfuzz.catalog import find_op, select_ops
from gradfuzz.model.failure import Failure
from gradfuzz.model.values import arrays_of
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.corpus import SHIPPED, case_paths
from gradfuzz.store.digest import digest_of
from gradfuzz.store.known import read_known
from gradfuzz.store.summary import Summary
from gradfuzz.targets.spec import TargetInfo

FORMAT_1 = Path(__file__).parent / "format1"
ENTRY = 'format = 1\n[[issue]]\nid = "mine"\nreason = "café"\nops = ["glu"]\nkinds = ["error"]\n'


@pytest.mark.parametrize("name", [op.name for op in select_ops(None)])
def test_a_case_comes_back_as_it_was_stored(name, tmp_path):
    for case in drawn(name, 24, 3000)[::3]:
        (tmp_path / "case.json").write_text(CaseFile.of(case).text())
        file = CaseFile.read(tmp_path / "case.json")
        as_written = json.loads((tmp_path / "case.json").read_text())
        assert file.digest == CaseFile.of(case).digest == digest_of(as_written)
        loaded = file.case
        assert repr(loaded.options) == repr(case.options)
        assert [(o.format, o.strides) for o in loaded.operands] == [
            (o.format, o.strides) for o in case.operands
        ]
        np.testing.assert_equal(arrays_of(find_op(name), loaded), arrays_of(find_op(name), case))


def test_inf_and_nan_are_stored_as_plain_json(tmp_path):
    case = case_of("hardtanh", options={"max_val": inf}, input=[nan, -inf], grad=[1.0, 1.0])
    (tmp_path / "case.json").write_text(text := CaseFile.of(case).text())
    json.loads(text, parse_constant=pytest.fail)
    assert repr(CaseFile.read(tmp_path / "case.json").case) == repr(case)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 2', '"format": 3', "format 3 is newer"),
        ('"format": 2,', "", "not a gradfuzz file"),
        ("\n}", "", "not valid JSON"),
        ('"shape": [2]', '"shape": [100000, 100000]', "too large"),
        ('"shape": [2]', '"shape": [-2]', "impossible"),
        ('"shape": [2]', '"shape": [1]', "2 values do not fit"),
        ('"float32"', '"float7"', "unknown dtype"),
        ('"requires_grad"', '"require_grad"', "unknown key 'operands.0.require_grad'"),
        ('"shape": [2]', '"format": 29, "shape": [2]', "format 29 cannot hold"),
        ('"input"', '"x; import os"', "not an identifier"),
    ],
)
def test_a_bad_case_file_is_named_with_its_cause(tmp_path, old, new, cause):
    text = CaseFile.of(case_of("relu", input=[1.0, 2.0], grad=[1.0, 1.0])).text()
    (tmp_path / "bad.json").write_text(text.replace(old, new, 1))
    with pytest.raises(UsageError, match=f"bad.json: .*{cause}"):
        CaseFile.read(tmp_path / "bad.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "known.toml").write_bytes(ENTRY.replace("\n", "\r\n").encode(encoding))
    assert [issue.reason for issue in read_known([tmp_path / "known.toml"])] == ["café"]
    file = CaseFile.of(case_of("relu", input=[1.0], grad=[1.0]))
    (tmp_path / "case.json").write_bytes(file.text().replace("\n", "\r\n").encode(encoding))
    assert CaseFile.read(tmp_path / "case.json") == file


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ENTRY + "dtype = []", "'mine': unknown key 'dtype'; did you mean 'dtypes'"),
        (ENTRY.replace("glu", "gluu"), "'mine': unknown op 'gluu'; did you mean 'glu'"),
        (ENTRY.replace('"error"', '"eror"'), "'mine': kinds.0: .* not 'eror'"),
        (ENTRY + "options = { dimm = [0] }", "'mine': glu has no option 'dimm'"),
        (ENTRY + 'results = ["inputs.grad"]', "'mine': .*did you mean 'input.grad'"),
        (ENTRY + 'targets = ["emulater"]', "'mine': unknown target 'emulater'"),
        (ENTRY + 'until = { torch = "new" }', "'mine': until"),
        (ENTRY + ENTRY.removeprefix("format = 1\n"), "'mine': that id is in use"),
        (ENTRY.replace("[[issue]]", "[issue]"), "double brackets"),
        (ENTRY + "= 3", "not valid TOML"),
    ],
)
def test_a_bad_known_issue_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(UsageError, match=f"known.toml: .*{cause}"):
        read_known([tmp_path / "known.toml"])


def test_a_host_layer_issue_applies_to_cards_and_knows_a_newer_release():
    issue = next(i for i in read_known([SHIPPED / "known.toml"]) if i.id == "npu-nll-zeroes-weight")
    assert issue.applies_to(TargetInfo("npu:3", True, versions={"torch_npu": "2.7.1.post2"}))
    newer = TargetInfo("npu", True, versions={"torch_npu": "2.14.0"})
    assert issue.newer_release(newer) == "torch_npu 2.14.0"
    assert not issue.applies_to(TargetInfo("cpu", False, versions={"torch": "2.13.0"}))
    assert issue.describes(Failure("mutated-input", "weight", ""), [])
    assert not issue.describes(Failure("mutated-input", "input", ""), [])


@pytest.mark.parametrize(("capability", "applies"), [("AVX512", True), ("AVX2", False)])
def test_an_issue_can_be_of_one_kind_of_processor(tmp_path, capability, applies):
    (tmp_path / "known.toml").write_text(ENTRY + 'cpu_capabilities = ["AVX512"]')
    (issue,) = read_known([tmp_path / "known.toml"])
    assert issue.applies_to(TargetInfo("cpu", False, cpu_capability=capability)) == applies


def test_every_shipped_case_and_issue_loads():
    files = {path.resolve(): CaseFile.read(path) for path in case_paths([SHIPPED])}
    assert sum(file.large for file in files.values()) >= 3
    for issue in read_known([SHIPPED / "known.toml"]):
        assert not issue.case or issue.names(files[issue.case.resolve()].op)


def test_every_known_case_records_the_failure_of_its_issue():
    for issue in read_known([SHIPPED / "known.toml"]):
        if issue.case:
            recorded = CaseFile.read(issue.case).finding
            others = [Failure(issue.alongside, "", "")] if issue.alongside else []
            assert recorded is not None, issue.id
            assert issue.describes(recorded.failure, others), issue.id


def test_an_error_is_the_same_whichever_function_launched_the_kernel():
    def signature(launcher, kernel):
        message = f"RuntimeError: {launcher}OPS function error: {kernel}, error code is 500002"
        return Failure("error", "forward", message).signature

    assert signature("", "KLDiv") == signature("operator(): ", "KLDiv")
    assert signature("InnerRun: ", "KLDiv") == signature("operator(): ", "KLDiv")
    assert signature("operator(): ", "KLDiv") != signature("operator(): ", "ReluGrad")


def test_files_of_format_1_open_whole():
    """These were written by the first release, and must never be rewritten."""
    (path,) = FORMAT_1.glob("glu-*.json")
    assert (
        CaseFile.read(path).model_dump(mode="json", exclude_defaults=True).keys() | {"format"}
        == json.loads(path.read_text()).keys()
    )
    assert CaseFile.read(path).finding.needs.formats == [29]
    (issue,) = read_known([FORMAT_1 / "known.toml"])
    assert (issue.case, issue.formats) == (path, [29])
    summary = Summary.read(FORMAT_1 / "summary.json")
    stored = json.loads((FORMAT_1 / "summary.json").read_text())
    # A signature was a hash of what the finding also spells out.
    for finding in stored["findings"]:
        del finding["signature"]
    added = {"findings": {"__all__": {"digest", "tries", "platform", "unscreened"}}}
    assert summary.model_dump(mode="json", exclude_unset=True, exclude=added) == stored


def test_a_format_1_case_is_written_back_as_format_2():
    (path,) = FORMAT_1.glob("glu-*.json")
    file = CaseFile.read(path)
    again = CaseFile.of(file.case, finding=file.finding, note=file.note)
    assert again.text() == path.read_text().replace('"format": 1,', '"format": 2,')


PAIR = case_of("add_relu", x=[nan, 2.0], y=[nan, 2.0], grad=[1.0, 1.0])
EARLIER = case_of("glu", options={"dim": 0}, input=[1.0, 2.0], grad=[1.0])
FORMAT_2_CASES = [
    replace(PAIR, property_name="backward_twice"),
    replace(PAIR, property_name="repeatable", extras={"earlier": EARLIER}),
    replace(PAIR, property_name="repeatable", extras={"limit": inf, "sizes": (1, 2), "none": None}),
    PAIR.with_operand("y", same_as="x"),
    case_of("add_relu", **{"ws[0]": [1.0], "ws[1]": [2.0]}, grad=[1.0]),
    replace(PAIR, operands=(*PAIR.operands, replace(PAIR.upstream, name="grad1"))),
    case_of("add_relu", x=[1.0], y=[2.0], grad1=[1]).with_operand("grad1", dtype="float32"),
    PAIR.with_operand("y", dtype="uint8", values=(0.0, 1.0), requires_grad=False),
]


@pytest.mark.parametrize("case", FORMAT_2_CASES)
def test_what_format_2_added_comes_back_as_it_was_stored(case, tmp_path):
    (tmp_path / "case.json").write_text(CaseFile.of(case).text())
    file = CaseFile.read(tmp_path / "case.json")
    assert file.format == 2
    assert repr(file.case) == repr(case)
    assert [o.same_as for o in file.operands] == [o.same_as for o in case.operands]
    assert file.stem == CaseFile.of(case).stem


def test_different_cases_have_different_names():
    stems = {CaseFile.of(case).stem for case in (PAIR, *FORMAT_2_CASES)}
    assert len(stems) == len(FORMAT_2_CASES) + 1


def test_a_case_is_named_by_how_and_where_it_failed():
    def stored(**fields):
        finding = Recorded(**{"kind": "crash", "result": "", "message": "", "target": "", **fields})
        return CaseFile.of(PAIR, finding=finding)

    files = [stored(), stored(kind="leak"), stored(target="npu")]
    assert len({file.stem for file in files}) == 3
    assert len({file.digest for file in files}) == 1
    assert stored(tries=60).stem == stored().stem


def test_other_spellings_of_dtypes_and_formats_are_understood(tmp_path):
    case = case_of("relu", "float16", input=[[1.0]], grad=[[1.0]]).with_operand("input", format=29)
    text = CaseFile.of(case).text()
    for dtype, format in [("fp16", "NZ"), ("half", "FRACTAL_NZ"), ("torch.float16", "29")]:
        spelt = text.replace("float16", dtype).replace("29", json.dumps(format))
        (tmp_path / "case.json").write_text(spelt)
        assert CaseFile.read(tmp_path / "case.json").case == case
