"""What a run's status means. Every front end and report asks here, and nothing else decides it.

Status 0 needs evidence: a run is green only if nothing below can be said against it.
"""

from typing import NamedTuple

from gradfuzz.store.summary import OpSummary, Outcome, Summary

GREEN, FOUND, MISUSED, INCOMPLETE = range(4)
# Why an op may go uncompared in a green run: the target or a known issue said so, no chosen
# property applies, it cannot take --shape and was not asked for by name, or it has no bound.
_EXCUSES: tuple[Outcome, ...] = ("unsupported", "fallback", "not-emulated", "garbage")
_EXCUSES_FOR_ALL_DTYPES: tuple[Outcome, ...] = ("absent", "not-applicable", "unfit-shape")


class ExitStatus(NamedTuple):
    status: int
    # Why the status is 2 or 3.
    cause: str = ""


def exit_status_of(summary: Summary) -> ExitStatus:
    if summary.errors:
        return ExitStatus(MISUSED if summary.misused else INCOMPLETE, summary.errors[0])
    if summary.new_findings or summary.lost_cells:
        return ExitStatus(FOUND)
    if summary.model and summary.model.falls_short:
        if summary.model.has_uncounted_calls:
            return ExitStatus(INCOMPLETE, "compiled code makes the share compared unknown")
        least = summary.model.min_coverage
        return ExitStatus(INCOMPLETE, f"less was compared than --min-coverage {least:g}")
    # A replayed case is asked for by name, so its pass counts even where it proves little.
    replayed = any(entry.status != "cannot run" for entry in summary.replayed)
    if not (replayed or any(op.compared for op in summary.ops)):
        return ExitStatus(INCOMPLETE, "nothing was compared")
    if formats := summary.formats_never_obtained:
        named = "formats" if len(formats) > 1 else "format"
        return ExitStatus(INCOMPLETE, f"{named} {', '.join(map(str, formats))} never obtained")
    if missed := unaccounted_ops(summary):
        return ExitStatus(INCOMPLETE, f"not compared: {', '.join(missed)}")
    if summary.unreached:
        return ExitStatus(INCOMPLETE, f"not run: {', '.join(summary.unreached)}")
    return ExitStatus(GREEN)


def unaccounted_ops(summary: Summary) -> list[str]:
    """A model's calls that are left out have their reasons, and count against --min-coverage."""
    left_out: set[str] = set()
    if model := summary.model:
        left_out = {entry.op for entry in model.left_out} - set(model.named_ops or ())
    return [
        op.op
        for op in summary.searched_ops
        if is_unaccounted_for(op) and (op.op not in left_out or op.outcomes.get("not-recorded"))
    ]


def is_unaccounted_for(op: OpSummary) -> bool:
    """Whether an op was not compared, though the target gave no reason for some dtype."""
    if op.compared or any(op.outcomes.get(outcome) for outcome in _EXCUSES_FOR_ALL_DTYPES):
        return False
    met = {outcome for outcome, count in op.outcomes.items() if count}
    if "no-bound" in met and met <= {"no-bound", *_EXCUSES}:
        return False
    excused = {cell.dtype for cell in op.cells if any(map(cell.outcomes.get, _EXCUSES))}
    is_excused = bool(excused) and excused >= set(op.dtypes)
    return not is_excused
