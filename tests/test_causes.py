"""One finding for each cause, a short summary, and what is new against a pull request's base."""

from gradfuzz.store.summary import Summary

RUN = "run --target cpu --cases 6 --properties gradients --dtypes fp32 --max-elements 16"


def doubling(here, *kernels, name="fault.py"):
    listed = ", ".join(f"aten.{kernel}.default" for kernel in kernels)
    return here.plant(f"if func in [{listed}]:\n    return run() * 2", name)


def ops_of(finding):
    return {finding["op"], *(other["op"] for other in finding.get("same_cause", []))}


def test_one_wrong_kernel_is_one_finding_whose_cases_all_replay_and_stay_open(here):
    fault = doubling(here, "threshold_backward")
    done = here.gradfuzz(f"{RUN} --ops relu,threshold,threshold_backward --preload {fault}")
    (finding,) = done.new
    assert ops_of(finding) == {"relu", "threshold", "threshold_backward"}
    assert "at fault aten::threshold_backward" in finding["report"]
    assert "1 new finding" in done.output.splitlines()[-1]
    assert len((here.folder / "findings/summary.md").read_text().splitlines()) <= 45
    assert len(Summary.read(here.folder / "findings/summary.json").findings) == 3
    for other in finding["same_cause"]:
        replay = f"replay findings/{other['case']} --target cpu --preload {fault}"
        assert here.gradfuzz(replay).status == 1
    mended = here.gradfuzz(f"{RUN} --ops relu")
    assert {each["op"] for each in mended.summary["still_open"]} == ops_of(finding) - {"relu"}


def test_the_kernel_is_told_from_the_others_of_its_pass_and_two_kernels_stay_apart(here):
    fault = doubling(here, "_log_softmax_backward_data", "silu_backward")
    done = here.gradfuzz(f"{RUN} --ops log_softmax,cross_entropy,silu --preload {fault}")
    kernels = {op: finding["symptom"]["kernel"] for finding in done.new for op in ops_of(finding)}
    assert kernels == {
        "log_softmax": "aten::_log_softmax_backward_data",
        "cross_entropy": "aten::_log_softmax_backward_data",
        "silu": "aten::silu_backward",
    }
    assert {"silu"} in map(ops_of, done.new)


def test_two_bugs_of_one_kernel_with_other_needs_stay_apart(here):
    fault = here.plant("""
        if func is aten.threshold_backward.default:
            # Only relu has a threshold of a whole 0.
            is_wrong = args[1].numel() > 8 if type(args[2]) is int else True
            return run() * 2 if is_wrong else run()
    """)
    run = RUN.replace("--cases 6", "--cases 30")
    done = here.gradfuzz(f"{run} --ops relu,threshold --preload {fault}")
    assert sorted(map(sorted, map(ops_of, done.new))) == [["relu"], ["threshold"]]


def test_known_issues_take_one_line_and_a_folder_of_their_own(here):
    done = here.gradfuzz("run --target cpu --ops soft_margin_loss --cases 5")
    known = [finding for finding in done.summary["findings"] if finding["status"] == "known"]
    assert known
    assert all((here.folder / "findings" / finding["case"]).is_file() for finding in known)
    assert not list((here.folder / "findings").glob("*.py"))
    page = (here.folder / "findings/summary.md").read_text()
    assert sum(known[0]["issue"] in line for line in page.splitlines()) == 1


def test_only_what_passes_on_the_base_is_new(here):
    old = doubling(here, "silu_backward", name="old.py")
    both = doubling(here, "silu_backward", "threshold_backward", name="both.py")
    here.gradfuzz(f"{RUN} --ops silu,relu --preload {both} --out head")
    here.gradfuzz(f"replay head --target cpu --preload {old} --out base")
    worse = here.gradfuzz("report head --base base --out findings")
    assert worse.status == 1
    assert [finding["op"] for finding in worse.new if not finding.get("in_base")] == ["relu"]
    here.gradfuzz(f"replay head --target cpu --preload {both} --out same")
    no_worse = here.gradfuzz("report head --base same --out report")
    assert no_worse.status == 0
    assert "Nothing new, 2 findings that the base has too" in no_worse.output


def test_a_case_that_the_change_makes_much_worse_is_new(here):
    slight = here.plant("if func is aten.silu_backward.default:\n    return run() * 1.01", "old.py")
    here.gradfuzz(f"{RUN} --ops silu --preload {doubling(here, 'silu_backward')} --out head")
    assert here.gradfuzz(f"replay head --target cpu --preload {slight} --out base").status == 1
    assert here.gradfuzz("report head --base base").status == 1


def test_two_mistakes_around_one_sound_kernel_stay_apart(here):
    ops = """
        import gradfuzz
        from gradfuzz import strategies as gs

        def thrice(x):
            import torch_npu

            return torch_npu.npu_format_cast(x, 0) * 3

        def negated(x):
            import torch_npu

            return -torch_npu.npu_format_cast(x, 0)

        rows = gs.shapes(min_rank=1, min_size=1).map(lambda shape: {"x": gs.tensor(shape)})
        for op in (thrice, negated):
            gradfuzz.define(op.__name__, reference=lambda x: x, implementation=op, arguments=rows)
    """
    run = RUN.replace("cpu", "emulator")
    done = here.gradfuzz(f"{run} --formats 0 --op-file {here.write('ops.py', ops)}")
    assert sorted(map(sorted, map(ops_of, done.new))) == [["negated"], ["thrice"]]
    assert "at fault" not in done.output
