"""The text of a bug report, for people who have never heard of gradfuzz."""

import platform
from dataclasses import dataclass

import numpy as np

from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import Array
from gradfuzz.model.failure import NUMERIC, Failure
from gradfuzz.model.op import find_op
from gradfuzz.reports.local_paths import without_paths
from gradfuzz.reports.markdown import escaped, fenced
from gradfuzz.reports.text import describe_call, title
from gradfuzz.targets.messages import SUSPECT, Request
from gradfuzz.targets.spec import ASCEND, TargetInfo, TargetSpec

# A longer test is attached, and not pasted.
_LONGEST_PASTED_TEST = 4000
_RIGHT = {
    "missing-gradient": "A value, as on the CPU.",
    "mutated-input": "The call leaves that tensor as it was.",
    "error": "The call succeeds.",
    "crash": "The call returns.",
    "hang": "The call returns.",
    "leak": "Each call frees its memory.",
    "biased": "Rounding errors go both ways, and cancel on average.",
    "accepts-invalid": "The call raises an error, as it does on the CPU.",
    "violation": "The property above holds.",
}
# A bug in one of these packages is not for torch_npu.
_TRACKERS = {"mx_driving": "https://gitcode.com/Ascend/DrivingSDK/issues"}
_SOFTWARE = {
    "decomp": "PyTorch's decompositions, run eagerly on the CPU",
    "inductor": "torch.compile with inductor, on the CPU",
    "cpu": "eager PyTorch on the CPU",
}


@dataclass(frozen=True)
class Evidence:
    """One failure, as it has just been seen."""

    case: Case
    failure: Failure
    request: Request
    spec: TargetSpec
    info: TargetInfo
    needs: list[str]
    # How many passes it takes to call it fixed. More than 1 means that it is flaky.
    tries: int
    # The reference's results, where they are few.
    right: dict[str, Array]
    # From the known issue that it matches.
    cause: str | None
    fallback: str | None
    # The kind of target that its file names.
    first_seen_on: str | None
    # The stage of an error that the run met besides.
    raises: str | None = None
    # The Ascend C kernels that the emulator ran, in words.
    launches: tuple[str, ...] = ()

    def without_paths(self, text: str) -> str:
        return without_paths(text, (*self.spec.preload, *self.spec.op_files))


def issue_text(evidence: Evidence, test_name: str, test: str) -> str:
    case = evidence.case
    failure = evidence.failure

    def prose(text: str) -> str:
        return escaped(evidence.without_paths(text))

    def block(lines: list[str]) -> str:
        return fenced("\n".join(map(evidence.without_paths, lines))).rstrip() if lines else ""

    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {prose(line)}" for line in lines)

    needs = list(evidence.needs)
    if evidence.tries > 1:
        needs.append(f"it does not fail every time, so the test has {evidence.tries} tries")
    right, values = _right(evidence)
    is_short = len(test) <= _LONGEST_PASTED_TEST
    sections = {
        "Where it was seen": [_provenance(evidence), bullets(_environment(evidence))],
        "The call": [block(describe_call(case)), _legend(evidence)],
        "Observed": [block([f"{title(failure)}: {failure.message}"]), _caveat(failure)],
        "Right result": [prose(right), block(values)],
        "What it needs": [block(needs) or "No variation of this call was tried."],
        "Likely cause": [prose(evidence.cause or "")],
        "Regression test": [
            f"`{test_name}` ({'below' if is_short else 'attached'}) fails while the bug is there.",
            fenced(test.rstrip(), "python").rstrip() if is_short else "",
        ],
    }
    parts = [f"# {prose(f'{case.op}: {title(failure)}')}"]
    parts += [
        f"For {package}, whose issues are at {address}"
        for package, address in _TRACKERS.items()
        if package == find_op(case.op).package or any(package in k for k in evidence.launches)
    ]
    for heading, paragraphs in sections.items():
        if any(paragraphs):
            parts += [f"## {heading}", *filter(None, paragraphs)]
    return "\n\n".join(parts) + "\n"


def _provenance(evidence: Evidence) -> str:
    kind = evidence.info.kind
    if kind == "npu":
        return "**Seen on NPU hardware.**"
    if evidence.launches:
        how = (
            "The package's own tiling code ran on gradfuzz's CANN emulator, and its Ascend C "
            "source was compiled for the CPU. NumPy code stands in for CANN's own kernels."
        )
    elif kind == "emulator":
        how = (
            "torch_npu ran on gradfuzz's CANN emulator, where NumPy code stands in for the "
            "kernels. That shows what the host layer does, and not what CANN does."
        )
    else:
        how = escaped(f"It ran in {_SOFTWARE.get(kind, f'eager PyTorch on {kind}')}.")
    if evidence.first_seen_on == "npu":
        return (
            f"**This report is not from NPU hardware,** though the case failed there first. {how}"
        )
    return f"**Not seen on NPU hardware.** {how}"


def _environment(evidence: Evidence) -> list[str]:
    info = evidence.info
    is_emulated = info.kind == "emulator"
    versions = dict(info.versions)
    if is_emulated:
        versions["CANN"] = "none (emulated)"
    lines = [f"{package}: {version}" for package, version in versions.items()]
    lines.append(f"Python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    if info.chip:
        lines.append(f"Chip: {info.chip}{' (emulated)' if is_emulated else ''}")
    if info.kind in ASCEND:
        lines.append(f"JIT compile mode: {'on' if info.jit else 'off'}")
    lines += [f"{option}: {value}" for option, value in info.options.items()]
    lines += [f"Kernel: {launch}" for launch in evidence.launches]
    if evidence.fallback:
        lines.append(f"Fell back to the CPU: {evidence.fallback}")
    lines += [f"Run first, and not part of the test: {path.name}" for path in evidence.spec.preload]
    return lines


def _legend(evidence: Evidence) -> str:
    legend = "`grad` is the gradient that is fed to the backward pass."
    if evidence.case.private_formats:
        legend += " A format is set with `torch_npu.npu_format_cast`."
    return legend


def _caveat(failure: Failure) -> str:
    if SUSPECT in failure.message:
        return (
            "The emulator put poison into the bytes that it names. On a card they hold whatever "
            "was there before, so the test may pass there by chance."
        )
    if failure.message.startswith("kernel fault:"):
        return (
            "This is a check of the emulator's. A card makes no such check, so there the test may "
            "fail in another way, or pass while the kernel spoils other memory."
        )
    if "gradfuzz-emulator:" not in failure.message:
        return ""
    return (
        "This error is the emulator's, which found that the kernel's arguments contradict each "
        "other. CANN may raise another, give a wrong value, or happen to be right."
    )


def _right(evidence: Evidence) -> tuple[str, list[str]]:
    """A sentence, and the values that go with it."""
    failure = evidence.failure
    if failure.kind in NUMERIC:
        values = [
            f"{failure.result}{list(element.index)} = "
            + " or ".join(f"{value:.9g} ± {bound:.2g}" for value, bound in element.expected)
            + f", not {element.observed:.9g}"
            for element in failure.elements
        ]
        return "From float64. Each margin is what rounding in this dtype could explain.", values
    sentence = _RIGHT.get(failure.kind, "The one that is expected above, as on the CPU.")
    if failure.kind in ("mutated-input", "leak") or not evidence.right:
        return sentence, []
    values = [f"{name} = {_listed(array)}" for name, array in evidence.right.items()]
    return f"{sentence} In float64:", values


def _listed(array: Array) -> str:
    if array.size == 0:
        return f"an empty tensor of shape {array.shape}"
    return f"[{', '.join(map(_listed, array))}]" if np.ndim(array) else f"{float(array):.6g}"
