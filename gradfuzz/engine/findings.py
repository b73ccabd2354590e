"""Turning what was found into a finding and its two files."""

import hashlib
from dataclasses import dataclass

from gradfuzz.engine.bugs import Bug
from gradfuzz.model.case import Case
from gradfuzz.model.failure import Failure
from gradfuzz.reports.picture import picture_of
from gradfuzz.reports.script import script_for
from gradfuzz.reports.text import describe
from gradfuzz.store.casefile import CaseFile, Recorded
from gradfuzz.store.condition import Condition
from gradfuzz.store.known import KnownIssue
from gradfuzz.store.summary import Finding
from gradfuzz.targets.spec import TargetInfo, TargetSpec

_SIGNATURE_KEYS = {"dtypes", "mixed_dtypes", "formats", "strides", "given", "empty", "non_finite"}


def replay_options(target: TargetSpec) -> list[str]:
    """What `gradfuzz replay` needs to meet the same target again."""
    words = ["--target", target.name, *(["--chip", target.chip] if target.chip else [])]
    words += ["--jit"] if target.jit else []
    for option, paths in (("--preload", target.preload), ("--op-file", target.op_files)):
        words += [word for path in paths for word in (option, str(path))]
    return words


@dataclass
class Written:
    finding: Finding
    # Their text, by name.
    files: dict[str, str]


class Writer:
    def __init__(self, spec: TargetSpec, info: TargetInfo, *, imprecise_warns: bool) -> None:
        self._spec, self._info, self._imprecise_warns = spec, info, imprecise_warns

    def of_bug(self, bug: Bug) -> Written:
        remarks = ["flaky: it does not fail every time"] * bug.flaky
        remarks += ["not fully shrunk"] * (not bug.shrunk)
        written = self.of_case(
            bug.hit.sample.case,
            bug.hit.failure,
            needs=bug.needs.condition,
            also=sorted(bug.also - {bug.hit.failure.result}),
            flaky=bug.flaky,
            lines={"needs": "; ".join(bug.needs.phrases), "note": "; ".join(remarks)},
        )
        finding, first = written.finding, bug.first.failure
        finding.shrunk, finding.hits = bug.shrunk, bug.hits
        finding.after_cases, finding.after_seconds = bug.after_cases, bug.after_seconds
        finding.picture = None if first.wrong is None else picture_of(first.wrong)
        return written

    def of_case(
        self,
        case: Case,
        failure: Failure,
        *,
        issue: KnownIssue | None = None,
        needs: Condition | None = None,
        also: list[str] | None = None,
        flaky: bool = False,
        lines: dict[str, str] | None = None,
    ) -> Written:
        needs = needs or Condition()
        recorded = Recorded(
            kind=failure.kind,
            result=failure.result,
            message=failure.message,
            also=also or [],
            target=self._info.kind,
            flaky=flaky,
            needs=needs,
        )
        file = CaseFile.of(case, finding=recorded)
        switches = {
            name: sorted(map(str, values))
            for name, values in (needs.except_options or {}).items()
            if isinstance(values[0], bool | str)
        }
        identity = failure.signature, needs.model_dump(include=_SIGNATURE_KEYS), switches
        stem = file.stem
        finding = Finding(
            op=case.op,
            kind=failure.kind,
            status="new" if issue is None else "known",
            case=f"{stem}.json",
            elements=case.elements,
            flaky=flaky,
            warning=self._imprecise_warns and failure.kind == "imprecise",
            result=failure.result,
            script=f"{stem}.py",
            report=describe(file.case, failure, self._info.label, lines or {}),
            replay_options=replay_options(self._spec),
            signature=hashlib.sha256(repr(identity).encode()).hexdigest()[:12],
            issue=issue.id if issue else None,
            reason=issue.reason if issue else None,
        )
        script = script_for(
            file.case, failure, self._spec, self._info, flaky=flaky, name=finding.script
        )
        return Written(finding, {finding.case: file.text(), finding.script: script})
