"""`overwrites` may name a list, which stands for each of its members."""

OP_FILE = """
import gradfuzz
from gradfuzz import strategies as gs
from hypothesis import strategies as st

def negated_sum(x, ws):
    return x - ws[0] - ws[1]

def reusing_the_list(x, ws):
    return x + ws[0].neg_() + ws[1].neg_()

member = gs.tensor((3,), differentiable={differentiable})
gradfuzz.define(
    "negated_sum",
    reference=negated_sum,
    implementation=reusing_the_list,
    arguments=st.just({{"x": gs.tensor((3,)), "ws": [member, member]}}),
    overwrites=[{overwrites!r}],
)
"""
RUN = "run --target cpu --op-file op.py --properties gradients --dtypes fp32 --cases 12 --seed 1"


def run(here, overwrites, differentiable):
    here.write("op.py", OP_FILE.format(overwrites=overwrites, differentiable=differentiable))
    return here.gradfuzz(RUN)


def test_a_list_that_is_differentiated_may_be_overwritten(here):
    assert run(here, "ws", differentiable=True).status == 0


def test_one_member_does_not_stand_for_the_others(here):
    done = run(here, "ws[0]", differentiable=False)
    assert [(f["kind"], f["result"]) for f in done.new] == [("mutated-input", "ws[1]")]
