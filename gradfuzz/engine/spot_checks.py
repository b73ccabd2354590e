"""Spot checks of failures that look like an earlier finding, in case they are another."""

from gradfuzz.engine.check import Checker
from gradfuzz.engine.findings import Finding, to_report
from gradfuzz.engine.reproducer import Answer, Reproducer
from gradfuzz.engine.verdict import Verdict
from gradfuzz.model import formats
from gradfuzz.model.case import CHEAP_ELEMENTS, Case
from gradfuzz.model.device_settings import BASELINE
from gradfuzz.model.failure import Failure
from gradfuzz.store.symptom import Symptom
from gradfuzz.strategies import edits
from gradfuzz.strategies.draft import Draft

# At first every repeat is checked, and then one in a few.
_ALL_REPEATS_UP_TO = 40
_THEN_ONE_IN = 8
# Spot checks end once this many of them have led back to the same finding.
_MERGES_OF_A_SHRUNK_FINDING = 6
_MERGES_OF_ANY_OTHER = 2


def look_for_a_second_finding(checker: Checker, verdict: Verdict) -> None:
    """A repeat that needs more than its finding does, or survives its cure, is no repeat."""
    findings = checker.findings
    for failure in to_report(verdict):
        finding = findings.accounting_for(verdict, failure)
        if finding is None or finding.is_pending or findings.is_warning(failure):
            continue
        if finding.costs_a_worker and not checker.workers.restarts_are_cheap:
            continue
        if not finding.symptom.shrunk:
            # Little is known of that finding, so a promising repeat gets an examination of its own.
            is_promising = 2 * verdict.case.elements <= finding.case.elements
            if finding.merges < _MERGES_OF_ANY_OTHER and (is_promising or not finding.is_confirmed):
                findings.open(verdict, failure)
        elif _is_due_a_spot_check(finding, verdict.case):
            _spot_check(checker, finding.symptom, verdict, failure)


def _is_due_a_spot_check(finding: Finding, case: Case) -> bool:
    if finding.is_costly or finding.tries > 1 or case.elements > 4 * CHEAP_ELEMENTS:
        return False
    is_due = finding.hits <= _ALL_REPEATS_UP_TO or finding.hits % _THEN_ONE_IN == 0
    return is_due and finding.merges < _MERGES_OF_A_SHRUNK_FINDING


def _spot_check(checker: Checker, symptom: Symptom, verdict: Verdict, failure: Failure) -> None:
    findings = checker.findings
    draft = verdict.editable
    reproducer = Reproducer(checker, findings.new_finding(verdict, failure))
    if symptom.particular_values:
        cured = reproducer.run(edits.with_small_positive_values(draft))
        if cured and (survivor := reproducer.failure_in(cured)):
            findings.open(cured, survivor)
            return
    stripped = _without_what_is_not_needed(draft, symptom)
    if stripped.case != verdict.case and reproducer.ask(stripped) is Answer.PASSES:
        findings.open(verdict, failure)


def _without_what_is_not_needed(draft: Draft, symptom: Symptom) -> Draft:
    needs = symptom.needs
    if needs is None:
        return draft
    if needs.settings is None:
        draft = draft.with_settings(BASELINE)
    if needs.formats is None:
        draft = draft.changing(format=formats.NO_CAST)
    if needs.strides is None:
        draft = draft.changing(strides=())
    if not (needs.non_finite or needs.min_magnitude or symptom.is_near_miss):
        draft = edits.with_tame_values(draft)
    if needs.dtypes is None and not needs.mixed_dtypes:
        draft = draft.in_dtype(symptom.outline.dtype)
    return draft
