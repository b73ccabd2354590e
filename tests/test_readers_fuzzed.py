"""Whatever is in a file or an option, our readers take it or raise UsageError."""

import contextlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import tomlkit
from building import drawn
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_case_validation import VALID
from test_dumps import FP32, LABELS, LOSS, X, entry, tensor

from gradfuzz import UsageError
from gradfuzz.catalog import find_op
from gradfuzz.model.failure import Failure
from gradfuzz.model.values import arrays_of
from gradfuzz.recording.reading import read_calls
from gradfuzz.reports.text import describe
from gradfuzz.run.settings import Settings
from gradfuzz.store.casefile import CaseFile
from gradfuzz.store.known import read_known
from gradfuzz.store.summary import Summary
from gradfuzz.store.validation import load_case

FORMAT_1 = Path(__file__).parent / "format1"
fuzzed = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

WORDS = ["", "NaN", "-Infinity", "input", "grad", "grad1", "w[0]", "int64", "fp16", "bool", "NZ"]
WORDS += ["pooled", "choice", "whole", "sum", "glu", "\udcff", "\0", "../x", "1e999", "٣"]
SIZES = [2**31, 2**40, 2**63, -(2**63), 10**30, 10**400]
SCALARS = st.one_of(
    st.integers(-2, 9),
    st.sampled_from([None, True, False, *WORDS, *SIZES]),
    st.floats(),
)
KEYS = [
    "same_as",
    "strides",
    "format",
    "given",
    "property",
    "run",
    "dim",
    "own_op",
    "until",
    "case",
]
ANYTHING = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(node):
    """Each (container, key) in a document. Long lists count only with their first items."""
    keys = list(node) if isinstance(node, dict) else range(min(len(node), 6))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@st.composite
def edited(draw, documents):
    document = json.loads(json.dumps(draw(st.sampled_from(documents()))))
    for _ in range(draw(st.integers(1, 3))):
        every = list(places(document)) or [({"": 0}, "")]
        edit = draw(st.sampled_from([*["number"] * 4, "scalar", "anything", "copy", "add", "cut"]))
        # Another number in a number's place gets furthest into a reader.
        numbers = [(node, key) for node, key in every if type(node[key]) in (int, float)]
        container, key = draw(st.sampled_from((edit == "number" and numbers) or every))
        if edit == "number":
            container[key] = draw(st.integers(-2, 9) | st.sampled_from(SIZES) | st.floats())
        elif edit == "cut":
            del container[key]
        elif edit == "copy":
            source, source_key = draw(st.sampled_from(every))
            container[key] = json.loads(json.dumps(source[source_key]))
        elif edit == "add" and isinstance(container, dict):
            container[draw(st.sampled_from(KEYS))] = draw(ANYTHING)
        else:
            container[key] = draw(SCALARS if edit == "scalar" else ANYTHING)
    return document


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@cache
def case_files():
    cases = [case for op in ("max_unpool2d", "layer_norm", "softmax") for case in drawn(op, 4, 99)]
    cases.append(
        replace(cases[-1], property_name="repeatable", extras={"earlier": cases[0], "times": 2})
    )
    made = [json.loads(CaseFile.as_it_is(case).text()) for case in cases]
    return [*VALID.values(), *made, json.loads(next(FORMAT_1.glob("glu-*.json")).read_text())]


@fuzzed
@given(edited(case_files))
def test_a_case_file_is_refused_or_can_be_used(folder, document):
    (folder / "case.json").write_text(json.dumps(document))
    try:
        file = load_case(folder / "case.json")
    except UsageError:
        return
    assert CaseFile.model_validate_json(file.text()).stem == file.stem
    if not file.large:
        assert len(arrays_of(find_op(file.op), file.case)) == len(file.operands)
        assert describe(file.case, Failure("crash", "forward", ""), "cpu", {})


def dumps():
    lengths = tensor([4], 1, 2, "int64")
    calls = {
        "Functional.cross_entropy": entry(LOSS, X, LABELS, ignore_index=3),
        "Tensor.softmax": entry(X, tensor([4, 6], Mean=0.5, Norm=4.0), 1, FP32),
        "Functional.ctc_loss": entry(LOSS, tensor([3, 4, 6]), LABELS, [3, 3, 3, 3], lengths),
        "Functional.max_unpool1d": entry(tensor([4, 12]), X, tensor([4, 6], 0, 11, "int64"), 2),
        "Torch.layer_norm": entry(X, X, [6], tensor([6])),
    }
    return [
        {"data": {f"{api}.0.forward": call, f"{api}.0.backward": {"input": call["output"]}}}
        for api, call in calls.items()
    ]


@fuzzed
@given(edited(dumps))
def test_a_dump_is_refused_or_gives_valid_cases(folder, document):
    (folder / "dump.json").write_text(json.dumps(document))
    try:
        recording = read_calls(folder / "dump.json")
    except UsageError:
        return
    assert all(left.reason for left in recording.left_out)
    for case in recording.cases:
        text = CaseFile.as_it_is(case).text()
        assert CaseFile.model_validate_json(text).op == case.op


def as_toml(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {as_toml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value or False)


@cache
def known_files():
    document = tomlkit.parse((FORMAT_1 / "known.toml").read_text()).unwrap()
    more = {"until": {"torch": "2.13"}, "options": {"dim": [0]}, "targets": ["npu"]}
    return [document, {**document, "issue": [document["issue"][0] | more]}]


@fuzzed
@given(edited(known_files))
def test_known_issues_are_read_or_refused(folder, document):
    text = "\n".join(f"{key} = {as_toml(value)}" for key, value in document.items())
    (folder / "known.toml").write_text(text)
    with contextlib.suppress(UsageError):
        for issue in read_known([folder / "known.toml"]):
            assert issue.id
            assert issue.case is None or issue.case.resolve()


@cache
def summaries():
    document = json.loads((FORMAT_1 / "summary.json").read_text())
    return [{**document, "ops": document["ops"][:1], "findings": document["findings"][:1]}]


@fuzzed
@given(edited(summaries))
def test_a_summary_is_read_or_refused(folder, document):
    (folder / "summary.json").write_text(json.dumps(document))
    with contextlib.suppress(UsageError):
        assert Summary.read(folder / "summary.json").model_dump_json()


NUMBERS = st.lists(st.sampled_from([*"019._-+e dhms\n٣²", "9" * 400, "9" * 5000, "inf"])).map(
    "".join
)


@fuzzed
@given(st.sampled_from(["cases", "time", "timeout", "seed", "workers", "max_elements"]), NUMBERS)
def test_a_count_or_duration_is_finite_or_refused(name, text):
    with contextlib.suppress(UsageError):
        parsed = Settings.parse({name: text})
        assert 0 < (parsed.cases or parsed.seconds) < float("inf")
        assert 0 < (parsed.timeout or 1) < float("inf")
