"""What was generated, for `--hypothesis-show-statistics`."""

from collections import Counter

from gradfuzz.reports.wording import counted
from gradfuzz.store.summary import Summary


def statistics_lines(summary: Summary) -> list[str]:
    lines = []
    for op in summary.ops:
        if not op.generated:
            continue
        by_property = Counter(
            {name: sum(counts.values()) for name, counts in op.properties.items()}
        )
        shares = ", ".join(f"{name} {count:,}" for name, count in by_property.most_common())
        lines.append(f"{op.op}: {counted(op.cases, 'case')} from {counted(op.draws, 'draw')}")
        lines += [f"  - Properties: {shares}", "  - Events:"]
        # A case that ran out of memory has its events, but is not among the cases compared.
        generated = max(op.cases, *op.generated.values())
        for event, count in sorted(op.generated.items()):
            lines.append(f"    * {count / generated:6.2%}, {event}")
    return lines
