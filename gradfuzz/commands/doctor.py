"""`gradfuzz doctor`: what this machine can test, tried for real, and what to expect of a run."""

import platform
import re
import shlex
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from math import ceil
from typing import Any

from gradfuzz import emulator
from gradfuzz.engine.check import Checker
from gradfuzz.engine.pace import COMPILING_SHARE
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.workers import Workers
from gradfuzz.model import formats
from gradfuzz.model.case import UPSTREAM, Case, Operand
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import TargetError
from gradfuzz.model.recipes import Recipe
from gradfuzz.run.finding_files import replay_options
from gradfuzz.run.local import launcher
from gradfuzz.run.options import PROFILES
from gradfuzz.run.settings import Settings
from gradfuzz.targets.spec import ASCEND, TargetInfo, TargetSpec, is_ascend_host

_WORKS, _CANNOT_TEST = 0, 3
# 17 channels fill one tile and start another.
_SHAPE, _OTHER_SHAPE = (2, 17, 3, 5), (3, 19, 5, 7)
_OLDEST = {"torch": (2, 6), "torch_npu": (2, 6), "CANN": (8, 2)}
# A small call takes milliseconds. Any that takes longer than this was compiled first.
_COMPILED_SECONDS = 0.1


@dataclass(frozen=True)
class _Trial:
    dtype: str
    format: int
    seconds: float
    problem: str | None


def doctor(given: Mapping[str, Any]) -> int:
    spec = Settings.parse(given).target
    _say("python", f"{platform.python_version()}, gradfuzz {metadata.version('gradfuzz')}")
    if not is_ascend_host():
        _say("npu", "no Ascend driver or CANN found; on an Ascend host, source CANN's set_env.sh")
        _say("emulator", emulator.unavailable_reason() or "available")
    try:
        spec = spec.resolved()
        if spec.kind == "emulator" and spec.remark:
            _say("release", spec.remark)
        clock = Clock()
        with launcher(clock) as launch:
            status = _examine(Checker(Workers(spec, launch, clock), []))
    except TargetError as error:
        _say("target", f"cannot start: {error}")
        status = _CANNOT_TEST
    if status == _WORKS:
        _say("help", "if a run goes wrong, send us one file: findings/summary.json")
    else:
        _say("help", f"run `{_short_run(spec)}`, and send us one file: findings/summary.json")
    _say("", "it holds the versions, the chip, the errors and the findings")
    return status


def _examine(checker: Checker) -> int:
    info = checker.workers.info
    _say("target", f"{info.label}, {info.devices} devices" if info.kind in ASCEND else info.label)
    _say("versions", ", ".join(f"{name} {version}" for name, version in info.versions.items()))
    if info.kind in ASCEND:
        _say("", _about_versions(info.versions))
        _say("jit", _about_jit(info))
    _say(
        "inf, nan", "this chip saturates, so they are not generated" if info.saturates else "tested"
    )
    wanted = (formats.BASE, *info.formats)
    trials: list[_Trial] = []
    for dtype in FLOATS:
        if dtype in info.dtypes:
            trials += [_try(checker, dtype, format, _SHAPE) for format in wanted]
        _report_dtype(dtype, [trial for trial in trials if trial.dtype == dtype], info)
    for op, caveat in info.caveats.items():
        _say(op, f"{caveat}. On npu or emulator, install mx_driving to test it")
    _say("start", f"a worker took {checker.workers.start_seconds:.1f} s to start")
    working = [trial for trial in trials if trial.problem is None]
    if {trial.format for trial in working} != set(wanted):
        return _CANNOT_TEST
    if info.kind in ASCEND:
        _forecast(checker, [trial for trial in working if trial.format != formats.BASE])
    return _WORKS


def _report_dtype(dtype: str, trials: list[_Trial], info: TargetInfo) -> None:
    good = [str(trial.format) for trial in trials if trial.problem is None]
    if not good:
        _say(dtype, "does not work" if trials else "this chip lacks it")
    else:
        _say(dtype, f"formats {', '.join(good)} obtained" if info.formats else "works")
    for trial in trials:
        if trial.problem is not None:
            _say("", f"format {trial.format}: {trial.problem}")


def _about_versions(versions: Mapping[str, str]) -> str:
    needed = "gradfuzz needs CANN 8.2 and torch 2.6, or newer"
    for name, oldest in _OLDEST.items():
        number = re.match(r"(\d+)\.(\d+)", versions.get(name, ""))
        if number and (int(number[1]), int(number[2])) < oldest:
            return f"{name} {versions[name]} is too old: {needed}"
    return needed


def _about_jit(info: TargetInfo) -> str:
    if info.jit:
        return "on: every call takes aclop and aclnn is not tested. Add --no-jit to test it too"
    return "off: base formats take aclnn" + (", private formats aclop" if info.formats else "")


def _forecast(checker: Checker, aclop: list[_Trial]) -> None:
    """`aclop` are the trials that worked in private formats, each of them a new kernel."""
    info = checker.workers.info
    start = checker.workers.start_seconds
    budget = PROFILES["npu"]
    per_kernel = per_shape = 0.0
    if aclop:
        per_kernel = statistics.median(trial.seconds for trial in aclop)
        per_shape = _try(checker, aclop[0].dtype, aclop[0].format, _OTHER_SHAPE).seconds
        times = f"{per_kernel:.2f} s in a new dtype or format, {per_shape:.2f} s in a new shape"
        _say("aclop", f"works; relu and its gradient took {times}")
    else:
        _say("aclop", "not used: this chip has no private formats")
    _say("expect", f"`pytest --hypothesis-profile=npu` takes about {budget + start:.0f} s")
    _say("", _coverage(info, budget, per_kernel, per_shape))
    _say("", "on a card, a near miss (`imprecise`) is a warning and does not fail the run")


def _coverage(info: TargetInfo, budget: float, per_kernel: float, per_shape: float) -> str:
    compiling = budget * COMPILING_SHARE
    share = f"Compiling gets {COMPILING_SHARE:.0%} of a run at most"
    if per_shape > _COMPILED_SECONDS:
        few = f"each new shape compiles, so under {ceil(compiling / per_shape)} aclop cases fit"
        if info.jit:
            return f"{few}, which may not reach every op. Use --no-jit, or a longer --time"
        return f"it compares every op in base formats; {few}. {share}, so give a longer --time"
    if per_kernel > _COMPILED_SECONDS:
        some = f"under {ceil(compiling / per_kernel)} mixes of op, dtype and private format"
        return f"it compares every op, and has time to compile {some}. {share}"
    return "it compares every op in the dtypes and formats above that the op takes"


def _try(checker: Checker, dtype: str, format: int, shape: tuple[int, ...]) -> _Trial:
    operands = (
        Operand("input", shape, dtype, Recipe("uniform", 1), format, requires_grad=True),
        Operand(UPSTREAM, shape, dtype, Recipe("uniform", 2), format),
    )
    verdict = checker.check(Case("relu", operands, {}), EVIDENCE)
    reply = verdict.reply
    problem = None
    if reply.downgraded:
        problem = "silently downgraded; check that nothing turns allow_internal_format off"
    elif reply.excuse or reply.refusal or reply.fallback:
        why = reply.detail or reply.excuse or "CPU fallback"
        problem = f"relu did not run ({why}); is CANN's kernel package installed?"
    elif verdict.failures:
        problem = f"relu fails ({verdict.failures[0].message}); see `gradfuzz run --ops relu`"
    return _Trial(dtype, format, reply.seconds, problem)


def _short_run(spec: TargetSpec) -> str:
    """A command that meets the same trouble, and writes it down."""
    return shlex.join(["gradfuzz", "run", *replay_options(spec), "--ops", "relu"])


def _say(label: str, text: str) -> None:
    print(f"{label:10}{text}", flush=True)
