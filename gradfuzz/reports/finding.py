"""Turning what was found into a finding and its two files."""

from dataclasses import dataclass, field

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case
from gradfuzz.model.failure import Failure
from gradfuzz.model.op import BUILT_IN
from gradfuzz.reports.picture import picture_of
from gradfuzz.reports.script import script_for
from gradfuzz.reports.text import describe
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.needs import Needs
from gradfuzz.store.summary import FindingSummary
from gradfuzz.store.symptom import Symptom
from gradfuzz.targets.messages import Request
from gradfuzz.targets.spec import TargetInfo, TargetSpec


@dataclass(frozen=True)
class Found:
    """All that a finding's text and files are made from."""

    case: Case
    failure: Failure
    request: Request | None
    issue: KnownIssue | None = None
    symptom: Symptom | None = None
    # The case's other failures, which `keep --known` must accept too.
    others: tuple[Failure, ...] = ()
    # How it failed before it was shrunk.
    first: Failure | None = None
    needs: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    flaky: bool = False
    tries: int = 1


class Writer:
    def __init__(self, spec: TargetSpec, info: TargetInfo) -> None:
        self._spec, self._info = spec, info

    def write(self, found: Found) -> tuple[FindingSummary, dict[str, str]]:
        """The finding, and the text of its files by name."""
        case, failure, symptom, issue = found.case, found.failure, found.symptom, found.issue
        needs = (symptom and symptom.needs) or Needs()
        recorded = self._recorded(failure, needs=needs, flaky=found.flaky)
        recorded.also = sorted(symptom.also) if symptom else []
        recorded.tries = found.tries if found.tries > 1 else None
        # Those of its own kind are in `also`.
        others = [other for other in found.others if other.result not in recorded.also]
        recorded.others = [self._recorded(other) for other in others]
        recorded.own_op = case.op in BUILT_IN and not find_op(case.op).built_in
        file = CaseFile.of(case, finding=recorded)
        lines = {"needs": "; ".join(found.needs), "note": "; ".join(found.remarks)}
        wrong = found.first.wrong if found.first and not found.first.is_sampled else None
        finding = FindingSummary(
            op=case.op,
            kind=failure.kind,
            status="new" if issue is None else "known",
            case=f"{file.stem}.json",
            elements=case.elements,
            property=case.property_name,
            flaky=found.flaky,
            result=failure.result,
            script=f"{file.stem}.py",
            report=describe(file.case, failure, self._info.label, lines),
            replay_options=replay_options(self._spec),
            symptom=symptom,
            digest=file.digest,
            tries=found.tries,
            shrunk=bool(symptom and symptom.shrunk),
            issue=issue.id if issue else None,
            reason=issue.reason if issue else None,
            picture=None if wrong is None else picture_of(wrong),
        )
        request = found.request or Request(case.plain, {})
        script = script_for(
            file,
            request,
            failure,
            self._spec,
            self._info,
            tries=found.tries,
            replay_options=finding.replay_options,
        )
        return finding, {finding.case: file.text(), finding.script: script}

    def _recorded(
        self, failure: Failure, *, needs: Needs | None = None, flaky: bool = False
    ) -> Recorded:
        return Recorded(
            kind=failure.kind,
            result=failure.result,
            message=failure.message,
            target=self._info.kind,
            flaky=flaky,
            needs=needs or Needs(),
        )


def replay_options(target: TargetSpec) -> list[str]:
    """What `gradfuzz replay` needs to meet the same target again."""
    words = ["--target", target.name, *(["--chip", target.chip] if target.chip else [])]
    words += {True: ["--jit"], False: ["--no-jit"], None: []}[target.jit]
    for option, paths in (("--preload", target.preload), ("--op-file", target.op_files)):
        words += [word for path in paths for word in (option, str(path))]
    return words
