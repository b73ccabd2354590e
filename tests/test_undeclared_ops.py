"""Ops without a declaration: their names, their calls, their edits, and whole runs of them."""

import json
from random import Random

import pytest

from gradfuzz.catalog import find_op, select_ops
from gradfuzz.model.errors import UsageError
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.subscripts import value_of
from gradfuzz.recording.apis import bind, op_of
from gradfuzz.recording.arguments import seen_call
from gradfuzz.recording.cases import case_of
from gradfuzz.reports.text import describe_call
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.exit_status import is_unaccounted_for
from gradfuzz.store.summary import OpSummary
from gradfuzz.strategies.cases import support_for
from gradfuzz.strategies.draft import Draft
from gradfuzz.strategies.mutations import mutated

X = torch.arange(24.0).reshape(2, 3, 4).requires_grad_()
ROWS = torch.tensor([1, 0, 1])


def case_for(api, *args, **kwargs):
    call = seen_call(api, args, kwargs)
    op = op_of(api)
    return case_of(op, bind(op, call), call)


@pytest.mark.parametrize(
    ("given", "own"),
    [
        ("conv2d", "conv2d"),
        ("linalg_inv", "inv"),
        ("linalg_norm", "linalg_norm"),
        ("Tensor_unfold", "Tensor_unfold"),
        ("masked_fill", "masked_fill"),
        ("masked_softmax", "masked_softmax"),
        ("torch_softmax", "softmax"),
    ],
)
def test_an_op_has_one_name(given, own):
    assert find_op(given).name == own


@pytest.mark.parametrize(
    "name", ["save", "load", "torch_save", "from_file", "set_", "share_memory_"]
)
def test_a_case_file_cannot_name_a_function_that_touches_files(name):
    with pytest.raises(UsageError, match="unknown op"):
        find_op(name)


@pytest.mark.parametrize("text", ["[open('x', 'w')]", "[a.b]", "[0][1]", "[1 +]", "[-a]"])
def test_a_subscript_is_never_evaluated(text):
    with pytest.raises(ValueError, match=r"subscript|plain data"):
        value_of(text, {"a": X})


def test_the_default_run_keeps_to_declared_ops():
    assert all(op.is_declared for op in select_ops(None))


@pytest.mark.parametrize(
    ("api", "args", "kwargs", "code"),
    [
        ("Tensor.view", (X, 6, 4), {}, "input.view((6, 4))"),
        ("Tensor.sum", (X, 1), {"keepdim": True}, "torch.sum(input, 1, keepdim=True)"),
        ("Tensor.__mul__", (X, 2.5), {}, "torch.mul(input, 2.5)"),
        ("Tensor.to", (X, "cpu", torch.float16), {}, "input.to(torch.float16)"),
        ("Tensor.split", (X,), {"split_size": 2, "dim": 2}, "torch.split(tensor, 2, dim=2)"),
        ("Torch.cat", ([X, X + 1], -1), {}, "torch.cat([tensors_0, tensors_1], dim=-1)"),
        ("Torch.where", (X > 3, X, 0.5), {}, "torch.where(condition, input, 0.5)"),
        ("Torch.index_select", (X, 0, ROWS), {}, "torch.index_select(input, 0, index)"),
        ("Torch.linalg_vector_norm", (X,), {}, "torch.linalg.vector_norm(input)"),
        ("Tensor.__getitem__", (X, (ROWS, ..., slice(1, None))), {}, "input[index_0, ..., 1:]"),
        (
            "Functional.adaptive_avg_pool2d",
            (X, (None, 2)),
            {},
            "F.adaptive_avg_pool2d(input, (None, 2))",
        ),
    ],
)
def test_a_call_is_stored_and_printed_as_code_that_makes_it(api, args, kwargs, code):
    case = CaseFile.model_validate_json(CaseFile.of(case_for(api, *args, **kwargs)).text()).case
    assert describe_call(case)[0] == code
    tensors = {name.replace("[", "_").rstrip("]"): t for name, t in case.tensors("cpu").items()}
    result = eval(code, {"torch": torch, "F": F, **tensors})
    first = result[0] if isinstance(result, tuple) else result
    assert first.shape == case.upstream.shape


def edits_of(case, count):
    op = find_op(case.op)
    rng = Random(0)
    drafts = (mutated(Draft.of(op, case), support_for(op), rng) for _ in range(count))
    return [draft.case for draft in drafts if draft]


def test_edits_reach_long_sums_ragged_tails_strides_and_other_dtypes():
    seed = case_for("Torch.matmul", X[0], X[1].T.contiguous())
    cases = edits_of(seed, 150)
    assert all(case.inputs[0].shape[1] == case.inputs[1].shape[0] for case in cases)
    assert max(case.inputs[0].shape[1] for case in cases) > 1000
    assert any(case.inputs[1].shape[1] % 16 == 1 < case.inputs[1].shape[1] for case in cases)
    assert any(operand.strides for case in cases for operand in case.operands)
    assert {case.dtype for case in cases} == {"float32", "float16", "bfloat16"}


def test_edits_part_lengths_that_are_equal_by_chance():
    cases = edits_of(case_for("Functional.scaled_dot_product_attention", X, X + 1, X + 2), 80)
    assert any(case.inputs[0].shape[1] != case.inputs[1].shape[1] for case in cases)


def test_edits_vary_a_bias_of_zeros():
    cases = edits_of(case_for("Functional.linear", X, X[0], torch.zeros(3)), 10)
    assert any(case.tensors("cpu")["bias"].any() for case in cases)


def test_sizes_among_the_options_follow_an_edit():
    cases = edits_of(case_for("Tensor.reshape", X, 6, 4), 40)
    assert len({case.options["shape"] for case in cases}) > 10


def test_indices_stay_within_an_axis_that_gets_shorter():
    cases = edits_of(case_for("Torch.index_select", X, 2, torch.tensor([3, 0, 2])), 100)
    assert any(case.inputs[0].shape[2] < 4 for case in cases)
    for case in cases:
        assert case.tensors("cpu")["index"].max() < case.inputs[0].shape[2]


def test_a_fault_past_opinfos_shapes_is_found_shrunk_and_replayed(here):
    fault = here.plant("""
        if func is aten.cumsum.default and args[0].dim() and args[0].shape[args[1]] > 16:
            result = run()
            result.narrow(args[1], 16, 1).mul_(1.5)
            return result
    """)
    done = here.gradfuzz(
        f"run --target cpu --ops cumsum --cases 80 --dtypes fp32 --max-elements 4096 "
        f"--properties gradients --preload {fault}"
    )
    assert done.status == 1
    case = done.case(done.new[0])
    assert sorted(case["operands"][0]["shape"])[-2:] in ([17], [1, 17])
    stored = f"findings/{done.new[0]['case']}"
    assert here.gradfuzz(f"replay {stored} --target cpu --preload {fault}").status == 1
    assert here.gradfuzz(f"replay {stored} --target cpu").status == 0


def test_an_op_that_cannot_be_compared_is_a_named_gap_and_never_a_pass(here):
    alone = here.gradfuzz("run --target cpu --ops rfft --cases 5")
    assert alone.status == 3
    assert "its output is complex64" in alone.output
    beside = here.gradfuzz("run --target cpu --ops rfft,cat --cases 5")
    assert beside.status == 0
    assert "not compared (no bound): rfft" in beside.output


def test_a_stored_call_that_the_cpu_refuses_is_the_files_mistake(here):
    data = json.loads(CaseFile.of(case_for("Torch.cumsum", X, 1)).text())
    here.write("case.json", json.dumps(data | {"options": {"dim": 7}}))
    done = here.gradfuzz("replay case.json --target cpu")
    assert done.status == 2
    assert "Dimension out of range" in done.output


def test_one_case_without_a_bound_excuses_no_others():
    assert not is_unaccounted_for(OpSummary(op="inv", outcomes={"no-bound": 9}))
    assert is_unaccounted_for(OpSummary(op="inv", outcomes={"no-bound": 1, "uninformative": 9}))


def test_a_models_numbers_among_the_options_stay_out_of_the_summary(here):
    here.write("call.json", CaseFile.of(case_for("Torch.mul", X, 0.48713)).text())
    fault = here.plant("if func is aten.mul.Tensor:\n    return run() + 1")
    done = here.gradfuzz(f"run --target cpu --like call.json --cases 2 --preload {fault}")
    assert done.status == 1
    assert "0.48713" in done.output
    assert "48713" not in json.dumps(done.summary)


def test_a_fault_is_a_finding_even_in_a_dtype_that_the_cpu_lacks(here):
    fault = here.plant("""
        if "cdist" in func.name() and args[0].dtype == torch.float16:
            raise RuntimeError("the core has faulted")
    """)
    run = "run --target cpu --ops cdist --cases 20 --max-elements 500 --properties gradients"
    done = here.gradfuzz(f"{run} --preload {fault}")
    assert [finding["kind"] for finding in done.new] == ["error"]
