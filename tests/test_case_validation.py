import json
from dataclasses import replace
from math import nan
from pathlib import Path

import pytest
from building import case_of, drawn
from hypothesis import strategies as st

import gradfuzz
from gradfuzz import UsageError
from gradfuzz.catalog import all_ops, find_op, select_ops
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.recipes import Recipe
from gradfuzz.store import validation
from gradfuzz.store.casefile import LARGE_ELEMENTS, CaseFile
from gradfuzz.store.corpus import SHIPPED, case_paths
from gradfuzz.store.validation import check_case, load_case
from gradfuzz.strategies import tensor


def operand(name, shape, values, dtype="float32", **more):
    return {"name": name, "shape": shape, "dtype": dtype, "values": values, **more}


def labels(name, shape, values, dtype="int64"):
    return operand(name, shape, values, dtype)


def call(op, options, *operands):
    return {"format": 1, "op": op, "options": options, "operands": list(operands)}


SCORES, SCALAR = operand("input", [2, 3], [1, 2], requires_grad=True), operand("grad", [], [1])
POOLING = {"source": [4], "kernel": [2], "stride": [2], "padding": [0]}
VALID = {
    "glu": call("glu", {"dim": -1}, operand("input", [1, 4], [1]), operand("grad", [1, 2], [1])),
    "nll": call(
        "nll_loss",
        {},
        SCORES,
        labels("target", [2], [0, -100]),
        operand("weight", [3], [1]),
        SCALAR,
    ),
    "margin": call("multi_margin_loss", {}, SCORES, labels("target", [2], [2]), SCALAR),
    "lists": call("multilabel_margin_loss", {}, SCORES, labels("target", [2, 3], [2, -1]), SCALAR),
    "ctc": call(
        "ctc_loss",
        {},
        operand("log_probs", [3, 1, 3], [-1.1], requires_grad=True),
        labels("targets", [1, 3], [1, 2, -7]),
        labels("input_lengths", [1], [3]),
        labels("target_lengths", [1], [2]),
        SCALAR,
    ),
    "unpool": call(
        "max_unpool1d",
        {"kernel_size": [2]},
        operand("input", [1, 2], [1]),
        labels("indices", [1, 2], {"distribution": "pooled", "pooling": POOLING}),
        operand("grad", [1, 4], [1]),
    ),
    "prelu": call("prelu", {}, SCORES, operand("weight", [1], [0.5]), operand("grad", [2, 3], [1])),
}


def load(tmp_path, data, operand=None, /, **changes):
    data = json.loads(json.dumps(data))
    (data if operand is None else data["operands"][operand]).update(changes)
    (tmp_path / "case.json").write_text(json.dumps(data))
    return load_case(tmp_path / "case.json")


@pytest.mark.parametrize("name", VALID)
def test_a_valid_case_loads(tmp_path, name):
    assert load(tmp_path, VALID[name]).op == VALID[name]["op"]


def recipe(distribution="normal", **fields):
    return {"values": {"distribution": distribution, **fields}}


@pytest.mark.parametrize(
    ("name", "operand", "changes", "cause"),
    [
        ("glu", 0, {"dtype": "float16"}, "grad is float32, but the output is float16"),
        ("glu", 1, {"shape": [2]}, r"grad has shape \(2,\), but the output has \(1, 2\)"),
        ("glu", 1, {"name": "grad1"}, "glu has no output1"),
        ("glu", 0, {"shape": [1, 3]}, "Halving dimension must be even"),
        ("glu", 0, {"name": "inpt"}, "no operand 'inpt'; did you mean 'input'"),
        ("glu", 0, {"dtype": "int64"}, "needs an input of float32"),
        ("glu", None, {"options": {"dimm": 1}}, "no option 'dimm'; did you mean 'dim'"),
        ("glu", None, {"options": {"dim": 5}}, "out of range"),
        ("glu", None, {"op": "gluu"}, "unknown op 'gluu'"),
        ("glu", None, {"op": "glu_backward"}, "needs an operand or option 'grad_output'"),
        ("glu", None, {"checksum": "0"}, "do not match its checksum"),
        ("glu", 0, recipe(scale="NaN"), "scale nan"),
        ("glu", 0, recipe(low=2, high=1), "no values from low"),
        ("glu", 0, recipe(rate=2), "rate"),
        ("glu", 0, {"shape": [0, 2**30, 2**30], "values": []}, "too large"),
        ("prelu", 1, {"name": "slope"}, "no operand 'slope'"),
        ("prelu", 1, {"dtype": "float16"}, "does not take this case"),
        ("prelu", 1, {"same_as": "input"}, "needs no other keys"),
        ("prelu", 0, {"same_as": "weight"}, "must name an earlier input"),
        ("prelu", 1, {"name": "weight[1]"}, r"must be weight\[0\]"),
        ("nll", 1, {"values": [1.7]}, "int64 cannot hold the value 1.7"),
        ("nll", 1, {"values": ["NaN"]}, "int64 cannot hold the value nan"),
        ("nll", 1, {"values": [2**63]}, "int64 cannot hold"),
        ("nll", 1, {"values": [-100], "dtype": "uint8"}, "uint8 cannot hold"),
        ("nll", 1, {"values": [2], "dtype": "bool"}, "bool cannot hold"),
        ("nll", 1, recipe(), "does not give integers"),
        ("nll", 1, recipe("whole", offset=1e30), "int64 cannot hold"),
        ("nll", 1, recipe("whole", offset=50), "target holds"),
        ("nll", 1, {"values": [3]}, "target holds 3, outside 0 to 2"),
        ("nll", 2, {"requires_grad": True}, "not differentiable with respect to argument 'weight'"),
        ("nll", 1, {"shape": [2**23], **recipe("whole", offset=1, placed=[[-1, 3]])}, "holds 3"),
        ("margin", 1, {"values": [-1]}, "target holds -1"),
        ("margin", 1, {"dtype": "float32"}, "of an integer dtype"),
        ("lists", 1, {"values": [-2]}, "target holds -2"),
        ("ctc", 0, {"dtype": "float16"}, "needs an input of float32"),
        ("ctc", 1, {"values": [1, -1]}, "targets holds -1"),
        ("ctc", 1, {"values": [1, 3]}, "targets holds 3"),
        ("ctc", 1, {"values": [1, 10**9]}, "targets holds 1000000000"),
        ("ctc", 1, {"shape": [3]}, "add up to 2"),
        ("ctc", 2, {"values": [4]}, "input_lengths holds 4"),
        ("ctc", 3, {"values": [4]}, "target_lengths holds 4"),
        ("ctc", 3, {"values": [-1]}, "target_lengths holds -1"),
        ("ctc", None, {"options": {"blank": 3}}, "blank=3"),
        ("unpool", 1, {"values": [0, 10**12]}, "indices holds 1000000000000"),
        ("unpool", 1, recipe("pooled", pooling={**POOLING, "source": [9]}), "pooling does not"),
        ("unpool", 1, recipe("pooled", pooling={**POOLING, "stride": [0]}), "pooling does not"),
        ("unpool", None, {"options": {"kernel_size": [10**11]}}, "grad has shape"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, operand, changes, cause):
    with pytest.raises(UsageError, match=f"case.json: .*{cause}"):
        load(tmp_path, VALID[name], operand, **changes)


def test_many_large_operands_are_refused_before_any_is_built(tmp_path):
    operands = [operand(name, [2**27], [1]) for name in [*(f"x{n}" for n in range(40)), "grad"]]
    with pytest.raises(UsageError, match="5,502,926,848 elements in all"):
        load(tmp_path, call("relu", {}, *operands))


def test_a_case_that_memory_cannot_hold_is_refused_with_both_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "available_bytes", lambda: 10**10)
    operands = [operand(name, [2**32], [1]) for name in ("input", "grad")]
    with pytest.raises(UsageError, match=r"at least 17\.2 GB, and this machine has 10\.0 GB"):
        load(tmp_path, call("relu", {}, *operands), large=True)


def test_a_huge_case_is_stored_and_checked_without_being_built(tmp_path, monkeypatch):
    logits = Operand("input", (4096, 151936), "bfloat16", Recipe("normal"), requires_grad=True)
    target = Operand("target", (4096,), "int64", Recipe("whole", scale=500, offset=500))
    case = Case("cross_entropy", (logits, target, Operand("grad", (), "bfloat16", (1.0,))), {})
    monkeypatch.setattr(validation, "arrays_of", pytest.fail)
    file = CaseFile.of(case)
    assert (file.format, file.large, file.checksum) == (2, True, None)
    assert load(tmp_path, json.loads(file.text())).case == case
    with pytest.raises(UsageError, match="grad has shape"):
        load(tmp_path, json.loads(file.text()), 2, shape=[4096])


def test_a_call_given_to_a_property_may_be_invalid(tmp_path):
    valid = load(tmp_path, VALID["ctc"]).case
    invalid = valid.with_operand("targets", values=(1e9, 1.0, 1.0))
    case = replace(valid, property_name="mine", extras={"invalid": invalid})
    loaded = load(tmp_path, json.loads(CaseFile.of(case).text())).case
    assert loaded.extras["invalid"].operands[1].values == (1e9, 1.0, 1.0)


def test_a_case_that_lacks_what_its_property_draws_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"out_variants: missing .*'buffer'"):
        load(tmp_path, {**VALID["glu"], "format": 2, "property": "out_variants"})


def test_an_own_op_may_name_its_tensors_unlike_its_reference(monkeypatch):
    monkeypatch.setitem(all_ops(), "product", None)
    del all_ops()["product"]
    arguments = st.just({"x": tensor([2]), "y": tensor([2])})
    gradfuzz.define("product", reference=lambda a, b: a * b, arguments=arguments)
    check_case(find_op("product"), case_of("product", x=[nan], y=[1.0], grad=[1.0]))
    with pytest.raises(UsageError, match="no operand 'z'"):
        check_case(find_op("product"), case_of("product", x=[1.0], z=[1.0], grad=[1.0]))


@pytest.mark.parametrize("name", [op.name for op in select_ops(None)])
def test_every_generated_case_is_valid(name, tmp_path):
    for case in drawn(name, 24, 3000):
        assert load(tmp_path, json.loads(CaseFile.of(case).text())).op == name


def test_every_shipped_case_is_valid():
    paths = [*case_paths([SHIPPED]), *Path(__file__).parent.glob("format1/glu-*.json")]
    large = [path for path in paths if CaseFile.read(path).case.elements > 10 * LARGE_ELEMENTS]
    # To check its checksum, a case is built, which takes these many seconds each.
    for path in large[1:]:
        case = CaseFile.read(path).case
        check_case(find_op(case.op), case)
    assert all(load_case(path).operands for path in paths if path not in large[1:])
