from gradfuzz import Case, Device, for_all
from gradfuzz.catalog import find_op
from gradfuzz.model.property import Falsified
from gradfuzz.properties.fakes import FAKE_PASS, real_then_fake
from gradfuzz.strategies import cases

_CANNOT = "it cannot run under fake tensors"


@for_all(cases, share=4)
def test_fake_tensors(case: Case, device: Device) -> None:
    """Under fake tensors, outputs and gradients have the shapes and dtypes that the target really
    gives. `torch.compile` trusts them to."""
    compiled = device.info.kind == "inductor"
    try:
        run = device.attempt(case, real_then_fake, compilable=True, compiled=compiled)
    except Falsified:
        if find_op(case.op).built_in:
            raise
        # Native code that goes around the dispatcher may read the data that a fake tensor lacks.
        raise device.run(case).gap(f"{_CANNOT}: it crashes or hangs") from None
    if complaints := [failure for failure in run.reply.failures if failure.kind == "violation"]:
        # Where the real result is itself misshapen, the meta kernel is not the one to blame.
        real = run.expected.compare(run.reply.results).failures
        misshapen = [failure for failure in real if failure.kind in ("wrong-shape", "wrong-dtype")]
        device.report(*(misshapen or complaints))
    if run.error and run.error.result == FAKE_PASS:
        raise run.gap(f"{_CANNOT}: {run.error.message}")
    if run.error:
        raise Falsified(run.error)
