"""Under --like, the share of a model's calls that was compared is part of the verdict."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from fake_target import Card, checker_on, near_miss, raising, scaled, when, wrong, wrong_in
from test_record import recorded, values

from gradfuzz import UsageError
from gradfuzz.catalog import find_op
from gradfuzz.engine.purposes import EVIDENCE
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.values import arrays_of
from gradfuzz.recording.folder import write_recording
from gradfuzz.reports.terminal import closing_lines
from gradfuzz.run.seats import Seat
from gradfuzz.run.settings import Settings
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.store.merging import merge_summaries
from gradfuzz.store.summary import LeftOutCalls
from gradfuzz.store.validation import check_case
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.resizing import resized_axis


@pytest.fixture
def run(tmp_path):
    """Records the work, and runs the recording. Returns the status and the summary."""

    def run(work, card=None, left_out=(), ops=None, **options):
        folder = tmp_path / "recording"
        if work is not None:
            recording = recorded(work)[0]
            folder.mkdir(exist_ok=True)
            left_out = [*recording.left_out, *left_out]
            write_recording(replace(recording, left_out=left_out), folder, "")
        options = {"like": folder, "max_elements": None, **options}
        options.setdefault("cases", None if "time" in options else 1)
        return (card or Card()).run(tmp_path / "out", ops or "", **options)

    return run


X = values(2, 3).requires_grad_()
ONES = torch.ones(3)


def nine_and_one():
    return [X.sin() for _ in range(9)], F.silu(X)


def left_out_of(summary):
    return [(entry.op, entry.calls, entry.reason) for entry in summary.model.left_out]


def falls_back(case, reply, worker):
    return replace(reply, fallback="aten::silu")


def is_not_emulated(case, reply, worker):
    return replace(reply, excuse="not-emulated", detail="aclnnSilu")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (falls_back, "aten::silu did not run on the target"),
        (is_not_emulated, "the emulator has no aclnnSilu kernel"),
        (raising("not implemented", "stated"), "refused: not implemented"),
    ],
)
def test_a_call_that_the_target_did_not_compute_is_left_out(run, fault, reason):
    status, summary = run(nine_and_one, Card({"silu": fault}))
    assert (status, summary.model.calls, summary.model.compared) == (0, 10, 9)
    assert left_out_of(summary) == [("silu", 1, reason)]


def test_every_report_opens_with_the_share_and_a_smaller_one_is_status_3(run, tmp_path):
    status, summary = run(nine_and_one, Card({"silu": falls_back}), min_coverage="90.5")
    share = "Compared 90% of the model's calls: 9 of 10 calls"
    left_out = "1 call (silu): aten::silu did not run on the target"
    assert status == 3
    lines = closing_lines(summary, Path(), with_findings=True)
    assert lines[:3] == [share, "Left out", f"  {left_out}"]
    assert "--min-coverage 90.5" in lines[-1]
    for name in ("summary.md", "report.html", "junit.xml"):
        text = (tmp_path / "out" / name).read_text().replace("&#39;", "'")
        assert text.index(share) < text.index(left_out)
    written = json.loads((tmp_path / "out/summary.json").read_text())["model"]
    assert (written["calls"], written["compared"]) == (10, 9)
    assert written["left_out"][0].keys() == {"op", "calls", "reason"}


def test_a_warning_on_a_call_that_fell_back_does_not_make_it_compared(run):
    def work():
        return [X.sin() for _ in range(9)], F.silu(X).sum().backward()

    def fault(case, reply, worker):
        return falls_back(case, near_miss(case, reply, worker), worker)

    _, summary = run(work, Card({"silu": fault}), imprecise="warn")
    assert summary.warnings
    assert left_out_of(summary) == [("silu", 1, "aten::silu did not run on the target")]


def test_an_op_that_is_named_is_not_made_up_for_by_the_others(run):
    def work():
        return [X.sin() for _ in range(9)], values(30).cos()

    assert run(work, max_elements=8)[0] == 0
    status, summary = run(None, ops="sin,cos", max_elements=8)
    assert (status, exit_status_of(summary).cause) == (3, "not compared: cos")


def test_compiled_code_leaves_the_share_unknown(run):
    compiled = torch.compile(lambda x: x.cos() + 1, backend="eager")

    def work():
        return [X.sin() for _ in range(99)], [compiled(X) for _ in range(99)]

    status, summary = run(work)
    assert (status, [entry.op for entry in summary.model.left_out]) == (3, ["torch.compile"])
    assert "compiled code" in exit_status_of(summary).cause
    assert run(None, min_coverage=0)[0] == 0


def test_a_chip_that_saturates_gets_no_call_with_an_inf(run):
    masked = torch.tensor([1.0, -torch.inf])
    _, summary = run(lambda: (nine_and_one(), masked.exp()), Card(saturates=True))
    assert left_out_of(summary) == [("exp", 1, "refused: this chip has no Inf or NaN")]


def test_a_fill_that_does_nothing_is_found_though_the_model_fills_zeros_with_zeros(run):
    def does_nothing(case, reply, worker):
        before = arrays_of(find_op(case.op), case)["input"]
        return replace(reply, results={"output": ("float32", before)})

    zeros = torch.zeros(3)
    assert run(zeros.zero_)[0] == 0
    assert run(None, Card({"zero_": does_nothing}))[0] == 1


def test_calls_on_a_packed_sequence_are_left_out_and_never_edited(run):
    def work():
        packed = torch.nn.utils.rnn.pack_padded_sequence(values(3, 2, 2), torch.tensor([3, 1]))
        return torch.nn.utils.rnn.pad_packed_sequence(packed), nine_and_one()

    card = Card()
    status, summary = run(work, card, cases=9, min_coverage=0)
    ops = {"_pack_padded_sequence", "_pad_packed_sequence"}
    assert (status, {entry.op for entry in summary.model.left_out}) == (0, ops)
    assert not ops & {case.op for case, _ in card.log}


def test_zero_and_minus_zero_are_two_divisors(run):
    status, summary = run(lambda: (ONES / 0.0, ONES * 2 / -0.0), min_coverage=0)
    assert (status, summary.findings) == (0, [])


def test_an_edit_keeps_shapes_together_that_the_cpus_kernel_does_not_check():
    query, key = values(1, 2, 5, 8), values(1, 2, 3, 8)
    (case,) = recorded(lambda: F.scaled_dot_product_attention(query, key, key + 1))[0].cases[-1:]
    call = Draft.of(find_op(case.op), case).call
    longer = resized_axis(call, "key", 2, 17, alone=True)
    assert [spec.shape[2] for spec in longer.specs.values()] == [5, 17, 17]


def test_a_private_function_gets_no_lengths_that_its_callers_would_not_give():
    (case,) = recorded(lambda: torch._weight_norm(ONES.expand(2, 3), ONES[None], 1))[0].cases[-1:]
    call = Draft.of(find_op(case.op), case).call
    longer = resized_axis(call, "v", 1, 17, alone=True)
    assert [spec.shape for spec in longer.specs.values()] == [(2, 17), (1, 17)]
    assert resized_axis(call, "g", 0, 5) is None


def test_a_16_bit_fill_may_have_a_whole_number_for_its_mean(run):
    weight = torch.ones(64, dtype=torch.bfloat16)
    status, summary = run(lambda: weight.normal_(0, 1))
    assert (status, summary.model.compared) == (0, 1)


def test_an_error_of_our_own_in_one_call_is_status_3_and_the_others_run(run, monkeypatch):
    def repeating(op, case):
        return 1 / 0 if op.name == "silu" else case

    monkeypatch.setattr("gradfuzz.run.model_calls.repeating", repeating)
    status, summary = run(nine_and_one)
    assert (status, summary.model.compared) == (3, 9)
    assert "ZeroDivisionError" in summary.errors[0]


def test_ops_narrows_what_is_counted(run):
    unusable = (
        LeftOutCalls(op="sin", calls=1, reason="it has a tensor of float64"),
        LeftOutCalls(op="NPU.npu_new", calls=90, reason="no op"),
    )
    status, summary = run(nine_and_one, left_out=unusable)
    assert (status, summary.model.calls) == (3, 101)
    status, summary = run(None, ops="sin")
    assert (status, summary.model.calls, summary.model.compared) == (0, 10, 9)


def test_a_recording_of_which_nothing_can_run_is_status_3(run):
    status, summary = run(
        lambda: None, left_out=(LeftOutCalls(op="NPU.npu_new", calls=2, reason="no op"),)
    )
    assert (status, left_out_of(summary)) == (3, [("NPU.npu_new", 2, "no op")])


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:40], lambda text: text.replace("inplace", "x")]
)
def test_a_call_that_cannot_be_read_is_left_out_and_the_run_goes_on(run, tmp_path, spoil):
    run(nine_and_one)
    (path,) = (tmp_path / "recording").glob("silu-*.json")
    path.write_text(spoil(path.read_text()))
    status, summary = run(None)
    assert (status, [entry[:2] for entry in left_out_of(summary)]) == (0, [("silu", 1)])


def test_a_call_without_a_bound_is_left_out_and_the_run_goes_on(run):
    status, summary = run(lambda: (nine_and_one(), torch.poisson(ONES)))
    ((op, _, reason),) = left_out_of(summary)
    assert (status, op, reason.partition(":")[0]) == (0, "poisson", "no bound")


def test_a_call_on_zeros_counts_only_once_other_values_have_been_compared(run):
    zeros = torch.zeros(3)
    status, summary = run(lambda: (zeros.sqrt(), ONES * 0, torch.zeros_like(ONES)), min_coverage=0)
    assert (status, left_out_of(summary)) == (
        0,
        [("mul", 1, "uninformative: zeros would also pass")],
    )
    assert run(None, Card({"sqrt": scaled(2, ["output"])}))[0] == 1


def test_workers_share_the_calls_and_runs_add_up(run):
    parts = [run(nine_and_one, Card(seat=Seat(worker, 2)))[1] for worker in range(2)]
    assert sorted(part.model.compared for part in parts) == [1, 9]
    merged = merge_summaries(parts)
    assert (merged.model.calls, merged.model.compared, exit_status_of(merged).status) == (20, 10, 3)


def test_a_timed_run_takes_the_frequent_calls_first_and_says_what_it_had_no_time_for(run):
    rows = [values(length).requires_grad_() for length in range(1, 61)]
    card = Card()
    status, summary = run(lambda: [row.sin() for row in rows + rows[-1:] * 940], card, time="2s")
    ((op, calls, reason),) = left_out_of(summary)
    assert (status, op, reason) == (0, "sin", "there was no time for it")
    assert (calls, summary.model.calls) == (60 - len(card.log), 1000)
    assert card.now < 2.5


@pytest.mark.parametrize("op", ["silu", "tanh"])
@pytest.mark.parametrize(
    ("dtype", "ending"),
    [("float32", "act"), ("float16", "act (in a neighbour of the call, not in the call itself)")],
)
def test_a_finding_names_the_module_after_it_is_shrunk(run, op, dtype, ending):
    model = torch.nn.Sequential()
    model.add_module("act", torch.nn.SiLU() if op == "silu" else torch.nn.Tanh())
    card = Card({op: when(lambda case: case.dtype == dtype, wrong)})
    status, summary = run(lambda: model(X), card, cases=20)
    (finding,) = summary.new_findings
    assert (status, finding.modules, finding.elements) == (1, ["act"], 1)
    assert f"  module   {ending}" in finding.report.splitlines()


@pytest.mark.parametrize("given", [{"min_coverage": "101", "like": "x"}, {"min_coverage": "90"}])
def test_a_bad_min_coverage_is_refused(given):
    with pytest.raises(UsageError, match="--min-coverage"):
        Settings.parse(given)


@pytest.mark.parametrize("fill", [torch.Tensor.uniform_, torch.Tensor.normal_])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_random_fill_is_held_to_its_distribution(run, fill, dtype):
    def without_its_tail(case, reply, worker):
        kind, filled = reply.results["output"]
        filled = filled.copy()
        filled.flat[4080:] = 0
        return replace(reply, results={"output": (kind, filled)})

    weight = torch.ones(64, 64, dtype=dtype)
    status, summary = run(lambda: fill(weight, -0.25, 0.5), cases=4)
    assert (status, summary.model.compared) == (0, 1)
    (case,) = recorded(lambda: fill(weight, -0.25, 0.5))[0].cases
    for fault in (scaled(0.6, ["output"]), without_its_tail):
        verdict = checker_on(Card({case.op: fault})).check(case, EVIDENCE)
        assert [failure.kind for failure in verdict.failures] == ["biased"]


def test_attention_with_dropout_is_left_out_and_its_kernel_is_still_tested(run):
    q = values(1, 2, 3, 4).requires_grad_()
    card = Card({"scaled_dot_product_attention": wrong_in("query.grad")})
    status, summary = run(lambda: F.scaled_dot_product_attention(q, q, q, dropout_p=0.1), card)
    assert (status, summary.model.compared) == (1, 0)


def test_an_optimizers_step_over_lists_is_compared_tensor_by_tensor(run):
    parameters = [values(2, 3).requires_grad_(), values(5).requires_grad_()]
    for parameter in parameters:
        parameter.grad = parameter.detach() + 1

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        torch.optim.AdamW(parameters, amsgrad=True, foreach=True).step()

    status, summary = run(step)
    assert (status, summary.model.left_out) == (0, [])
    assert run(None, Card({"_foreach_addcdiv_": wrong_in("output1")}))[0] == 1


@pytest.mark.parametrize("layer", [torch.nn.GRU(3, 4, bidirectional=True), torch.nn.LSTM(3, 4, 2)])
def test_a_recurrent_layer_is_never_called_with_weights_that_do_not_fit(layer):
    """oneDNN would write past their end, in the fuzzer's own process."""
    x = values(2, 1, 3)
    (case,) = recorded(lambda: layer(x))[0].cases
    with pytest.raises(UsageError, match="params do not fit"):
        check_case(find_op(case.op), case.with_operand("params[1]", shape=(2, 2), values=(1.0,)))


def test_an_input_that_is_overwritten_keeps_its_tangent():
    (case,) = recorded(lambda: F.silu(X.clone(), inplace=True))[0].cases[-1:]
    assert checker_on().check(replace(case, property_name="forward_mode"), EVIDENCE).passed


def experts():
    ends = torch.tensor([3, 3, 8], dtype=torch.int32)
    return torch._grouped_mm(values(8, 8).requires_grad_(), values(3, 8, 16).requires_grad_(), ends)


@pytest.mark.parametrize(
    ("work", "left_out"),
    [
        (experts, []),
        (lambda: torch.ones(2, 3).index_add_(0, torch.tensor([1, 1]), X), []),
        (lambda: torch.empty_like(X), ["empty_like"]),
    ],
)
def test_the_calls_that_route_tokens_to_experts_raise_no_false_alarm(run, work, left_out):
    _, summary = run(work)
    assert (summary.findings, [entry.op for entry in summary.model.left_out]) == ([], left_out)
