"""Writing summaries so that they can be sent on: with no values of a model, and no local paths.

What is taken out of a finding goes into a private file beside the summary, from which
`Summary.read` puts it back.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gradfuzz.model.subscripts import without_data
from gradfuzz.reports.local_paths import without_paths
from gradfuzz.reports.wording import EXPLANATIONS, without_numbers
from gradfuzz.store.files import write_atomically
from gradfuzz.store.merging import merge_left_out
from gradfuzz.store.needs import Extremes
from gradfuzz.store.summary import FindingSummary, PrivateFindings, Replayed, Summary, by_cause

_PATH_OPTIONS = ("--preload", "--op-file")
# Why a recorded call or a case file was refused, which may quote the value that is to blame.
# Notes that begin with "Left out" are in the summaries of 0.1.0.
_REFUSAL = re.compile(r"(?P<subject>Left out: \S+ [\d,]+: |.*?\.json: )(?P<reason>.*)", re.DOTALL)
# An op's note that goes on in the target's own words. It may begin with a property's name.
_QUOTING_NOTE = re.compile(
    rf"(\w+: )?({EXPLANATIONS['unsupported']}|{EXPLANATIONS['out-of-memory']})".format("", "")
)
# The lines of a report that hold no values. An operand's values follow its layout after two spaces.
_PLAIN_LINE = re.compile(r"  (needs|note|property) .*")
_LAYOUT = re.compile(r"  \S+ +(b?float\d+|u?int\d+|bool) \([\d, ]*\)( \S+)*")


def write_summary(path: Path, summary: Summary) -> None:
    private = PrivateFindings()
    shared = shareable(summary, path, private)
    shared.findings = by_cause(shared.findings)
    write_with_private(path, shared, private)


def write_with_private(path: Path, shared: BaseModel, private: PrivateFindings) -> None:
    if private.findings:
        _write_json(PrivateFindings.beside(path), private)
    else:
        PrivateFindings.beside(path).unlink(missing_ok=True)
    _write_json(path, shared)


def shareable(summary: Summary, path: Path, private: PrivateFindings) -> Summary:
    """The copy to write to `path`. The findings that it changes are added to `private`."""
    shared = summary.model_copy(deep=True)
    _take_out_values(shared)
    for entry in shared.replayed:
        entry.path = _from_here(entry.path)
    shared.unreached = list(map(_from_here, shared.unreached))
    for finding in shared.all_findings:
        finding.replay_options = list(map(_from_here, finding.replay_options))
    # One file of each folder is enough to make that folder known. A stored name may be no path.
    files = {file.parent: file for file in (path, *_files_named(summary)) if "\0" not in str(file)}
    _take_out_paths(shared, list(files.values()))
    for whole, finding in zip(summary.all_findings, shared.all_findings, strict=True):
        if finding.symptom and finding.report != whole.report:
            # These come from the report's message, and would spell out what was taken from that.
            words = finding.symptom.words.split()
            finding.symptom.words = " ".join(word for word in words if word in finding.report)
        private.keep(whole, shared=finding)
    return shared


def _take_out_values(summary: Summary) -> None:
    for finding in summary.all_findings:
        _take_out_own_values(finding)
    for entry in summary.replayed:
        entry.detail = _detail_without_values(entry)
    for op in summary.ops:
        op.notes = list(dict.fromkeys(map(_note_without_values, op.notes)))
    if summary.model:
        for left_out in summary.model.left_out:
            left_out.reason = without_numbers(left_out.reason)
        summary.model.left_out = merge_left_out(summary.model.left_out)
    summary.notes = list(map(_without_quoted_values, summary.notes))
    summary.errors = list(map(_without_quoted_values, summary.errors))


def _take_out_own_values(finding: FindingSummary) -> None:
    if finding.report_without_values is not None:
        finding.report = finding.report_without_values
    elif finding.unscreened:
        finding.report = _older_report_without_values(finding.report)
    else:
        return
    finding.report_without_values = None
    finding.unscreened = None
    if symptom := finding.symptom:
        needed = symptom.needs.min_magnitude if symptom.needs else None
        symptom.extremes = Extremes(symptom.extremes.non_finite, needed or 0.0)
        symptom.outline = replace(symptom.outline, options=without_data(symptom.outline.options))


def _older_report_without_values(report: str) -> str:
    """From its text alone, since its op may be gone. The title and the call come first."""
    lines = report.split("\n")
    return "\n".join([*lines[:2], *map(_line_without_values, lines[2:])])


def _line_without_values(line: str) -> str:
    if _PLAIN_LINE.fullmatch(line):
        return line
    layout = _LAYOUT.match(line)
    return layout[0] if layout else without_numbers(line)


def _detail_without_values(entry: Replayed) -> str:
    # An entry of 0.1.0 has no digest, and does not say whose case it was.
    may_be_own = entry.own_values or not entry.digest
    if entry.known or not may_be_own:
        return entry.detail
    if entry.status != "cannot run":
        return without_numbers(entry.detail)
    reason, colon, targets_words = entry.detail.partition(": ")
    return reason + colon + without_numbers(targets_words)


def _note_without_values(note: str) -> str:
    """A note does not say which case it is about, so any may be about a model's."""
    return without_numbers(note) if _QUOTING_NOTE.match(note) else note


def _without_quoted_values(text: str) -> str:
    refusal = _REFUSAL.fullmatch(text)
    return refusal["subject"] + without_numbers(refusal["reason"]) if refusal else text


def _from_here(word: str) -> str:
    """A path within the present folder stays of use, once it is relative."""
    path = Path(word)
    here = Path.cwd()
    # Relative to the root, where a container often starts, a path would hide nothing.
    is_within = path.is_relative_to(here) and here != Path(here.root)
    return str(path.relative_to(here)) if is_within else word


def _files_named(summary: Summary) -> Iterator[Path]:
    yield from (Path(entry.path) for entry in summary.replayed)
    yield from map(Path, summary.unreached)
    for finding in summary.all_findings:
        options = finding.replay_options
        yield from (Path(value) for flag, value in pairwise(options) if flag in _PATH_OPTIONS)


def _take_out_paths(value: Any, files: list[Path]) -> Any:
    """From every text in it, so that no field can be forgotten. A model is edited in place."""
    if isinstance(value, str) and "/" in value:
        return without_paths(value, files)
    if isinstance(value, list):
        return [_take_out_paths(item, files) for item in value]
    if isinstance(value, dict):
        return {key: _take_out_paths(item, files) for key, item in value.items()}
    if isinstance(value, BaseModel) and not value.model_config.get("frozen"):
        for name, field in value:
            setattr(value, name, _take_out_paths(field, files))
    return value


def _write_json(path: Path, model: BaseModel) -> None:
    # pydantic's own encoder refuses the surrogates that stand for undecodable bytes in a path.
    write_atomically(path, json.dumps(model.model_dump(exclude_none=True), indent=1) + "\n")
