"""Writing summaries so that they can be sent on: with no values of a model, and no local paths.

What is taken out of a finding goes into a private file beside the summary, from which
`Summary.read` puts it back.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gradfuzz.reports.local_paths import without_paths
from gradfuzz.reports.wording import without_numbers
from gradfuzz.store.files import write_atomically
from gradfuzz.store.needs import Extremes
from gradfuzz.store.summary import FindingSummary, PrivateFindings, Summary

_PATH_OPTIONS = ("--preload", "--op-file")
# Why a recorded call or a case file was refused, which may quote the value that is to blame.
_REFUSAL = re.compile(r"(?P<subject>Left out: \S+ [\d,]+: |.*?\.json: )(?P<reason>.*)", re.DOTALL)


def write_summary(path: Path, summary: Summary) -> None:
    private = PrivateFindings()
    shared = shareable(summary, path, private)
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
        if entry.own_values and not (entry.known or entry.status == "cannot run"):
            entry.detail = without_numbers(entry.detail)
    summary.notes = list(map(_without_quoted_values, summary.notes))
    summary.errors = list(map(_without_quoted_values, summary.errors))


def _take_out_own_values(finding: FindingSummary) -> None:
    if finding.report_without_values is None:
        return
    finding.report = finding.report_without_values
    finding.report_without_values = None
    if symptom := finding.symptom:
        needed = symptom.needs.min_magnitude if symptom.needs else None
        symptom.extremes = Extremes(symptom.extremes.non_finite, needed or 0.0)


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
