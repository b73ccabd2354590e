"""Code that gradfuzz or Hypothesis writes for a user is valid Python."""

import ast
from math import inf, nan

import pytest
from hypothesis.vendor.pretty import pretty

from gradfuzz import Case, Operand, Pooling, Recipe, Repeat, Run, Strides
from gradfuzz.model.failure import Failure
from gradfuzz.reports.script import script_for
from gradfuzz.store.casefile import CaseFile
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec


def test_a_case_that_hypothesis_prints_can_be_pasted():
    masked = Recipe("normal", specials=(nan,), placed=((0, inf),), run=Run("causal", -inf))
    pooled = Recipe("pooled", pooling=Pooling((4,), (2,), (2,), (0,)))
    operands = (
        Operand("input", (4,), "float32", masked, strides=Strides((0,), (2,), (1,))),
        Operand("indices", (4,), "int64", pooled, repeat=Repeat(0, 2)),
        Operand("grad", (4,), "float32", (-inf,)),
    )
    plain = Case("relu", operands, {"threshold": inf})
    case = Case("relu", operands, {}, "repeatable", {"earlier": plain})
    names = {}
    exec("from gradfuzz import *", names)
    assert repr(eval(pretty(case), names)) == repr(case)


@pytest.mark.parametrize(
    "message", ["bad encoding: nz", "decoding=utf-16", 'a\nb\r\0 """ \\', "\udcff \N{SNOWMAN}"]
)
def test_no_error_text_breaks_a_script(message):
    operands = Operand("input", (), "float32", (1.0,)), Operand("grad", (), "float32", (1.0,))
    case = Case("relu", operands, {})
    script = script_for(
        CaseFile.of(case),
        Request(case, {}),
        Failure("error", "forward", message),
        TargetSpec("cpu"),
        TargetInfo("cpu", False),
        tries=1,
        replay_options=[],
    )
    # Only in bytes does Python look for an encoding.
    assert "def main" in ast.unparse(ast.parse(script.encode()))
