"""The code that shows one failure, which standalone scripts and exported tests share."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

from gradfuzz.catalog import find_op, find_steps
from gradfuzz.model.case import OUTPUT, Case
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Op
from gradfuzz.model.steps import BoundCall, Place, Writable, forward_and_backward
from gradfuzz.reports import script_checks, script_tensors
from gradfuzz.reports.embedding import definitions_of
from gradfuzz.reports.script_checks import Assertion, Line, checks
from gradfuzz.reports.script_tensors import building
from gradfuzz.reports.text import call_text, variable_name
from gradfuzz.targets.decomposing import Decomposing
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import ASCEND, COMPATIBLE_IMPL, TargetInfo, TargetSpec

# Gives what the code calls for an op, and the definitions that this takes.
Naming = Callable[[Op, Case], tuple[str, list[str]]]

_MODULES = ("base64", "faulthandler", "math", "runpy", "subprocess", "sys", "unittest", "zlib")
_HANG_SECONDS = 30


@dataclass(frozen=True)
class Body:
    """`lines` are a function's, and need the `definitions` and a `device`."""

    lines: list[Line]
    definitions: list[str]

    def text(self, write: Callable[[Assertion], str]) -> str:
        return "\n".join(each if isinstance(each, str) else write(each) for each in self.lines)


def body_of(
    request: Request, failure: Failure, spec: TargetSpec, naming: Naming, raises: str | None = None
) -> Body:
    """`request` is the run that failed. If it also met an error, `raises` is that one's stage."""
    # Most findings are of one forward and backward pass, which reads best written out.
    has_one_upstream = list(request.case.upstreams) == [OUTPUT]
    is_in_later_output = failure.result.removeprefix(OUTPUT).isdigit()
    is_plain = request.steps is None and has_one_upstream and not is_in_later_output
    write = _plainly if is_plain else _by_steps
    lines, definitions = write(request, failure, spec, naming, raises)
    if find_op(request.case.op).is_random:
        lines = ["torch.manual_seed(0)", *lines]
    if spec.kind in ASCEND and request.settings.second_stream:
        lines = ["torch.npu.set_stream(torch.npu.Stream())", *lines]
    if failure.kind == "hang":
        alarm = f"faulthandler.dump_traceback_later({_HANG_SECONDS}, exit=True)"
        lines = [alarm, *lines, "faulthandler.cancel_dump_traceback_later()"]
    code = "".join(map(str, [*lines, *definitions]))
    helpers = script_tensors.HELPERS | script_checks.HELPERS
    definitions += [source for word, source in helpers.items() if word in code]
    if spec.kind == "decomp":
        definitions.append(inspect.getsource(Decomposing))
    return Body(lines, [definition.strip() for definition in dict.fromkeys(definitions)])


def comments(*lines: str) -> str:
    # Each line is escaped, so that no message can end its comment.
    escaped = (line.replace("±", "+-").encode("unicode_escape").decode() for line in lines)
    text = "".join(f"# {line}\n" for line in escaped)
    # In a file's first two lines, Python takes the word after "coding:" for the file's encoding.
    return re.sub(r"coding(?=[:=])", "coding ", text)


def imports(code: str, spec: TargetSpec, info: TargetInfo, request: Request) -> str:
    lines = ["from __future__ import annotations", "", "import os"]
    lines += [f"import {module}" for module in _MODULES if f"{module}." in code]
    if re.search(r"\b(inf|nan)\b", code):
        lines.append("from math import inf, nan")
    lines += ["", 'os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"']
    if spec.kind in ASCEND:
        variables = request.settings.launch_environment
        if COMPATIBLE_IMPL in info.options:
            variables[COMPATIBLE_IMPL] = info.options[COMPATIBLE_IMPL]
        lines += [f'os.environ["{name}"] = "{value}"' for name, value in variables.items()]
    lines.append("import torch")
    if re.search(r"\bF\b", code):
        lines.append("import torch.nn.functional as F")
    if spec.kind in ASCEND:
        lines.append("import torch_npu")
    if "Tensor" in code:
        lines.append("from torch import Tensor")
    return "\n".join(lines)


def setup(spec: TargetSpec, info: TargetInfo, request: Request, *, any_card: bool) -> list[str]:
    """With `any_card`, choosing one is left to other code."""
    lines = []
    if request.deterministic:
        lines.append("torch.use_deterministic_algorithms(True)")
    if spec.kind not in ASCEND:
        device = "cpu" if spec.kind in ("decomp", "inductor") else spec.name
        return [*lines, f"device = {device!r}"]
    if any_card:
        lines.append('device = "npu"')
    else:
        lines += [f'device = "npu:{spec.index or 0}"', "torch.npu.set_device(device)"]
    if info.formats:
        allowed = request.settings.internal_formats
        lines.append(f"torch.npu.config.allow_internal_format = {allowed}")
    if info.options:
        lines.append(f"torch.npu.set_option({info.options})")
    if spec.jit is not None and spec.jit == info.jit:
        lines.append(f"torch.npu.set_compile_mode(jit_compile={spec.jit})")
    return lines


def _plainly(
    request: Request, failure: Failure, spec: TargetSpec, naming: Naming, raises: str | None
) -> tuple[list[Line], list[str]]:
    case = request.case
    op = find_op(case.op)
    function, definitions = naming(op, case)
    watched = failure.result if failure.kind == "mutated-input" else None
    lines = building(case, spec, watched=watched)
    wanted = [o.name for o in case.inputs if o.requires_grad and not o.same_as]
    if wanted:
        lines.append(f"leaves = [{', '.join(map(variable_name, wanted))}]")
    overwritten = op.overwritten_among(case.input_names, case.options)
    written = [variable_name(name) for name in overwritten if name in wanted]
    if written:
        lines += [f"{variable} = Writable.apply({variable})" for variable in written]
        definitions += definitions_of(Writable)
    if spec.kind == "inductor":
        lines.append(_compiling(function))
        function = "compiled"
    passes = [f"result = {call_text(op.implementation, function, case)}"]
    if op.is_custom or not op.built_in or not op.is_declared:
        passes.append("result = result[0] if isinstance(result, (tuple, list)) else result")
    if failure.result not in (OUTPUT, "forward") and wanted:
        gradients = f"torch.autograd.grad(result, leaves, {case.upstream.name}, allow_unused=True)"
        passes.append(f"grads = {gradients} if result.requires_grad else [None] * len(leaves)")
    name = failure.result.removesuffix(".grad")
    if failure.result.endswith(".grad") and name in wanted:
        result = f"grads[{wanted.index(name)}]"
    elif case.options.get("inplace"):
        result = variable_name(case.inputs[0].name)
    else:
        result = "result"
    if raises and failure.kind == "mutated-input":
        passes = [*_despite_an_error(passes), "    pass"]
    return [*lines, *_on_target(passes, spec), *checks(case, failure, result)], definitions


def _by_steps(
    request: Request, failure: Failure, spec: TargetSpec, naming: Naming, raises: str | None
) -> tuple[list[Line], list[str]]:
    """The script embeds the very executor and steps that the worker ran."""
    steps = find_steps(*request.steps) if request.steps else forward_and_backward
    definitions = definitions_of(Place, BoundCall, steps)
    arguments = ["call"]
    calls = {"call": request.case}
    for name, value in request.arguments.items():
        if isinstance(value, Case):
            calls[name] = value
            arguments.append(f"{name}={name}")
        else:
            arguments.append(f"{name}={value!a}")
    lines = []
    for name, case in calls.items():
        watched = failure.result if failure.kind == "mutated-input" and name == "call" else None
        op = find_op(case.op)
        function, more = naming(op, case)
        if spec.kind == "inductor":
            lines.append(_compiling(function))
            function = "compiled"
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
            f"    {op.overwritten_among(case.input_names, case.options)},",
            ")",
        ]
        definitions += more
    passes = [
        f"for named in {steps.__name__}({', '.join(arguments)}):",
        "    results |= {n: t.detach().cpu().clone() for n, t in named.items() if t is not None}",
    ]
    if failure.kind == "accepts-invalid":
        passes = ["try:", *_indented(passes), "except Exception:", "    return"]
    elif raises:
        passes = [*_despite_an_error(passes), f"    if call.stage != {raises!a}:", "        raise"]
    lines += ["results = {}", *_on_target(passes, spec)]
    case = request.case
    result = f"results.get({failure.result!a})"
    if failure.result == OUTPUT and case.options.get("inplace"):
        result = f"call.inputs[{case.inputs[0].name!a}]"
    return [*lines, *checks(case, failure, result)], definitions


def _compiling(function: str) -> str:
    # Options are passed in, as the worker passes them, and so are traced as symbols too.
    traced = f"lambda *args, **kwargs: {function}(*args, **kwargs)"
    return f"compiled = torch.compile({traced}, fullgraph=True, dynamic=True)"


def _despite_an_error(passes: list[str]) -> list[str]:
    reason = "    # The call also raises, which is another matter."
    return ["try:", *_indented(passes), "except Exception:", reason]


def _on_target(passes: list[str], spec: TargetSpec) -> list[str]:
    if spec.kind == "decomp":
        return ["Decomposing.active = True", "with Decomposing():", *_indented(passes)]
    if spec.kind in ASCEND:
        return [*passes, "torch.npu.synchronize()"]
    return passes


def _dict_text(variables: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key!r}: {variable}" for key, variable in variables.items()) + "}"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
