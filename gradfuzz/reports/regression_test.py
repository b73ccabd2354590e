"""A failure as a test for the suite of whoever has the bug. It needs nothing of ours."""

import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from gradfuzz.model.calling import by_argument, by_position, taking
from gradfuzz.model.case import Case
from gradfuzz.model.errors import UsageError
from gradfuzz.model.op import Op
from gradfuzz.reports.embedding import definitions_of
from gradfuzz.reports.issue import Evidence
from gradfuzz.reports.script_body import body_of, comments, imports, setup
from gradfuzz.reports.text import function_name, title
from gradfuzz.targets.spec import ASCEND

_INDENT = "    "
_REMEDY = 'Declare it with implementation="module:function", or file its standalone script'
# Base64, in which a slash is no sign of a path.
_PACKED_VALUES = re.compile(r'unpack\("[\w+/=]*"')


def regression_test(evidence: Evidence) -> str:
    """For torch_npu's suite where the target is Ascend's, and otherwise for plain unittest."""
    case = evidence.case
    failure = evidence.failure
    spec = evidence.spec
    info = evidence.info
    if failure.result == "assert":
        raise UsageError(
            f"what fails is an assert in the property {case.property_name!r}, "
            "which only gradfuzz can run"
        )
    body = body_of(evidence.request, failure, spec, _function, evidence.raises)
    # An operand that is named `self` would hide the method's own argument.
    this = "test" if any(operand.name == "self" for operand in case.operands) else "self"
    lines = body.text(
        lambda assertion: f"{this}.assertTrue({assertion.condition}, {assertion.message})"
    )
    if evidence.tries > 1:
        lines = f"for _ in range({evidence.tries}):\n{textwrap.indent(lines, _INDENT)}"
        # What ends one try must not end the others.
        lines = re.sub(r"(?m)^( +)return$", r"\1continue", lines)
    if failure.kind in ("error", "crash", "hang", "leak"):
        lines = f"# It passes if this runs to its end.\n{lines}"
    about = evidence.without_paths(f"{case.op}: {title(failure)}")
    method = re.sub(r"[^a-z\d]+", "_", about.lower()).strip("_")
    if spec.kind in ASCEND:
        base = "TestCase"
        run = "run_tests"
        suite = "\nfrom torch_npu.testing.testcase import TestCase, run_tests"
    else:
        base = "unittest.TestCase"
        run = "unittest.main"
        suite = ""
    parts = [
        "\n".join(setup(spec, info, evidence.request, any_card=True)),
        *body.definitions,
        f"class Test{case.op.title().replace('_', '')}({base}):\n"
        f"{_INDENT}def test_{method}({this}):\n{textwrap.indent(lines, 2 * _INDENT)}",
        f'if __name__ == "__main__":\n{_INDENT}{run}()',
    ]
    code = "\n\n\n".join(parts)
    heading = comments(about, f"Seen on {info.label}.")
    text = f"{heading}{imports(code, spec, info, evidence.request)}{suite}\n\n{code}\n"
    _check_that_it_stands_alone(text, evidence)
    return text


def _function(op: Op, case: Case) -> tuple[str, list[str]]:
    """A library's function is imported, and one from an op file is copied with all it uses."""
    if not op.is_declared:
        return op.name, []
    function = op.implementation
    name = function_name(function)
    if isinstance(function, str):
        return (name, []) if op.built_in else _imported(function, case)
    if name.startswith("F."):
        return name, []
    # An autograd function is given by its `apply`.
    owner = getattr(function, "__self__", None)
    root: Any = owner if isinstance(owner, type) else function
    home = sys.modules.get(getattr(root, "__module__", ""))
    if getattr(home, getattr(root, "__name__", ""), None) is not root or home is None:
        raise UsageError(
            f"op {op.name!r}: a test cannot name its implementation, which is not defined at the "
            f"top level of a file. {_REMEDY}"
        )
    is_in_op_file = Path(getattr(home, "__file__", None) or "").resolve() == op.source
    if not (is_in_op_file or home.__name__.startswith("gradfuzz.")):
        return f"{home.__name__}.{name}", [f"import {home.__name__}"]
    try:
        return name, definitions_of(root)
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError):
        raise UsageError(
            f"op {op.name!r}: its implementation uses an object that cannot be copied into a "
            f"test. {_REMEDY}"
        ) from None


def _imported(function: str, case: Case) -> tuple[str, list[str]]:
    """Which of several tensors go by keyword is for its signature to say, once it is imported."""
    name = function_name(function)
    definitions = [f"import {function.partition(':')[0]}"]
    tensors = tuple(by_argument({operand.name: operand for operand in case.inputs}))
    if len(tensors) == 1:
        return name, definitions
    caller = f"kernel_of_{'_'.join(tensors)}"
    helpers = ["import inspect\nfrom functools import lru_cache"]
    helpers += [inspect.getsource(by_position), inspect.getsource(taking)]
    return caller, [*definitions, *helpers, f"{caller} = taking({name}, {tensors!a})"]


def _check_that_it_stands_alone(text: str, evidence: Evidence) -> None:
    """Only code that was copied from a user's file can fail this."""
    problem = f"op {evidence.case.op!r}: the code that a test would have to copy"
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        raise UsageError(f"{problem} holds a value that cannot be written. {_REMEDY}") from None
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    if any(module.partition(".")[0] == "gradfuzz" for module in modules):
        raise UsageError(f"{problem} imports gradfuzz. {_REMEDY}")
    plain = _PACKED_VALUES.sub("", text)
    if evidence.without_paths(plain) != plain:
        raise UsageError(f"{problem} holds a path of this machine. {_REMEDY}")
