"""Edits need no strategy, and a large case shrinks to values that take one line."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
from building import case_of, source_of
from fake_target import Card, when, wrong
from hypothesis import strategies as st

from benchmarks.shrinking import shrunk
from gradfuzz.catalog import all_ops, find_op
from gradfuzz.model.case import Case, Operand, Strides
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Op
from gradfuzz.model.pytorch import torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.model.values import arrays_of
from gradfuzz.reports.script import script_for
from gradfuzz.reports.script_tensors import HELPERS, building
from gradfuzz.store.casefile import CaseFile
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec

NOISE = Recipe("normal", 1)
UNDRAWN = Case(
    "undrawn",
    (
        Operand("input", (6, 5, 40), "float16", NOISE, requires_grad=True),
        Operand("weight", (40,), "float16", replace(NOISE, seed=2)),
        Operand("grad", (6, 5, 40), "float16", replace(NOISE, seed=3)),
    ),
    {"scale": 0.75},
)


def weighted(input, weight=None, scale=1.0):
    return input * scale if weight is None else input * weight * scale


@pytest.fixture
def undrawn(monkeypatch):
    op = Op("undrawn", weighted, weighted, st.nothing())
    monkeypatch.setitem(all_ops(), op.name, op)


def test_a_case_of_an_op_without_a_strategy_is_shrunk_and_explained(tmp_path, undrawn):
    def has_a_long_row(case):
        return case.dtype == "float16" and max(case.inputs[0].shape, default=0) > 32

    (tmp_path / "case.json").write_text(CaseFile.of(UNDRAWN).text())
    card = Card({"undrawn": when(has_a_long_row, wrong)})
    _, summary = card.run(tmp_path / "out", "relu", cases=1, replay=[tmp_path / "case.json"])
    (finding,) = summary.new_findings
    case = CaseFile.read(tmp_path / "out" / finding.case).case
    assert ([operand.shape for operand in case.inputs], case.options) == ([(33,)], {})
    assert "an axis longer than 32; any strides; float16 (passes in" in finding.report


def test_a_case_of_an_op_without_a_strategy_has_neighbours(undrawn):
    neighbours = source_of("undrawn").neighbours([UNDRAWN])
    cases = [next(neighbours)[0].case for _ in range(30)]
    assert len({case.dtype for case in cases}) == 3
    assert len({case.inputs[0].shape for case in cases}) > 3
    assert any(case.private_formats for case in cases)
    assert all(case.inputs[1].shape == case.inputs[0].shape[-1:] for case in cases)


def input_of(case):
    return arrays_of(find_op(case.op), case)["input"]


@pytest.mark.parametrize(
    "trigger",
    [
        lambda case: True,
        lambda case: len(np.unique(input_of(case))) > 5,
        lambda case: np.isnan(input_of(case)).sum() == 1,
        lambda case: "stepped" in case.inputs[0].stride_kinds,
    ],
    ids=["constant", "ramp", "one odd element", "strided"],
)
def test_a_case_that_stays_large_has_a_script_that_fits_a_screen(trigger):
    def fails(case):
        return case.elements > 5000 and trigger(case)

    case, _ = shrunk(source_of("silu", 2**14), fails)
    file = CaseFile.of(case)
    failure = Failure("error", "forward", "RuntimeError: launch failed")
    info = TargetInfo("cpu", False)
    script = script_for(
        file, Request(case, {}), failure, TargetSpec("cpu"), info, tries=1, replay_options=[]
    )
    assert (case.elements, fails(file.case)) == (5001, True)
    assert len(script.splitlines()) <= 45
    assert max(map(len, script.splitlines())) <= 130


@pytest.mark.parametrize(
    "strides", [None, Strides((1, 0), (1, 2), (3, 0)), Strides((0, 1), (0, 1), (0, 0))]
)
@pytest.mark.parametrize(("usual", "odd"), [(0.0, -0.0), (1.0, np.nan), (np.nan, 2.5)])
def test_a_script_builds_one_odd_element_exactly(tmp_path, strides, usual, odd):
    values = np.full((20, 30), usual)
    values[0, 1] = odd
    case = case_of("relu", input=values, grad=np.ones((20, 30)))
    case = case.with_operand("input", strides=strides)
    lines = building(case, TargetSpec("cpu"), watched=None)
    header = ["import math, torch", "from math import nan", "device = 'cpu'", *HELPERS.values()]
    (tmp_path / "build.py").write_text("\n".join(["from torch import Tensor", *header, *lines]))
    built = runpy.run_path(tmp_path / "build.py")["input"].detach()
    assert "unpack(" not in "".join(lines)
    assert built.numpy().tobytes() == input_of(case).tobytes()
    assert built.stride() == case.tensors("cpu")["input"].stride()
    assert built.dtype == torch.float32


def test_a_finding_in_rrelus_training_is_never_edited_to_random_slopes(tmp_path):
    card = Card({"rrelu": when(lambda case: case.options.get("training"), wrong)})
    _, summary = card.run(tmp_path, "rrelu", cases=30, no_known=True)
    assert summary.new_findings
    assert not summary.errors
