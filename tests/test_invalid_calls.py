"""`rejects_invalid`: which mistakes a call allows, and planted checks that miss one of them."""

from dataclasses import replace
from pathlib import Path

import pytest
from building import case_of
from fake_target import Card, FakeTarget, checker_on, raising

from gradfuzz.engine.purposes import EXPERIMENT
from gradfuzz.model.op import DECLARED, all_ops
from gradfuzz.model.pytorch import F
from gradfuzz.properties.mistakes import drawable_mistakes, find_mistake, mistakes
from gradfuzz.store.known import KnownIssue
from gradfuzz.strategies.seeded import drawn
from gradfuzz.targets.adapter import Adapter
from gradfuzz.targets.execution import execute

ROWS = [[1.0, 2.0, 3.0, 4.0]] * 3
NLL = case_of("nll_loss", input=ROWS, target=[0, 1, 2], weight=ROWS[0], grad=1.0)
NLL = NLL.with_operand("weight", requires_grad=False)
NORM = case_of(
    "layer_norm", options={"normalized_shape": (4,)}, input=ROWS, weight=ROWS[0], grad=ROWS
)
HUBER = case_of("huber_loss", options={"delta": 1.0}, input=ROWS, target=ROWS, grad=1.0)
HARDTANH = case_of("hardtanh", options={"min_val": -1.0, "max_val": 2.0}, input=1.0, grad=1.0)
UNPOOL = case_of(
    "max_unpool1d", options={"kernel_size": (2,)}, input=[[1.0]], indices=[[1]], grad=[[1.0, 1.0]]
)


# Each of these kernels lacks one check, and has all the others.
def takes_a_label_at_the_end(input, target, weight):
    return F.nll_loss(input, target.masked_fill(target == input.shape[1], 0), weight)


def takes_zero_delta(input, target, delta):
    return F.huber_loss(input, target, delta=delta or 1.0)


def takes_a_high_minimum(input, min_val, max_val):
    return F.hardtanh(input, min(min_val, max_val) if min_val > 0 else min_val, max_val)


def skips_an_empty_weight(input, normalized_shape, weight):
    return F.layer_norm(input, normalized_shape, weight if weight.numel() else None)


def takes_a_spare_entry(input, indices, kernel_size):
    return F.max_unpool1d(input, indices, kernel_size[:1])


def casts_labels(input, target, weight):
    return F.nll_loss(input, target.long(), weight)


def takes_spare_rows(input, target, delta):
    return F.huber_loss(input, target[: len(input)], delta=delta)


class Kernels(FakeTarget):
    """Runs an op's implementation under test, and its reference in the CPU's role."""

    def collect(self, timeout):
        return execute(Adapter(self.spec, Path()), self.request)


@pytest.fixture
def declare(monkeypatch):
    """Changes a built-in op into one of the user's, under the same name."""

    def declare(name, **changes):
        monkeypatch.setitem(DECLARED, name, replace(all_ops()[name], built_in=False, **changes))

    return declare


def verdict_of(case, mistake, checker):
    invalid = replace(case, property_name="rejects_invalid", extras={"mistake": mistake})
    return checker.check(invalid, EXPERIMENT)


def checks_nothing(case, reply, worker):
    return replace(reply, failures=[])


def accepted_in(case):
    checker = checker_on(target=Kernels)
    return {name for name in drawable_mistakes(case) if verdict_of(case, name, checker).failures}


@pytest.mark.parametrize(
    ("case", "kernel", "mistake"),
    [
        (NLL, takes_a_label_at_the_end, "target just too high"),
        (NLL, casts_labels, "target as floats"),
        (HUBER, takes_zero_delta, "delta zero"),
        (HARDTANH, takes_a_high_minimum, "min_val too high"),
        (NORM, skips_an_empty_weight, "weight empty"),
        (UNPOOL, takes_a_spare_entry, "kernel_size with an entry more"),
    ],
)
def test_a_planted_missing_check_is_found_by_its_mistake_alone(declare, case, kernel, mistake):
    assert accepted_in(case) == set()
    declare(case.op, implementation=kernel)
    assert accepted_in(case) == {mistake}


def test_an_op_with_a_reference_of_its_own_needs_to_declare_nothing(declare):
    def reference(input, target, delta):
        return (input - target).abs().clamp(max=delta).mean()

    declare("huber_loss", reference=reference, implementation=takes_spare_rows)
    assert accepted_in(HUBER) == {"input with a row less", "target with a row more"}


def test_every_mistake_is_drawn():
    choices = [drawn(lambda draw: draw(mistakes()), seed) for seed in range(200)]
    assert {choose(NORM) for choose in choices} == drawable_mistakes(NORM).keys()


def test_a_case_that_has_shrunk_to_allow_no_mistake_does_not_apply():
    case = case_of("npu_fast_gelu", input=1.0, grad=1.0)
    mistake = drawn(lambda draw: draw(mistakes()), 0)(case)
    assert verdict_of(case, mistake, checker_on()).outcome == "not-applicable"


def test_a_constraint_that_cannot_take_the_spoilt_option_ends_nothing(declare):
    declare("huber_loss", constrain=lambda arrays, options: {} if 1 / options["delta"] else arrays)
    assert verdict_of(HUBER, "delta zero", checker_on()).outcome == "not-applicable"


def test_a_mistake_that_stored_files_name_keeps_that_name():
    names = drawable_mistakes(NLL)
    assert {"first input longer", "last input longer", "label negative"} <= names.keys()
    assert not {"input longer", "weight longer", "target negative"} & names.keys()
    assert names["last input longer"].arguments == ("weight",)


def test_a_stored_negative_float_still_spoils_every_float():
    every = find_mistake(HARDTANH, "negative float").options_of(HARDTANH)
    one = find_mistake(HARDTANH, "max_val negative").options_of(HARDTANH)
    assert every == {"min_val": -2.0, "max_val": -3.0}
    assert one == {"min_val": -1.0, "max_val": -3.0}


def test_no_new_mistake_makes_shapes_that_broadcast():
    case = case_of("soft_margin_loss", input=[[1.0, 1.0]] * 2, target=[[1.0]], grad=1.0)
    names = drawable_mistakes(case)
    assert not [name for name in names if name.startswith("target")]
    assert not {"input shorter", "input with a row less"} & names.keys()


def test_a_reference_in_plain_torch_is_not_believed_about_ranks_or_numbers(declare):
    declare("layer_norm", reference=lambda **arguments: None)
    changes = {mistake.change for mistake in drawable_mistakes(NORM).values()}
    assert changes == {"longer", "shorter", "with a row more", "with a row less"}


def test_a_known_issue_excuses_only_the_mistake_that_it_names():
    issue = KnownIssue(
        id="short",
        reason="It reads on.",
        ops=["layer_norm"],
        properties=["rejects_invalid"],
        kinds=["accepts-invalid"],
        options={"mistake": ["weight shorter"]},
    )
    checker = checker_on(Card({"layer_norm": checks_nothing}), [issue])
    assert verdict_of(NORM, "weight shorter", checker).outcome == "known"
    assert verdict_of(NORM, "weight empty", checker).outcome == "failed"


class Hardware(FakeTarget):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.info = replace(self.info, hardware=True)


@pytest.mark.parametrize(
    ("case", "mistake", "is_sent"),
    [
        (NORM, "weight shorter", True),
        (NLL, "last input longer", True),
        (NLL, "target as floats", True),
        (NLL, "target just too high", False),
        (NLL, "input with a row less", False),
        (UNPOOL, "kernel_size with an entry more", False),
    ],
)
def test_a_card_gets_nothing_that_could_send_an_index_astray(case, mistake, is_sent):
    card = Card()
    verdict = verdict_of(case, mistake, checker_on(card, target=Hardware))
    assert (verdict.passed, bool(card.log)) == (is_sent, is_sent)
    assert verdict_of(case, mistake, checker_on()).passed


def test_a_card_gets_no_invalid_call_of_a_kernel_that_may_check_nothing():
    case = case_of("npu_rms_norm", input=ROWS, gamma=ROWS[0], grad=ROWS)
    card = Card()
    assert "gamma shorter" in drawable_mistakes(case)
    verdict = verdict_of(case, "gamma shorter", checker_on(card, target=Hardware))
    assert (verdict.outcome, card.log) == ("not-applicable", [])


def test_an_emulated_kernel_that_gives_up_is_no_evidence_of_a_check():
    message = "RuntimeError: gradfuzz-emulator: inconsistent call: aclnnLayerNorm: shapes differ"
    verdict = verdict_of(NORM, "weight shorter", checker_on(Card({"layer_norm": raising(message)})))
    assert verdict.outcome == "not-emulated"
    assert "aclnnLayerNorm" in verdict.detail


def test_a_kernel_that_faults_on_an_invalid_call_has_not_rejected_it():
    message = "kernel fault: reads_past_tensor at norm.cpp:9"
    verdict = verdict_of(NORM, "weight shorter", checker_on(Card({"layer_norm": raising(message)})))
    assert [(f.kind, message in f.message) for f in verdict.failures] == [("accepts-invalid", True)]


def test_a_mistake_that_an_edited_case_no_longer_allows_does_not_apply():
    assert verdict_of(NORM, "bias shorter", checker_on()).outcome == "not-applicable"


def test_a_run_of_nothing_but_such_gaps_does_not_say_that_no_property_applies(tmp_path):
    message = "RuntimeError: gradfuzz-emulator: inconsistent call: aclnnSoftmax: no such axis"

    def gives_up_on_invalid_calls(case, reply, worker):
        return raising(message)(case, reply, worker) if reply.failures else reply

    card = Card({"softmax": gives_up_on_invalid_calls})
    _, summary = card.run(tmp_path, "softmax", properties="rejects_invalid", cases=5)
    (op,) = summary.ops
    assert op.outcomes.keys() == {"not-emulated"}
    assert not any("none of the chosen" in note for note in op.notes)
