"""The rules of a verdict, held against whatever a card, a deadline and a signal can do together.

Runs follow each other in one output folder, while faults come and go between them.
"""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import fake_target as fake
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from gradfuzz.catalog import find_op
from gradfuzz.model.values import with_exact_values
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.exit_status import exit_status_of
from gradfuzz.store.summary import Summary

OPS = ["relu", "leaky_relu", "hardtanh"]
REFUSAL = fake.raising("RuntimeError: unsupported", "stated")
SECOND_PASS_IS_WRONG = fake.under("backward_twice", fake.wrong_in("input.grad@second pass"))
# What the target does, and the kinds of finding that may come of it.
FAULTS = {
    "wrong": (fake.wrong, {"wrong-value"}),
    "crash": (fake.crash, {"crash"}),
    "hang": (fake.hang, {"hang"}),
    "raises": (fake.raising("RuntimeError: launch failed"), {"error"}),
    "out of memory": (fake.out_of_memory, {"error"}),
    "leak": (fake.leak, {"leak", "error"}),
    # No plain case is refused, so this is no limit of the target's.
    "refuses now and then": (
        fake.when(lambda case: len(case.inputs[0].shape) < 2, REFUSAL),
        {"error"},
    ),
    "wrong in the second pass": (SECOND_PASS_IS_WRONG, {"wrong-value"}),
}
MOMENTS = st.one_of(
    st.just(range(10**9)),
    st.integers(0, 40).map(lambda call: {call}),
    st.integers(0, 40).map(lambda call: range(call, 10**9, 3)),
)
BUDGETS = [{"time": "1"}, {"time": "5"}, {"time": "15"}, {"cases": "4"}]
OUR_STEPS = [
    "gradfuzz.engine.shrink.Shrinker.shrink",
    "gradfuzz.engine.explain.Explainer.explain",
    "gradfuzz.engine.known.KnownIssues.issue_for",
    "gradfuzz.engine.sources.Source.ordinary",
]


def same_call(a, b):
    a, b = (with_exact_values(find_op(case.op), case.plain) for case in (a, b))
    return repr(a) == repr(b)


class Nights(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.out, self.card = Path(tempfile.mkdtemp()), fake.Card()
        self.planted, self.refusing, self.open = {}, set(), []

    def teardown(self):
        shutil.rmtree(self.out)

    @initialize(seconds=st.sampled_from([0.05, 0.05, 15, 45]))
    def choose_the_card(self, seconds):
        self.card.restart_seconds = seconds

    @rule(op=st.sampled_from(OPS), fault=st.sampled_from(list(FAULTS)), moments=MOMENTS)
    def plant(self, op, fault, moments):
        self.mend(op)
        self.card.faults[op], self.planted[op] = fake.at_calls(moments, FAULTS[fault][0]), fault

    @rule(op=st.sampled_from(OPS))
    def lose_precision(self, op):
        """On top of whatever else the op does. It is only ever a warning."""
        self.card.imprecise ^= {op}

    @rule(op=st.sampled_from(OPS))
    def refuse(self, op):
        self.mend(op)
        self.card.faults[op] = REFUSAL
        self.refusing.add(op)

    @rule(op=st.sampled_from(OPS))
    def mend(self, op):
        self.card.faults.pop(op, None)
        self.planted.pop(op, None)
        self.refusing.discard(op)

    @rule(
        ops=st.lists(st.sampled_from(OPS), min_size=1, unique=True),
        budget=st.sampled_from(BUDGETS),
        properties=st.sampled_from(["gradients", "gradients,backward_twice"]),
        signal_at=st.none() | st.integers(0, 50),
        broken=st.sampled_from([None] * 12 + OUR_STEPS),
    )
    def run(self, ops, budget, properties, signal_at, broken):
        self.card.signal_at = signal_at
        given = {"timeout": "3", "properties": properties, "max_elements": 16, **budget}
        given["imprecise"] = "warn"
        step = mock.Mock(side_effect=ZeroDivisionError)
        patched = mock.patch(broken, step) if broken else nullcontext()
        # In a thread, as the engine runs Hypothesis too.
        with patched, ThreadPoolExecutor(1) as pool:
            status, summary = pool.submit(self.card.run, self.out, ",".join(ops), **given).result()
        assert exit_status_of(Summary.read(self.out / "summary.json")).status == status
        self.no_failure_is_lost(status, summary)
        self.green_has_evidence(status, ops)
        self.red_is_a_real_bug(summary, excused=step.called)
        self.fixed_means_retested(summary)
        # Our own errors are ours, and nothing else is an error here.
        assert bool(summary.errors) == step.called
        assert status == 3 or not step.called

    def no_failure_is_lost(self, status, summary):
        failed = {case.op for case, true in self.card.log if not true} - self.refusing
        blamed = {finding.op for finding in summary.new_findings}
        if self.card.log and self.card.signal_at is not None:
            # A signal can kill the worker too, so a crash that comes with one proves nothing.
            log = self.card.log
            after = {case.op for case, _ in log[self.card.signal_at :]}
            before = {case.op for case, true in log[: self.card.signal_at] if not true}
            failed -= {op for op in after - before if self.planted.get(op) == "crash"}
        assert status != 0 or not failed
        # The op that ran out of memory need not be the one that took it.
        assert failed <= blamed or (blamed and "leak" in self.planted.values())
        assert all((self.out / finding.case).is_file() for finding in summary.new_findings)

    def green_has_evidence(self, status, ops):
        passed = {case.op for case, true in self.card.log if true}
        refused = {case.op for case, _ in self.card.log} & self.refusing
        assert status != 0 or set(ops) <= passed | refused

    def red_is_a_real_bug(self, summary, excused):
        for finding in summary.new_findings:
            kinds = FAULTS[self.planted[finding.op]][1] if finding.op in self.planted else set()
            victim = "leak" in self.planted.values() and "out of memory" in finding.report
            unweighed = excused and finding.op in self.refusing
            assert finding.kind in kinds or victim or unweighed, finding.report

    def fixed_means_retested(self, summary):
        now_open = summary.new_findings + summary.still_open
        for finding, file in self.open:
            if (
                finding.op not in {other.op for other in now_open}
                and "leak" not in self.planted.values()
            ):
                runs = [true for case, true in self.card.log if same_call(case, file.case)]
                assert sum(runs) >= (file.finding.tries or 1), finding.report
        self.open = [(finding, CaseFile.read(self.out / finding.case)) for finding in now_open]


TestNights = seed(1)(Nights).TestCase
TestNights.settings = settings(
    max_examples=30,
    stateful_step_count=12,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
