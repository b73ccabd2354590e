"""A finding as a standalone script, which needs only torch and what the target needs."""

import base64
import inspect
import textwrap
import zlib

import numpy as np

from gradfuzz.catalog import find_op
from gradfuzz.model import formats
from gradfuzz.model.case import OUTPUT, UPSTREAM, Case, Operand
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import FLAKY_TRIES, NUMERIC, Failure
from gradfuzz.model.op import Op
from gradfuzz.model.values import arrays_of, storage_of
from gradfuzz.reports.text import call_text, cycle_of, function_name, literal
from gradfuzz.targets.decomposing import Decomposing
from gradfuzz.targets.spec import ASCEND, TargetInfo, TargetSpec
from gradfuzz.targets.writable import Writable

_LITERAL_ELEMENTS = 256

_CYCLE = """
def cycle(values, dtype, shape):
    count = math.prod(shape)
    return torch.tensor(values, dtype=dtype).repeat(count // len(values) + 1)[:count].view(shape)
"""
_UNPACK = """
def unpack(text, dtype, shape):
    raw = bytearray(zlib.decompress(zlib.decompress(base64.b64decode(text))))
    if dtype.is_floating_point:
        return torch.frombuffer(raw, dtype=torch.float32).to(dtype).view(shape)
    return torch.frombuffer(raw, dtype=torch.int64).cumsum(0).to(dtype).view(shape)
"""
_EXPECT = """
def expect(name, tensor, index, *answers):
    got = tensor.detach().cpu()[index].item()
    largest = torch.finfo(tensor.dtype).max
    assert any(
        got == value
        or abs(got - value) <= bound
        or (math.isnan(value) and not math.isfinite(got))
        or (abs(value) + bound > largest and got * value > 0 and abs(got) >= largest)
        for value, bound in answers
    ), f"{name}{list(index)} is {got}, expected {answers[0][0]} +- {answers[0][1]}"
"""


def script_for(
    case: Case, failure: Failure, spec: TargetSpec, info: TargetInfo, *, flaky: bool, name: str
) -> str:
    op = find_op(case.op)
    arrays = arrays_of(op, case)
    building = [line for o in case.operands for line in _building(o, arrays[o.name], spec, failure)]
    function, definitions = _function(op)
    body = "\n".join([*building, *_running(op, case, failure, function, spec)])
    for word, source in (("cycle(", _CYCLE), ("unpack(", _UNPACK), ("expect(", _EXPECT)):
        definitions += [source] if word in body else []
    definitions += [inspect.getsource(Writable)] if "Writable.apply" in body else []
    definitions += [inspect.getsource(Decomposing)] if spec.kind == "decomp" else []
    runs = f"for _ in range({FLAKY_TRIES}):\n    main()" if flaky else "main()"
    parts = [
        "\n".join(_setup(spec, info, op)),
        *(definition.strip() for definition in definitions),
        "def main():\n" + textwrap.indent(body, "    "),
        f'{runs}\nprint("passes")',
    ]
    code = "\n\n\n".join(parts)
    runner = "gradfuzz emulate" + (f" --chip {spec.chip}" if spec.chip else "")
    about = [f"{case.op}: {failure.kind} in {failure.result} on {info.label}", failure.message]
    about.append(f"Run it with: {runner if spec.kind == 'emulator' else 'python'} {name}")
    # Escaped, so that no message can end its comment.
    comments = "".join(
        f"# {line.encode('unicode_escape').decode()}\n"
        for line in (text.replace("±", "+-") for text in about)
    )
    return f"{comments}{_imports(code, spec)}\n\n{code}\n"


def _imports(code: str, spec: TargetSpec) -> str:
    modules = (
        "base64",
        "faulthandler",
        "importlib.util",
        "math",
        "pkgutil",
        "runpy",
        "sys",
        "zlib",
    )
    lines = [
        f"import {m}" for m in ("os", *modules) if m == "os" or f"{m.partition('.')[0]}." in code
    ]
    lines += [
        "from math import inf, nan",
        *(["from typing import Any"] if "Any" in code else []),
        "",
    ]
    lines.append('os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"')
    if spec.kind in ASCEND:
        lines.append('os.environ["ASCEND_LAUNCH_BLOCKING"] = "1"')
    lines += ["import torch", "import torch.nn.functional as F"]
    lines += ["import torch_npu"] if spec.kind in ASCEND else []
    return "\n".join([*lines, *(["from torch import Tensor"] if "Tensor" in code else [])])


def _setup(spec: TargetSpec, info: TargetInfo, op: Op) -> list[str]:
    if spec.kind not in ASCEND:
        lines = [f"device = {'cpu' if spec.kind in ('decomp', 'inductor') else spec.name!r}"]
    else:
        lines = [f'device = "npu:{spec.index or 0}"', "torch.npu.set_device(device)"]
        lines += ["torch.npu.config.allow_internal_format = True"] if info.formats else []
        lines += [f"torch.npu.set_option({info.options})"] if info.options else []
        lines += ["torch.npu.set_compile_mode(jit_compile=True)"] if spec.jit else []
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
            f"implementation = resolve(find_op({op.name!r}).implementation)"
        )
        return "implementation", [loading]
    embedded = not isinstance(function, str) and not name.startswith("F.")
    return name, [inspect.getsource(function)] if embedded and callable(function) else []


def _building(operand: Operand, array: Array, spec: TargetSpec, failure: Failure) -> list[str]:
    name = operand.name
    host = _tensor(storage_of(operand, array), operand.dtype)
    lines = [f"{name} = {host}.to(device)"]
    if operand.format != formats.NO_CAST and spec.kind in ASCEND:
        lines.append(f"{name} = torch_npu.npu_format_cast({name}, {operand.format})")
    if failure.kind == "mutated-input" and failure.result == name:
        lines.append(f"storage, before = {name}, {name}.cpu().clone()")
    view = name
    if strides := operand.strides:
        view += f".permute{strides.permutation}" if "permuted" in strides.kinds else ""
        if {"stepped", "offset"} & set(strides.kinds):
            cuts = (f"{s.start or ''}:{f':{s.step}' if s.step else ''}" for s in strides.window)
            view += f"[{', '.join(cuts)}]"
        view += f".expand({operand.shape})" if "expanded" in strides.kinds else ""
    view += ".detach().requires_grad_()" if operand.requires_grad else ""
    return lines if view == name else [*lines, f"{name} = {view}"]


def _tensor(array: Array, dtype: str) -> str:
    if array.size == 0:
        return f"torch.zeros({array.shape}, dtype=torch.{dtype})"
    if array.size > 16 and (pattern := cycle_of(array)) is not None:
        return f"cycle({literal(pattern, dtype)}, torch.{dtype}, {array.shape})"
    if array.size <= _LITERAL_ELEMENTS:
        return f"torch.tensor({literal(array, dtype)}, dtype=torch.{dtype})"
    flat = array.ravel()
    raw = flat if array.dtype.kind == "f" else np.diff(flat.astype(np.int64), prepend=0)
    # Twice, as one pass leaves a long repetition repetitive.
    packed = base64.b64encode(zlib.compress(zlib.compress(raw.tobytes()), 9)).decode()
    return f'unpack("{packed}", torch.{dtype}, {array.shape})'


def _running(op: Op, case: Case, failure: Failure, function: str, spec: TargetSpec) -> list[str]:
    wanted = [operand.name for operand in case.inputs if operand.requires_grad]
    lines = [f"leaves = [{', '.join(wanted)}]"] if wanted else []
    first = case.inputs[0].name
    given = [operand.name for operand in case.inputs]
    lines += [
        f"{n} = Writable.apply({n})" for n in op.overwritten(first, case.options) if n in given
    ]
    if failure.kind == "hang":
        lines.append("faulthandler.dump_traceback_later(30, exit=True)")
    if spec.kind == "inductor":
        # Options are passed in, as the worker passes them, and so are traced as symbols too.
        traced = f"lambda *args, **kwargs: {function}(*args, **kwargs)"
        lines.append(f"compiled = torch.compile({traced}, fullgraph=True, dynamic=True)")
    call = call_text(op.implementation, "compiled" if spec.kind == "inductor" else function, case)
    passes = [f"output = {call}"]
    if failure.result != OUTPUT and wanted:
        gradients = f"torch.autograd.grad(output, leaves, {UPSTREAM}, allow_unused=True)"
        passes.append(f"grads = {gradients} if output.requires_grad else [None] * len(leaves)")
    if spec.kind == "decomp":
        passes = ["Decomposing.active = True", "with Decomposing():", *(f"    {p}" for p in passes)]
    lines += passes + (["torch.npu.synchronize()"] if spec.kind in ASCEND else [])
    return lines + _checks(case, failure, wanted)


def _checks(case: Case, failure: Failure, wanted: list[str]) -> list[str]:
    name = failure.result.removesuffix(".grad")
    if failure.kind == "mutated-input":
        same = "torch.equal(storage.cpu().nan_to_num(123), before.nan_to_num(123))"
        return [f'assert {same}, "{name} was modified"']
    if failure.kind in ("error", "crash", "hang"):
        return []
    if name == OUTPUT:
        like = case.upstream
        result = case.inputs[0].name if case.options.get("inplace") else "output"
    else:
        like = next(operand for operand in case.inputs if operand.name == name)
        result = f"grads[{wanted.index(name)}]"
    if failure.kind in NUMERIC:
        return [
            f'expect("{failure.result}", {result}, {e.index}, {", ".join(map(str, e.expected))})'
            for e in failure.elements
        ]
    if failure.kind == "missing-gradient":
        return [f'assert {result} is not None, "the gradient of {name} is None"']
    attribute, right = (
        ("shape", like.shape) if failure.kind == "wrong-shape" else ("dtype", f"torch.{like.dtype}")
    )
    got = f"{result}.{attribute}"
    return [f'assert {got} == {right}, f"{failure.result} has {attribute} {{{got}}}"']
