from functools import partial

from gradfuzz import Case, Device, for_all
from gradfuzz.engine.assertions import assert_unbiased, bound_failures
from gradfuzz.strategies import cases

# With fewer distinct elements, chance alone leans as far as a truncating cast does.
_FEWEST_ELEMENTS = 512


def is_large_enough(case: Case) -> bool:
    return case.elements >= _FEWEST_ELEMENTS


@for_all(partial(cases, dtypes=["float16", "bfloat16"]), where=is_large_enough, share=6)
def test_unbiased(case: Case, device: Device) -> None:
    """Over many distinct elements, errors do not lean one way.

    This sees a truncating cast or a 1% error of scale in bf16, which no bound on one element can.
    """
    run = device.run(case)
    failures = bound_failures(run)
    device.report(*failures)
    # Lost precision may be only a warning, but an error that always leans one way is wrong.
    if all(failure.kind == "imprecise" for failure in failures):
        assert_unbiased(run)
