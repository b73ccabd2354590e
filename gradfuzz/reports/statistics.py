"""What was generated, for `--hypothesis-show-statistics`."""

from collections import Counter

from gradfuzz.reports.wording import counted
from gradfuzz.store.summary import Summary


def statistics_lines(summary: Summary) -> list[str]:
    lines = []
    for op in (op for op in summary.ops if op.generated):
        by_property = {name: sum(outcomes.values()) for name, outcomes in op.properties.items()}
        shares = ", ".join(
            f"{name} {count:,}" for name, count in Counter(by_property).most_common()
        )
        lines += [f"{op.op}: {counted(op.cases, 'case')} from {counted(op.draws, 'draw')}"]
        lines += [f"  - Properties: {shares}", "  - Events:"]
        lines += [
            f"    * {n / op.cases:6.2%}, {event}" for event, n in sorted(op.generated.items())
        ]
    return lines
