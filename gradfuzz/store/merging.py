"""Adding up the summaries of several workers, or of several runs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from gradfuzz.store.summary import (
    FindingSummary,
    KernelSummary,
    LeftOutCalls,
    ModelSummary,
    OpSummary,
    Summary,
    TargetSummary,
)

Key = TypeVar("Key")


def merge_findings(findings: Iterable[FindingSummary]) -> list[FindingSummary]:
    """Each finding once, in its smallest case, the new ones first."""
    merged: list[FindingSummary] = []
    for finding in sorted(findings, key=_preference):
        same = next((kept for kept in merged if kept.is_same_finding(finding)), None)
        if same is not None:
            same.hits += finding.hits
            modules = dict.fromkeys([*(same.modules or ()), *(finding.modules or ())])
            same.modules = list(modules) or None
        else:
            merged.append(finding.model_copy())
    return sorted(merged, key=lambda finding: finding.order)


def _preference(finding: FindingSummary) -> tuple[object, ...]:
    """A failing finding never gives way to a warning."""
    rank = finding.symptom.rank if finding.symptom else (False, not finding.shrunk)
    is_excused = finding.status != "new", finding.warning, bool(finding.in_base)
    return *is_excused, rank, finding.elements


def merge_ops(parts: Iterable[OpSummary]) -> list[OpSummary]:
    merged: dict[str, OpSummary] = {}
    for part in parts:
        total = merged.setdefault(part.op, OpSummary(op=part.op, only_replayed=True))
        total.only_replayed &= part.only_replayed
        total.family = total.family or part.family
        total.built_in |= part.built_in
        total.cases += part.cases
        total.draws += part.draws
        total.seconds += part.seconds
        total.finding_seconds += part.finding_seconds
        total.reruns += part.reruns
        total.largest = max(total.largest, part.largest)
        total.wants_large |= part.wants_large
        total.wanted_settings = sorted({*total.wanted_settings, *part.wanted_settings})
        total.worst = max(total.worst, part.worst)
        total.outcomes = _added(total.outcomes, part.outcomes)
        total.asked = _added(total.asked, part.asked)
        total.obtained = _added(total.obtained, part.obtained)
        total.generated = _added(total.generated, part.generated)
        total.settings = _added(total.settings, part.settings)
        for name, outcomes in part.properties.items():
            total.properties[name] = _added(total.properties.get(name, {}), outcomes)
        for dtype, error in part.detectable.items():
            # A part may have met fewer of the gradients, so only the larger figure is safe.
            total.detectable[dtype] = max(error, total.detectable.get(dtype, error))
        total.dtypes = list(dict.fromkeys(total.dtypes + part.dtypes))
        total.formats = sorted({*total.formats, *part.formats})
        total.named_dtypes = list(dict.fromkeys(total.named_dtypes + part.named_dtypes))
        total.named_formats = sorted({*total.named_formats, *part.named_formats})
        total.notes = list(dict.fromkeys(total.notes + part.notes))
        total.kernels = merge_kernels(total.kernels + part.kernels)
        for cell in part.cells:
            if same := total.cell(cell.dtype, cell.format):
                same.outcomes = _added(same.outcomes, cell.outcomes)
            else:
                total.cells.append(cell.model_copy())
    return list(merged.values())


def merge_kernels(parts: Iterable[KernelSummary]) -> list[KernelSummary]:
    merged: dict[str, KernelSummary] = {}
    for part in parts:
        total = merged.setdefault(part.name, KernelSummary(name=part.name))
        total.package = total.package or part.package
        total.keys = sorted({*total.keys, *part.keys})
        total.reached = _added(total.reached, part.reached)
        total.warnings = part.warnings | total.warnings
    return list(merged.values())


def _added(first: Mapping[Key, int], second: Mapping[Key, int]) -> dict[Key, int]:
    return dict(Counter(first) + Counter(second))


def merge_left_out(entries: Iterable[LeftOutCalls]) -> list[LeftOutCalls]:
    counts: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        counts[entry.op, entry.reason] += entry.calls
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return [LeftOutCalls(op=op, calls=calls, reason=reason) for (op, reason), calls in ranked]


def _merge_models(models: list[ModelSummary]) -> ModelSummary | None:
    """Each run counts for itself, so a recording that two runs had counts twice."""
    if len(models) < 2:
        return next(iter(models), None)
    return ModelSummary(
        calls=sum(model.calls for model in models),
        compared=sum(model.compared for model in models),
        left_out=merge_left_out(entry for model in models for entry in model.left_out),
        min_coverage=max(model.min_coverage for model in models),
        part_fell_short=any(model.falls_short for model in models) or None,
        named_ops=sorted({op for model in models for op in model.named_ops or ()}) or None,
        written=all(model.written for model in models) or None,
    )


def merge_targets(targets: list[TargetSummary]) -> TargetSummary:
    """The whole counts as hardware only if every part does."""

    def joined(texts: Iterable[str | None]) -> str:
        return " + ".join(dict.fromkeys(filter(None, texts)))

    kinds = {target.kind for target in targets}
    names = {target.name for target in targets}
    packages = dict.fromkeys(package for target in targets for package in target.versions)
    return TargetSummary(
        name=joined(sorted(names if len(names) == 1 else kinds)),
        hardware=all(target.hardware for target in targets),
        interpreted=any(target.interpreted for target in targets),
        label=_joined_labels([target.label or target.name for target in targets]),
        chip=joined(target.chip for target in targets) or None,
        versions={p: joined(target.versions.get(p) for target in targets) for p in packages},
        dtypes=list(dict.fromkeys(dtype for target in targets for dtype in target.dtypes)),
        formats=sorted({format for target in targets for format in target.formats}),
        jit=all(target.jit for target in targets),
        always_aclop=sorted({op for target in targets for op in target.always_aclop}),
        options={name: value for target in targets for name, value in target.options.items()},
    )


def _joined_labels(labels: list[str]) -> str:
    """ "npu:0 (chip)" and "npu:1 (chip)" give "npu:0, npu:1 (chip)"."""
    names_by_details: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        name, bracket, details = label.partition(" (")
        names_by_details.setdefault(bracket + details, []).append(name)
    return " + ".join(", ".join(names) + details for details, names in names_by_details.items())


def merge_summaries(runs: list[Summary]) -> Summary:
    endings = {run.ending for run in runs} - {"complete"}
    span = max(run.finished for run in runs) - min(run.started for run in runs)
    timed = [run for run in runs if run.busy is not None and run.seconds > 0]
    busy_seconds = sum((run.busy or 0) * run.seconds for run in timed)
    busy = round(busy_seconds / sum(run.seconds for run in timed), 3) if timed else None
    # Runs side by side take no longer than the time they span.
    longest = max(span, *(run.seconds for run in runs))
    seconds = min(sum(run.seconds for run in runs), longest)
    return Summary(
        busy=busy,
        target=merge_targets([run.target for run in runs]),
        model=_merge_models([run.model for run in runs if run.model]),
        cases=sum(run.cases for run in runs),
        seconds=seconds,
        findings=merge_findings(finding for run in runs for finding in run.findings),
        seeds=list(dict.fromkeys(seed for run in runs for seed in run.seeds)),
        started=min(run.started for run in runs),
        finished=max(run.finished for run in runs),
        ending=max(endings, default="complete"),
        errors=list(dict.fromkeys(error for run in runs for error in run.errors)),
        misused=any(run.misused for run in runs),
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        no_longer_failing=sorted({issue for run in runs for issue in run.no_longer_failing}),
        ops=merge_ops(op for run in runs for op in run.ops),
        replayed=[entry for run in runs for entry in run.replayed],
        unreached=list(dict.fromkeys(name for run in runs for name in run.unreached)),
        lost_cells=list(dict.fromkeys(cell for run in runs for cell in run.lost_cells)),
        still_open=each_once(finding for run in runs for finding in run.still_open),
    )


def each_once(findings: Iterable[FindingSummary]) -> list[FindingSummary]:
    """Unlike `merge_findings` it keeps every case, since each has to pass by itself."""
    kept: dict[object, FindingSummary] = {}
    # Of two copies, the one that demands more passes comes last and stays.
    for finding in sorted(findings, key=lambda finding: finding.tries):
        case = finding.digest or finding.case
        kept[case, finding.platform, finding.kind, finding.result] = finding
    return list(kept.values())
