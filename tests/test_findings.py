"""From a planted bug to a report, a script, a replay and a known issue."""

import re
import shutil
from collections import Counter

import pytest
from building import case_of

from benchmarks import rediscover
from benchmarks.causes import PAGE, read_causes
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, read_known

TWO_BUGS = """
    if func is aten.glu_backward.default:
        import torch_npu
        grad, input, _ = args
        if int(torch_npu.get_npu_format(input)) == 29:
            return run() * 0
        if input.dtype == torch.float16 and input.numel() > 32:
            return run() * 2
"""
RUN = "run --target emulator --cases 150 --seed 1 --max-elements 500 --preload fault.py"
RUN += " --properties gradients"


@pytest.fixture(scope="module")
def found(shared):
    shared.plant(TWO_BUGS)
    done = shared.gradfuzz(f"{RUN} --ops glu")
    done.by_size = sorted(done.new, key=lambda finding: finding["elements"])
    return done


def test_each_bug_in_an_op_comes_out_once(found):
    assert found.status == 1
    assert [(f["kind"], f["result"]) for f in found.new] == [("wrong-value", "input.grad")] * 2
    assert all(finding["hits"] > 5 for finding in found.new)


def test_findings_are_minimal_and_say_what_they_need(found):
    tiled, long = found.by_size
    input, grad = found.case(tiled)["operands"]
    assert (input["shape"], input["dtype"], input["format"]) == ([1, 2], "float32", 29)
    assert (input["values"], grad["values"], grad.get("format")) == ([1, 1], [1], None)
    assert "format 29 on input (passes in 0, 3, 4); any strides; any dtype" in tiled["report"]
    assert "CPU float32 is right" in tiled["report"]
    assert long["elements"] == 34
    assert "float16 (passes in float32, bfloat16)" in long["report"]
    assert len(tiled["report"].splitlines()) <= 8


def test_an_emulator_run_is_never_worded_as_hardware(found):
    lines = found.output.splitlines()
    assert "not NPU hardware" in lines[0]
    assert "not NPU hardware" in lines[-1]
    assert found.summary["target"]["hardware"] is False
    for name in ("report.html", "summary.md", "junit.xml"):
        assert "not NPU hardware" in (found.folder / "findings" / name).read_text()


def test_the_script_fails_for_the_same_reason_until_the_bug_is_fixed(found, shared):
    script = f"findings/{found.by_size[0]['script']}"
    assert "import gradfuzz" not in (shared.folder / script).read_text()
    failing = shared.python("-m", "gradfuzz", "emulate", script)
    assert "AssertionError: input.grad[0, 0] is 0.0, expected 0.73" in failing.output
    (shared.folder / "fault.py").rename(shared.folder / "away.py")
    fixed = shared.python("-m", "gradfuzz", "emulate", script)
    (shared.folder / "away.py").rename(shared.folder / "fault.py")
    assert (failing.status, fixed.status) == (1, 0)


def test_replay_says_what_became_of_each_case(found, shared):
    tiled, long = (f"findings/{finding['case']}" for finding in found.by_size)
    shared.plant(TWO_BUGS.replace("return run() * 2", "raise ValueError('no')"), "other.py")
    replayed = shared.gradfuzz(f"replay {tiled} {long} --preload other.py")
    assert f"{tiled}: still fails" in replayed.output
    assert f"{long}: fails differently" in replayed.output
    fixed = shared.gradfuzz(f"replay {tiled} {long} --target cpu")
    assert f"{tiled}: cannot run on this target (it needs format 29)" in fixed.output
    assert f"{long}: passes" in fixed.output
    assert (replayed.status, fixed.status) == (1, 0)
    assert found.summary["seeds"] == [1]


def test_a_known_issue_leaves_the_rest_under_test_until_it_stops_failing(found, here):
    shutil.copy(found.folder / "fault.py", here.folder)
    tiled = found.folder / "findings" / found.by_size[0]["case"]
    assert here.gradfuzz(f"keep {tiled} --known", 'a "quoted" reason').status == 0
    again = here.gradfuzz(f"{RUN} --ops glu")
    assert [finding["elements"] for finding in again.new] == [34]
    (known,) = (f for f in again.summary["findings"] if f.get("issue") == tiled.stem)
    assert (known["reason"], known["shrunk"]) == ('a "quoted" reason', False)
    fixed = here.gradfuzz("run --ops glu --cases 20 --max-elements 100")
    assert (fixed.status, fixed.summary["no_longer_failing"]) == (0, [tiled.stem])


def test_one_kind_does_not_hide_another(here):
    here.plant("""
        if func is aten.hardtanh_backward.default:
            result = run() * 2
            args[1].numpy(force=True).fill(3) if args[1].dtype == torch.float32 else None
            return result
        if func is aten.hardtanh.default and args[0].dtype == torch.bfloat16:
            return run().float()
    """)
    done = here.gradfuzz(
        "run --target cpu --ops hardtanh --cases 200 --seed 1 --max-elements 99 --preload fault.py"
        " --properties gradients"
    )
    assert sorted(f["kind"] for f in done.new) == ["mutated-input", "wrong-dtype", "wrong-value"]


def test_an_optional_tensor_that_only_carries_the_format_is_shrunk_away(here):
    here.plant("""
        if func is aten.binary_cross_entropy.default:
            import torch_npu
            if any(int(torch_npu.get_npu_format(a)) == 4 for a in args if torch.is_tensor(a)):
                return run() + 1
    """)
    done = here.gradfuzz(f"{RUN} --ops binary_cross_entropy --cases 60")
    (finding,) = done.new
    operands = [(o["name"], o.get("format")) for o in done.case(finding)["operands"]]
    assert operands == [("input", 4), ("target", None), ("grad", None)]


def test_a_large_case_has_a_small_file_and_script(here):
    here.plant("""
        if func is aten.threshold_backward.default and args[0].numel() > 2**21:
            result = run().contiguous()
            result.view(-1)[-1] += 1
            return result
    """)
    plain = "--properties gradients --dtypes fp32"
    done = here.gradfuzz(f"run --target cpu --ops add_relu --cases 30 {plain} --preload fault.py")
    (finding,) = done.new
    assert 2**21 < finding["elements"] <= 2**22
    for name in (finding["case"], finding["script"]):
        assert (here.folder / "findings" / name).stat().st_size < 40_000
    assert "AssertionError: x.grad[" in here.python(f"findings/{finding['script']}").output


def test_a_case_replays_where_the_meta_device_gives_another_shape(here):
    row = [1.0] * 12_000
    case = case_of(
        "multi_margin_loss",
        options={"reduction": "none"},
        input=row,
        target=1,
        weight=row,
        grad=1.0,
    )
    case = case.with_operand("weight", requires_grad=False)
    here.write("row.json", CaseFile.of(case).text())
    assert "row.json: passes" in here.gradfuzz("replay row.json --target cpu").output


def test_small_operands_with_an_absurd_output_are_refused_uncomputed(here):
    column, row = [[1.0]] * 200_000, [1.0] * 200_000
    case = case_of("l1_loss", options={"reduction": "none"}, input=column, target=row, grad=1.0)
    here.write("outer.json", CaseFile.of(case).text())
    done = here.gradfuzz("replay outer.json --target cpu")
    assert done.status == 2
    assert "outer.json: grad has shape (), but the output has (200000, 200000)" in done.output


def test_every_known_issue_has_one_cause_of_a_class_that_fits_it():
    # What a newer CANN mends still stands in this torch_npu.
    standing = [i for i in read_known([SHIPPED / KNOWN_FILE]) if i.fixed.keys() <= {"CANN"}]
    issues = {issue.id: issue for issue in standing}
    causes = read_causes()
    assert sorted(name for cause in causes for name in cause.entries) == sorted(issues)
    for cause in (cause for cause in causes if cause.category):
        first = issues[cause.entries[0]]
        is_slow = first.kinds == ["hang"] or first.error == "the target has no kernel for it"
        assert (cause.category == "Slow paths") == is_slow, first.id
        is_invalid = first.properties == ["rejects_invalid"]
        assert (cause.category == "Missing checks") == is_invalid, first.id
        needed = {"Refusals": {"error"}, "Lost precision": {"wrong-value", "imprecise"}}
        assert set(first.kinds) & needed.get(cause.category, set(first.kinds)), first.id


def test_the_totals_count_the_causes():
    text = PAGE.read_text(encoding="utf-8")
    categories = re.search(r"^\| Code \| (.*) \|$", text, re.MULTILINE)[1].split(" | ")
    stated = Counter()
    for code, counts in re.findall(r"^\| \[(.*)\]\(#.*\) \| ([\d |]*) \|$", text, re.MULTILINE):
        for category, count in zip(categories, counts.split(" | "), strict=True):
            stated[code, category] = int(count)
    assert stated == Counter((c.code, c.category) for c in read_causes() if c.category)


def test_rediscovery_succeeds_only_if_it_finds_every_bug(capsys):
    """The second is rare, and 20 cases are too few for it."""
    bugs = ["torch-huber-backward-mixed-dtypes", "torch-ctc-strided-concatenated-targets"]
    assert rediscover.main([*bugs, "--cases", "20"]) == 1
    assert "Found 1 of 2" in capsys.readouterr().out
    found = rediscover.Quest("cpu", "glu", "gradients", ["a"], {"a": 1}, cases=1)
    not_reached = rediscover.Quest("cpu", "relu", "gradients", ["b"])
    assert rediscover.conclude([found], 1, 0) == 0
    assert rediscover.conclude([found, not_reached], 1, 0) == 1
    found.strangers.append("a new failure")
    assert rediscover.conclude([found], 1, 0) == 1
