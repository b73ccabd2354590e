"""`cases()` in a user's own Hypothesis test."""

from random import Random

import pytest
from hypothesis import Phase, example, find, given, settings
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.statistics import collector
from hypothesis.vendor.pretty import pretty

from gradfuzz import UsageError
from gradfuzz.model.case import Case, Operand, Strides
from gradfuzz.model.recipes import Recipe, Run
from gradfuzz.strategies import cases
from gradfuzz.strategies.shapes import has_rows_of_a_model

# The health checks stay on, whatever profile is loaded.
DEFAULTS = settings(settings.get_profile("default"), database=None, deadline=None)


def minimal(strategy, condition):
    return find(
        strategy, condition, random=Random(0), settings=settings(DEFAULTS, max_examples=2000)
    )


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("glu", {"dtypes": ["fp16"], "formats": [29]}),
        ("cross_entropy", {"max_elements": 50}),
        ("ctc_loss", {"formats": [3]}),
        ("npu_scaled_masked_softmax", {"max_elements": 2048}),
        ("mse_loss", {"shape": (5, 7)}),
    ],
)
def test_it_works_in_a_plain_test(name, keywords):
    seen, statistics = [], []

    @settings(DEFAULTS, max_examples=40, derandomize=True)
    @given(cases(name, **keywords))
    def test(case):
        seen.append(case)

    with collector.with_value(statistics.append):
        test()
    assert len(seen) == 40
    for case in seen:
        first = case.inputs[0]
        assert case.elements <= keywords.get("max_elements", case.elements)
        assert first.shape == keywords.get("shape", first.shape)
        assert first.format in keywords.get("formats", [first.format])
        assert first.dtype == "float16" or "dtypes" not in keywords
    events = {e for run in statistics[0]["generate-phase"]["test-cases"] for e in run["events"]}
    assert {e.partition(":")[0] for e in events} >= {"dtype", "format", "strides", "size", "values"}


def test_it_shrinks_to_a_plain_case():
    case = minimal(cases("softmax"), lambda case: case.elements > 16)
    assert case.elements == 17
    assert {(o.dtype, o.format, o.strides) for o in case.operands} == {("float32", -1, None)}


def test_a_models_shape_shrinks_below_a_models_narrowest_row():
    from_a_model = []

    def fails(case):
        """Nothing fails before a model's shape has, so that shrinking starts from one."""
        if has_rows_of_a_model(case.inputs[0].shape):
            from_a_model.append(case)
        return bool(from_a_model) and case.elements > 16

    assert minimal(cases("softmax"), fails).elements <= 32


def test_it_keeps_only_what_the_failure_needs():
    case = minimal(cases("relu"), lambda c: c.inputs[0].format == 29 and c.dtype != "float32")
    assert (case.inputs[0].shape, case.dtype) == ((1, 1), "float16")
    assert not any(operand.strides for operand in case.operands)


def test_a_failure_prints_as_code_and_comes_back_from_the_database():
    database, seen = InMemoryExampleDatabase(), []

    def check(case):
        seen.append(case)
        assert not case.inputs[0].strides

    for phases in ([Phase.generate, Phase.shrink], [Phase.reuse]):
        seen.clear()
        with pytest.raises(AssertionError):
            settings(DEFAULTS, database=database, phases=phases)(given(cases("relu"))(check))()
    text = pretty(seen[0])
    assert "None" not in text
    pasted = eval(text, {each.__name__: each for each in (Case, Operand, Recipe, Run, Strides)})
    assert pasted == seen[0]
    explicit = settings(DEFAULTS, phases=[Phase.explicit])
    with pytest.raises(AssertionError):
        explicit(example(pasted)(given(cases("relu"))(check)))()


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("gul", {}, "unknown op 'gul'"),
        ("glu", {"dtypes": "fp16"}, "give a list"),
        ("glu", {"dtypes": ["int64"]}, "'int64': choose from float32"),
        ("ctc_loss", {"dtypes": ["bf16"]}, r"takes the dtypes \['float32'\]"),
        ("glu", {"shape": (3,)}, "cannot take the shape 3"),
        ("glu", {"max_elements": 0}, "at least 1"),
        ("npu_scaled_masked_softmax", {"max_elements": 9}, "limit of 9 elements.*1,024"),
    ],
)
def test_a_mistake_is_named(name, keywords, message):
    with pytest.raises(UsageError, match=message):
        cases(name, **keywords)
