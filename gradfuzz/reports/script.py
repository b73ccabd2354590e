"""A finding as a standalone script, which needs only torch and what the target needs."""

import textwrap

from gradfuzz.model.calling import by_argument
from gradfuzz.model.case import Case
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import Op
from gradfuzz.reports.embedding import definitions_of
from gradfuzz.reports.script_body import body_of, comments, imports, setup
from gradfuzz.reports.text import function_name
from gradfuzz.store.casefile import CaseFile
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec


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
    case = request.case
    name = f"{file.stem}.py"
    if failure.result == "assert":
        # The assertion is a line of the user's own test, which only gradfuzz can run.
        words = ["-m", "gradfuzz", "replay", *replay_options]
        case_file = f"os.path.join(os.path.dirname(__file__), {f'{file.stem}.json'!r})"
        code = f"sys.exit(subprocess.call([sys.executable, *{words!a}, {case_file}]))"
        heading = _heading(case, failure, info, f"python {name}")
        return f"{heading}import os, subprocess, sys\n\n{code}\n"
    body = body_of(request, failure, spec, _function)
    main = body.text(lambda assertion: f"assert {assertion.condition}, {assertion.message}")
    lines = [*setup(spec, info, request, any_card=False), "torch.set_num_threads(1)"]
    for number, path in enumerate(spec.preload):
        text = ascii(str(path.resolve()))
        lines += [f"if os.path.exists({text}):", f"    preloaded{number} = runpy.run_path({text})"]
    runs = f"for _ in range({tries}):\n    main()" if tries > 1 else "main()"
    parts = [
        "\n".join(lines),
        *body.definitions,
        "def main():\n" + textwrap.indent(main, "    "),
        f'{runs}\nprint("passes")',
    ]
    code = "\n\n\n".join(parts)
    command = f"{_runner(spec)} {name}"
    return (
        f"{_heading(case, failure, info, command)}{imports(code, spec, info, request)}\n\n{code}\n"
    )


def _runner(spec: TargetSpec) -> str:
    if spec.kind != "emulator":
        return "python"
    return f"gradfuzz emulate --chip {spec.chip}" if spec.chip else "gradfuzz emulate"


def _heading(case: Case, failure: Failure, info: TargetInfo, command: str) -> str:
    about = f"{case.op}: {failure.kind} in {failure.result} on {info.label}"
    return comments(about, failure.message, f"Run it with: {command}")


def _function(op: Op, case: Case) -> tuple[str, list[str]]:
    """What the script calls, and the definitions that it takes."""
    if not op.is_declared:
        return op.name, []
    function = op.implementation
    name = function_name(function)
    if op.source is not None and not name.startswith("F."):
        loading = (
            "from gradfuzz.catalog import find_op, load_op_files\n"
            "from gradfuzz.calling import resolve, taking\nfrom pathlib import Path\n\n"
            f"load_op_files([Path({str(op.source)!a})])\n"
            f"{op.name}_kernel = resolve(find_op({op.name!r}).implementation)"
        )
        if callable(function):
            return f"{op.name}_kernel", [loading]
        # Only the target can read its signature, and so knows which tensors go by keyword.
        names = tuple(by_argument({operand.name: operand for operand in case.inputs}))
        name = f"{op.name}_of_{'_'.join(names)}"
        return name, [loading, f"{name} = taking({op.name}_kernel, {names!a})"]
    if callable(function) and not name.startswith("F."):
        return name, definitions_of(function)
    return name, []
