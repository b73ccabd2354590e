"""junit.xml, for CI systems that list tests."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gradfuzz.reports import wording
from gradfuzz.reports.changes import Changes
from gradfuzz.reports.gaps import gaps
from gradfuzz.reports.model import calls_left_out, share_compared
from gradfuzz.reports.sensitivity import loose_bounds, sensitivity_of
from gradfuzz.reports.wording import one_line, printable
from gradfuzz.store.exit_status import FOUND
from gradfuzz.store.summary import COMPARED, OpSummary, Summary

JUNIT_FILE = "junit.xml"


def render_junit(summary: Summary, folder: Path, changes: Changes | None = None) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"gradfuzz on {wording.target(summary)}")
    _add_properties(suite, summary)
    _add_run(suite, summary)
    _add_ops(suite, summary, folder)
    for known in wording.known_issues(summary):
        test = _add_test(suite, "known", known.issue)
        _add_result(test, "skipped", known.line, known.reason)
    for entry in summary.replayed:
        test = _add_test(suite, "replay", entry.path)
        if entry.status != "passes":
            excused = entry.known or entry.warning or entry.status == "cannot run"
            _add_result(test, "skipped" if excused else "failure", wording.replay_result(entry))
    for loss in summary.lost_cells:
        test = _add_test(suite, "support", loss)
        _add_result(test, "failure", f"no longer supported: {loss}")
    for finding, line in zip(summary.still_open, wording.still_open(summary, folder), strict=True):
        test = _add_test(suite, "open", finding.case)
        _add_result(test, "skipped", f"not retested: {line}")
    remarks = [share_compared(summary), *calls_left_out(summary)] if summary.model else []
    if changes is not None:
        remarks += [changes.tally, changes.upgrade, *changes.entries]
    remarks += [
        *map(wording.finding_title, summary.warnings),
        *gaps(summary),
        *loose_bounds(summary),
        *wording.no_longer_failing(summary),
        *wording.notes(summary),
        wording.headline(summary),
    ]
    SubElement(suite, "system-out").text = printable("\n".join(remarks))
    suite.set("time", f"{summary.seconds:.3f}")
    suite.set("tests", str(len(suite.findall("testcase"))))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase[{tag}]"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_properties(suite: Element, summary: Summary) -> None:
    properties = SubElement(suite, "properties")
    facts = {
        "target": wording.target(summary),
        "hardware": str(summary.target.hardware).lower(),
        "seeds": " ".join(map(str, summary.seeds)),
    }
    for name, value in (summary.target.versions | facts).items():
        SubElement(properties, "property", name=one_line(name), value=one_line(value))


def _add_run(suite: Element, summary: Summary) -> None:
    """A test for the run itself, so that one that failed or was cut short never looks whole."""
    if wording.status(summary) > FOUND:
        test = _add_test(suite, "run", "run")
        _add_result(test, "error", wording.headline(summary), "\n".join(summary.errors))
    elif summary.ending != "complete":
        test = _add_test(suite, "run", "run")
        _add_result(test, "skipped", wording.headline(summary))


def _add_ops(suite: Element, summary: Summary, folder: Path) -> None:
    # Every op that shows a finding is a failing test, also where several share its cause.
    failing = [finding for finding in summary.findings if finding.fails_the_run]
    ops = {finding.op: OpSummary(op=finding.op) for finding in failing}
    ops |= {op.op: op for op in summary.ops}
    for name, op in sorted(ops.items()):
        test = _add_test(suite, "ops", name, op.seconds)
        findings = [finding for finding in failing if finding.op == name]
        for number, finding in enumerate(findings, 1):
            # Jenkins and Azure DevOps show only the first failure of a test.
            own = test if number == 1 else _add_test(suite, "ops", f"{name} (finding {number})")
            text = wording.finding_text(finding, folder)
            _add_result(own, "failure", wording.finding_title(finding), text)
        if not findings and not op.compared:
            why = f"not compared ({wording.why_not_compared(op)})"
            _add_result(test, "skipped", why, "\n".join(op.notes))
        elif evidence := _evidence(op):
            SubElement(test, "system-out").text = printable(evidence)


def _evidence(op: OpSummary) -> str:
    """What the coverage table says of an op, but for its dtypes and formats."""
    compared = [
        f"{name} {sum(outcomes.get(outcome, 0) for outcome in COMPARED):,}"
        for name, outcomes in op.properties.items()
    ]
    parts = {"cases compared": ", ".join(compared), "smallest detectable error": sensitivity_of(op)}
    return "\n".join(f"{title}: {text}" for title, text in parts.items() if text)


def _add_test(suite: Element, group: str, name: str, seconds: float = 0.0) -> Element:
    return SubElement(
        suite, "testcase", classname=f"gradfuzz.{group}", name=one_line(name), time=f"{seconds:.3f}"
    )


def _add_result(test: Element, tag: str, message: str, text: str = "") -> None:
    SubElement(test, tag, message=one_line(message)).text = printable(text)
