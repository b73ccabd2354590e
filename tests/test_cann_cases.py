"""`run --like` on ATK's and TTK's files. Every case here is invented."""

import csv
import io
import json
from math import inf, isnan

import numpy as np
import pytest
from fake_target import Card
from oracle_checks import Check

from gradfuzz.catalog import find_op
from gradfuzz.model.errors import UsageError
from gradfuzz.model.values import arrays_of
from gradfuzz.oracle.reference import Reference
from gradfuzz.recording.reading import read_calls

HEADER = ["testcase_name", "op_name", "input_shapes", "input_dtypes", "attributes"]
HEADER += ["input_data_ranges", "is_enabled", "remark"]
ODD_TAIL = ["odd_tail", "leaky_relu", "((5, 33),)", "('float16',)", "{'negative_slope': 0.3}"]
ODD_TAIL += ["((-7, 7, 0),)", "TRUE", "尾块不对齐\n两行"]
SIGMA = ["sigma", "smooth_l1_loss_grad_v2", "((4, 3), (4, 3), (1,))", "('float32',)"]
SIGMA += ["{'sigma': 0.5, 'reduction': 'sum'}", "((None, None), (0, 1), (3, 3))", "1", "反向算子"]


def tensor(shape, values=(-4, 9), dtype="fp32"):
    return {"type": "tensor", "dtype": dtype, "shape": shape, "range_values": values}


def scalar(values, dtype="fp32"):
    return {"type": "attr", "dtype": dtype, "shape": None, "range_values": values}


def atk(name, *inputs, id=7):
    return {"id": id, "aclnn_name": name, "api_type": "executor", "inputs": inputs}


def table(*rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="cases.csv", encoding="utf-8"):
        if not isinstance(content, str):
            content, name = json.dumps(content), "cases.json"
        (tmp_path / name).write_bytes(content.encode(encoding))
        return read_calls(tmp_path / name)

    return read


def arrays(case):
    return arrays_of(find_op(case.op), case)


def reasons(recording):
    return [left.reason for left in recording.left_out]


def test_an_atk_case_is_the_call_that_it_describes(read):
    softplus = atk("Softplus", tensor([3, 17], dtype="bf16"), scalar(2), scalar("1.1e1"))
    (case,) = read([softplus]).cases
    assert (case.op, case.options) == ("softplus", {"beta": 2, "threshold": 11})
    assert (case.inputs[0].shape, case.dtype) == ((3, 17), "bfloat16")
    assert (arrays(case)["input"].min(), arrays(case)["input"].max()) == (-4, 9)


@pytest.mark.parametrize(
    ("values", "holds"),
    [
        (3, lambda x: (x == 3).all()),
        (["nan"], lambda x: np.isnan(x).all()),
        ("-inf", lambda x: (x == -inf).all()),
        (["-inf", "inf"], lambda x: x.min() == -inf and x.max() == inf and np.isfinite(x).any()),
        ("(0, 1)", lambda x: 0 < x.min() < 0.01 and 0.99 < x.max() < 1),
        ([1, 5, 6], lambda x: set(x) == {1, 5, 6}),
        ({"name": "nd", "mean": [50, 50], "std": [2, 2]}, lambda x: abs(x.mean() - 50) < 1),
        ([-1e30, 1e30], lambda x: x.max() == 65504),
    ],
)
def test_atks_ways_to_give_values(read, values, holds):
    (case,) = read([atk("Relu", tensor([200], values, "fp16"))]).cases
    assert holds(arrays(case)["input"])


def test_cases_that_differ_only_in_their_ranges_are_both_kept(read):
    cases = [atk("Relu", tensor([4], [0, high]), id=high) for high in (1, 100)]
    assert [arrays(case)["input"].max() for case in read(cases).cases] == [1, 100]


def test_an_option_from_a_range_is_the_same_at_every_reading(read):
    cases = [atk("LeakyRelu", tensor([4]), scalar([0.25, 0.5]))]
    first, second = (read(cases).cases[0].options["negative_slope"] for _ in range(2))
    assert 0.25 < first == second < 0.5


def test_a_ttk_row_has_the_kernels_order_and_names(read):
    leaky, smooth = read(table(ODD_TAIL, SIGMA)).cases
    assert (leaky.dtype, leaky.options["negative_slope"]) == ("float16", 0.3)
    assert {-7, 0, 7} <= set(arrays(leaky)["input"].ravel())
    assert (smooth.op, smooth.options) == ("smooth_l1_loss", {"reduction": "sum", "beta": 0.5})
    values = arrays(smooth)
    assert (values["input"].min(), values["target"].min(), values["grad"]) == (-2, 0, 3)
    assert [operand.requires_grad for operand in smooth.inputs] == [True, False]


def test_a_ttk_row_of_an_api_has_attributes_between_its_tensors(read):
    header = ["api_name", "tensor_view_shapes", "tensor_dtypes", "output_tensor_indexes"]
    header += ["tensor_view_strides", "attributes"]
    options = "{'alpha': 2.0, 'scale': 1.0, 'inputScale': 1.0, 'isResult': False}"
    row = ["aclnnEluBackward", "((2, 3), (2, 3), (2, 3))", "('float32',)"]
    row += ["(2,)", "((3, 1), (1, 2), (3, 1))", options]
    (case,) = read(table(row, header=header)).cases
    assert (case.op, case.options["alpha"]) == ("elu", 2)
    assert [operand.stride_kinds for operand in case.operands] == [("permuted",), ()]


def test_a_kernels_formats_become_pytorchs(read):
    header = ["op_name", "input_shapes", "input_ori_shapes", "input_dtypes", "input_formats"]
    last = ["batch_norm_v3", "((2, 4, 5, 3), (3,), (3,), (3,), (3,))", "", "('float32',)"]
    tiled = ["relu", "((2, 1, 16, 16),)", "((5, 17),)", "('float16',)", "('FRACTAL_NZ',)"]
    norm, relu = read(table([*last, "('NHWC',)"], tiled, header=header)).cases
    assert (norm.inputs[0].shape, norm.inputs[0].strides.order) == ((2, 3, 4, 5), (0, 2, 3, 1))
    assert (relu.inputs[0].shape, relu.inputs[0].format) == ((5, 17), 29)


def test_ttks_spellings_of_inf_and_nan(read):
    row = ["", "relu", "((50,),)", "('float32',)", "", "((-1, 1, float('-inf'), np.inf, nan),)"]
    values = arrays(read(table(row)).cases[0])["input"]
    assert {-inf, inf} <= set(values)
    assert 1 <= sum(map(isnan, values)) < 10


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (table(ODD_TAIL, SIGMA), "utf-8-sig"),
        (table(ODD_TAIL, SIGMA), "gb18030"),
        (table(ODD_TAIL, SIGMA, delimiter=";"), "gb18030"),
        (table(ODD_TAIL, SIGMA, delimiter="\t"), "utf-16"),
        (table(ODD_TAIL, SIGMA, lineterminator="\n", quoting=csv.QUOTE_ALL), "utf-8"),
        ("sep=;\r\nCases;;\r\n" + table(ODD_TAIL, [""] * 8, SIGMA, delimiter=";"), "utf-8"),
        (table(["(name)"], ODD_TAIL, SIGMA, ["Total", *[""] * 5, "2"]), "utf-8"),
        (table(ODD_TAIL, [SIGMA[0], "SmoothL1LossGradV2", *SIGMA[2:]]), "utf-8"),
        (table(ODD_TAIL, [cell.replace(",", "\N{FULLWIDTH COMMA}") for cell in SIGMA]), "utf-8"),
    ],
    ids=[
        "bom",
        "gb18030",
        "semicolons",
        "utf-16",
        "quoted",
        "title",
        "total",
        "capitals",
        "full-width",
    ],
)
def test_a_table_from_a_spreadsheet_reads_the_same(read, text, encoding):
    saved = read(text, encoding=encoding)
    assert (saved.cases, saved.left_out) == (read(table(ODD_TAIL, SIGMA)).cases, [])


def test_an_atk_file_that_was_typed_or_converted_reads_the_same(read):
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "attr")
    input = {**tensor([3.0, "17"], ["-4", 9.0], " BF16"), "type": "Tensor "}
    typed = atk(" Softplus", input, {**scalar("2"), "type": wide})
    clean = atk("Softplus", tensor([3, 17], dtype="bf16"), scalar(2))
    assert read([typed]).cases == read([clean]).cases != ()


def test_a_bad_row_is_listed_and_loses_no_other(read, tmp_path):
    marker = tmp_path / "ran"
    code = f"__import__('pathlib').Path({str(marker)!r}).touch()"
    rows = [
        ["code", "relu", code, "('float32',)"],
        ["shape", "relu", "((-3,),)", "('float32',)"],
        ["off", "relu", "((3,),)", "('float32',)", "", "", "FALSE"],
        ["unknown", "teleport", "((3,),)", "('float32',)"],
        ["path", "torch.save", "((3,),)", "('float32',)", f"{{'f': {str(marker)!r}}}"],
        ["whole", "relu", "((3,),)", "('int32',)"],
        ["option", "swish", "((3,),)", "('float32',)", "{'scale': 2.0}"],
        ["misfit", "elu_grad", "((3,),)", "('float32',)"],
    ]
    lines = table(*rows, SIGMA).splitlines(keepends=True)
    lines.insert(3, 'open,relu,"((3,),)\r\n')
    recording = read("".join(lines))
    assert [case.op for case in recording.cases] == ["smooth_l1_loss"]
    expected = [
        "line 2: input_shapes is not plain data",
        "line 3: a shape must be a list of sizes",
        "line 4: its quotes do not pair up",
        *["no PyTorch function or declared op"] * 2,
        "PyTorch calls it only with scale=1.0",
        "its arguments do not fit elu_grad",
        "its output is int32",
    ]
    for reason, start in zip(sorted(reasons(recording)), sorted(expected), strict=True):
        assert reason.startswith(start)
    assert not marker.exists()


def test_a_bad_atk_case_is_listed_and_loses_no_other(read):
    cases = [None, atk("Relu", tensor([3], "wide"), id=1), atk("Relu", 5, id=2)]
    recording = read([*cases, atk("Relu", tensor([3]))])
    assert len(recording.cases) == 1
    assert reasons(recording) == [
        'case 0: it needs an "aclnn_name" and a list of "inputs"',
        "case 1: expected a number, not 'wide'",
        'case 2: an input must be an object with a "type", not 5',
    ]


def test_a_slip_in_an_optional_name_is_named_and_not_read_as_a_default(read):
    header = [name.replace("attributes", "attribute") for name in HEADER]
    with pytest.raises(UsageError, match="'attribute' is not read; did you mean 'attributes'"):
        read(table(ODD_TAIL, header=header))
    slip = {"type": "tensor", "dtype": "fp32", "shape": [3], "range_value": [0, 1]}
    assert "did you mean 'range_values'" in reasons(read([atk("Relu", slip)]))[0]


def test_an_id_gives_the_same_case_however_it_is_spelt(read):
    law = tensor([40], {"mean": [-3, 3], "std": [1, 2]})
    first, *others = (read([atk("Relu", law, id=id)]).cases for id in (7, 7.0, "7"))
    assert others == [first, first]


def test_a_folder_gives_its_lists_and_names_a_broken_one(tmp_path):
    folder = tmp_path / "activation/relu/tests/st"
    folder.mkdir(parents=True)
    whole = json.dumps([atk("Relu", tensor([3]))])
    (folder / "atk_aclnnRelu.json").write_text(whole)
    (folder / "atk_cut.json").write_text(whole[:20])
    (folder / "ttk_kernel.csv").write_text(table(SIGMA), encoding="utf-8")
    (folder / "executor_aclnnRelu.py").write_text("raise SystemExit")
    (folder / "binary.json").write_text('{"op_type": "Relu", "inputs": []}')
    (folder / "tiling.csv").write_text("socVersion,coreNum\n950,64\n")
    recording = read_calls(tmp_path)
    assert [case.op for case in recording.cases] == ["relu", "smooth_l1_loss"]
    status, summary = Card().run(tmp_path / "out", like=tmp_path / "activation", cases=1)
    assert (status, summary.model.compared) == (2, 2)
    assert "atk_cut.json: not valid JSON" in summary.errors[0]
    with pytest.raises(UsageError, match=r"atk_cut\.json: not valid JSON"):
        read_calls(folder / "atk_cut.json")


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (
            "mse_loss_backward",
            atk("MseLossBackward", tensor([1]), *[tensor([9])] * 2, scalar(1, "int")),
        ),
        ("sigmoid_backward", atk("aclnnSigmoidBackward", tensor([9]), tensor([9], [0, 1]))),
    ],
)
def test_a_backward_kernels_case_reaches_that_kernel(here, kernel, case):
    fault = here.plant(f"if func is torch.ops.aten.{kernel}.default:\n    return 2 * run()")
    path = here.write("atk_cases.json", json.dumps([case]))
    options = "--target=cpu", "--properties=gradients", "--cases=1", "--preload", fault
    done = here.gradfuzz("run", "--like", path, *options)
    assert done.status == 1, done.output
    assert done.summary["model"]["compared"] == 1
    assert done.new[0]["modules"] == ["atk_cases.json, case 7"]


def test_a_case_is_edited_after_it_has_passed_as_written(here):
    body = "if func is torch.ops.aten.sigmoid.default and args[0].numel() != 48:\n    return -run()"
    path = here.write("atk_cases.json", json.dumps([atk("Sigmoid", tensor([3, 16]))]))
    options = "--target=cpu", "--properties=gradients", "--cases=30", "--preload", here.plant(body)
    done = here.gradfuzz("run", "--like", path, *options)
    assert done.status == 1, done.output
    assert "in a neighbour of the call" in done.new[0]["report"]


def test_a_ctc_input_of_no_steps_spells_only_the_empty_target(read):
    def lengths(*values):
        return [scalar(value, "int") for value in values]

    tensors = tensor([4, 3, 5], [-9, 0]), tensor([3, 2], [1, 4], "int64")
    written = atk("CtcLoss", *tensors, lengths(0, 0, 4), lengths(0, 2, 1), scalar(0, "int"))
    (case,) = read([written]).cases
    loss = Reference(find_op(case.op), case, arrays(case)).results["output"].value
    assert loss[:2].tolist() == [0, inf]
    assert Check.of_case(case).verdicts() == {}


def test_tensors_of_one_element_do_not_all_get_the_same_end_of_their_range(read):
    (case,) = read([atk("L1Loss", tensor([1]), tensor([1]), scalar(0, "int"))]).cases
    values = arrays(case)
    assert -4 <= values["input"] != values["target"] <= 9


def test_cases_that_pytorchs_functions_take_only_in_another_form(read):
    statistics = tensor([2, 3], [-10, 10])
    gather = [tensor([4, 3]), statistics, statistics, tensor([3]), tensor([3])]
    gather += [scalar(0.1), scalar(1e-5), tensor([2], [-10, 10])]
    sizes = [scalar(size, "int") for size in (1, 2, 1, 2)]
    groups = tensor([2], "default", "int64")
    gathered, single, swiglu = read(
        [
            atk("BatchNormGatherStatsWithCounts", *gather),
            atk("GroupNorm", tensor([1, 2]), tensor([2]), tensor([2]), *sizes, scalar(1e-5)),
            atk("ClippedSwiglu", tensor([40, 6]), groups),
        ]
    ).cases
    assert arrays(gathered)["invstd"].min() > 0
    assert arrays(gathered)["counts"].min() >= 1
    assert (single.op, single.inputs[0].shape) == ("torch_group_norm", (1, 2))
    assert 20 < arrays(swiglu)["group_index"].sum() <= 40


def test_a_large_step_of_sync_batch_norm_repeats_its_channels(read):
    statistics = [tensor([1024], [1, 2])] * 4
    written = atk("BatchNormElemt", tensor([16, 1024, 32, 32]), *statistics, scalar(1e-5))
    (case,) = read([written]).cases
    assert [operand.repeat.axis for operand in case.operands] == [1, 0, 0, 0, 0, 1]


def test_a_case_counts_only_if_its_own_kernel_could_have_failed(here, read):
    either_sign = {"name": "nd", "mean": [-100, 100], "std": [1, 1]}
    cases = [
        # The first draw of the mean gives zeros everywhere, and a later one does not.
        atk("Relu", tensor([9], either_sign), id=5),
        # The backward pass is no part of this case.
        atk("Sigmoid", tensor([9]), id=1),
        # Only the forward pass gives anything but zeros.
        atk("SiluBackward", tensor([9], 0), tensor([9]), id=2),
        # Other values would make it another case.
        atk("Tanh", tensor([9], 0), id=3),
    ]
    path = here.write("atk_cases.json", json.dumps(cases))
    assert arrays(read(cases).cases[0])["input"].max() < 0
    refusal = here.plant(
        "if func is torch.ops.aten.sigmoid_backward.default:\n    raise NotImplementedError"
    )
    options = "--target=cpu", "--properties=gradients", "--cases=1", "--preload", refusal
    done = here.gradfuzz("run", "--like", path, *options)
    assert sorted(left["op"] for left in done.summary["model"]["left_out"]) == ["silu", "tanh"]
    assert "Compared 50% of the written cases: 2 of 4 cases" in done.output
    assert "model" not in done.output
