import errno
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gradfuzz.model.errors import UsageError
from gradfuzz.reports.changes import changes_between
from gradfuzz.reports.gaps import gaps
from gradfuzz.reports.html import render_html
from gradfuzz.reports.junit import render_junit
from gradfuzz.reports.markdown import render_markdown
from gradfuzz.reports.merge import report
from gradfuzz.reports.publish import publish
from gradfuzz.reports.sensitivity import error_text
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.reports.wording import finding_text, headline
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.store.summary import (
    Cell,
    FindingSummary,
    OpSummary,
    Picture,
    Replayed,
    Summary,
    TargetSummary,
)

OUT = Path("findings")
DTYPES = ["float32", "float16", "bfloat16"]
NPU = TargetSummary(
    name="npu:0",
    hardware=True,
    label="npu:0 (Ascend910B3)",
    versions={"torch_npu": "2.13.0"},
    dtypes=DTYPES,
    formats=[3, 4, 29],
)
EMULATOR = NPU.model_copy(update={"name": "emulator", "hardware": False, "label": "emulator"})
MARKUP = "<b>x</b> | ``` & ]]> \x00\x1b[31m \udcff"


def op(name="glu", by_format=None, **fields):
    by_format = by_format or {0: {"passed": 10}}
    return OpSummary(
        op=name,
        outcomes=sum(map(Counter, by_format.values()), Counter()),
        cells=[Cell(dtype="float32", format=f, outcomes=o) for f, o in by_format.items()],
        **{"formats": list(by_format), "dtypes": ["float32"]} | fields,
    )


def finding(name="glu", **fields):
    defaults = {
        "kind": "wrong-value",
        "status": "new",
        "case": f"{name}-1.json",
        "script": f"{name}-1.py",
        "elements": 2,
        "report": f"{name}: wrong gradient\n  1 of 2 elements differs",
        "digest": name,
        "platform": NPU.platform,
    }
    return FindingSummary(op=name, **defaults | fields)


def known(name):
    return finding(name, status="known", issue="nan-gradient", reason="NaN gives zero")


def run(**fields):
    defaults = {"target": NPU, "cases": 10, "seeds": [7], "started": 100, "finished": 200}
    return Summary(**defaults | {"ops": [op()]} | fields)


def terminal(summary, folder=OUT, changes=None, *, verbose=True):
    lines = closing_lines(summary, folder, with_findings=True, changes=changes, verbose=verbose)
    return "\n".join(lines)


def saved(folder, summary, script="import torch\n"):
    publish(summary, folder, "run")
    for entry in summary.findings:
        (folder / entry.case).write_text("{}")
        (folder / entry.script).write_text(script)
    return folder


every_report = pytest.mark.parametrize(
    "render", [terminal, render_markdown, render_junit, render_html]
)


def test_reports_do_not_import_torch():
    code = "import sys, gradfuzz.reports.merge; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("fields", "status", "start"),
    [
        ({}, 0, "Nothing new;"),
        ({"findings": [known("relu"), known("relu6")]}, 0, "Nothing new, 1 known issue;"),
        ({"ops": [op(), op("elu", {0: {"fallback": 3}})]}, 0, "Nothing new, 1 op not compared;"),
        ({"ending": "interrupted"}, 0, "Nothing new (interrupted);"),
        ({"ending": "running"}, 0, "Nothing new (still running"),
        ({"findings": [finding()]}, 1, "1 new finding;"),
        ({"findings": [finding()], "errors": ["lost\nmore"]}, 3, "Failed: lost, 1 new finding;"),
        ({"ops": [op("glu", {0: {"uninformative": 9}})]}, 3, "Failed: nothing was compared;"),
        ({"ops": [op(asked={29: 5})]}, 3, "Failed: format 29 never obtained;"),
        ({"ops": [op(), OpSummary(op="elu")]}, 3, "Failed: not compared: elu;"),
        ({"ops": [op(), OpSummary(op="elu", outcomes={"not-applicable": 1})]}, 0, "Nothing new;"),
        ({"unreached": ["mine.json"]}, 3, "Failed: not run: mine.json;"),
        ({"errors": ["bad file"], "misused": True}, 2, "Failed: bad file;"),
        ({"lost_cells": ["glu: absent"]}, 1, "1 dtype and format pair no longer supported;"),
        ({"still_open": [finding()]}, 0, "Nothing new, 1 earlier finding not retested;"),
    ],
)
def test_the_headline_and_junit_agree_with_the_exit_status(fields, status, start):
    summary = run(**fields)
    assert exit_status_of(summary).status == status
    assert headline(summary).startswith(start)
    assert headline(summary).endswith("10 cases in 0.0 s on npu:0 (Ascend910B3)")
    assert terminal(summary).splitlines()[-1] == headline(summary)
    suite = ElementTree.fromstring(render_junit(summary, OUT))[0]
    assert int(suite.get("errors")) == (status >= 2)
    assert int(suite.get("failures")) == len(summary.new_findings) + len(summary.lost_cells)


@every_report
def test_only_hardware_reads_as_hardware(render):
    assert "not NPU hardware" in render(run(target=EMULATOR), OUT)
    assert "not NPU hardware" not in render(run(), OUT)


@every_report
def test_every_report_shows_notes_gaps_and_how_to_replay(render):
    ops = [op(), op("elu", {0: {"fallback": 3}}, notes=["aten::elu fell back"])]
    text = render(run(ops=ops, findings=[finding()]), OUT)
    assert "elu: aten::elu fell back" in text
    assert "not compared (CPU or eager fallback): elu" in text
    assert "gradfuzz replay findings/glu-1.json" in text


def test_gaps_group_ops_and_formats_by_cause():
    partly = {0: {"passed": 1}, 3: {"downgraded": 2}, 4: {"downgraded": 2}}
    ops = [op(name, partly, formats=[0, 3, 4, 29]) for name in ("a", "b")]
    ops += [op("c", {0: {"absent": 1}}), op("d", {0: {"known": 1}})]
    assert gaps(run(ops=ops)) == [
        "not compared (absent from this target): c",
        "not compared in formats 3, 4 (downgraded to another format): a, b",
        "not compared in format 29 (not reached): a, b",
    ]


def test_a_replay_has_no_table_and_only_the_gaps_of_cases_that_could_not_run():
    ops = [op("glu", {0: {"uninformative": 1}}, formats=[0, 29]), op("elu", {0: {"absent": 1}})]
    replayed = [
        Replayed(path="glu.json", op="glu", status="passes"),
        Replayed(path="elu.json", op="elu", status="cannot run"),
    ]
    summary = run(seeds=[], ops=ops, replayed=replayed)
    assert gaps(summary) == ["not compared (absent from this target): elu"]
    assert "f32" not in terminal(summary)
    assert 'Replayed: 1 "passes", 1 "cannot run"' in terminal(summary)


def test_the_script_line_runs_on_the_target_that_found_it():
    folder = Path("my findings")
    plain = finding_text(finding(replay_options=["--target", "npu"]), folder)
    assert plain.splitlines()[-2:] == [
        "  replay   gradfuzz replay 'my findings/glu-1.json' --target npu",
        "  script   'my findings/glu-1.py'",
    ]
    emulated = finding(replay_options=["--target", "emulator:1", "--chip", "Ascend910A"])
    words = shlex.split(finding_text(emulated, folder).splitlines()[-1])
    assert words[1:] == ["gradfuzz", "emulate", "--chip", "Ascend910A", "my findings/glu-1.py"]


def test_the_table_counts_only_real_comparisons_and_fits_a_terminal():
    by_format = {
        0: {"passed": 123_456, "uninformative": 900_000},
        3: {"downgraded": 5},
        29: {"passed": 2, "failed": 1, "fallback": 50},
    }
    name = "binary_cross_entropy_with_logits"
    lines = terminal(run(ops=[op(name, by_format, dtypes=DTYPES)])).splitlines()
    row = next(line for line in lines if line.startswith(name))
    groups = [group.split() for group in row.split("|")[1:]]
    assert groups == [["123k", "-", "-"], ["down", "-", "-"], [], ["3!", "-", "-"]]
    assert lines[0].replace("|", "").split() == ["aclnn", "aclop", "aclop", "aclop"]
    assert any("down = downgraded" in line for line in lines)
    assert max(map(len, lines)) <= 100


def test_findings_already_printed_are_only_named_again():
    lines = closing_lines(run(findings=[finding()]), OUT, with_findings=False)
    assert "  glu: wrong gradient" in lines
    assert not any("differs" in line for line in lines)


def test_junit_has_a_test_per_op_finding_known_issue_and_replayed_case():
    summary = run(
        ops=[op(), op("relu"), op("elu", {0: {"unsupported": 1}})],
        findings=[finding(), finding(kind="crash"), known("relu"), known("relu6")],
        replayed=[
            Replayed(path="a", op="glu", status="passes"),
            Replayed(path="b", op="glu", status="still fails"),
            Replayed(path="c", op="relu", status="still fails", known=True),
        ],
    )
    tests = ElementTree.fromstring(render_junit(summary, OUT)).iter("testcase")
    assert {test.get("name"): [result.tag for result in test] for test in tests} == {
        "glu": ["failure"],
        "glu (finding 2)": ["failure"],
        "relu": [],
        "elu": ["skipped"],
        "nan-gradient": ["skipped"],
        "a": [],
        "b": ["failure"],
        "c": ["skipped"],
    }


def test_users_text_stays_text(tmp_path):
    summary = run(
        target=NPU.model_copy(update={"label": MARKUP, "versions": {MARKUP: MARKUP}}),
        ops=[op(MARKUP, notes=[MARKUP])],
        findings=[finding(report=MARKUP), finding("relu", status="known", reason=MARKUP)],
        replayed=[Replayed(path=MARKUP, op="glu", status="fails", detail=MARKUP, digest="d")],
        errors=[MARKUP],
    )
    saved(tmp_path, summary, script="print('</pre><b>x</b>')")
    publish(summary, tmp_path, "run")
    assert Summary.read(tmp_path / "summary.json") == summary
    assert terminal(summary).replace("\n", "").isprintable()
    assert "<b>x</b>" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text
    page = (tmp_path / "report.html").read_text()
    assert "<b>x" not in page
    assert "&lt;/pre&gt;&lt;b&gt;x" in page
    markdown = (tmp_path / "summary.md").read_text()
    prose = re.sub(r"(?ms)^````text$.*?^````$", "", markdown)
    assert "<b>" not in prose
    assert "```" not in prose


def test_a_green_replay_and_a_green_search_are_green_together(tmp_path):
    entry = Replayed(path="corpus/empty.json", op="celu", status="passes")
    celu = op("celu", {0: {"uninformative": 1}}, only_replayed=True)
    replay = run(seeds=[], replayed=[entry], ops=[celu])
    folders = [saved(tmp_path / "replay", replay), saved(tmp_path / "search", run())]
    merged, lines = report(folders, None, tmp_path / "both")
    assert exit_status_of(merged).status == 0
    assert 'Replayed: 1 "passes"' in lines


def test_a_long_list_of_gaps_has_one_line_for_each_reason():
    dtypes = {"dtypes": DTYPES}
    ops = [op(f"op{n}", formats=[0, format], **dtypes) for n, format in enumerate([3, 4, 29, 3])]
    ops.append(op("relu", formats=[0, 4, 29], **dtypes))
    ops.append(op("silu", formats=[0, 3, 29], **dtypes))
    summary = run(ops=ops, findings=[finding()])
    assert len(gaps(summary)) > 5
    for text in (render_markdown(summary, OUT), terminal(summary, verbose=False)):
        assert text.count("not compared") == 1
        assert "not compared (not reached): 36 dtype and format pairs of 6 ops" in text


def test_the_known_issue_that_most_cases_met_is_named_first():
    rare = [finding(f"op{n}", status="known", issue=f"rare-{n}", hits=1) for n in range(8)]
    common = finding("silu", status="known", issue="common", hits=50)
    assert "Known issues met: common, rare-0" in terminal(run(findings=[*rare, common]))


def test_markdown_stays_small_enough_for_a_job_page():
    findings = [finding(f"op{n}", report="错" * 20_000) for n in range(100)]
    markdown = render_markdown(run(findings=findings, notes=["n" * 5000] * 500), OUT)
    assert len(markdown.encode()) < 10**6
    assert "more in report.html" in markdown
    assert "10 cases of glu" in markdown


def test_the_page_needs_nothing_else_and_tolerates_a_missing_script():
    page = render_html(run(findings=[finding()]), OUT)
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page)
    assert "could not be read" in page


def drawn(picture, part):
    page = render_html(run(findings=[finding(picture=picture)]), OUT)
    return re.search(f'class="{part}" d="([^"]*)"', page)[1]


def test_a_wrong_last_tile_starts_on_a_line_of_the_picture():
    picture = Picture(shape=[1, 36], block=(1, 2), rows=["." * 16 + "##"])
    assert re.findall(r"M([\d.]+) 0V", drawn(picture, "tiles")) == ["128.0", "256.0"]
    assert drawn(picture, "wrong") == "M256.0 0.0H288.0V16.0H256.0z"


def test_lines_start_afresh_in_each_matrix_of_a_stack():
    picture = Picture(shape=[2, 20, 4], block=(1, 1), rows=["#..."] * 40)
    rows = [float(y) / 4 for y in re.findall(r"M0 ([\d.]+)H", drawn(picture, "tiles"))]
    assert rows == [16, 20, 36]


@pytest.mark.parametrize("shape", [[], [10**9], [10**9, 1], [10**6, 17, 10**3]])
def test_pictures_of_any_shape_are_small(shape):
    picture = Picture(shape=shape, block=(10**9, 10**9), rows=["#"])
    assert drawn(picture, "wrong")
    assert len(drawn(picture, "tiles")) < 3000


def test_publishing_merges_only_the_runs_that_overlap(tmp_path):
    publish(run(started=1, finished=50, ending="running"), tmp_path, "killed")
    (tmp_path / "runs" / "damaged.json").write_text("{")
    runs = {name: run(findings=[finding(name)]) for name in "abcd"}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: publish(runs[name], tmp_path, name), [*runs, *runs]))
    merged = json.loads((tmp_path / "summary.json").read_text())
    assert [entry["op"] for entry in merged["findings"]] == list("abcd")
    assert (merged["cases"], merged["ending"]) == (40, "complete")
    assert "issue" not in merged["findings"][0]
    assert Summary.read(tmp_path / "runs" / "a.json") == runs["a"]
    assert (tmp_path / "runs" / "killed.json").exists()


def test_runs_last_written_long_ago_are_not_read(tmp_path, monkeypatch):
    publish(run(), tmp_path, "old")
    os.utime(tmp_path / "runs" / "old.json", (200, 200))
    monkeypatch.setattr(Summary, "read", lambda path: pytest.fail(f"read {path}"))
    publish(run(started=10**6, finished=10**6 + 1), tmp_path, "new")


def test_a_full_disk_leaves_the_earlier_reports_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    publish(run(), tmp_path, "run")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        publish(run(cases=99), tmp_path, "run")
    assert Summary.read(tmp_path / "summary.json").cases == 10
    assert not list(tmp_path.rglob("*.partial"))


def test_merging_counts_each_run_once_even_into_a_source(tmp_path):
    first = saved(tmp_path / "first", run(findings=[finding()]), script="first")
    other = finding(case="glu-2.json", digest="another")
    second = saved(tmp_path / "second", run(seeds=[8], findings=[other]), script="second")
    for _ in range(2):
        merged, lines = report([first, second, second / "runs" / "run.json"], None, first)
        assert (merged.cases, merged.seeds) == (20, [7, 8])
        assert [(first / f.script).read_text() for f in merged.findings] == ["first", "second"]
        assert Summary.read(first / "summary.json") == merged
        assert lines[-1] == headline(merged)


def test_files_outside_a_folder_are_neither_copied_nor_shown(tmp_path):
    (tmp_path / "private.py").write_text("private text")
    source, out = tmp_path / "source", tmp_path / "out"
    names = ["../private.py", str(tmp_path / "private.py"), "link.py"]
    findings = [finding(f"op{n}", script=name) for n, name in enumerate(names)]
    source.mkdir()
    (source / "link.py").symlink_to(tmp_path / "private.py")
    publish(run(findings=findings), source, "run")
    merged, _ = report([source], None, out)
    files = [source / "report.html", *(path for path in out.rglob("*") if path.is_file())]
    assert not any("private text" in path.read_text() for path in files)
    assert any("link.py" in note for note in merged.notes)


@pytest.mark.parametrize("text", [None, "{", "[]", '{"format": 1}'])
def test_bad_input_is_named_and_nothing_is_written(tmp_path, text):
    if text is not None:
        (tmp_path / "summary.json").write_text(text)
    with pytest.raises(UsageError, match=re.escape(str(tmp_path / "summary.json"))):
        report([tmp_path], None, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def replayed(status, digest="glu", target=NPU):
    ran = {"digest": digest, "passes": int(status == "passes"), "platform": target.platform}
    entry = Replayed(path="before/glu-1.json", op="glu", status=status, **ran)
    return {"replayed": [entry], "target": target}


@pytest.mark.parametrize(
    ("later", "changes"),
    [
        (replayed("passes"), ["fixed"]),
        (replayed("passes", target=NPU.model_copy(update={"name": "npu:3"})), ["fixed"]),
        (replayed("passes", target=EMULATOR), ["not retested"]),
        (replayed("passes", digest="another"), ["not retested"]),
        (replayed("cannot run"), ["not retested"]),
        (replayed("still fails"), ["still there"]),
        ({"ops": [op("glu", {0: {"passed": 500}, 29: {"passed": 500}})]}, ["not retested"]),
        ({"ops": [op("glu", {0: {"unsupported": 5}})]}, ["not retested", "no longer supported"]),
        ({"findings": [finding(case="glu-2.json")]}, ["still there"]),
        ({"findings": [known("glu")]}, ["still there"]),
        (replayed("passes") | {"findings": [finding("relu")]}, ["new", "fixed"]),
    ],
)
def test_a_finding_is_fixed_only_if_its_very_case_passed(tmp_path, later, changes):
    failing = [op("glu", {0: {"passed": 5}, 29: {"failed": 5}})]
    before = saved(tmp_path / "before", run(ops=failing, findings=[finding()]))
    after = saved(tmp_path / "after", run(**later))
    _, lines = report([after], before, after)
    names = "new|still there|fixed|not retested|no longer supported"
    assert re.findall(f"(?m)^  ({names}): ", "\n".join(lines)) == changes
    assert re.findall(f"(?m)^({names}): ", (after / "junit.xml").read_text()) == changes
    assert re.findall(f"(?m)^- ({names}): ", (after / "summary.md").read_text()) == changes
    assert re.findall(f"<h3>({names})<", (after / "report.html").read_text().lower()) == changes


@every_report
def test_an_upgrade_names_both_runs_versions(render):
    older = run(target=NPU.model_copy(update={"versions": {"torch_npu": "2.12.0"}}))
    text = render(run(), OUT, changes_between([older], [run()], "before"))
    assert "then: torch_npu 2.12.0; now: torch_npu 2.13.0" in text


@every_report
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"still_open": [finding("elu")]}, "gradfuzz replay findings/elu-1.json"),
        ({"unreached": ["a.json", "b.json"]}, "not run (2 cases): a.json, b.json"),
        (
            {"lost_cells": ["glu in float16, format 3: refused"]},
            "glu in float16, format 3: refused",
        ),
        ({"findings": [finding(confirmed=False)]}, "glu: wrong gradient (unconfirmed)"),
        ({"no_longer_failing": ["nan-gradient"]}, "nan-gradient: its case passes"),
        ({"ops": [op(detectable={"bfloat16": 0.27})]}, "glu (30% in bf16)"),
        ({"ops": [op(detectable={"float32": 2e-4})]}, "fused=True"),
        ({"ops": [op(built_in=True, detectable={"float32": 0.5})]}, "f32). More cases may help"),
        ({"ops": [op(properties={"autocast": {"fallback": 2}})]}, "not compared under autocast"),
    ],
)
def test_every_report_shows(render, fields, words):
    assert words in " ".join(render(run(**fields), OUT).split())
    assert words not in " ".join(render(run(), OUT).split())


def test_a_tight_bound_gets_no_warning():
    tight = op(detectable={"float32": 9e-5, "float16": 0.002, "bfloat16": 0.02})
    unlucky = op("mse_loss", built_in=True, detectable={"bfloat16": 0.07})
    assert "warning" not in terminal(run(ops=[tight, unlucky]))
    assert "warning" in terminal(run(ops=[op("attention", detectable={"bfloat16": 0.07})]))


@pytest.mark.parametrize(
    ("error", "text"),
    [(2**-24, "6e-8"), (1e-4, "1e-4"), (0.0039, "0.4%"), (0.03, "3%"), (1, ">99%")],
)
def test_the_smallest_detectable_error_is_never_rounded_down(error, text):
    assert error_text(error) == text


def test_every_cell_that_was_asked_for_and_not_compared_is_a_gap():
    outcomes = {(dtype, f): {"passed": 1} for dtype in DTYPES for f in (0, 3, 29)}
    outcomes |= {("bfloat16", f): {"unsupported": 1} for f in (0, 3, 29)}
    outcomes |= {("float16", 29): {"unsupported": 1}, ("float32", 4): {"fallback": 1}}
    del outcomes["float16", 3]
    cells = [Cell(dtype=dtype, format=f, outcomes=o) for (dtype, f), o in outcomes.items()]
    glu = op(formats=[0, 3, 29], dtypes=DTYPES).model_copy(update={"cells": cells})
    assert gaps(run(ops=[glu])) == [
        "not compared in bf16 (refused by the target): glu",
        "not compared in format 29, f16 (refused by the target): glu",
        "not compared in format 3, f16 (not reached): glu",
    ]


def test_cells_that_were_not_asked_for_are_blank():
    summary = run(ops=[op("glu", {29: {"passed": 7}})])
    row = next(line for line in terminal(summary).splitlines() if line.startswith("glu"))
    assert row.replace("|", "").split() == ["glu", "7"]
    assert gaps(summary) == []


def test_a_property_is_a_gap_only_where_it_applied():
    properties = {
        "autocast": {"not-applicable": 9},
        "forward_mode": {"not-applicable": 9, "unsupported": 1},
        "repeatable": {"passed": 1, "unsupported": 9},
        "unbiased": {},
    }
    summary = run(ops=[op(properties=properties)])
    assert gaps(summary) == [
        "not compared under forward_mode (refused by the target): glu",
        "not compared under unbiased (not reached): glu",
    ]
    assert re.search(r"n/a +ref +1 +-", terminal(summary))


@pytest.mark.parametrize("render", [terminal, render_junit, render_html])
def test_the_detailed_reports_show_each_ops_evidence(render):
    ops = [op(detectable={"float32": 2.1e-7}, properties={"additive": {"passed": 4321}})]
    assert "3e-7" in render(run(ops=ops), OUT)
    assert "additive" in render(run(ops=ops), OUT)


@pytest.mark.parametrize("render", [terminal, render_html])
def test_routes_are_labelled_as_they_are(render):
    def text(**target):
        return render(run(ops=[op(), op("prelu")], target=NPU.model_copy(update=target)), OUT)

    assert "aclnn" in text()
    assert "aclnn" not in text(jit=True)
    assert "on aclop in base formats too: prelu" in text(always_aclop=["prelu", "not_run"])
    assert "acl" not in text(name="cpu", formats=[])


def test_a_green_run_of_many_ops_fits_one_screen_and_verbose_has_the_rest():
    names = [f"op_with_a_long_name_{n}" for n in range(53)]
    cells = [(dtype, f) for dtype in DTYPES for f in (0, 3, 4, 29)]
    properties = ["gradients", "repeatable", "backward_twice", "out_variants", "second_derivative"]
    properties += ["forward_mode", "autocast", "rejects_invalid", "unbiased"]
    ops = [
        op(
            name,
            family=f"family{n % 6}",
            dtypes=DTYPES,
            formats=[0, 3, 4, 29],
            detectable={"float32": 1e-7, "float16": 0.0005, "bfloat16": 0.004},
            properties={
                c: {"unsupported" if (n + k) % 9 == 0 else "passed": 40}
                for k, c in enumerate(properties)
            },
            notes=[f"refused: text {n}", *(["its fused kernel was not tested"] if n == 7 else [])],
        ).model_copy(
            update={
                "cells": [
                    Cell(dtype=d, format=f, outcomes={"passed": 30})
                    for d, f in cells
                    if (d, f) != cells[n % 12]
                ]
            }
        )
        for n, name in enumerate(names)
    ]
    issues = [known(name).model_copy(update={"issue": f"issue-{name}"}) for name in names]
    summary = run(ops=ops, findings=issues, notes=["a cast was refused: no"], target=EMULATOR)
    brief, verbose = terminal(summary, verbose=False), terminal(summary)
    assert len(brief.splitlines()) <= 32
    assert max(map(len, brief.splitlines()[:-1])) <= 100
    for words in (
        "family5 (8)",
        "gradients 1880; autocast 1880",
        "53 dtype and format pairs of 53 ops",
        "kernel was not tested",
        "a cast was",
        "-v shows",
    ):
        assert words in brief
    for words in (f"\n{names[52]} ", f"issue-{names[52]}", "refused: text 52", "format 4, bf16"):
        assert words in verbose
        assert words not in brief


def test_the_page_puts_what_is_new_first_and_folds_known_issues():
    page = render_html(run(findings=[known("relu"), finding()]), OUT)
    assert re.findall("<h2>(.*)</h2>", page) == ["New findings", "Coverage", "Known issues"]
    assert "<details open" not in page
