"""A finding as a standalone script, which needs only torch and what the target needs."""

import inspect
import textwrap

from gradfuzz.catalog import find_op, find_steps
from gradfuzz.model.case import OUTPUT, Case
from gradfuzz.model.failure import FATAL, NUMERIC, Failure
from gradfuzz.model.op import Op
from gradfuzz.model.steps import BoundCall, Place, Writable, forward_and_backward
from gradfuzz.reports.embedding import definitions_of
from gradfuzz.reports.script_tensors import HELPERS, building
from gradfuzz.reports.text import call_text, function_name, variable_name
from gradfuzz.store.casefile import CaseFile
from gradfuzz.targets.decomposing import Decomposing
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import ASCEND, TargetInfo, TargetSpec

_MODULES = ("base64", "faulthandler", "math", "runpy", "subprocess", "sys", "zlib")
_HANG_SECONDS = 30
_EXPECT = """
def expect(name, tensor, index, *answers):
    got = tensor.detach().cpu()[index].item()
    largest = torch.finfo(tensor.dtype).max if tensor.is_floating_point() else inf
    assert any(
        got == value
        or abs(got - value) <= bound
        or (math.isnan(value) and not math.isfinite(got))
        or (abs(value) + bound > largest and got * value > 0 and abs(got) >= largest)
        for value, bound in answers
    ), f"{name}{list(index)} is {got}, expected {answers[0][0]} +- {answers[0][1]}"
"""
_EXPECT_NO_LEAN = """
def expect_no_lean(name, tensor, elements):
    got = tensor.detach().cpu()
    errors = [(abs(value) - abs(got[index].item())) / unit for index, value, unit in elements]
    lean = sum(errors) / len(errors)
    assert abs(lean) <= 1, f"the errors of {name} lean {lean:.2f} times as far as rounding explains"
"""


def script_for(
    file: CaseFile,
    request: Request,
    failure: Failure,
    spec: TargetSpec,
    info: TargetInfo,
    *,
    tries: int,
    replay_options: list[str],
) -> str:
    """`request` is the run that failed. A flaky failure gets that many `tries`."""
    case, name = request.case, f"{file.stem}.py"
    if failure.result == "assert":
        # The claim is a line of the user's own test, which only gradfuzz can run.
        words = ["-m", "gradfuzz", "replay", *replay_options]
        case_file = f"os.path.join(os.path.dirname(__file__), {f'{file.stem}.json'!r})"
        code = f"sys.exit(subprocess.call([sys.executable, *{words!a}, {case_file}]))"
        heading = _heading(case, failure, info, f"python {name}")
        return f"{heading}import os, subprocess, sys\n\n{code}\n"
    # Most findings are of one forward and backward pass, which reads best written out.
    is_plain = request.steps is None and list(case.upstreams) == [OUTPUT]
    is_plain &= not failure.result.removeprefix(OUTPUT).isdigit()
    lines, definitions = (_plainly if is_plain else _by_steps)(request, failure, spec)
    if failure.kind == "hang":
        lines.insert(0, f"faulthandler.dump_traceback_later({_HANG_SECONDS}, exit=True)")
    body = "\n".join(lines)
    helpers = {**HELPERS, "expect(": _EXPECT, "expect_no_lean(": _EXPECT_NO_LEAN}
    definitions += [
        source for word, source in helpers.items() if word in body + "".join(definitions)
    ]
    definitions += [inspect.getsource(Decomposing)] if spec.kind == "decomp" else []
    runs = f"for _ in range({tries}):\n    main()" if tries > 1 else "main()"
    parts = [
        "\n".join(_setup(spec, info, request)),
        *(definition.strip() for definition in dict.fromkeys(definitions)),
        "def main():\n" + textwrap.indent(body, "    "),
        f'{runs}\nprint("passes")',
    ]
    code = "\n\n\n".join(parts)
    emulate = "gradfuzz emulate" + (f" --chip {spec.chip}" if spec.chip else "")
    command = f"{emulate if spec.kind == 'emulator' else 'python'} {name}"
    return f"{_heading(case, failure, info, command)}{_imports(code, spec)}\n\n{code}\n"


def _heading(case: Case, failure: Failure, info: TargetInfo, command: str) -> str:
    about = [f"{case.op}: {failure.kind} in {failure.result} on {info.label}", failure.message]
    lines = (text.replace("±", "+-") for text in (*about, f"Run it with: {command}"))
    # Escaped, so that no message can end its comment.
    return "".join(f"# {line.encode('unicode_escape').decode()}\n" for line in lines)


def _imports(code: str, spec: TargetSpec) -> str:
    lines = ["from __future__ import annotations", "", "import os"]
    lines += [f"import {module}" for module in _MODULES if f"{module}." in code]
    lines += ["from math import inf, nan", "", 'os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"']
    if spec.kind in ASCEND:
        lines.append('os.environ["ASCEND_LAUNCH_BLOCKING"] = "1"')
    lines += ["import torch", "import torch.nn.functional as F"]
    lines += ["import torch_npu"] if spec.kind in ASCEND else []
    return "\n".join([*lines, *(["from torch import Tensor"] if "Tensor" in code else [])])


def _setup(spec: TargetSpec, info: TargetInfo, request: Request) -> list[str]:
    lines = ["torch.use_deterministic_algorithms(True)"] if request.deterministic else []
    if spec.kind not in ASCEND:
        lines += [f"device = {'cpu' if spec.kind in ('decomp', 'inductor') else spec.name!r}"]
    else:
        lines += [f'device = "npu:{spec.index or 0}"', "torch.npu.set_device(device)"]
        lines += ["torch.npu.config.allow_internal_format = True"] if info.formats else []
        lines += [f"torch.npu.set_option({info.options})"] if info.options else []
        if spec.jit is not None and spec.jit == info.jit:
            lines.append(f"torch.npu.set_compile_mode(jit_compile={spec.jit})")
    lines.append("torch.set_num_threads(1)")
    for number, path in enumerate(spec.preload):
        text = ascii(str(path.resolve()))
        lines += [f"if os.path.exists({text}):", f"    preloaded{number} = runpy.run_path({text})"]
    return lines


def _function(op: Op) -> tuple[str, list[str]]:
    """What the script calls, and the definitions that it takes."""
    function = op.implementation
    name = function_name(function)
    if op.source is not None and not name.startswith("F."):
        loading = (
            "from gradfuzz.catalog import find_op, load_op_files\n"
            "from gradfuzz.calling import resolve\nfrom pathlib import Path\n\n"
            f"load_op_files([Path({str(op.source)!a})])\n"
            f"{op.name}_kernel = resolve(find_op({op.name!r}).implementation)"
        )
        return f"{op.name}_kernel", [loading]
    embedded = callable(function) and not name.startswith("F.")
    return name, definitions_of(function) if embedded else []


def _plainly(request: Request, failure: Failure, spec: TargetSpec) -> tuple[list[str], list[str]]:
    case, op = request.case, find_op(request.case.op)
    function, definitions = _function(op)
    lines = building(
        case, spec, watched=failure.result if failure.kind == "mutated-input" else None
    )
    wanted = [o.name for o in case.inputs if o.requires_grad and not o.same_as]
    lines += [f"leaves = [{', '.join(map(variable_name, wanted))}]"] if wanted else []
    for name in set(op.overwritten(case.inputs[0].name, case.options)) & set(wanted):
        lines.append(f"{name} = Writable.apply({name})")
        definitions += definitions_of(Writable)
    if spec.kind == "inductor":
        # Options are passed in, as the worker passes them, and so are traced as symbols too.
        traced = f"lambda *args, **kwargs: {function}(*args, **kwargs)"
        lines.append(f"compiled = torch.compile({traced}, fullgraph=True, dynamic=True)")
        function = "compiled"
    passes = [f"result = {call_text(op.implementation, function, case)}"]
    if op.is_custom or not op.built_in:
        passes.append("result = result[0] if isinstance(result, (tuple, list)) else result")
    if failure.result != OUTPUT and wanted:
        gradients = f"torch.autograd.grad(result, leaves, {case.upstream.name}, allow_unused=True)"
        passes.append(f"grads = {gradients} if result.requires_grad else [None] * len(leaves)")
    name = failure.result.removesuffix(".grad")
    if failure.result.endswith(".grad") and name in wanted:
        result = f"grads[{wanted.index(name)}]"
    else:
        result = variable_name(case.inputs[0].name) if case.options.get("inplace") else "result"
    return [*lines, *_on_target(passes, spec), *_checks(failure, result)], definitions


def _by_steps(request: Request, failure: Failure, spec: TargetSpec) -> tuple[list[str], list[str]]:
    """With the very executor and steps that the worker ran."""
    steps = find_steps(*request.steps) if request.steps else forward_and_backward
    definitions, arguments = definitions_of(Place, BoundCall, steps), ["call"]
    calls = {"call": request.case}
    for name, value in request.arguments.items():
        calls |= {name: value} if isinstance(value, Case) else {}
        arguments.append(f"{name}={name}" if isinstance(value, Case) else f"{name}={value!a}")
    lines = []
    for name, case in calls.items():
        watched = failure.result if failure.kind == "mutated-input" and name == "call" else None
        op, (function, more) = find_op(case.op), _function(find_op(case.op))
        inputs = {operand.name: variable_name(operand.name) for operand in case.inputs}
        upstream = {output: operand.name for output, operand in case.upstreams.items()}
        called = call_text(op.implementation, function, case)
        lines += [
            *building(case, spec, watched=watched),
            f"{name} = BoundCall(",
            f"    lambda given: (lambda {', '.join(inputs.values())}: {called})(*given.values()),",
            f"    {_dict_text(inputs)},",
            f"    {_dict_text(upstream)},",
            "    Place(device),",
            f"    {op.overwritten(case.inputs[0].name, case.options)},",
            ")",
        ]
        definitions += more
    passes = [
        f"for named in {steps.__name__}({', '.join(arguments)}):",
        "    results |= {n: t.detach().cpu().clone() for n, t in named.items() if t is not None}",
    ]
    if failure.kind == "accepts-invalid":
        passes = ["try:", *_indented(passes), "except Exception:", "    return"]
    lines += ["results = {}", *_on_target(passes, spec)]
    if failure.kind == "violation":
        # Only this claim: the steps may also complain of a known issue.
        claim = failure.message.partition(":")[0]
        lines += [
            "for name, message in call.complaints:",
            f"    assert (name, message.partition(':')[0]) != {(failure.result, claim)!a}, message",
        ]
    return [*lines, *_checks(failure, f"results.get({failure.result!a})")], definitions


def _on_target(passes: list[str], spec: TargetSpec) -> list[str]:
    if spec.kind == "decomp":
        return ["Decomposing.active = True", "with Decomposing():", *_indented(passes)]
    return passes + (["torch.npu.synchronize()"] if spec.kind in ASCEND else [])


def _checks(failure: Failure, result: str) -> list[str]:
    """`result` is the text of what went wrong. What raises, crashes or hangs needs no check."""
    name, kind = ascii(failure.result), failure.kind
    if kind in NUMERIC:
        return [
            f"expect({name}, {result}, {e.index}, {', '.join(map(str, e.expected))})"
            for e in failure.elements
        ]
    if kind == "biased":
        elements = [(e.index, *e.expected[0]) for e in failure.elements]
        return [f"expect_no_lean({name}, {result}, {elements})"]
    if kind == "mutated-input":
        same = "torch.equal(storage.cpu().nan_to_num(123), before.nan_to_num(123))"
        return [f"assert {same}, {name} + ' was modified'"]
    if kind == "accepts-invalid":
        return ['raise AssertionError("the invalid call was accepted")']
    if kind in ("error", "leak", "violation", *FATAL):
        return []
    lines = [f"assert {result} is not None, {name} + ' is missing'"]
    attribute = {"wrong-shape": "shape", "wrong-dtype": "dtype"}.get(kind)
    right = failure.message.partition(", expected ")[2]
    if attribute and right:
        got, right = f"{result}.{attribute}", right if attribute == "shape" else f"torch.{right}"
        lines.append(f"assert {got} == {right}, ({name}, 'has {attribute}', {got})")
    return lines


def _dict_text(variables: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key!r}: {variable}" for key, variable in variables.items()) + "}"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
