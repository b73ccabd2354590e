"""What release 0.1.0 wrote still opens whole, and its open findings can still be closed.

Nothing in format2/ may be rewritten. That release wrote a file as format 1 where it could.
"""

import json
import shutil
from pathlib import Path

import pytest
from fake_target import Card, scaled

from gradfuzz.commands.keep import keep
from gradfuzz.recording.reading import read_calls
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.store.known import read_known
from gradfuzz.store.migration import chip_and_jit
from gradfuzz.store.summary import Platform, Summary
from gradfuzz.targets.spec import TargetInfo

FORMAT_1 = Path(__file__).parent / "format1"
FORMAT_2 = Path(__file__).parent / "format2"
CASE = "relu-dba1f743.json"


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FORMAT_2, tmp_path / "old")


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_a_summary_opens_whole():
    path = FORMAT_2 / "findings/summary.json"
    stored = json.loads(path.read_text())
    del stored["findings"][0]["signature"]
    assert stored["ops"][0].pop("unattributed") == 0
    added = {
        "findings": {"__all__": {"digest", "tries", "platform", "unscreened", "cann_standard"}}
    }
    added["ops"] = {"__all__": {"finding_seconds", "reruns", "named_dtypes", "named_formats"}}
    added["ops"]["__all__"] |= {"settings", "wants_large", "wanted_settings", "kernels"}
    added["ops"]["__all__"].add("only_replayed")
    added["target"] = {"options"}
    added["findings"][0] = {"symptom": {"outline": {"settings"}}}
    read = Summary.read(path).model_dump(mode="json", exclude_none=True, exclude=added)
    assert read == stored


@pytest.mark.parametrize("path", sorted(FORMAT_2.rglob("*-*.json")), ids=lambda path: path.name)
def test_a_case_file_opens_whole(path):
    assert json.loads(CaseFile.read(path).text()) == json.loads(path.read_text()) | {"format": 2}


def test_known_issues_and_a_recording_open_whole():
    plain, of_a_property, *_ = read_known([FORMAT_2 / "corpus/known.toml"])
    assert (plain.case.name, plain.results, plain.targets) == (CASE, ["input.grad"], ["cpu"])
    assert of_a_property.properties == ["out_variants"]
    glu, mse_loss = read_calls(FORMAT_2 / "recording").cases
    assert (glu.inputs[0].shape, mse_loss.inputs[1].same_as) == ((2, 4), "input")


def test_an_open_finding_is_closed_by_its_own_case_alone(old):
    _, summary = Card().run(old / "findings", replay=[old / "findings" / CASE], target="decomp")
    assert [finding.case for finding in summary.still_open] == [CASE]
    assert Card().run(old / "findings", "relu", cases=2)[1].still_open == []


@pytest.mark.parametrize(
    ("faults", "tally"),
    [({}, "0 new, 0 still there, 1 fixed"), ({"relu": scaled(1 / 3)}, "0 new, 1 still there")],
)
def test_it_is_a_baseline(old, tmp_path, faults, tally):
    card = Card(faults)
    card.run(tmp_path / "new", "relu", cases=5, dtypes="fp32", against=old / "findings")
    assert tally in card.changes.tally


def test_a_finding_of_format_1_gets_its_digest_and_platform():
    finding = Summary.read(FORMAT_1 / "summary.json").findings[0]
    assert finding.digest == CaseFile.read(FORMAT_1 / finding.case).digest
    assert finding.platform == Platform(kind="emulator", chip="Ascend910B3", jit=False)


@pytest.mark.parametrize(("recorded", "tries"), [({"flaky": True}, 20), ({"tries": 60}, 60)])
def test_a_flaky_finding_gets_its_tries_from_its_case(old, recorded, tries):
    edit(old / "findings" / CASE, lambda case: case["finding"].update(recorded))
    assert Summary.read(old / "findings/summary.json").findings[0].tries == tries


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("name", "chip"), [("npu:3", "Ascend910_9391"), ("emulator", "Ascend910A"), ("cpu", None)]
)
def test_a_title_tells_the_chip_and_the_jit_mode(name, chip, jit):
    label = TargetInfo(name, False, chip, jit=jit).label
    assert chip_and_jit(f"glu: wrong output (again) on {label}") == (chip, jit)


def test_failures_on_a_device_that_went_bad_are_an_error(old):
    path = old / "findings/summary.json"
    edit(path, lambda summary: summary["ops"][0].update(unattributed=2))
    assert exit_status_of(Summary.read(path)) == (3, "the device went bad")


def test_keeping_a_finding_again_replaces_what_was_kept(old):
    before = sorted(path.name for path in (old / "corpus").iterdir())
    keep(old / "findings" / CASE, old / "corpus", "a better reason")
    assert sorted(path.name for path in (old / "corpus").iterdir()) == before
    issues = read_known([old / "corpus/known.toml"])
    assert [issue.reason for issue in issues if issue.ops == ["relu"]] == ["a better reason"]
