from gradfuzz import Case, Device, for_all
from gradfuzz.catalog import find_op
from gradfuzz.engine.assertions import Skipped, bound_failures
from gradfuzz.engine.verdict import Excuse
from gradfuzz.model.property import Falsified
from gradfuzz.properties.fakes import FAKE_PASS, only_fake, real_then_fake
from gradfuzz.strategies import cases

_CANNOT = "it cannot run under fake tensors"


def _may_go_around_the_dispatcher(case: Case) -> bool:
    """Native code that does so is given fake tensors as they are, and may read their memory."""
    op = find_op(case.op)
    return op.is_custom and not op.is_torch_npus


def _dies_on_fake_tensors_alone(case: Case, device: Device) -> bool:
    seen = device.verdict
    try:
        device.attempt(case, only_fake)
    except Falsified:
        return True
    # The finding is about the run that died, and its script is made from the last run.
    device.verdict = seen
    return False


@for_all(cases, share=4)
def test_fake_tensors(case: Case, device: Device) -> None:
    """Under fake tensors, outputs and gradients have the shapes and dtypes that the target really
    gives. `torch.compile` trusts them to."""
    is_risky = _may_go_around_the_dispatcher(case)
    if is_risky and not device.may_risk_faults:
        raise Skipped(Excuse("unsupported", "on hardware, a custom kernel needs --risky"))
    compiled = device.info.kind == "inductor"
    try:
        run = device.attempt(case, real_then_fake, compilable=True, compiled=compiled)
    except Falsified:
        if not (is_risky and _dies_on_fake_tensors_alone(case, device)):
            raise
        raise device.run(case).gap(f"{_CANNOT}: it crashes or hangs") from None
    # The real results are at hand, so the case counts as compared only if they are right.
    wrong = bound_failures(run) if len(run) else []
    device.report(*wrong)
    # Where a real result is itself misshapen, the meta kernel is not the one to blame.
    if not any(failure.kind in ("wrong-shape", "wrong-dtype") for failure in wrong):
        device.report(*(failure for failure in run.reply.failures if failure.kind == "violation"))
    if run.error and run.error.result == FAKE_PASS:
        raise run.gap(f"{_CANNOT}: {run.error.message}")
    if run.error:
        raise Falsified(run.error)
