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
from gradfuzz.engine.bench import Bench, Shared
from gradfuzz.engine.bugs import Bug, Bugs, Hit
from gradfuzz.engine.clock import Clock, StoppedError
from gradfuzz.engine.device import Judge
from gradfuzz.engine.examiner import Examiner
from gradfuzz.engine.known import KnownIssues
from gradfuzz.engine.reproducer import Reproducer
from gradfuzz.engine.sampler import Sampler, support_of
from gradfuzz.engine.search import Search
from gradfuzz.engine.supply import Supply
from gradfuzz.engine.verdict import Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.failure import Failure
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


class _AllFoundError(Exception):
    pass


class _Excuses(KnownIssues):
    """The known issues, less the bugs that are still sought."""

    def __init__(self, issues: list[KnownIssue], judge: Judge, quest: Quest) -> None:
        super().__init__(issues, judge, print)
        self._all, self._quest = self.issues, quest
        self._rows = {name: cause.entries for cause in read_causes() for name in cause.entries}
        # The sought bug that each failure since the last examination matches.
        self.matched: dict[Failure, str] = {}
        self.update()

    def update(self) -> None:
        """What is sought is not avoided either."""
        wanted = {name for first in self._quest.missing for name in self._rows[first]}
        self.issues = [issue for issue in self._all if issue.id not in wanted]
        self._wanted = [issue for issue in self._all if issue.id in wanted]
        self.matched.clear()

    def issue_for(self, verdict: Verdict, failure: Failure) -> KnownIssue | None:
        if other := super().issue_for(verdict, failure):
            return other
        matching = [issue for issue in self._wanted if self._matches(issue, verdict, failure)]
        firsts = {self._rows[issue.id][0] for issue in matching}
        if len(firsts) == 1 and firsts <= {issue.id for issue in matching}:
            self.matched[failure] = firsts.pop()
            return None
        # It is known, but does not single out one bug.
        return next(iter(matching), None)


class _Confirmer(Examiner):
    """Confirms each failure, and then forgets it."""

    def __init__(self, bench: Bench, excuses: _Excuses, quest: Quest) -> None:
        super().__init__(bench)
        self._excuses, self._quest = excuses, quest

    def reconsider(self, bug: Bug, hit: Hit) -> None:
        pass

    def catch_up(self, op: str, *, shrink: bool = True) -> None:
        quest, bugs = self._quest, self._bugs.found
        if not bugs:
            return
        for first in [bug.first for bug in bugs]:
            name = self._excuses.matched.get(first.failure)
            if name is None:
                quest.strangers.append(describe(first.case, first.failure, quest.target, {}))
            elif name in quest.missing:
                again = Reproducer(self._bench, first).confirm(first.case)
                if again and self._excuses.matched.get(again.failure) == name:
                    quest.found[name] = self._bench.tally.summary.cases
        bugs.clear()
        self._excuses.update()
        if not quest.missing:
            raise _AllFoundError


def pursue(
    quest: Quest, judge: Judge, clock: Clock, issues: list[KnownIssue], seed: int, cases: int
) -> None:
    op, workers, excuses = find_op(quest.op), judge.workers, _Excuses(issues, judge, quest)
    workers.refresh()
    shared = Shared(clock, judge, excuses, Bugs(lambda ops: None), {}, imprecise_warns=False)
    sampler = Sampler(op, support_of(op, workers.info), f"{seed}/0/{op.name}", MOST_ELEMENTS)
    supply = Supply(sampler, workers.pace, clock, {}, {})
    search = Search(op, shared, sampler, [find_property(quest.property_name)], supply)
    search.examiner = _Confirmer(search.bench, excuses, quest)
    try:
        with suppress(_AllFoundError):
            search.run(cases=cases)
    finally:
        quest.cases = search.tally.summary.cases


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
                judge = Judge(Workers(spec, launch, clock, timeout=_TIMEOUT_SECONDS), clock)
                for quest in (q for q in quests if (q.target, q.jit) == (target, jit)):
                    pursue(quest, judge, clock, issues, seed, cases)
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
