"""What every report says about a run. The renderers only lay it out."""

import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from gradfuzz.reports.kernels import kernel_notes
from gradfuzz.store.exit_status import FOUND, GREEN, exit_status_of
from gradfuzz.store.summary import (
    COMPARED,
    KNOWN_FOLDER,
    FindingSummary,
    ModelSummary,
    OpSummary,
    Outcome,
    Replayed,
    Summary,
    by_cause,
)

_LONGEST_CAUSE = 80
# How many names a brief list has before it counts the rest.
_FEW = 4
# With more ops than this, a row stands for a family and long lists are counted.
MOST_OPS_LISTED = 12
_MOST_OPS_OF_A_CAUSE = 12

Key = TypeVar("Key")
Member = TypeVar("Member")


class Mark(NamedTuple):
    sign: str
    meaning: str


# Why nothing was compared. A sign stands in the coverage table in place of a count.
MARKS: dict[str, Mark] = {
    "unsupported": Mark("ref", "refused by the target"),
    "downgraded": Mark("down", "downgraded to another format"),
    "fallback": Mark("cpu", "CPU or eager fallback"),
    "not-emulated": Mark("emu", "not emulated"),
    "no-bound": Mark("bound", "no bound"),
    "absent": Mark("abs", "absent from this target"),
    "uninformative": Mark("weak", "uninformative: zeros would also pass"),
    "garbage": Mark("junk", "a known issue leaves nothing to compare"),
    "out-of-memory": Mark("oom", "out of memory"),
    "avoided": Mark("skip", "avoided: it would crash or hang"),
    "not-applicable": Mark("n/a", "does not apply"),
    "unfit-shape": Mark("shape", "the shape does not fit the op, or memory"),
    "not-recorded": Mark("none", "--like has no usable call"),
    "not-reached": Mark("-", "not reached"),
}
# A flag follows a count, so that failing cases never look like passes.
FLAGS: dict[Outcome, Mark] = {
    "failed": Mark("!", "some failed"),
    "known": Mark("*", "some hit a known issue"),
}
SHORT_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
OUTCOME_WORDS = {
    "known": "hit a known issue",
    "garbage": "under a known issue that leaves nothing to compare",
    "unsupported": "refused",
    "fallback": "fell back",
    "not-emulated": "not emulated",
    "no-bound": "no bound",
    "out-of-memory": "out of memory",
    "not-recorded": "not recorded",
}
# The notes that quote why some of an op's cases were not compared.
EXPLANATIONS: dict[Outcome, str] = {
    "unsupported": "refused: {}",
    "not-emulated": "the emulator has no {} kernel",
    "no-bound": "no bound: {}",
    "fallback": "{} did not run on the target",
    "avoided": "cases were left out because of {}",
    "absent": "this target does not have the op",
    "out-of-memory": "out of memory: {}",
}
# Any of those, which may follow a property's name.
_EXPLANATION = re.compile(
    rf"(\w+: )?({'|'.join(text.format('.*') for text in EXPLANATIONS.values())})", re.DOTALL
)
_ENDINGS = {
    "complete": "",
    "interrupted": " (interrupted)",
    "running": " (still running, or killed)",
}
# Neither the digits of a name such as float16 or EZ9999, nor one of CANN's error codes.
_NUMBER = re.compile(r"(?<!\w)(?<!code )(?<!code is )\d+(\.\d*)?(e[-+]?\d+)?")
# Terminals obey these, and XML or UTF-8 cannot hold them.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def headline(summary: Summary) -> str:
    return f"{verdict(summary)}; {extent(summary)}"


def verdict(summary: Summary) -> str:
    status = exit_status_of(summary).status
    parts = []
    if summary.new_findings:
        parts.append(counted(len(summary.new_findings), "new finding"))
    if summary.lost_cells:
        lost = counted(len(summary.lost_cells), "dtype and format pair")
        parts.append(f"{lost} no longer supported")
    if status == GREEN:
        parts.append("Nothing new")
    elif status != FOUND:
        parts.insert(0, f"Failed: {failure_cause(summary)}")
    if summary.model:
        given = "written cases" if summary.model.written else "calls"
        parts.append(f"{percent_compared(summary.model)} of {given} compared")
    if summary.warnings:
        parts.append(counted(len(summary.warnings), "imprecision warning"))
    if old := in_base(summary):
        parts.append(f"{counted(len(old), 'finding')} that the base has too")
    if known := known_issues(summary):
        parts.append(counted(len(known), "known issue"))
    untested = untested_ops(summary)
    if untested and status <= FOUND:
        parts.append(f"{counted(len(untested), 'op')} not compared")
    if summary.still_open:
        parts.append(f"{counted(len(summary.still_open), 'earlier finding')} not retested")
    return ", ".join(parts) + _ENDINGS[summary.ending]


def percent_compared(model: ModelSummary) -> str:
    """Rounded down, so as never to overstate the evidence."""
    return f"{1000 * model.compared // max(model.calls, 1) / 10:g}%"


def extent(summary: Summary) -> str:
    return f"{counted(summary.cases, 'case')} in {summary.seconds:,.1f} s on {target(summary)}"


def target(summary: Summary) -> str:
    label = one_line(summary.target.label or summary.target.name)
    says_so = re.search(r"not (NPU |a )?hardware", label)
    return label if summary.target.hardware or says_so else f"{label} (not NPU hardware)"


def failure_cause(summary: Summary) -> str:
    """Why the exit status is 2 or 3."""
    first = one_line(exit_status_of(summary).cause.strip().partition("\n")[0]).rstrip(".")
    return textwrap.shorten(first, _LONGEST_CAUSE, placeholder=" ...") or "an error"


def status(summary: Summary) -> int:
    return exit_status_of(summary).status


def versions(summary: Summary) -> str:
    return ", ".join(f"{name} {version}" for name, version in summary.target.versions.items())


def seeds(summary: Summary) -> str:
    """Empty for a run that only replayed."""
    word = "seed" if len(summary.seeds) == 1 else "seeds"
    return f"{word} {', '.join(map(str, summary.seeds))}" if summary.seeds else ""


def finding_title(finding: FindingSummary) -> str:
    title = f"warning: {finding.title}" if finding.warning else finding.title
    return title if finding.confirmed else f"{title} (unconfirmed)"


def finding_text(finding: FindingSummary, folder: Path) -> str:
    lines = [finding_title(finding), *finding.report.rstrip().split("\n")[1:]]
    if others := finding.same_cause:
        named = [f"{other.op} ({Path(other.case).name})" for other in others]
        lines.append(f"  also in  {listed(named, brief=False, most=_MOST_OPS_OF_A_CAUSE)}")
    if finding.case:
        lines.append(f"  replay   {replay_command(folder / finding.case, finding.replay_options)}")
    if finding.script:
        words = []
        if finding.target_kind == "emulator":
            words += ["gradfuzz", "emulate"]
            if chip := finding.replay_option("--chip"):
                words += ["--chip", chip]
        words.append(_as_argument(folder / finding.script))
        lines.append(f"  script   {shlex.join(words)}")
    return printable("\n".join(lines))


def replay_command(case: Path, options: list[str]) -> str:
    return shlex.join(["gradfuzz", "replay", _as_argument(case), *options])


def _as_argument(path: Path) -> str:
    """A path that starts with a dash would be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


@dataclass(frozen=True)
class KnownHit:
    issue: str
    findings: list[FindingSummary]
    on_hardware: bool

    @property
    def ops(self) -> str:
        return ", ".join(dict.fromkeys(finding.op for finding in self.findings))

    @property
    def cases(self) -> int:
        return sum(finding.hits for finding in self.findings)

    @property
    def reason(self) -> str:
        return next((finding.reason for finding in self.findings if finding.reason), "")

    @property
    def line(self) -> str:
        line = f"{self.issue}: expected failure in {self.ops}"
        if not any(finding.predicted for finding in self.findings):
            return line
        seen = "now seen on a card" if self.on_hardware else "never seen on a card"
        return f"{line} (predicted from source, {seen})"


def known_issues(summary: Summary) -> list[KnownHit]:
    """The most often met come first. Many of the rest were met only by their own stored case."""
    known = grouped((f.issue or f.kind, f) for f in summary.findings if f.status == "known")
    on_hardware = summary.target.hardware
    met = [KnownHit(issue, findings, on_hardware) for issue, findings in known.items()]
    return sorted(met, key=lambda each: each.cases, reverse=True)


def known_in_one_line(summary: Summary, folder: Path) -> str:
    issues = [known.issue for known in known_issues(summary)]
    if not issues:
        return ""
    return f"Known issues met: {listed(issues, brief=True)}; cases in {folder / KNOWN_FOLDER}"


def in_base(summary: Summary) -> list[str]:
    """The findings that fail on a pull request's base too."""
    findings = by_cause(finding for finding in summary.findings if finding.in_base)
    return [f"the base has it too: {finding.title} [{finding.case}]" for finding in findings]


def compared(summary: Summary) -> str:
    """What the run is evidence for, in one line."""
    ops = [op for op in summary.ops if op.compared]
    if not ops:
        return ""
    cells = [cell for op in ops for cell in op.cells if cell.compared]
    dtypes = [short for name, short in SHORT_DTYPES.items() if any(c.dtype == name for c in cells)]
    formats = sorted({cell.format for cell in cells})
    names = [op.op for op in ops]
    subject = ", ".join(names) if len(names) <= _FEW else counted(len(names), "op")
    cases = counted(sum(op.compared for op in ops), "case")
    line = f"Compared with the reference: {cases} of {subject}, in {', '.join(dtypes)}"
    if formats in ([], [0]):
        return line
    return f"{line} and in {'formats' if formats[1:] else 'format'} {', '.join(map(str, formats))}"


def no_longer_failing(summary: Summary) -> list[str]:
    hit = {known.issue for known in known_issues(summary)}
    return [
        f"{issue}: its case passes" + (", but other cases still hit it" if issue in hit else "")
        for issue in summary.no_longer_failing
    ]


def still_open(summary: Summary, folder: Path) -> list[str]:
    """Earlier runs' findings in this folder, which this run did not retest."""
    return [
        f"{finding_title(f)}: {replay_command(folder / f.case, f.replay_options)}"
        for f in summary.still_open
    ]


def totals(summary: Summary) -> list[str]:
    """What became of the cases that did not pass, and of the replayed ones."""
    outcomes = total(op.outcomes for op in summary.ops)
    del outcomes["passed"]
    others = [f"{n:,} {OUTCOME_WORDS.get(name, name)}" for name, n in outcomes.most_common()]
    statuses = Counter(map(_replay_status, summary.replayed))
    replays = [f'{n:,} "{status}"' for status, n in statuses.most_common()]
    parts = {"Other outcomes": others, "Replayed": replays}
    return [f"{title}: {', '.join(counts)}" for title, counts in parts.items() if counts]


def replay_result(entry: Replayed) -> str:
    return _replay_status(entry) + (f": {entry.detail}" if entry.detail else "")


def _replay_status(entry: Replayed) -> str:
    if entry.known and entry.status != "passes":
        return f"{entry.status} (known issue)"
    return entry.status


def notes(summary: Summary, *, brief: bool = False) -> list[str]:
    """`brief` leaves out the target's own words for what the gaps and the totals show already."""
    failed = exit_status_of(summary).status > FOUND

    def is_shown(note: str, op: OpSummary) -> bool:
        if not brief or not _EXPLANATION.fullmatch(note):
            return True
        # Where the run failed, why an op was not compared may be the cause.
        return failed and not op.compared

    by_text = grouped(
        (note, op.op) for op in summary.ops for note in op.notes if is_shown(note, op)
    )
    names = OpNames(summary, brief=brief)
    of_ops = [f"{names.of(ops)}: {note}" for note, ops in by_text.items()]
    return [*summary.notes, *of_ops, *kernel_notes(summary, brief=brief)]


def busy(summary: Summary) -> str:
    """Empty for a run that only replayed, which never tries to keep the target busy."""
    if summary.busy is None or not summary.seeds:
        return ""
    return f"target busy {summary.busy:.0%} of the time"


def cost_of_findings(summary: Summary) -> str:
    """The counts leave out the cases that were run to confirm, shrink and explain a failure."""
    if not (summary.new_findings or summary.warnings):
        return ""
    seconds = sum(op.finding_seconds for op in summary.ops)
    reruns = sum(op.reruns for op in summary.ops)
    return f"findings took {seconds:,.1f} s and {counted(reruns, 'more case')}" if reruns else ""


def only_replayed(summary: Summary) -> bool:
    return bool(summary.replayed) and not summary.seeds


def why_not_compared(op: OpSummary) -> str:
    return MARKS[obstacle(op.outcomes)].meaning


def untested_ops(summary: Summary) -> dict[str, str]:
    untested = {
        op.op: why_not_compared(op)
        for op in summary.ops
        if not op.compared and obstacle(op.outcomes) != "not-applicable"
    }
    if not only_replayed(summary):
        return untested
    ran = {entry.op for entry in summary.replayed if entry.status != "cannot run"}
    tried = {op.op for op in summary.ops if op.outcomes}
    return {
        op: untested[op] if op in tried and op in untested else "cannot run on this target"
        for op in (entry.op for entry in summary.replayed)
        if op not in ran
    }


def obstacle(outcomes: Mapping[Outcome, int]) -> str:
    """The commonest reason why cases were not compared, as a key of `MARKS`."""
    counts: dict[str, int] = {o: n for o, n in outcomes.items() if n and o not in COMPARED}
    return max(MARKS, key=lambda state: counts.get(state, 0)) if counts else "not-reached"


class OpNames:
    """Names a set of a run's ops in few words."""

    def __init__(self, summary: Summary, *, brief: bool = False) -> None:
        self.brief = brief
        self._all = {op.op for op in summary.ops}

    def of(self, ops: Iterable[str]) -> str:
        names = list(dict.fromkeys(ops))
        if len(names) > _FEW and set(names) == self._all:
            return f"all {len(names)} ops"
        return listed(names, brief=self.brief)


def listed(names: list[str], *, brief: bool, most: int | None = None) -> str:
    shown = names[: _FEW if brief else most]
    rest = len(names) - len(shown)
    return f"{', '.join(shown)} and {rest:,} more" if rest > 1 else ", ".join(names)


def first_of(entries: list[str], most: int, rest_in: str) -> list[str]:
    """At most that many lines, of which the last may say where the rest are."""
    if len(entries) <= most:
        return entries
    return [*entries[: most - 1], f"{len(entries) - most + 1:,} more in {rest_in}"]


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_numbers(message: str) -> str:
    """Any number in it may be a tensor's value, or follow from one."""
    return _NUMBER.sub("#", message)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def total(parts: Iterable[Mapping[Outcome, int]]) -> Counter[Outcome]:
    return sum(map(Counter, parts), Counter[Outcome]())


def grouped(pairs: Iterable[tuple[Key, Member]]) -> dict[Key, list[Member]]:
    groups: dict[Key, list[Member]] = {}
    for key, member in pairs:
        groups.setdefault(key, []).append(member)
    return groups
