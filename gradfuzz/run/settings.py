"""The checked settings of a run."""

import math
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gradfuzz.model.errors import TargetError, UsageError
from gradfuzz.model.formats import BASE, parse_format
from gradfuzz.run.options import QUICK_CASES
from gradfuzz.run.seats import automatic_workers
from gradfuzz.targets.spec import TargetSpec

if TYPE_CHECKING:
    from gradfuzz.model.case import Case

T = TypeVar("T")

DEFAULT_OUT = Path("findings")
DEFAULT_MIN_COVERAGE = 90.0
# This is far more than any host has cards or cores.
MOST_WORKERS = 1024
# These allow a seed of 256 bits, and a time longer than any run.
_MOST_DIGITS = 80
_MOST_SECONDS = 10**9
# This was measured on a softmax in 16 bits, with building, both passes and reading.
_GIANT_ELEMENTS_PER_SECOND = 40e6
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
    risky: bool
    properties: str | None
    # None is all of them, or any shape.
    dtypes: tuple[str, ...] | None
    formats: tuple[int, ...] | None
    shapes: tuple[tuple[int, ...], ...] | None
    like: Path | None
    min_coverage: float
    against: Path | None

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, default_seconds: float | None = None) -> "Settings":
        """`given` holds the text of the options in options.py, named with underscores."""
        cases = _count(given, "cases")
        seconds = _duration(given, "time")
        if cases and seconds:
            raise UsageError("--cases and --time cannot be combined: give one of them")
        shapes = tuple(map(_shape, given.get("shape") or ()))
        if not cases and not seconds:
            if default_seconds:
                seconds = default_seconds
            else:
                cases = _usual_cases(shapes)
        if given.get("imprecise") not in (None, "warn", "fail"):
            raise UsageError(f"--imprecise {given['imprecise']!r}: expected warn or fail")
        if given.get("like") and given.get("shape"):
            raise UsageError("--like has shapes of its own: leave out --shape")
        seed = _count(given, "seed", least=0)
        if seed is None:
            seed = secrets.randbelow(10**9)
        target = TargetSpec(
            name=given.get("target") or "auto",
            chip=given.get("chip"),
            jit=_jit(given),
            preload=_paths(given, "preload"),
            op_files=_paths(given, "op_file"),
        )
        return cls(
            target=target,
            timeout=_duration(given, "timeout"),
            out=Path(given.get("out") or DEFAULT_OUT),
            corpus=_paths(given, "corpus", folder=True),
            known=_paths(given, "known"),
            no_known=bool(given.get("no_known")),
            imprecise=given.get("imprecise"),
            ops=given.get("ops"),
            cases=cases,
            seconds=seconds,
            seed=seed,
            max_elements=_count(given, "max_elements"),
            workers=_workers(given, target),
            large=bool(given.get("large")),
            risky=bool(given.get("risky")),
            properties=given.get("properties"),
            dtypes=_each(given, "dtypes", _float_dtype),
            formats=_each(given, "formats", parse_format),
            shapes=shapes or None,
            like=Path(given["like"]) if given.get("like") else None,
            min_coverage=_min_coverage(given),
            against=Path(given["against"]) if given.get("against") else None,
        )

    def allows(self, case: "Case") -> bool:
        """Whether a stored case is within the limits that were set for generated ones."""
        return (
            (not self.max_elements or case.elements <= self.max_elements)
            and (not self.dtypes or case.dtype in self.dtypes)
            and (not self.formats or (case.private_formats or {BASE}) <= set(self.formats))
            and (not self.shapes or case.inputs[0].shape in self.shapes)
        )

    def heading(self, *, generating: bool = True) -> str:
        try:
            target = self.target.resolved()
        except TargetError:
            # The run reports the cause when it tries to start the target.
            target = self.target
        name = target.name if target.kind == "npu" else f"{target.name} (not NPU hardware)"
        budget = f"{self.cases} cases per op" if self.cases else f"{self.seconds:g} seconds"
        plan = f", seed {self.seed}, {budget}" if generating else ""
        if self.workers > 1:
            plan += f", {self.workers} workers"
        return "\n".join(filter(None, [f"target {name}{plan}", target.remark, self._expectation]))

    @property
    def _expectation(self) -> str | None:
        if not self.shapes:
            return None
        from gradfuzz.model.giant import is_giant

        elements = max(map(math.prod, self.shapes))
        if not is_giant(elements):
            return None
        seconds = math.ceil(elements / _GIANT_ELEMENTS_PER_SECOND)
        return (
            f"a case of {elements:,} elements takes roughly {seconds:,} seconds on one CPU core, "
            "and only `gradients` is checked at that size"
        )


def _usual_cases(shapes: tuple[tuple[int, ...], ...]) -> int:
    if not shapes:
        return QUICK_CASES
    from gradfuzz.model.giant import GIANT_CASES, is_giant

    has_giant = any(is_giant(math.prod(shape)) for shape in shapes)
    return GIANT_CASES * len(shapes) if has_giant else QUICK_CASES


def _min_coverage(given: Mapping[str, Any]) -> float:
    text = given.get("min_coverage")
    if text is None:
        return DEFAULT_MIN_COVERAGE
    if not given.get("like"):
        raise UsageError("--min-coverage is a share of a model's calls: give --like too")
    number = str(text).strip().removesuffix("%")
    if not re.fullmatch(_NUMBER, number, re.ASCII) or float(number) > 100:
        raise UsageError(f"--min-coverage {text!r:.90}: expected a percentage from 0 to 100")
    return float(number)


def _jit(given: Mapping[str, Any]) -> bool | None:
    """None stands for neither option, which leaves the chip's default."""
    if given.get("jit") and given.get("no_jit"):
        raise UsageError("--jit and --no-jit cannot be combined: give one of them")
    if given.get("jit"):
        return True
    if given.get("no_jit"):
        return False
    return None


def _workers(given: Mapping[str, Any], target: TargetSpec) -> int:
    if given.get("workers") != "auto":
        return _count(given, "workers", most=MOST_WORKERS) or 1
    try:
        return automatic_workers(target.resolved())
    except TargetError:
        # The run reports the cause when it tries to start the target.
        return 1


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count(
    given: Mapping[str, Any], name: str, *, least: int = 1, most: int | None = None
) -> int | None:
    text = given.get(name)
    if text is None:
        return None
    is_number = re.fullmatch(r"\d+(_\d+)*", str(text), re.ASCII) and len(str(text)) <= _MOST_DIGITS
    if not is_number or not least <= int(text) <= (most or math.inf):
        limit = f"to {most}" if most else "up"
        raise UsageError(
            f"{_flag(name)} {text!r:.90}: expected a whole number from {least} {limit}"
        )
    return int(text)


def _each(given: Mapping[str, Any], name: str, parse: Callable[[str], T]) -> tuple[T, ...] | None:
    text = given.get(name)
    if text is None:
        return None
    try:
        return tuple(dict.fromkeys(parse(word.strip()) for word in text.split(",")))
    except UsageError as error:
        raise UsageError(f"{_flag(name)}: {error}") from None


def _float_dtype(word: str) -> str:
    from gradfuzz.model.dtypes import FLOATS, parse_dtype

    dtype = parse_dtype(word)
    if dtype not in FLOATS:
        raise UsageError(f"{word!r} is not a float dtype: choose from {', '.join(FLOATS)}")
    return dtype


def _shape(text: str) -> tuple[int, ...]:
    sizes = []
    if text.strip("()[] "):
        sizes = re.split(r"\s*[xX×*,]\s*", text.strip("()[], "))  # noqa: RUF001
    if not text or not all(re.fullmatch(r"\d{1,18}", size, re.ASCII) for size in sizes):
        raise UsageError(f"--shape {text!r}: expected sizes such as 4096x1024, or () for a scalar")
    return tuple(map(int, sizes))


def _duration(given: Mapping[str, Any], name: str) -> float | None:
    text = given.get(name)
    if text is None:
        return None
    parts = re.findall(f"{_NUMBER}([dhms]?)", text)
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    # A bare number is seconds, so "1h30" would be misread.
    if not re.fullmatch(f"({_NUMBER}[dhms])+|{_NUMBER}", text) or not 0 < seconds < _MOST_SECONDS:
        raise UsageError(f"{_flag(name)} {text!r}: expected a time such as 45, 90s, 20m or 1h30m")
    return float(seconds)


def _paths(given: Mapping[str, Any], name: str, *, folder: bool = False) -> tuple[Path, ...]:
    paths = tuple(map(Path, given.get(name) or ()))
    for path in paths:
        exists = path.is_dir() if folder else path.is_file()
        if not exists:
            raise UsageError(f"{_flag(name)} {path}: no such {'folder' if folder else 'file'}")
    return paths
