from gradfuzz import Case, Device, assert_within_bound, for_all
from gradfuzz.strategies import cases


@for_all(cases, share=50)
def test_gradients(case: Case, device: Device) -> None:
    """The output and every gradient are within the bound, and none is missing or misshapen.

    Like every property, it also fails if the call raises, crashes, hangs or changes an input.
    """
    assert_within_bound(device.run(case))
