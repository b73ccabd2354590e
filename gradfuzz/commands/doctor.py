"""`gradfuzz doctor`: what this machine can test, tried for real."""

import contextlib
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from gradfuzz import emulator
from gradfuzz.engine.judge import Judge
from gradfuzz.model import formats
from gradfuzz.model.case import UPSTREAM, Case, Operand
from gradfuzz.model.dtypes import FLOATS
from gradfuzz.model.errors import TargetError
from gradfuzz.model.recipes import Recipe
from gradfuzz.run.settings import Settings
from gradfuzz.targets.nursery import Nursery
from gradfuzz.targets.spec import ASCEND, is_ascend_host
from gradfuzz.targets.target import Target


def doctor(given: Mapping[str, Any]) -> int:
    wanted = Settings.parse(given).target
    _say("python", f"{platform.python_version()}, gradfuzz {metadata.version('gradfuzz')}")
    if not is_ascend_host():
        _say("npu", "no Ascend driver or CANN found; on an Ascend host, source CANN's set_env.sh")
        _say("emulator", emulator.unavailable_reason() or "available")
    try:
        spec = wanted.resolved()
        with contextlib.closing(Nursery(spec)) as nursery:
            return _examine(Target(spec, nursery, lambda: None), spec.default_timeout)
    except TargetError as error:
        _say("target", f"cannot start: {error}")
        return 3


def _examine(target: Target, timeout: float) -> int:
    info, judge = target.info, Judge(target, lambda _: target, timeout, lambda: None)
    _say("target", info.label + f", {info.devices} devices" * (info.kind in ASCEND))
    _say("versions", ", ".join(f"{name} {version}" for name, version in info.versions.items()))
    _say(
        "inf, nan", "this chip saturates, so they are not generated" if info.saturates else "tested"
    )
    working: set[int] = set()
    for dtype in FLOATS:
        if dtype not in info.dtypes:
            _say(dtype, "this chip lacks it")
            continue
        problems = {format: _try(judge, dtype, format) for format in (formats.BASE, *info.formats)}
        good = [format for format, problem in problems.items() if problem is None]
        working.update(good)
        obtained = f"formats {', '.join(map(str, good))} obtained" if info.formats else "works"
        _say(dtype, obtained if good else "does not work")
        for format, problem in problems.items():
            if problem is not None:
                _say("", f"format {format}: {problem}")
    for op, caveat in info.caveats.items():
        _say(op, f"{caveat}. On a card, install mx_driving to test it")
    return 0 if working >= {formats.BASE, *info.formats} else 3


def _try(judge: Judge, dtype: str, format: int) -> str | None:
    shape = (2, 17, 3, 5)
    operands = (
        Operand("input", shape, dtype, Recipe("uniform", 1), format, requires_grad=True),
        Operand(UPSTREAM, shape, dtype, Recipe("uniform", 2), format),
    )
    verdict = judge.check(Case("relu", operands, {}))
    if verdict.reply.downgraded:
        return "silently downgraded; check that nothing turns allow_internal_format off"
    if verdict.failures:
        return f"relu fails ({verdict.failures[0].message}); see `gradfuzz run --ops relu`"
    if verdict.reply.excuse or verdict.reply.fallback:
        return f"{verdict.reply.excuse or 'CPU fallback'}; is CANN's kernel package installed?"
    return None


def _say(label: str, text: str) -> None:
    print(f"{label:10}{text}", flush=True)
