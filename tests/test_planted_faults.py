"""A quick, seeded part of the planted-fault benchmark, through the real command line."""

import os
import subprocess
import sys
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1]))

from benchmarks.baselines.trial import results
from benchmarks.faults import FAULTS
from benchmarks.faults.fault import Cause
from benchmarks.hunt import PRELOAD
from gradfuzz import emulator
from gradfuzz.catalog import find_op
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
    "log_softmax_backward_misreads_strided_output": Minimal(
        {"grad_output": (2,), "output": (2,)}, {"dim": -1}, strides=(("output", "stepped"),)
    ),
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


class Outcome(NamedTuple):
    # Of each new finding of the expected kind, real bugs included.
    cases: list
    # How the stated case replays, if it was among them.
    with_fault: str | None
    without_fault: str | None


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


def gradfuzz(*words, target, out, planted=()):
    command = [sys.executable, "-m", "gradfuzz", *words, "--target", target, "--out", out]
    command += ["--preload", PRELOAD] if planted else []
    environment = {**os.environ, "PLANTED_FAULTS": ",".join(planted)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == (1 if planted else 0), done.stdout + done.stderr
    return Summary.read(out / SUMMARY_FILE)


@pytest.fixture(scope="module")
def outcomes_on(tmp_path_factory):
    """Starting a process costs more than the search, so a target's faults share one run."""

    @cache
    def outcomes_on(target):
        folder = tmp_path_factory.mktemp(target)
        names = [name for name in SHRINKS_TO if FAULTS[name].target == target]
        ops = ",".join(FAULTS[name].op for name in names)
        search = "run", "--ops", ops, "--cases=60", "--seed=1", "--max-elements=512"
        findings = gradfuzz(*search, target=target, out=folder, planted=names).new_findings
        cases = {
            name: {
                folder / finding.case: CaseFile.read(folder / finding.case).case
                for finding in findings
                if finding.op == FAULTS[name].op and finding.kind in FAULTS[name].kinds
            }
            for name in names
        }
        stated = {n: path for n in names for path, case in cases[n].items() if is_stated(case, n)}

        def replayed(out, planted):
            summary = gradfuzz("replay", *stated.values(), target=target, out=out, planted=planted)
            statuses = {Path(entry.path).name: entry.status for entry in summary.replayed}
            return {name: statuses[path.name] for name, path in stated.items()}

        faulty, mended = replayed(folder / "faulty", names), replayed(folder / "mended", ())
        return {n: Outcome(list(cases[n].values()), faulty.get(n), mended.get(n)) for n in names}

    return outcomes_on


@pytest.mark.parametrize("name", SHRINKS_TO)
def test_fault_is_found_shrunk_and_replayed(name, outcomes_on):
    target = FAULTS[name].target
    if target == "emulator" and (reason := emulator.unavailable_reason()):
        pytest.skip(reason)
    outcome = outcomes_on(target)[name]
    assert any(is_stated(case, name) for case in outcome.cases), outcome.cases
    assert outcome.with_fault == "still fails"
    assert outcome.without_fault == "passes"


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


@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].target == "cpu"])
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
    assert families == {"loss", "softmax", "glu", "relu", "unpool"}
