"""What CANN's source predicts of a card: known issues by chip, conventions, and the 950."""

from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest

from gradfuzz.engine.purposes import REPLAY
from gradfuzz.model.chips import family_of
from gradfuzz.model.errors import UsageError
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.conditions import CONDITIONS
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, read_known
from gradfuzz.targets.limits import documented_limit
from gradfuzz.targets.spec import TargetInfo
from tests.building import case_of
from tests.emulator_process import needs_emulator, observe
from tests.fake_target import Card, checker_on

ISSUES = {issue.id: issue for issue in read_known([SHIPPED / KNOWN_FILE])}
PREDICTED = [issue for issue in ISSUES.values() if issue.predicted and issue.case]
A2, A3, A950 = "Ascend910B3", "Ascend910_9391", "Ascend950PR_9599"


def card(chip, **fields):
    return TargetInfo("npu", True, chip, **fields)


def entry(folder, line):
    path = folder / KNOWN_FILE
    head = 'format = 2\n[[issue]]\nid = "x"\nreason = "r"\nops = ["silu"]\nkinds = ["error"]'
    path.write_text(f"{head}\n{line}\n")
    return read_known([path])[0]


def outcome_of(case, results, *, chip):
    """What becomes of a case on a target that gives these results, and is otherwise right."""

    def answer(case, reply, worker):
        given = {name: ("float32", np.array(got, np.float32)) for name, got in results.items()}
        return replace(reply, results=reply.results | given)

    issues = [issue.model_copy(update={"targets": None}) for issue in PREDICTED]
    checker = checker_on(Card(faults={case.op: answer}, chip=chip), issues)
    return checker.check(case, REPLAY).outcome


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Ascend910B", "910A"),
        ("Ascend910ProA", "910A"),
        ("Ascend910B2C", "A2"),
        ("Ascend910B4-1", "A2"),
        (A3, "A3"),
        ("Ascend310P7", "310P"),
        ("Ascend310B1", "310B"),
        ("Ascend950", "950"),
        ("Ascend950DT_95A1", "950"),
        ("NVIDIA H100", None),
        (None, None),
    ],
)
def test_a_cards_name_tells_its_family(name, family):
    assert family_of(name) == family


@pytest.mark.parametrize("chips", ['["A2", "A3"]', '["Ascend910B1", "Ascend910_9362"]'])
def test_an_entry_holds_only_on_its_chips(tmp_path, chips):
    issue = entry(tmp_path, f"chips = {chips}")
    holds = [issue.applies_to(card(chip)) for chip in (A2, A3, A950, "Ascend910B", None)]
    assert holds == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('chips = ["Ascend905"]', "unknown chip 'Ascend905'.*A2, A3, 950"),
        ('chips = ["Ascend910B"]', "ambiguous"),
        ("chips = []", "chips"),
        ("observed = nan", "observed"),
        ('formula = "rrelu-passes-zero"', "no formula 'rrelu-passes-zero' for silu"),
        ('condition = "one-row"', "no condition 'one-row' for silu"),
    ],
)
def test_a_mistake_in_an_entry_is_named(tmp_path, line, cause):
    with pytest.raises(UsageError, match=f"issue 'x'.*{cause}"):
        entry(tmp_path, line)


def test_gelu_is_excused_only_where_the_host_drops_its_option():
    issue = ISSUES["npu-gelu-is-always-tanh"]
    assert issue.applies_to(card(A2))
    assert not issue.applies_to(card(A950))
    assert not issue.applies_to(card(A2, options={"TORCH_NPU_USE_COMPATIBLE_IMPL": "1"}))


@pytest.mark.parametrize(
    ("op", "options", "chips"),
    [
        ("hardswish", {}, {A2, A3, A950}),
        ("hardtanh", {}, {A2, A3}),
        ("relu6", {}, {A2, A3}),
        ("relu", {}, {A950}),
        ("threshold", {"threshold": 0.0, "value": 2.0}, {A950}),
        ("threshold", {"threshold": 0.25, "value": 2.0}, set()),
        ("hardsigmoid", {}, set()),
    ],
)
def test_a_masked_infinity_may_be_nan_only_on_the_chips_that_multiply(op, options, chips):
    case = case_of(op, options=options, input=[-4.0], grad=[inf])
    for chip in (A2, A3, A950, None):
        failed = outcome_of(case, {"input.grad": [nan]}, chip=chip) == "failed"
        assert failed == (chip not in chips), chip
        assert outcome_of(case, {"input.grad": [0.0]}, chip=chip) != "failed"


@pytest.mark.parametrize(
    ("gradient", "outcome"),
    [
        ([nan, 0, 1], "passed"),
        ([inf, 0, 1], "failed"),
        ([1, 0, 1], "failed"),
        ([nan, nan, 1], "failed"),
        ([nan, 0, nan], "failed"),
        ([nan, 0, 1.5], "failed"),
    ],
)
def test_a_convention_takes_nothing_else_out_of_the_comparison(gradient, outcome):
    case = case_of("hardtanh", input=[7.0, 7.0, 0.5], grad=[inf, 1.0, 1.0])
    assert outcome_of(case, {"input.grad": gradient}, chip=A2) == outcome


UNREDUCED = {"reduction": "none"}
TRAINING = {"lower": 0.5, "upper": 0.5, "training": True}


def loss_of(op, input, target, **options):
    case = case_of(op, options=UNREDUCED | options, input=input, target=target, grad=[1.0, 1.0])
    return case.with_operand("target", requires_grad=False)


@pytest.mark.parametrize(
    ("case", "result", "predicted", "others"),
    [
        (
            case_of("rrelu", options=TRAINING, input=[0.0, -1.0], grad=[1.0, 1.0]),
            "input.grad",
            [1, 0.5],
            [[1, 1], [0, 0.5]],
        ),
        (
            loss_of("l1_loss", [nan, 1.0], [0.0, 0.0]),
            "input.grad",
            [-1, 1],
            [[1, 1], [nan, 1], [-1, -1]],
        ),
        (
            loss_of("smooth_l1_loss", [0.0005, 1.0], [0.0, 0.0], beta=0.001),
            "input.grad",
            [0.5 / 1.001, 1],
            [[0.499, 1], [0.5 / 1.001, 0.999]],
        ),
        (
            loss_of("soft_margin_loss", [-89.0, -80.0], [1.0, 1.0]),
            "output",
            [inf, 80],
            [[inf, inf], [-inf, 80], [nan, 80], [0, 80], [inf, 81]],
        ),
        (
            loss_of("soft_margin_loss", [-89.0, -80.0], [1.0, 1.0]),
            "input.grad",
            [nan, -1],
            [[nan, nan], [0, -1], [nan, 1]],
        ),
    ],
)
def test_a_formula_excuses_its_own_answer_and_no_other(case, result, predicted, others):
    assert outcome_of(case, {result: predicted}, chip=A2) == "known"
    for other in others:
        assert outcome_of(case, {result: other}, chip=A2) == "failed", other


def test_a_formula_allows_for_rounding_each_element_before_a_broadcast_sum():
    rows = 57_600
    case = case_of("l1_loss", "float16", input=[nan], target=[1.0] * rows, grad=0.5)
    case = case.with_operand("target", requires_grad=False)
    each = float(np.float16(-0.5 / rows))

    def outcome_for(gradient):
        def answer(case, reply, worker):
            given = "float16", np.array([gradient], np.float16).astype(np.float32)
            return replace(reply, results=reply.results | {"input.grad": given})

        issue = ISSUES["cann-l1-backward-nan-is-below"].model_copy(update={"targets": None})
        return checker_on(Card({"l1_loss": answer}, chip=A2), [issue]).check(case, REPLAY).outcome

    assert outcome_for(each * rows) == "known"
    assert outcome_for(each * rows * 1.1) == "failed"


@pytest.mark.parametrize(
    ("shape", "normalized", "holds"),
    [((2,), (2,), True), ((2, 2), (2, 2), True), ((2, 2), (2,), False), ((1, 2), (1, 2), False)],
)
def test_layer_norm_is_avoided_on_a_card_wherever_its_weight_becomes_0d(shape, normalized, holds):
    ones = np.ones(shape)
    case = case_of("layer_norm", options={"normalized_shape": normalized}, input=ones, grad=ones)
    condition = CONDITIONS[ISSUES["npu-layer-norm-single-row-on-a-card"].condition]
    assert condition.holds(case, dict) == holds


@pytest.mark.parametrize(("lengths", "holds"), [([0, 0], True), ([0, 1], False)])
def test_ctc_is_excused_only_where_no_target_has_labels(lengths, holds):
    condition = CONDITIONS[ISSUES["cann-ctc-backward-of-no-labels"].condition]
    arrays = {"target_lengths": np.array(lengths)}
    assert condition.holds(case_of("ctc_loss", grad=1.0), lambda: arrays) == holds


@pytest.mark.parametrize(("shape", "is_limit"), [((1, 0), True), ((0, 8), False)])
def test_an_empty_gamma_is_a_limit_and_no_rows_are_not(shape, is_limit):
    ones = np.ones(shape)
    case = case_of("npu_rms_norm", input=ones, gamma=np.ones(shape[1]), grad=ones)
    assert bool(documented_limit(case, card(A950), "forward")) == is_limit


@pytest.mark.parametrize("chip", [A2, "Ascend950"])
def test_the_emulator_shows_each_prediction_on_its_chips_and_is_right_on_others(here, chip):
    paths = [str(issue.case) for issue in PREDICTED]
    done = here.gradfuzz(f"replay --target emulator --chip {chip} --out out", *paths)
    assert done.status == 0, done.output
    report = (here.folder / "out/report.html").read_text()
    for issue in PREDICTED:
        line = f"{issue.id}: expected failure in {issue.ops[0]} (predicted from source, never seen"
        assert (line in report) == issue.applies_to(card(chip)), issue.id
    assert "no longer fail" not in done.output


def test_gelu_is_exact_under_the_compatible_implementation(here):
    case = case_of("gelu", options={"approximate": "none"}, input=[-2.0], grad=[1.0])
    here.write("gelu.json", CaseFile.of(case).text())
    done = here.gradfuzz("replay gelu.json --target emulator", TORCH_NPU_USE_COMPATIBLE_IMPL="1")
    assert "gelu.json: passes" in done.output


@needs_emulator
def test_a_check_by_hand_knows_the_conventions_of_the_chip_that_its_tensors_are_on():
    seen = observe("""
        from gradfuzz import assert_gradients_match
        relu6 = torch.nn.functional.relu6
        x, grad = npu([7.0]).requires_grad_(), npu([float("inf")])
        seen["gradient"] = str(torch.autograd.grad(relu6(x), x, grad)[0].item())
        assert_gradients_match(relu6, x, grad=grad)
    """)
    assert seen == {"gradient": "nan"}
