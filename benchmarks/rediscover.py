"""Searches for each outright bug of the fast targets from nothing.

    python -m benchmarks.rediscover [ID ...]

A search is told an op and a property. It draws the usual cases, and runs no stored one. A bug is
found when a case fails unexcused, fails again in a fresh worker, and matches the first entry of the
bug's row in docs/findings.md and no entry of another row. The bugs of one op and property share a
search, which ends at the last find, and nothing is shrunk.

Exits with 0 if every bug is found and nothing unknown is. A miss, or a run cut short, gives 1.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from benchmarks.causes import OUTRIGHT, read_causes
from benchmarks.table import markdown_table
from gradfuzz.catalog import find_op, find_property
from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.reproducer import Reproducer
from gradfuzz.engine.schedule import Clock, StoppedError
from gradfuzz.engine.search import Search
from gradfuzz.engine.seeds import source_for
from gradfuzz.engine.sources import support_of
from gradfuzz.engine.workers import Workers
from gradfuzz.model.pytorch import torch
from gradfuzz.reports.text import describe
from gradfuzz.run.local import launcher
from gradfuzz.run.progress import stop_on_signals
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, KnownIssue, read_known
from gradfuzz.targets.spec import TargetSpec

# By the prefix of an entry's id.
FAST_TARGETS = {"npu": "emulator", "torch": "cpu", "decomp": "decomp"}
# For one search. Most end within a hundred.
CASES = 20_000
# The same for every op. Larger cases would take most of the time.
MOST_ELEMENTS = 4096
# A busy machine must not be taken for a hang.
_TIMEOUT_SECONDS = 90.0


@dataclass
class Quest:
    """One search, and what has come of it."""

    target: str
    op: str
    property_name: str
    sought: list[str]
    # By id: after how many cases.
    found: dict[str, int] = field(default_factory=dict)
    # The reports of failures that no known issue matches.
    strangers: list[str] = field(default_factory=list)
    cases: int = 0
    jit: bool = False

    @property
    def missing(self) -> list[str]:
        return [name for name in self.sought if name not in self.found]


def pursue(quest: Quest, workers: Workers, issues: list[KnownIssue], seed: int, cases: int) -> None:
    """A search in which the entries of the bugs that are sought excuse and avoid nothing."""
    rows = {name: cause.entries for cause in read_causes() for name in cause.entries}
    wanted_ids = {name for first in quest.sought for name in rows[first]}
    wanted = [issue for issue in issues if issue.id in wanted_ids]
    checker = Checker(workers, [issue for issue in issues if issue.id not in wanted_ids])
    op = find_op(quest.op)
    source = source_for(op, support_of(op, workers.info), f"{seed}/0/{op.name}", MOST_ELEMENTS)
    search = Search(checker, source, [find_property(quest.property_name)], [])
    workers.refresh()
    for _ in search.cases(cases):
        quest.cases = search.tally.summary.cases
        for finding in list(checker.findings.new):
            recurs, matches = _matches_of(finding, checker, wanted)
            firsts = {rows[name][0] for name in matches}
            if not matches:
                quest.strangers.append(describe(finding.case, finding.failure, quest.target, {}))
            elif recurs and len(firsts) == 1 and firsts <= matches:
                (found,) = firsts
                quest.found.setdefault(found, quest.cases)
                its_issues = [issue for issue in wanted if issue.id in rows[found]]
                checker.known.use([*checker.known.issues, *its_issues])
        checker.findings.new.clear()
        if not quest.missing:
            return


def _matches_of(
    finding: Finding, checker: Checker, issues: list[KnownIssue]
) -> tuple[bool, set[str]]:
    """Whether it fails again in a fresh worker, and the ids of the issues that it matches."""
    reproducer = Reproducer(checker, finding)
    again = reproducer.confirm(finding.case, None)
    verdict = again or finding.verdict
    failure = reproducer.failure_in(verdict) or finding.failure
    matches = set()
    for issue in issues:
        alone = KnownIssues([issue], checker.check, checker.workers, checker.references, print)
        if alone.issue_for(verdict, failure):
            matches.add(issue.id)
    return again is not None, matches


def quests_for(issues: list[KnownIssue]) -> list[Quest]:
    """Of a bug's stored case, only its op, its property and whether it needs JIT are taken."""
    sought = defaultdict(list)
    for issue in issues:
        target = FAST_TARGETS[issue.id.partition("-")[0]]
        assert issue.case is not None, f"{issue.id} has no case"
        stored = CaseFile.read(issue.case)
        jit = bool(issue.aclop) and not stored.case.private_formats
        sought[target, stored.op, stored.property_name, jit].append(issue.id)
    return [Quest(*key, names, jit=jit) for (*key, jit), names in sorted(sought.items())]


def outright_bugs() -> list[str]:
    firsts = [cause.entries[0] for cause in read_causes() if cause.category == OUTRIGHT]
    return [name for name in firsts if not name.startswith("inductor-")]


def _shows_on_this_processor(issue: KnownIssue) -> bool:
    needed = issue.cpu_capabilities
    if needed and torch.backends.cpu.get_cpu_capability() not in needed:
        print(f"Left out: {issue.id} needs a processor with {' or '.join(needed)}.")
        return False
    return True


def _pursue_all(quests: list[Quest], issues: list[KnownIssue], seed: int, cases: int) -> None:
    clock = Clock()
    with suppress(StoppedError), stop_on_signals(clock.request_stop):
        for target, jit in dict.fromkeys((quest.target, quest.jit) for quest in quests):
            with launcher(clock) as launch:
                spec = TargetSpec(target, jit=jit or None).resolved()
                workers = Workers(spec, launch, clock, timeout=_TIMEOUT_SECONDS)
                for quest in (q for q in quests if (q.target, q.jit) == (target, jit)):
                    pursue(quest, workers, issues, seed, cases)
                    progress = f"{len(quest.found)} of {len(quest.sought)} in {quest.cases} cases"
                    print(
                        f"{target}, {quest.op}, {quest.property_name}: {progress}", file=sys.stderr
                    )


def _rows(quests: list[Quest]) -> Iterator[list[object]]:
    for quest in quests:
        for name in quest.sought:
            after = quest.found.get(name, "missed" if quest.cases else "not reached")
            yield [name, quest.target, quest.op, quest.property_name, after]


def conclude(quests: list[Quest], seed: int, seconds: float) -> int:
    print(markdown_table(["Bug", "Target", "Op", "Property", "Cases"], list(_rows(quests))))
    strangers = [report for quest in quests for report in quest.strangers]
    for report in strangers:
        print(f"\nMatches no known issue: {report}")
    found, sought = sum(len(q.found) for q in quests), sum(len(q.sought) for q in quests)
    cases = sum(quest.cases for quest in quests)
    print(f"\nFound {found} of {sought} with seed {seed}: {cases:,} cases in {seconds:.0f} s.")
    return int(not sought or found < sought or bool(strangers))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ids", nargs="*", metavar="ID", help="a row's first entry; default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=CASES, help="the most for one search")
    options, bugs = parser.parse_args(arguments), outright_bugs()
    for unknown in set(options.ids) - set(bugs):
        parser.error(f"{unknown!r} is not the first entry of an outright bug of a fast target")
    issues, began = read_known([SHIPPED / KNOWN_FILE]), time.monotonic()
    by_id = {issue.id: issue for issue in issues}
    sought = [by_id[name] for name in dict.fromkeys(options.ids or bugs)]
    quests = quests_for(list(filter(_shows_on_this_processor, sought)))
    _pursue_all(quests, issues, options.seed, options.cases)
    return conclude(quests, options.seed, time.monotonic() - began)


if __name__ == "__main__":
    # The worker needs the other core.
    torch.set_num_threads(1)
    sys.exit(main())
