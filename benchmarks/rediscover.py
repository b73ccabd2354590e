"""Searches for each known bug from nothing, and says which of them come out as findings.

    python -m benchmarks.rediscover [ID ...]

Each op gets one `gradfuzz run --no-known` under each issue's own properties. Its findings are then
replayed with the known issues back on, which names them. Exits with 1 if a bug is missed, or a
finding matches no known issue.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT

from benchmarks.table import markdown_table
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, KnownIssue, read_known
from gradfuzz.store.summary import SUMMARY_FILE, Summary

CASES = 5000
# A search through a known slow path would take hours. Stopped, it reports what it has found.
_MOST_SECONDS = 900
FAST_TARGETS = ("cpu", "emulator", "decomp")


@dataclass(frozen=True)
class Outcome:
    findings: int
    recognised: set[str]
    unrecognised: list[str]


def _gradfuzz(command: str, out: Path) -> Summary:
    arguments = [sys.executable, "-m", "gradfuzz", *command.split(), "--out", str(out)]
    with subprocess.Popen(arguments, cwd=out.parent, stdout=PIPE, stderr=STDOUT, text=True) as run:
        try:
            output, _ = run.communicate(timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired:
            run.terminate()
            output, _ = run.communicate()
    if run.returncode not in (0, 1):
        sys.exit(f"gradfuzz {command} failed:\n{output}")
    return Summary.read(out / SUMMARY_FILE)


def _search(target: str, op: str, properties: str, seed: int, out: Path) -> Outcome:
    name = f"{target}-{op}-{properties}-{seed}"
    options = f"--target {target} --no-known --ops {op} --properties {properties}"
    options += f" --cases {CASES} --seed {seed}"
    found = _gradfuzz(f"run {options}", out / name).findings
    if not found:
        return Outcome(0, set(), [])
    cases = " ".join(f"{name}/{finding.case}" for finding in found)
    named = _gradfuzz(f"replay --target {target} {cases}", out / f"{name}-named").findings
    print(f"{target}, {op}, {properties}: {len(found)} findings", file=sys.stderr, flush=True)
    return Outcome(
        len(found),
        {finding.issue for finding in named if finding.issue},
        [finding.report for finding in named if not finding.issue],
    )


def _by_search(issues: list[KnownIssue]) -> dict[tuple[str, str, str], list[str]]:
    """The issues' ids, by the target, op and properties to look for them in."""
    searches = defaultdict(list)
    for issue in issues:
        if target := next((name for name in FAST_TARGETS if name in (issue.targets or ())), None):
            op = CaseFile.read(issue.case).op if issue.case else issue.ops[0]
            searches[target, op, ",".join(sorted(issue.properties))].append(issue.id)
    return dict(sorted(searches.items()))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ids", nargs="*", metavar="ID", help="default: all")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="gradfuzz runs at a time")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each run's findings here")
    options = parser.parse_args()
    issues = {issue.id: issue for issue in read_known([SHIPPED / KNOWN_FILE])}
    for unknown in set(options.ids) - issues.keys():
        parser.error(f"no known issue has the id {unknown!r}")
    searches = _by_search([issues[name] for name in options.ids or issues])
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        out = Path(options.out or scratch).resolve()
        out.mkdir(parents=True, exist_ok=True)
        outcomes = list(pool.map(lambda search: _search(*search, options.seed, out), searches))
    rows, missed, strangers = [], [], []
    for (search, ids), outcome in zip(searches.items(), outcomes, strict=True):
        absent = [name for name in ids if name not in outcome.recognised]
        rows.append([*search, len(ids), outcome.findings, ", ".join(absent)])
        missed += absent
        strangers += outcome.unrecognised
    sought = sum(map(len, searches.values()))
    print(markdown_table(["Target", "Op", "Properties", "Sought", "Findings", "Missed"], rows))
    print(f"\n{sought - len(missed)} of {sought} came out as findings with seed {options.seed}.")
    for report in strangers:
        print(f"\nMatches no known issue: {report}")
    return int(bool(missed or strangers))


if __name__ == "__main__":
    sys.exit(main())
