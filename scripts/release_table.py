"""Which bug stands in which release, from the summaries of replaying each bug's case."""

from pathlib import Path

# Of the bugs that only some releases have, those that are not outright ones.
LESSER = {"Lost precision": {"npu-log-softmax-out-falls-back"}}
STANDS = "**yes**"


def table(summaries: dict[str, dict]) -> str:
    """Markdown, with a column for each release."""
    hit = {release: bugs_hit(summary) for release, summary in summaries.items()}
    everywhere = set.intersection(*hit.values())
    differing = set.union(*hit.values()) - everywhere
    groups = {"Outright bugs": differing.difference(*LESSER.values())}
    groups |= {title: differing & bugs for title, bugs in LESSER.items()}
    lines = []
    for title, bugs in groups.items():
        if bugs:
            lines += [row(title, *summaries), row(*["---"] * (1 + len(summaries)))]
            for bug in sorted(bugs):
                cells = [STANDS if bug in hit[r] else instead(bug, summaries[r]) for r in summaries]
                lines.append(row(f"`{bug}`", *cells))
            lines.append("")
    alike = f"Known issues that stand in each of {', '.join(summaries)}: {len(everywhere)}"
    return "\n".join([*lines, alike])


def bugs_hit(summary: dict) -> set[str]:
    """An entry for a bug's other symptom has the bug's id, then @ and what sets it apart."""
    return {f["issue"].partition("@")[0] for f in summary["findings"] if f["status"] == "known"}


def instead(bug: str, summary: dict) -> str:
    """What became of the case of a bug that did not show."""
    entry = next((e for e in summary["replayed"] if Path(e["path"]).stem == bug), None)
    if entry is None:
        return "not run"
    if entry["status"] == "cannot run":
        return "no (falls back)" if entry["detail"].endswith("fell back") else "not run"
    return "no" if entry["status"] == "passes" else "fails otherwise"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
