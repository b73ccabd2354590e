"""Findings of several ops that have one cause: the same kernel, failing under the same needs.

Within a run each op keeps its own finding, since only that finding's own case can close it. They
are gathered for whoever reads a report.
"""

from gradfuzz.store.needs import Needs
from gradfuzz.store.symptom import SAME_SIZE, Symptom

# These name an op's own arguments, or follow from its shapes, so they differ between its callers.
_OF_THE_OP = {"operands", "given", "requires_grad", "frozen", "min_elements"}


def have_one_cause(one: Symptom, other: Symptom) -> bool:
    """Only findings that were examined to the end can be told to be the same."""
    if one.kernel is None or one.needs is None or other.needs is None:
        return False
    if not (one.shrunk and other.shrunk) or one.outline.op == other.outline.op:
        return False
    fail_alike = (one.kernel, one.kind, one.words) == (other.kernel, other.kind, other.words)
    small, large = sorted(max(each.outline.elements, 1) for each in (one, other))
    alike_in_size = large <= SAME_SIZE * small
    alike_in_values = one.particular_values == other.particular_values
    return fail_alike and alike_in_size and alike_in_values and _are_alike(one.needs, other.needs)


def _are_alike(one: Needs, other: Needs) -> bool:
    return one.model_dump(exclude=_OF_THE_OP) == other.model_dump(exclude=_OF_THE_OP)
