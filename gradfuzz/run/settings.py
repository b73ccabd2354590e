"""The checked settings of a run."""

import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.run.options import QUICK_CASES
from gradfuzz.targets.spec import TargetSpec

DEFAULT_OUT = Path("findings")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
_NUMBER = r"(\d+\.?\d*|\.\d+)"


@dataclass(frozen=True)
class Settings:
    target: TargetSpec
    timeout: float | None
    out: Path
    corpus: tuple[Path, ...]
    known: tuple[Path, ...]
    no_known: bool
    imprecise: str | None
    ops: str | None
    # Exactly one of these two is set.
    cases: int | None
    seconds: float | None
    seed: int
    max_elements: int | None
    workers: int
    large: bool

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, default_seconds: float | None = None) -> "Settings":
        """`given` holds the text of the options in `gradfuzz.options`, named with underscores."""
        cases, seconds = _count(given, "cases"), _duration(given, "time")
        if cases and seconds:
            raise UsageError("--cases and --time cannot be combined: give one of them")
        if not cases and not seconds:
            cases, seconds = (None, default_seconds) if default_seconds else (QUICK_CASES, None)
        if given.get("imprecise") not in (None, "warn", "fail"):
            raise UsageError(f"--imprecise {given['imprecise']!r}: expected warn or fail")
        seed = _count(given, "seed", least=0)
        target = TargetSpec(
            given.get("target") or "auto",
            given.get("chip"),
            given.get("jit") or None,
            _paths(given, "preload"),
            _paths(given, "op_file"),
        )
        return cls(
            target,
            _duration(given, "timeout"),
            Path(given.get("out") or DEFAULT_OUT),
            _paths(given, "corpus", folder=True),
            _paths(given, "known"),
            bool(given.get("no_known")),
            given.get("imprecise"),
            given.get("ops"),
            cases,
            seconds,
            secrets.randbelow(10**9) if seed is None else seed,
            _count(given, "max_elements"),
            _count(given, "workers") or 1,
            bool(given.get("large")),
        )

    def heading(self, *, generating: bool = True) -> str:
        try:
            target = self.target.resolved()
        except TargetError:
            # Starting it reports the cause.
            target = self.target
        name = target.name if target.kind == "npu" else f"{target.name} (not NPU hardware)"
        budget = f"{self.cases} cases per op" if self.cases else f"{self.seconds:g} seconds"
        plan = f", seed {self.seed}, {budget}" * generating
        return f"target {name}{plan}" + f"\n{target.remark}" * bool(target.remark)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count(given: Mapping[str, Any], name: str, *, least: int = 1) -> int | None:
    if (text := given.get(name)) is None:
        return None
    if not re.fullmatch(r"\d+(_\d+)*", str(text), re.ASCII) or int(text) < least:
        raise UsageError(f"{_flag(name)} {text!r}: expected a whole number from {least} up")
    return int(text)


def _duration(given: Mapping[str, Any], name: str) -> float | None:
    if (text := given.get(name)) is None:
        return None
    parts = re.findall(f"{_NUMBER}([dhms]?)", text)
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    # A bare number is seconds, so "1h30" would be misread.
    if not re.fullmatch(f"({_NUMBER}[dhms])+|{_NUMBER}", text) or not 0 < seconds < math.inf:
        raise UsageError(f"{_flag(name)} {text!r}: expected a time such as 45, 90s, 20m or 1h30m")
    return float(seconds)


def _paths(given: Mapping[str, Any], name: str, *, folder: bool = False) -> tuple[Path, ...]:
    paths = tuple(map(Path, given.get(name) or ()))
    for path in paths:
        if not (path.is_dir() if folder else path.is_file()):
            raise UsageError(f"{_flag(name)} {path}: no such {'folder' if folder else 'file'}")
    return paths
