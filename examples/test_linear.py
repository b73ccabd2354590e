from gradfuzz import assert_within_bound, for_all
from gradfuzz.strategies import cases


def scaled(call):
    call.upstream = {name: grad * -2 for name, grad in call.upstream.items()}
    yield {n: grad / -2 for n, grad in call.backward(call.forward()).items() if grad is not None}


@for_all(cases, where=lambda case: case.dtype == "float32")  # 16 bits have no room to scale in.
def test_linear(case, device):
    """The gradient is linear in the upstream gradient, short of where scaling it overflows."""
    assert_within_bound(device.run(case, scaled), device.reference(case, scaled))
