"""A quick, seeded part of the planted-fault benchmark, through the real command line."""

from functools import cache
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.baselines.trial import results
from benchmarks.faults import FAULTS, ORIGINAL, TILES, select
from benchmarks.faults.fault import Cause
from benchmarks.hunt import PRELOAD, Hunt, hunt
from benchmarks.table import goals
from gradfuzz import emulator
from gradfuzz.catalog import find_op, select_properties
from gradfuzz.model.pytorch import torch
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.summary import SUMMARY_FILE, Summary


class Minimal(NamedTuple):
    """Every float operand is float32. Operands not named are contiguous and in a base format."""

    shapes: dict
    options: dict
    formats: tuple = ()
    strides: tuple = ()


def unpool(shape, kernel):
    options = {"kernel_size": kernel, "padding": (0, 0, 0)}
    return Minimal({"input": shape, "indices": shape}, options)


# A list holds cases that are equally small.
SHRINKS_TO = {
    "l1_mean_gradient_is_zero": Minimal({"input": (), "target": ()}, {"reduction": "mean"}),
    "log_softmax_fails_on_leading_masked_logit": Minimal({"input": (2,)}, {"dim": -1}),
    "log_softmax_backward_misreads_strided_output": [
        Minimal({"grad_output": (2,), "output": (2,)}, {"dim": -1}, strides=(("output", kind),))
        for kind in ("stepped", "expanded")
    ],
    "glu_backward_skips_tile_tail": Minimal({"input": (34,)}, {"dim": -1}),
    "relu_backward_misreads_permuted_input": Minimal(
        {"input": (2, 2)}, {"inplace": False}, strides=(("input", "permuted"),)
    ),
    "add_relu_passes_gradient_at_0": Minimal({"x": (), "y": ()}, {"through_fused": False}),
    # Two places to gather from: two inputs, or one window of two.
    "unpool_gathers_from_next_place": [
        *(unpool((1, *axes), (1, 1, 1)) for axes in permutations((1, 1, 2))),
        *(unpool((1, 1, 1, 1), axes) for axes in permutations((1, 1, 2))),
    ],
    "softmax_backward_rejects_format_3_output": Minimal(
        {"grad_output": (1,), "output": (1,)}, {"dim": -1}, formats=(("output", 3),)
    ),
    "add_relu_reads_format_4_padding": Minimal(
        {"x": (1,), "y": (1,)}, {"through_fused": False}, formats=(("y", 4),)
    ),
    "softmax_includes_format_29_padding": Minimal(
        {"input": (1, 1)}, {"dim": -1}, formats=(("input", 29),)
    ),
}

OWN_OPS = Path(__file__).with_name("planted_ops.py")
# Of each op there: the kind, the result, and the shapes that it shrinks to.
OWN_FINDINGS = {
    "sum_and_product": [("wrong-value", "output1", [(), ()])],
    "largest": [("wrong-value", "output1", [(2,)])],
    # Shrinking keeps to the member that failed first, and the list ends there.
    "scale_by_all": [("missing-gradient", f"ws[{n}].grad", [()] * (n + 2)) for n in (1, 2)],
}


class Outcome(NamedTuple):
    folder: Path
    findings: list
    # How each finding's case replays, by its name.
    with_faults: dict
    without_faults: dict

    def case(self, finding):
        return CaseFile.read(self.folder / finding.case).case

    def replays(self, finding):
        return self.with_faults[finding.case], self.without_faults[finding.case]


def described(case):
    return Minimal(
        {operand.name: operand.shape for operand in case.inputs},
        {name: value for name, value in case.options.items() if value is not None},
        tuple((o.name, o.format) for o in case.operands if o.format > 0),
        tuple((o.name, kind) for o in case.operands for kind in o.stride_kinds),
    )


def is_stated(case, name):
    dtypes = {operand.dtype for operand in case.operands if operand.is_float}
    stated = SHRINKS_TO[name] if isinstance(SHRINKS_TO[name], list) else [SHRINKS_TO[name]]
    return dtypes == {"float32"} and described(case) in stated


def gradfuzz(shared, *words, target, out, planted=()):
    options = ["--target", target, "--op-file", OWN_OPS, "--out", out]
    if planted:
        # The workers set the variable themselves, since a new environment needs a new nursery.
        choice = f"import os\nos.environ.setdefault('PLANTED_FAULTS', {','.join(planted)!r})"
        options += ["--preload", shared.write("choice.py", choice), "--preload", PRELOAD]
    done = shared.gradfuzz(*words, *options)
    assert done.status == (1 if planted else 0), done.output
    return Summary.read(out / SUMMARY_FILE)


@pytest.fixture(scope="module")
def outcome_on(shared, tmp_path_factory):
    """Starting a process costs more than the search, so a target's faults share one run."""

    @cache
    def outcome_on(target):
        folder = tmp_path_factory.mktemp(target)
        names = [name for name in SHRINKS_TO if FAULTS[name].target == target]
        ops = [FAULTS[name].op for name in names] + (list(OWN_FINDINGS) if target == "cpu" else [])
        search = "run", "--ops", ",".join(ops), "--properties=gradients"
        # On the emulator, a fifth of the cases are repeats in the task queue.
        search += f"--cases={60 if target == 'cpu' else 320}", "--seed=11", "--max-elements=512"
        findings = gradfuzz(shared, *search, target=target, out=folder, planted=names).new_findings

        def replayed(out, planted):
            paths = [folder / finding.case for finding in findings]
            summary = gradfuzz(shared, "replay", *paths, target=target, out=out, planted=planted)
            return {Path(entry.path).name: entry.status for entry in summary.replayed}

        faulty, mended = replayed(folder / "faulty", names), replayed(folder / "mended", ())
        return Outcome(folder, findings, faulty, mended)

    return outcome_on


@pytest.mark.parametrize("name", SHRINKS_TO)
def test_fault_is_found_shrunk_and_replayed(name, outcome_on):
    fault = FAULTS[name]
    if fault.target == "emulator" and (reason := emulator.unavailable_reason()):
        pytest.skip(reason)
    outcome = outcome_on(fault.target)
    found = [f for f in outcome.findings if f.op == fault.op and f.kind in fault.kinds]
    stated = [finding for finding in found if is_stated(outcome.case(finding), name)]
    assert stated, [finding.report for finding in found]
    assert outcome.replays(stated[0]) == ("still fails", "passes")


@pytest.mark.parametrize("op", OWN_FINDINGS)
def test_fault_in_a_users_op_is_found_shrunk_and_replayed(op, outcome_on):
    outcome = outcome_on("cpu")
    (finding,) = (finding for finding in outcome.findings if finding.op == op)
    shapes = [operand.shape for operand in outcome.case(finding).inputs]
    assert (finding.kind, finding.result, shapes) in OWN_FINDINGS[op], finding.report
    assert finding.shrunk
    assert outcome.replays(finding) == ("still fails", "passes")


# One process for all the scripts. The ops read PLANTED_FAULTS at every call.
EACH_SCRIPT = """
import os, runpy, sys

for os.environ["PLANTED_FAULTS"] in ("l1_mean_gradient_is_zero", ""):
    for script in sys.argv[1:]:
        try:
            runpy.run_path(script, run_name="__main__")
            print("script passed")
        except SystemExit as exit:
            print("script failed" if exit.code else "script passed")
        except AssertionError:
            print("script failed")
"""


def test_scripts_of_a_users_ops_fail_until_they_are_mended(outcome_on, here):
    outcome = outcome_on("cpu")
    scripts = [outcome.folder / f.script for f in outcome.findings if f.op in OWN_FINDINGS]
    done = here.python("-c", EACH_SCRIPT, *scripts)
    endings = [line for line in done.output.splitlines() if line.startswith("script ")]
    assert endings == ["script failed"] * 3 + ["script passed"] * 3, done.output


def test_hunt_stops_once_it_has_shrunk_a_propertys_fault():
    done = hunt("huber_backward_rebinds_strided_buffer", seed=11)
    assert done.finding.startswith("out_variants")
    assert (done.cases, done.others) == (done.after_cases, [])
    assert done.elements <= 2 * FAULTS[done.fault].elements


def unmet_goals(group, *after_cases, growth=1):
    pairs = zip(select([group]), after_cases, strict=False)
    hunts = [Hunt(f.name, 11, 0, 0, [], n, n and f.elements * growth) for f, n in pairs]
    return [goal.name for goal in goals(hunts) if not goal.is_met]


def test_goals_are_held_to_their_limits():
    assert unmet_goals(ORIGINAL, 300, *[3000] * 7, growth=2) == []
    assert unmet_goals(ORIGINAL, *[301] * 8) == ["All but 7 `original` within 300"]
    assert unmet_goals(TILES, 301) == ["All `tiles` within 300"]
    assert unmet_goals(TILES, 1, growth=3) == ["All shrunk to within twice the minimum"]
    assert "All found within 3,000 cases" in unmet_goals("runs", None)


def shows(fault, arguments, upstream, right):
    try:
        got = results(fault.op, fault.planted_in(find_op(fault.op).reference), arguments, upstream)
    except RuntimeError:
        return fault.kinds == ("error",)
    try:
        torch.testing.assert_close(got, right, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return fault.kinds != ("error",)
    return False


@pytest.mark.parametrize(
    "name", [f.name for f in FAULTS.values() if (f.target, f.property_name) == ("cpu", "gradients")]
)
def test_fault_shows_at_its_stated_size(name):
    fault = FAULTS[name]
    arguments = dict(fault.witness())
    upstream = arguments.pop("grad", None)
    right = results(fault.op, find_op(fault.op).reference, arguments, upstream)
    assert max(1, *(tensor.numel() for tensor in right.values())) == fault.elements
    # One fault is a race.
    assert any(shows(fault, arguments, upstream, right) for _ in range(40))


def test_faults_cover_every_cause_and_family():
    assert {fault.cause for fault in FAULTS.values()} == set(Cause)
    families = {find_op(fault.op).family for fault in FAULTS.values()}
    assert families == {"loss", "softmax", "glu", "relu", "unpool", "norm"}


def test_every_property_and_kind_of_input_has_three_faults():
    properties = [claim.name for claim in select_properties(None) if claim.built_in]
    inputs = [TILES, "model_shapes", "runs", "same_tensor", "label_dtypes", "empty_targets"]
    for group in {*properties, *inputs, "nan", "long_sums"} - {"gradients"}:
        assert len(select([group])) >= 3, group
    assert len(select([ORIGINAL])) == 67
