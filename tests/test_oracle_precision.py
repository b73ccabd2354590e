"""Lost precision, wrong answers, and errors that lean."""

from dataclasses import replace

import numpy as np
import pytest
from building import case_of, kinds
from oracle_checks import Check, changed, normal

from gradfuzz.catalog import find_op
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.dtypes import FLOATS, rounded
from gradfuzz.model.pytorch import F, torch
from gradfuzz.model.recipes import Recipe
from gradfuzz.oracle.expectation import Expectation
from gradfuzz.oracle.reference import Reference

WRONG, IMPRECISE = "wrong-value", "imprecise"
NARROW = ["float16", "bfloat16"]


def stepwise_glu(x):
    return x[:1] * x[1:].sigmoid()


@pytest.mark.parametrize(
    ("reference", "lossy", "values", "dtype"),
    [
        (F.elu, lambda x: x.exp() - 1, [-1e-20], "float32"),
        (F.glu, stepwise_glu, [1000.0, -20.0], "float16"),
        (F.softplus, lambda x: (1 + x.exp()).log(), [-60.0], "float32"),
        (lambda x: (-x).log1p(), lambda x: (1 - x).log(), [1e-7], "float32"),
        (lambda x: x.log_softmax(0), lambda x: x - x.logsumexp(0), [2.0**23] * 2, "float32"),
    ],
)
def test_a_lossy_formula_is_imprecise_but_a_wrong_one_is_wrong(reference, lossy, values, dtype):
    check = Check.of(reference, values, dtype=dtype)
    assert check.verdicts(check.results(lossy))["output"] == IMPRECISE
    for wrong in (np.nan, np.inf, 3):
        assert check.verdicts({"output": (dtype, check.results()["output"][1] + wrong)}) == {
            "output": WRONG
        }


def test_a_gate_gradient_in_bfloat16_steps_is_imprecise():
    case = case_of("glu", "bfloat16", input=[1.0, 4.0], grad=[1.0])
    assert kinds(case, input=[0.98, 0.019165]) == [IMPRECISE]
    assert kinds(case, input=[0.98, 0.0353]) == [WRONG]


def test_an_intermediate_that_underflows_is_imprecise():
    case = case_of("nll_loss", input=[1.0], target=0, weight=[1e8], grad=-8e-37)
    check = Check.of_case(case.with_operand("weight", requires_grad=False))
    assert check.verdicts() == {"input.grad": IMPRECISE}


@pytest.mark.parametrize(
    ("dtype", "gate", "got", "kind"),
    [
        ("float16", -30.0, np.nan, IMPRECISE),
        ("float16", -30.0, 0.0, WRONG),
        ("float16", -3.0, np.nan, WRONG),
        ("float16", -3.0, np.inf, WRONG),
        ("float32", -30.0, np.nan, WRONG),
    ],
)
def test_infinity_times_a_step_may_be_nan_only_if_the_step_underflows(dtype, gate, got, kind):
    case = case_of("glu", dtype, input=[-np.inf, gate], grad=[1.0])
    assert kinds(case, output=[got]) == [kind]


def test_a_subnormal_share_of_a_mean_is_imprecise():
    options = {"delta": 1e-3, "reduction": "mean"}
    case = case_of("huber_loss", "float16", options, input=np.ones(864), target=0.0, grad=26992.0)
    share = float(np.float16(1e-3 / 864))
    assert kinds(case, input=np.full(864, share * 26992)) == [IMPRECISE]
    assert kinds(case, input=np.zeros(864)) == [WRONG]


def test_a_serial_sum_of_a_million_like_terms_is_imprecise_but_a_dropped_tail_is_wrong():
    def verdicts(values, total):
        return Check.of(lambda x: x.sum(), values).verdicts({"output": ("float32", total)})

    like = np.full(2**20, 0.1, np.float32)
    assert verdicts(like, np.asarray(np.cumsum(like)[-1])) == {"output": IMPRECISE}
    varied = np.abs(normal([2**20])).astype(np.float32)
    assert verdicts(varied, np.asarray(varied[:-4096].sum())) == {"output": WRONG}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("op", "distance"), [("l1_loss", 1.0), ("mse_loss", 100.0)])
@pytest.mark.parametrize(("size", "upstream"), [(70_000, 1.0), (70_000, 2.0**-6), (2**20 + 1, 1.0)])
def test_zeros_for_the_gradient_of_a_mean_are_wrong(op, distance, size, upstream, dtype):
    operands = (
        Operand("input", (size,), dtype, (distance,), requires_grad=True),
        Operand("target", (size,), dtype, (0.0,)),
        Operand("grad", (), dtype, (upstream,)),
    )
    assert kinds(Case(op, operands, {}), input=np.zeros(size)) == [WRONG]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("factor", [-1, 0, 0.9, 2])
@pytest.mark.parametrize("function", [F.elu, F.glu, F.logsigmoid, lambda x: x.log_softmax(0)])
def test_a_wrong_scale_is_wrong(function, factor, dtype):
    check = Check.of(function, normal([32]), dtype=dtype)
    scaled = check.results(lambda x: function(x) * factor)
    assert check.verdicts(scaled) == {"output": WRONG, "x0.grad": WRONG}


@pytest.mark.parametrize("op", ["l1_loss", "mse_loss"])
def test_one_dropped_term_shows_in_a_long_sum_of_whole_numbers(op):
    values = np.resize([1.0, -2.0, 3.0], 100_000)
    case = case_of(op, options={"reduction": "sum"}, input=values, target=0.0, grad=1.0)
    total = np.sum(np.abs(values) if op == "l1_loss" else values**2)
    assert kinds(case, output=total) == []
    assert kinds(case, output=total - 1) == [WRONG]


def test_one_dropped_term_shows_in_the_sum_of_a_softmax_gradient():
    upstream, log_probs = np.ones(50_000), np.zeros(50_000)
    operands = {"grad_output": upstream, "output": log_probs, "grad": upstream}
    case = case_of("log_softmax_backward", options={"dim": 0}, **operands)
    assert kinds(case, output=upstream - 50_000) == []
    assert kinds(case, output=upstream - 49_999) == [WRONG]


def test_a_mean_of_whole_numbers_may_scale_each_term_first():
    case = case_of("l1_loss", input=np.ones(10_000), target=0.0, grad=1.0)
    serial = np.cumsum(np.full(10_000, 1e-4, np.float32))[-1]
    assert abs(serial - 1) > 1e-5
    assert kinds(case, output=serial) == []


def exact(check, name):
    return Reference(check.op, check.case, check.expectation.arrays).results[name].value


def leaning(check, name, values):
    results = {name: (check.case.dtype, rounded(values, check.case.dtype))}
    return [failure.kind for failure in check.expectation.leans(results)]


def truncated(values, dtype):
    unit = np.ldexp(torch.finfo(getattr(torch, dtype)).eps / 2, np.frexp(values)[1])
    return np.trunc(values / unit) * unit


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("function", [F.silu, F.glu, lambda x: x.softmax(-1)])
@pytest.mark.parametrize("name", ["output", "x0.grad"])
def test_truncation_and_a_scale_of_one_percent_lean(function, name, dtype):
    check = Check.of(function, normal([500, 4]), dtype=dtype)
    assert check.expectation.leans(check.results()) == []
    assert leaning(check, name, truncated(exact(check, name), dtype)) == ["biased"]
    assert leaning(check, name, exact(check, name) * 1.01) == ["biased"]


@pytest.mark.parametrize("dtype", NARROW)
def test_a_shared_rounding_may_lean(dtype):
    def held(number):
        return float(rounded(np.array(number), dtype))

    for count in range(3, 40, 2):
        check = Check.of(lambda x, count=count: x / count, normal([2000]), dtype=dtype)
        assert leaning(check, "output", check.expectation.arrays["x0"] * held(1 / count)) == []
    for slope in (0.01, 0.26, 0.51, 1.0507):
        check = Check.of(lambda x, slope=slope: x * slope, normal([2000]), dtype=dtype)
        assert leaning(check, "output", check.expectation.arrays["x0"] * held(slope)) == []
    for seed in range(8):
        check = Check.of(lambda x: x.softmax(0), normal([2000], seed), dtype=dtype)
        powers = np.exp(check.expectation.arrays["x0"] - check.expectation.arrays["x0"].max())
        assert leaning(check, "output", powers / held(powers.sum())) == []


def test_a_backward_pass_may_lean_as_the_rounded_output_that_it_reads():
    specials = (0.0, 6.0, 1.7, 0.0, 6.0, 1.7, -0.0, 1.0, -1.0, -1.7, 6.0, 6.0, 1.7, 1.7)
    inputs = Recipe("whole", 16361657, scale=7.0, specials=specials, rate=0.3)
    operands = (
        Operand("input", (30_000,), "float16", inputs, requires_grad=True),
        Operand("grad", (30_000,), "float16", Recipe("normal", 16369576, scale=2.0)),
    )
    check = Check.of_case(Case("elu", operands, {"alpha": 1.7, "inplace": True}))
    assert check.expectation.leans(check.results()) == []


def test_a_step_may_lean_in_another_operands_coarser_dtype():
    values = rounded(normal([2000]), "bfloat16")
    case = case_of("leaky_relu", "bfloat16", {"negative_slope": 0.3}, input=values, grad=values)
    op = replace(find_op("leaky_relu"), reference=lambda input, weight, **_: input * 0.3 * weight)
    weight = replace(case.operands[0], name="weight", values=(1.0,) * 2000)
    held = float(rounded(np.array(0.3), "bfloat16"))
    results = {"weight.grad": ("float16", rounded(values * held * values, "float16"))}

    def leans(input_dtype):
        operands = (
            replace(case.operands[0], dtype=input_dtype),
            replace(weight, dtype="float16"),
            replace(case.upstream, dtype="float32" if input_dtype == "bfloat16" else "float16"),
        )
        return Expectation(op, replace(case, operands=operands), lambda: None).leans(results)

    assert leans("bfloat16") == []
    assert [failure.kind for failure in leans("float16")] == ["biased"]


def test_few_distinct_elements_cannot_tell():
    check = Check.of(F.silu, np.resize(normal([50]), 5000), dtype="bfloat16")
    assert check.expectation.leans({"output": check.results()["output"]}) is None


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def causal_attention(query, key, value):
    later = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)
    scores = query @ key.mT / query.shape[-1] ** 0.5
    return scores.masked_fill(later, -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (layer_norm, [(16, 512), (512,), (512,)]),
        (rms_norm, [(16, 512), (512,)]),
        (lambda a, b: a @ b, [(17, 65), (65, 33)]),
        (causal_attention, [(2, 2, 16, 16)] * 3),
    ],
)
def test_a_slightly_scaled_gradient_is_caught(function, shapes, dtype):
    # In fp32 the bound must see it, and that is tightest on short rows.
    factor, longest = (1.0001, 32) if dtype == "float32" else (1.01, 512)
    inputs = [normal(np.minimum(shape, longest), seed) for seed, shape in enumerate(shapes)]
    check = Check.of(function, *inputs, dtype=dtype)
    for name in (f"x{index}.grad" for index in range(len(shapes))):
        values = exact(check, name)
        right, scaled = ({name: (dtype, rounded(values * f, dtype))} for f in (1, factor))
        assert not check.verdicts(right)
        assert not check.expectation.leans(right)
        assert check.verdicts(scaled) or check.expectation.leans(scaled), name


@pytest.mark.parametrize(
    "function", [lambda x: F.layer_norm(x, x.shape), lambda x: x - torch.var_mean(x)[1]]
)
def test_a_running_mean_of_whole_numbers_is_not_exact(function):
    half = np.random.default_rng(1).integers(-2, 3, 512).astype(float)
    check = Check.of(function, np.concatenate([half, -half]))
    assert check.verdicts(changed(check.results(), "output", lambda y: y + 1e-9)) == {}
    assert check.verdicts(changed(check.results(), "output", lambda y: y + 0.01)) != {}


def test_a_mask_that_is_added_need_not_hide_nan():
    query, key, value = map(normal, [(1, 1, 16, 16)] * 3, range(3))
    query[0, 0, 0, 0] = np.nan
    check = Check.of(causal_attention, query, key, value)
    flash = check.results(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    assert check.verdicts() == check.verdicts(flash) == {}
    assert check.verdicts(changed(flash, "output", lambda y: y * np.nan)) == {"output": WRONG}


def test_inf_times_a_difference_may_be_multiplied_out():
    check = Check.of(layer_norm, normal([2, 4]), np.array([-np.inf, 1, 1, 1]), np.zeros(4))
    results = check.results()
    assert check.verdicts(results) == {}
    assert check.verdicts(changed(results, "output", lambda y: np.where(y < np.inf, 0, y))) == {
        "output": WRONG
    }
    gated = case_of("glu", input=[-np.inf, 0.0], grad=[1.0])
    assert kinds(gated, input=[0.5, np.nan]) == []
    assert kinds(gated, input=[0.5, 0]) == [WRONG]
    steep = case_of("glu", "bfloat16", input=[10.0, 10.0], grad=[np.inf])
    assert kinds(steep, input=[np.inf, np.nan]) == []


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_the_vector_code_of_gelu_passes(form):
    check = Check.of(lambda x: F.gelu(x, approximate=form), np.linspace(-7, 7, 100_000))
    assert check.verdicts() == {}


@pytest.mark.parametrize(
    ("x", "error_of_erf", "passes"), [(-4.0, 12, True), (-4.0, 48, False), (-8.0, 12, False)]
)
def test_erf_may_be_a_polynomial_until_it_saturates(x, error_of_erf, passes):
    """In units of fp32's roundoff. 12 is what oneDNN's AVX-512 kernel is off by."""
    check = Check.of(F.gelu, np.array([x]))
    moved = changed(check.results(), "output", lambda y: y + x / 2 * error_of_erf * 2.0**-24)
    assert (check.verdicts(moved) == {}) == passes


@pytest.mark.parametrize(("weight", "bias"), [(1.001, -1000.0), (100.0, -np.inf), (100.0, -6e4)])
def test_linear_may_store_its_product_before_adding_the_bias(weight, bias):
    check = Check.of(F.linear, [[999.0]], [[weight]], [bias], dtype="float16")
    assert check.verdicts() == {}
    assert check.verdicts(check.results(lambda x, w, b: x @ w.T + b)) == {}


@pytest.mark.parametrize(
    "function",
    [
        torch.addmm,
        lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2),
        lambda c, a, b: torch.addmm(c, a, b, beta=0) + c,
        lambda c, a, b: c.clone().addmm_(a, b),
    ],
)
def test_addmm_is_still_held_to_one_percent(function):
    check = Check.of(function, *(normal((9, 9), seed) for seed in range(3)), dtype="float16")
    assert check.verdicts() == {}
    assert "output" in check.verdicts(changed(check.results(), "output", lambda a: a * 1.01))
