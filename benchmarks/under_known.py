"""Plants gross faults under each shipped known issue, to show that none of them hides one.

    python -m benchmarks.under_known [TARGET ...]

Each entry's stored case is replayed with every shipped entry in force, once for each fault. A fault
spoils only the results that the entry excuses, since any other would give it away. Where the entry
excuses no number, it spoils them all. It is hidden if the case then fails nothing and counts as
compared.

Exits with 0 if some faults were planted and none is hidden.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.table import markdown_table
from gradfuzz.engine.check import Checker
from gradfuzz.engine.purposes import REPLAY
from gradfuzz.engine.schedule import Clock
from gradfuzz.engine.verdict import Verdict
from gradfuzz.engine.workers import Workers
from gradfuzz.model.case import Case
from gradfuzz.model.dtypes import FLOATS, Array
from gradfuzz.model.failure import NUMERIC
from gradfuzz.model.pytorch import torch
from gradfuzz.run.local import launcher
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, KnownIssue, read_known
from gradfuzz.store.summary import COMPARED
from gradfuzz.store.validation import load_case
from gradfuzz.targets.messages import Reply
from gradfuzz.targets.spec import TargetSpec
from gradfuzz.targets.target import Target

TARGETS = ("emulator", "cpu", "decomp", "inductor")
FAULTS: dict[str, Callable[[Array], Array]] = {
    "negated": lambda values: -values,
    "doubled": lambda values: values * 2,
    "constant": lambda values: np.full_like(values, 7),
}
# "No effect" is for a case that ends in an error, or whose results the fault leaves as they were.
ENDINGS = ("found", "not compared", "no effect", "hidden")
# A busy machine must not be taken for a hang.
_TIMEOUT_SECONDS = 120.0


@dataclass
class Planted:
    """The fault that the target under test has at present."""

    fault: Callable[[Array], Array] | None = None
    # The results that it spoils. None stands for all.
    results: set[str] | None = None
    has_had_effect: bool = False

    def into(self, target: Target) -> Target:
        collect = target.collect
        if not target.spec.reference:
            target.collect = lambda timeout: self._spoil(collect(timeout))  # type: ignore[method-assign]
        return target

    def _spoil(self, reply: Reply) -> Reply:
        results = dict(reply.results)
        for name, result in reply.results.items():
            is_chosen = self.results is None or name in self.results
            if self.fault and is_chosen and result and result[0] in FLOATS:
                dtype, values = result
                spoilt = np.asarray(self.fault(values))
                self.has_had_effect |= not np.array_equal(spoilt, values, equal_nan=True)
                results[name] = dtype, spoilt
        return replace(reply, results=results)


def endings_under(
    issue: KnownIssue, issues: list[KnownIssue], workers: Workers, planted: Planted
) -> Iterator[tuple[str, str]]:
    """Each fault's name, and what came of it. There are none if the case does not show here."""
    assert issue.case is not None
    case = load_case(issue.case).case
    planted.fault = None
    verdict, _ = _replay(case, issues, workers)
    excused = [failure for failure, excusing in verdict.issues.items() if excusing is issue]
    if not excused:
        return
    planted.results = {failure.result for failure in excused if failure.kind in NUMERIC} or None
    for name, fault in FAULTS.items():
        planted.fault = fault
        planted.has_had_effect = False
        verdict, is_compared = _replay(case, issues, workers)
        if not planted.has_had_effect:
            yield name, "no effect"
        elif verdict.unexcused:
            yield name, "found"
        else:
            yield name, "hidden" if is_compared else "not compared"


def _replay(case: Case, issues: list[KnownIssue], workers: Workers) -> tuple[Verdict, bool]:
    """The verdict, and whether the run's counts have it as compared."""
    checker = Checker(workers, issues)
    verdict = checker.check(case, REPLAY)
    if checker.known.why_avoided(case):
        # It may have corrupted memory.
        workers.refresh()
    outcomes = checker.tallies[case.op].by_property[case.property_name]
    return verdict, any(outcomes[outcome] for outcome in COMPARED)


def _endings_on(target: str, issues: list[KnownIssue]) -> dict[str, dict[str, str]]:
    """By entry and fault."""
    endings: dict[str, dict[str, str]] = {}
    waiting = [issue for issue in issues if issue.case and target in (issue.targets or TARGETS)]
    # Some cases take the aclop route only with JIT on, and some show only on the 950.
    variants = [(None, None), (None, True), ("Ascend950", None)]
    for chip, jit in variants if target == "emulator" else variants[:1]:
        planted = Planted()
        clock = Clock()
        # Without a preload, `same_as` would take the target for the stock one, and not ask.
        spec = TargetSpec(target, chip, jit=jit, preload=(SHIPPED / "__init__.py",)).resolved()
        with launcher(clock) as launch:

            def launch_faulty(spec: TargetSpec, planted: Planted = planted) -> Target:
                return planted.into(launch(spec))

            workers = Workers(spec, launch_faulty, clock, timeout=_TIMEOUT_SECONDS)
            for issue in waiting:
                if not endings.get(issue.id):
                    endings[issue.id] = dict(endings_under(issue, issues, workers, planted))
    return endings


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: {TARGETS}")
    targets = parser.parse_args(arguments).targets or TARGETS
    for unknown in set(targets) - set(TARGETS):
        parser.error(f"{unknown!r} is not one of {', '.join(TARGETS)}")
    issues = read_known([SHIPPED / KNOWN_FILE])
    rows: list[list[object]] = []
    total: Counter[str] = Counter()
    for target in targets:
        endings = _endings_on(target, issues)
        counts: Counter[str] = Counter()
        for name, by_fault in endings.items():
            counts.update(by_fault.values())
            if not by_fault:
                print(f"Left out: the case of {name} does not show it on {target}.")
            if hidden := [fault for fault, ending in by_fault.items() if ending == "hidden"]:
                print(f"HIDDEN by {name} on {target}: {', '.join(hidden)}")
        entries = sum(map(bool, endings.values()))
        rows.append([target, entries, *(counts[ending] for ending in ENDINGS)])
        total += counts
    print(markdown_table(["Target", "Entries", *map(str.capitalize, ENDINGS)], rows))
    return int(bool(total["hidden"]) or not total["found"] + total["not compared"])


if __name__ == "__main__":
    # The worker needs the other core.
    torch.set_num_threads(1)
    sys.exit(main())
