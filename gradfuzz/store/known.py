"""Known issues: accepted bugs, each a narrow condition on the case and on how it fails."""

import difflib
import inspect
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
import tomlkit
from packaging.version import InvalidVersion, Version
from pydantic import BeforeValidator, Field, FiniteFloat, field_validator
from tomlkit.exceptions import TOMLKitError

from gradfuzz.catalog import all_ops, all_properties
from gradfuzz.model.case import GRADIENTS, OUTPUT, UPSTREAM, Option, gradient_of, is_output
from gradfuzz.model.chips import FAMILIES, Family, family_of
from gradfuzz.model.errors import UsageError
from gradfuzz.model.failure import Failure, Kind
from gradfuzz.model.op import BUILT_IN, TORCH_FAMILY, find_op, op_named
from gradfuzz.oracle.formulas import FORMULAS, Formula
from gradfuzz.store.conditions import CONDITIONS, Condition
from gradfuzz.store.files import (
    NEWEST_FORMAT,
    check_format,
    read_text,
    validate,
    write_atomically,
)
from gradfuzz.store.needs import Needs
from gradfuzz.targets.spec import TargetInfo

KNOWN_FILE = "known.toml"
SHIPPED = (Path(__file__).parent.parent / "corpus").resolve()
_TARGETS = ("npu", "emulator", "cpu", "decomp", "inductor", "cuda")
_STAGES = ("cast", "forward", "backward", "reading inputs", "call")
# Among an entry's ops, for a bug in code that they all share, such as that of views and copies.
_UNDECLARED_OPS = f"family:{TORCH_FAMILY}"

Package = Literal["torch", "torch_npu", "CANN", "mx_driving"]
# Inf is one. NaN, which equals nothing, fails the comparison.
_Number = Annotated[float, Field(ge=-math.inf)]


def _read_family(name: object) -> object:
    """The name of a chip stands for its family."""
    if name == "Ascend910B":
        raise ValueError(f'{name!r} is ambiguous: write "A2" for a 910B1 to 910B4, or "910A"')
    family = name if name in FAMILIES else family_of(str(name))
    if family is None:
        families = ", ".join(FAMILIES)
        raise ValueError(f"unknown chip {name!r}; give a card's own name, or one of {families}")
    return family


class KnownIssue(Needs):
    """The keys inherited from `Needs` are about the case; these are about the rest."""

    id: str = Field(min_length=1)
    reason: str = Field(min_length=1)
    ops: list[str] = Field(min_length=1)
    kinds: list[Kind] = Field(min_length=1)
    properties: list[str] = Field(default=[GRADIENTS], min_length=1)
    results: list[str] | None = None
    error: str | None = None
    # Another kind of failure that the same case must show, where this one is its consequence.
    alongside: Kind | None = None
    # Only where every wrong element is Inf or NaN, where none is, or where each is this number.
    observed: Literal["non-finite", "finite"] | _Number | None = None
    # Only where the answer is the very one that this target gives, untouched by any --preload.
    # Or, given options: the one that the target under test gives, rightly, with those instead.
    same_as: Literal["cpu", "decomp"] | dict[str, Option] | None = None
    # Only where the answer is right for this wrong formula, from oracle/formulas.py.
    formula: str | None = None
    # Only where no wrong element is off by more than this share of its right value.
    within: FiniteFloat | None = Field(default=None, gt=0)
    # The wrong answer may be anything, so no case that the entry covers counts as compared.
    garbage: bool = False
    # Only where the case meets this condition, from store/conditions.py.
    condition: str | None = None
    # Only where some step of the case fell back to the CPU.
    fallback: bool = False
    # Only where torch_npu takes its aclop route: with a private format, or with JIT on.
    aclop: bool = False
    # Generated cases that it covers are not run at all: for what corrupts memory or takes ages.
    avoid: bool = False
    targets: list[str] | None = None
    chips: list[Annotated[Family, BeforeValidator(_read_family)]] | None = Field(
        default=None, min_length=1
    )
    # Not where the target has any of these among its options, with that value.
    unless_set: dict[str, str] = Field(default_factory=dict)
    # Only where a preload has entered a dispatch mode.
    dispatch_mode: bool = False
    # Only on hosts where PyTorch's CPU kernels use one of these sets of vector instructions.
    cpu_capabilities: list[str] | None = None
    # The last version on which it was seen, and one from which on it is known to be gone.
    until: dict[Package, str] = Field(default_factory=dict)
    fixed: dict[Package, str] = Field(default_factory=dict)
    # A case file that shows it; relative to the known-issue file when written there.
    case: Path | None = None
    # It was read in source, and nobody has seen it on a card.
    predicted: bool = False
    # For an op from an op file, whose names cannot be checked without that file.
    own_op: bool = False

    @field_validator("until", "fixed")
    @classmethod
    def _check_versions(cls, versions: dict[Any, str]) -> dict[Any, str]:
        for version in versions.values():
            if not _is_version(version):
                raise ValueError(f'{version!r} is not a version, such as "2.13.0"')
        return versions

    @property
    def cause(self) -> str:
        """The reason, as reports give it."""
        return f"Predicted from source: {self.reason}" if self.predicted else self.reason

    @property
    def leeway(self) -> float:
        """The relative error that it says it would excuse, in a case that it covers."""
        return math.inf if self.garbage else self.within or 0.0

    def names(self, op: str) -> bool:
        return op in self.ops or (_UNDECLARED_OPS in self.ops and not find_op(op).is_declared)

    def applies_to(self, target: TargetInfo) -> bool:
        if any(_at_most(fixed, target.versions.get(name)) for name, fixed in self.fixed.items()):
            return False
        # Where mx_driving is not installed, add_relu runs as relu(x + y), which lacks its bugs.
        if "mx_driving" in self.until and "mx_driving" not in target.versions:
            return False
        if self.cpu_capabilities and target.cpu_capability not in self.cpu_capabilities:
            return False
        if self.chips and family_of(target.chip) not in self.chips:
            return False
        if self.dispatch_mode and not target.dispatch_mode:
            return False
        if self.unless_set.items() & target.options.items():
            return False
        return self.targets is None or bool({target.kind, target.name} & set(self.targets))

    def other_release(self, target: TargetInfo) -> str | None:
        """The target's version, unless it is the very one on which the issue was last seen.

        An older release may predate the bug, and a post-release or a local build may mend it.
        """
        for package, seen in self.until.items():
            version = target.versions.get(package, "unknown")
            if version.removesuffix("+cpu") != seen:
                return f"{package} {version}"
        return None

    def is_expected_on(self, target: TargetInfo) -> bool:
        """Whether it would be news that its case passes there."""
        if self.fixed:
            return self.other_release(target) is None
        versions = [(target.versions.get(name), seen) for name, seen in self.until.items()]
        return all(_at_most(seen, ours) or not _at_most(ours, seen) for ours, seen in versions)

    def newer_release(self, target: TargetInfo) -> str | None:
        """The target's version, where that is past the last one on which the issue was seen."""
        for package, newest in self.until.items():
            version = target.versions.get(package)
            if not _at_most(version, newest):
                return f"{package} {version or 'unknown'}"
        return None

    def describes(self, failure: Failure, others: Iterable[Failure]) -> bool:
        # What was once called a wrong value may now be called lost precision.
        milder = failure.kind == "imprecise" and "wrong-value" in self.kinds
        return (
            (failure.kind in self.kinds or milder)
            and (self.results is None or failure.result in self.results)
            and (self.error is None or self.error in failure.message)
            and (self.alongside is None or self.alongside in [other.kind for other in others])
        )


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _at_most(version: str | None, newest: str | None) -> bool:
    """False where either is unknown."""
    try:
        return Version(version or "").release <= Version(newest or "").release
    except InvalidVersion:
        return False


def read_known(paths: Iterable[Path]) -> list[KnownIssue]:
    issues: dict[str, KnownIssue] = {}
    for path in {path.resolve(): path for path in paths}.values():
        data = _read_toml(path)
        check_format(path, data)
        entries = data.get("issue", [])
        if unknown := sorted(data.keys() - {"format", "issue"}):
            raise UsageError(
                f"{path}: unknown key {unknown[0]!r}; each entry starts with [[issue]]"
            )
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise UsageError(f"{path}: each entry starts with [[issue]], in double brackets")
        if path.resolve() == SHIPPED / KNOWN_FILE:
            entries = _about_this_torch(entries)
        for number, entry in enumerate(entries, 1):
            place = f"{path}: issue {entry.get('id', number)!r}"
            _check_entry(place, entry)
            issue = KnownIssue.model_validate(entry)
            if issue.id in issues:
                raise UsageError(f"{place}: that id is in use already")
            if issue.case is not None:
                issue.case = path.parent / issue.case
            issues[issue.id] = issue
    return list(issues.values())


def _about_this_torch(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Our own entries may name functions that only a newer PyTorch has."""
    kept = []
    for entry in entries:
        named = entry.get("ops")
        # In a checkout, `keep --known` adds a user's entries to the same file.
        if entry.get("own_op") or not isinstance(named, list):
            kept.append(entry)
        elif ops := [op for op in named if op == _UNDECLARED_OPS or op_named(op)]:
            kept.append({**entry, "ops": ops})
    return kept


def _check_entry(place: str, entry: dict[str, Any]) -> None:
    for key in entry:
        if key not in KnownIssue.model_fields:
            raise UsageError(f"{place}: unknown key {key!r}{_hint(key, KnownIssue.model_fields)}")
    issue = validate(place, entry, KnownIssue)
    for op in issue.ops:
        # An entry for an op from an op file must not spoil the runs that do not load that file.
        if op != _UNDECLARED_OPS and not op_named(op) and not issue.own_op:
            hint = _hint(op, all_ops()) or "; for an op from an op file, add own_op = true"
            raise UsageError(f"{place}: unknown op {op!r}{hint}")
    for name in set(issue.properties) - all_properties().keys():
        # A user's property need not be loaded, so only a near miss is taken for a mistake.
        if hint := _hint(name, all_properties(), cutoff=0.85):
            raise UsageError(f"{place}: unknown property {name!r}{hint}")
    for target in issue.targets or ():
        # Any torch device is a target, so only a near miss is taken for a mistake.
        kind = target.partition(":")[0]
        hint = _hint(kind, _TARGETS)
        if hint and kind not in (*_TARGETS, "xpu", "hpu"):
            raise UsageError(f"{place}: unknown target {target!r}{hint}")
    _check_choice(place, issue, "formula", FORMULAS)
    _check_choice(place, issue, "condition", CONDITIONS)
    # Other properties have results, stages and arguments of their own.
    if not issue.own_op and issue.properties == [GRADIENTS]:
        _check_names(place, issue)


def _check_choice(
    place: str, issue: KnownIssue, key: str, table: Mapping[str, Formula | Condition]
) -> None:
    """A formula or a condition fits only the ops that it was written for."""
    chosen = getattr(issue, key)
    fitting = [
        name
        for name, entry in table.items()
        if entry.ops is None or set(issue.ops) <= set(entry.ops)
    ]
    if chosen is not None and chosen not in fitting:
        ops = ", ".join(issue.ops)
        raise UsageError(f"{place}: no {key} {chosen!r} for {ops}{_hint(chosen, fitting)}")


def _check_names(place: str, issue: KnownIssue) -> None:
    """A misspelt argument would make the entry match nothing, or too much."""
    arguments = {UPSTREAM}
    for op in issue.ops:
        if op == _UNDECLARED_OPS or not find_op(op).is_declared:
            return
        reference = BUILT_IN.get(op, all_ops()[op]).reference
        try:
            arguments.update(inspect.signature(reference).parameters)
        except ValueError:
            # A function written in C does not tell its arguments, so any name may be right.
            return
    outputs = {name for name in issue.results or () if is_output(name)}
    results = {OUTPUT, *outputs, *_STAGES, *arguments, *map(gradient_of, arguments)}
    operands = [*(issue.operands or ()), *(issue.given or ()), *(issue.requires_grad or ())]
    operands += issue.frozen or ()
    options = [*(issue.options or ()), *(issue.except_options or ())]
    if isinstance(issue.same_as, dict):
        options += issue.same_as
    for what, names, valid in (
        ("option", options, arguments),
        ("operand", operands, arguments),
        ("result", issue.results or [], results),
    ):
        for name in names:
            if name not in valid:
                hint = _hint(name, valid)
                raise UsageError(f"{place}: {issue.ops[0]} has no {what} {name!r}{hint}")


def _hint(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f"; did you mean {close[0]!r}?" if close else ""


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


def add_known(path: Path, entries: list[dict[str, Any]]) -> None:
    """Creates the file if need be, and adds each entry in place of any with its id."""
    if path.exists() and not entries:
        return
    document = _to_edit(path) if path.exists() else tomlkit.document()
    document["format"] = NEWEST_FORMAT
    for entry in entries:
        _check_entry(str(path), entry)
        issues = document.setdefault("issue", tomlkit.aot())
        for index in reversed(range(len(issues))):
            if issues[index].get("id") == entry["id"]:
                del issues[index]
        issues.append(entry)
        issues[-1].trivia.indent = "\n"
    write_atomically(path, tomlkit.dumps(document))


def _to_edit(path: Path) -> tomlkit.TOMLDocument:
    """The file with its comments and layout, which only tomlkit keeps."""
    # Nothing is added to a file that no run could read.
    read_known([path])
    try:
        return tomlkit.parse(read_text(path))
    except TOMLKitError as error:
        raise UsageError(f"{path}: it cannot be edited: {error}") from None
