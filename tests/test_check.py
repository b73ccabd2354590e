"""`gradfuzz.check` and `case.tensors`, as a user's own Hypothesis test meets them."""

import time
from dataclasses import replace

import pytest
from building import case_of
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from hypothesis.internal.conjecture import junkdrawer

import gradfuzz
from gradfuzz.by_hand.session import Report, Session
from gradfuzz.catalog import find_op
from gradfuzz.model.case import Strides
from gradfuzz.model.op import DECLARED
from gradfuzz.model.pytorch import torch
from gradfuzz.model.values import arrays_of
from gradfuzz.store.corpus import SHIPPED
from gradfuzz.store.known import KNOWN_FILE, read_known
from gradfuzz.store.validation import load_case
from gradfuzz.strategies import cases

RELU = case_of("relu", input=[[1.0, -2.0], [3.0, 4.0]], grad=[[1.0, 2.0], [3.0, 4.0]])
GLU = case_of("glu", options={"dim": -1}, input=[1.0, 2.0], grad=[1.0])
seeded = settings(derandomize=True, database=None, phases=[Phase.generate, Phase.shrink])


@pytest.fixture(scope="module")
def faulty(shared):
    """One worker serves all these tests."""
    name = shared.plant("""
        if func is aten.glu_backward.default and args[1].numel() > 16:
            return run() * 2
        if func is aten.hardtanh.default:
            os.abort()
        if func is aten.elu_backward.grad_input:
            return run().mul_(2)
    """)
    return {"target": "emulator", "preload": [shared.folder / name]}


def test_plain_hypothesis_finds_a_fault_and_shrinks_it(faulty):
    failed = []

    @seeded
    @given(cases("glu", max_elements=200))
    def test(case):
        try:
            gradfuzz.check(case, properties=["gradients"], **faulty)
        except AssertionError:
            failed.append(case)
            raise

    with pytest.raises(AssertionError, match=r"glu: wrong gradient of input on .*not NPU hardware"):
        test()
    assert any(case.private_formats or case.dtype != "float32" for case in failed)
    assert {(o.dtype, o.format, o.strides) for o in failed[-1].operands} == {("float32", -1, None)}
    assert failed[-1].elements <= 32


def test_every_property_holds_of_a_healthy_op(faulty):
    gradfuzz.check(RELU, **faulty)
    gradfuzz.check(RELU.with_operand("input", format=29), **faulty)


def test_another_property_fails_alike_each_time(faulty):
    case, texts = replace(RELU, op="elu"), set()
    gradfuzz.check(case, properties=["gradients"], **faulty)
    for _ in range(4):
        with pytest.raises(AssertionError, match="property out_variants\n  buffer") as raised:
            gradfuzz.check(case, **faulty)
        texts.add(str(raised.value))
    assert len(texts) == 1


def test_a_crash_is_a_finding_and_the_next_case_gets_a_new_worker(faulty):
    with pytest.raises(AssertionError, match="hardtanh: crash"):
        gradfuzz.check(replace(RELU, op="hardtanh"), **faulty)
    gradfuzz.check(GLU, properties=["gradients"], **faulty)


def test_a_known_issue_does_not_fail():
    issues = read_known([SHIPPED / KNOWN_FILE])
    issue = next(i for i in issues if i.case and "cpu" in i.targets and not i.avoid)
    gradfuzz.check(load_case(issue.case).case, target="cpu", properties=issue.properties)


def test_a_case_that_was_not_compared_never_passes(faulty):
    falls_back = case_of("huber_loss", input=[1.0], target=[3.0], grad=1.0)
    with pytest.raises(gradfuzz.UsageError, match="not compared: CPU or eager fallback"):
        gradfuzz.check(falls_back, **faulty)
    with pytest.raises(gradfuzz.UsageError, match="none of the chosen properties applies"):
        gradfuzz.check(RELU, properties=["unbiased"], **faulty)

    @settings(seeded, suppress_health_check=list(HealthCheck))
    @given(st.just(RELU.with_operand("input", format=29)))
    def test(case):
        gradfuzz.check(case, target="cpu")

    with pytest.raises(Unsatisfiable):
        test()


def test_its_time_does_not_count_against_the_deadline(faulty, monkeypatch):
    now = [time.perf_counter()]

    def slow(*args):
        now[0] += 60
        return Report()

    @settings(seeded, deadline=200)
    @given(st.just(RELU))
    def test(case):
        gradfuzz.check(case, **faulty)

    gradfuzz.check(RELU, properties=["gradients"], **faulty)
    monkeypatch.setattr(Session, "report_on", slow)
    # The releases for Python 3.10 lack it.
    monkeypatch.delattr(junkdrawer, "exclude_from_timing", raising=False)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    began = now[0]
    test()
    assert now[0] > began


def test_looking_it_up_within_a_test_imports_nothing_slow(here):
    code = "import sys; from gradfuzz import check; sys.exit('gradfuzz.engine' in sys.modules)"
    assert here.python("-c", code).status == 0


def test_an_op_declared_in_an_imported_module_reaches_the_worker(here, monkeypatch):
    text = """
        import gradfuzz
        gradfuzz.implements("relu", lambda input, **options: input.abs(), name="checked_abs")
    """
    here.write("checked_ops.py", text)
    monkeypatch.syspath_prepend(here.folder)
    __import__("checked_ops")
    try:
        with pytest.raises(AssertionError, match="checked_abs: wrong output"):
            gradfuzz.check(replace(RELU, op="checked_abs"), target="cpu")
    finally:
        del DECLARED["checked_abs"]


@pytest.mark.parametrize(
    ("case", "keywords", "words"),
    [
        (cases, {}, "give one case"),
        (RELU, {"preload": "fault.py"}, "give a list"),
        (RELU, {"op_files": ["nowhere.py"]}, "no such file"),
        (RELU, {"properties": ["linar"]}, "unknown property 'linar'"),
        (RELU, {"target": "npu:x"}, "npu:x"),
        (RELU.with_operand("grad", shape=(4,)), {}, "grad"),
    ],
)
def test_bad_input_is_named(case, keywords, words):
    with pytest.raises(gradfuzz.UsageError, match=words):
        gradfuzz.check(case, **keywords)


@settings(seeded, max_examples=60, deadline=None)
@given(cases("mse_loss", max_elements=200))
def test_tensors_are_what_the_case_says(case):
    tensors, arrays = case.tensors("cpu"), arrays_of(find_op(case.op), case)
    assert list(tensors) == [operand.name for operand in case.operands]
    for operand in case.operands:
        tensor = tensors[operand.name]
        assert tensor is tensors[operand.same_as or operand.name]
        assert (tensor.is_leaf, tensor.requires_grad) == (True, operand.requires_grad)
        expected = torch.from_numpy(arrays[operand.name]).to(getattr(torch, operand.dtype))
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)


def test_tensors_keep_their_strides():
    case = RELU.with_operand("input", strides=Strides((1, 0), (1, 2), (0, 0)))
    assert case.tensors("cpu")["input"].stride() == (1, 4)


def test_tensors_on_the_npu_have_their_format_or_say_why_not(here):
    text = """
        import torch, torch_npu, gradfuzz
        from hypothesis import find
        from gradfuzz.strategies import cases

        case = find(cases("glu", dtypes=["float16"], formats=[29]), lambda case: True)
        try:
            case.tensors("npu")
        except gradfuzz.UsageError as error:
            print(error)
        torch.npu.config.allow_internal_format = True
        tensor = case.tensors("npu")["input"]
        print("got", int(torch_npu.get_npu_format(tensor)), tensor.dtype, tensor.requires_grad)
    """
    done = here.gradfuzz("emulate", here.write("mine.py", text))
    assert "allow_internal_format = True" in done.output
    assert "got 29 torch.float16 True" in done.output
