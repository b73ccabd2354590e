"""What a run under --like says of the model's calls: the share compared, and why not the rest."""

from gradfuzz.reports.wording import counted, grouped, listed, percent_compared
from gradfuzz.store.summary import LeftOutCalls, Summary

# In brief, the rarer reasons are counted.
_MOST_REASONS = 6
_MOST_OPS_NAMED = 20


def share_compared(summary: Summary) -> str:
    """Empty for a run without --like."""
    model = summary.model
    if model is None:
        return ""
    given = "the written cases" if model.written else "the model's calls"
    calls = counted(model.calls, _noun(summary))
    return f"Compared {percent_compared(model)} of {given}: {model.compared:,} of {calls}"


def calls_left_out(summary: Summary, *, brief: bool = False) -> list[str]:
    """One entry for each reason, the commonest first."""
    left_out = summary.model.left_out if summary.model else []
    by_reason = grouped((entry.reason, entry) for entry in left_out)
    groups = sorted(by_reason.values(), key=_calls, reverse=True)
    shown = groups[: _MOST_REASONS if brief else None]
    lines = []
    for entries in shown:
        ops = [f"{entry.op} {entry.calls:,}" for entry in entries]
        named = listed(ops, brief=brief, most=_MOST_OPS_NAMED) if ops[1:] else entries[0].op
        lines.append(f"{counted(_calls(entries), _noun(summary))} ({named}): {entries[0].reason}")
    if rest := groups[len(shown) :]:
        calls = counted(sum(map(_calls, rest)), _noun(summary))
        lines.append(f"{calls} for {counted(len(rest), 'rarer reason')}")
    return lines


def _noun(summary: Summary) -> str:
    return "case" if summary.model and summary.model.written else "call"


def _calls(entries: list[LeftOutCalls]) -> int:
    return sum(entry.calls for entry in entries)
