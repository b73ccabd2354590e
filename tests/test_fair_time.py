"""How a timed run shares its time. The clock is the fake target's, so nothing here is timed."""

from dataclasses import replace

import pytest
from fake_target import SECONDS_PER_CASE, Card, crash, hang, slowly, when, wrong

from gradfuzz.model.case import LARGE
from gradfuzz.reports.wording import cost_of_findings

SECONDS = 45
# A healthy run spends all of its time on cases.
CASES_WITHOUT_A_FINDING = SECONDS / SECONDS_PER_CASE


def above_four_elements(fault):
    return when(lambda case: case.elements > 4, fault)


def run(folder, card, ops, seconds=SECONDS):
    return card.run(folder, ops, time=str(seconds), timeout="6", max_elements=32)


def test_healthy_ops_get_equal_time_and_all_of_it(tmp_path):
    _, summary = run(tmp_path, Card(), "relu,silu,gelu")
    assert summary.cases == pytest.approx(CASES_WITHOUT_A_FINDING, rel=0.05)
    assert [op.seconds for op in summary.ops] == pytest.approx([SECONDS / 3] * 3, rel=0.15)


@pytest.mark.parametrize(
    ("fault", "restart_seconds", "ops"),
    [
        (above_four_elements(hang), 0.05, "relu,silu,gelu"),
        (above_four_elements(crash), 2, "relu,silu,gelu"),
        (above_four_elements(slowly(1.5, wrong)), 0.05, "relu,silu,gelu"),
        (when(lambda case: case.dtype == "float16", slowly(1.5, wrong)), 0.05, "relu"),
    ],
)
def test_a_slow_finding_leaves_the_search_most_of_its_cases(tmp_path, fault, restart_seconds, ops):
    card = Card({"relu": fault}, restart_seconds=restart_seconds)
    status, summary = run(tmp_path, card, ops)
    (finding,) = summary.new_findings
    assert (status, finding.op, finding.confirmed) == (1, "relu", True)
    assert summary.cases >= 0.6 * CASES_WITHOUT_A_FINDING
    assert all(op.compared for op in summary.ops)


def test_reports_give_the_time_and_the_cases_truly_spent(tmp_path):
    card = Card({"relu": above_four_elements(hang)})
    _, summary = run(tmp_path, card, "relu,silu")
    relu, silu = summary.ops
    assert relu.seconds + silu.seconds == pytest.approx(card.now)
    assert (relu.finding_seconds > 6, silu.finding_seconds) == (True, 0)
    # The CPU is asked once whether it shares the fault, and that is not in the card's log.
    assert relu.cases + relu.reruns - sum(case.op == "relu" for case, _ in card.log) in (0, 1)
    assert f"{relu.reruns} more cases" in cost_of_findings(summary)


def test_a_quick_finding_is_shrunk_while_a_slow_one_is_still_examined(tmp_path):
    card = Card({"relu": above_four_elements(slowly(1.5, wrong)), "silu": wrong})
    _, summary = run(tmp_path, card, "relu,silu", seconds=2 * SECONDS)
    assert {f.op: f.shrunk for f in summary.new_findings} == {"relu": False, "silu": True}


def test_slow_large_cases_leave_the_small_ones_most_of_the_time(tmp_path):
    def is_large(case):
        return case.elements > LARGE

    def takes_long(case, reply, worker):
        return replace(reply, seconds=3)

    # A large case for each of these ops, in two layouts, would take the whole run.
    ops = ["relu", "relu6", "leaky_relu", "hardtanh", "threshold"]
    card = Card(dict.fromkeys(ops, when(is_large, takes_long)))
    _, summary = card.run(tmp_path, ",".join(ops), time="30", max_elements=2 * LARGE)
    assert any(is_large(case) for case, _ in card.log)
    assert summary.cases >= 0.55 * 30 / SECONDS_PER_CASE
