from functools import partial

from gradfuzz import Case, Device, assert_within_bound, for_all
from gradfuzz.engine.verdict import assert_unbiased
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
    assert_within_bound(run)
    assert_unbiased(run)
