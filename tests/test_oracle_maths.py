"""Scans, ranks, special functions, distances and linear algebra."""

import numpy as np
import pytest
from oracle_checks import Check, changed, normal

from gradfuzz import UsageError, assert_gradients_match
from gradfuzz.model.pytorch import torch

SQUARE = normal((4, 4), 1) + 3 * np.eye(4)
DEFINITE = SQUARE @ SQUARE.T
OTHER = normal((4, 4), 2)
INSIDE = np.linspace(0.05, 0.95, 7)
SPECIAL = [
    *("acos", "asin", "atan", "tan", "asinh", "atanh", "cosh", "sinh", "log10", "erfc", "erfinv"),
    *("i0", "lgamma", "digamma"),
]

FUNCTIONS = {
    **{name: (getattr(torch, name), INSIDE) for name in SPECIAL},
    "ndtri": (torch.special.ndtri, INSIDE),
    "log_ndtr": (torch.special.log_ndtr, OTHER),
    "polygamma": (lambda x: x.polygamma(2), OTHER),
    "pow of negative bases": (lambda x: x ** torch.arange(4.0), OTHER),
    "remainder": (torch.remainder, SQUARE, OTHER),
    "hypot": (torch.hypot, SQUARE, OTHER),
    "copysign": (torch.copysign, SQUARE, OTHER),
    "fmax": (torch.fmax, SQUARE, OTHER),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), OTHER),
    "cummax": (lambda x: x.cummax(1), OTHER),
    "median": (lambda x: x.median(0), OTHER),
    "quantile": (lambda x: x.quantile(0.3, 1), OTHER),
    "cdist": (lambda a, b: torch.cdist(a, b, 1.5), SQUARE, OTHER),
    "cdist by the largest": (lambda a, b: torch.cdist(a, b, np.inf), SQUARE, OTHER),
    "the largest of rounded values": (lambda a, b: (a * b).amax(1), SQUARE, OTHER),
    "pdist": (torch.pdist, OTHER),
    "solve": (torch.linalg.solve, SQUARE, OTHER),
    "solve from the right": (lambda a, b: torch.linalg.solve(a.mT, b, left=False), SQUARE, OTHER),
    "inv": (torch.linalg.inv, SQUARE),
    "det": (torch.det, SQUARE),
    "det of a view": (lambda a: (a * 0.3).mT.det(), SQUARE),
    "logdet": (torch.logdet, DEFINITE),
    "cholesky": (torch.linalg.cholesky, DEFINITE),
    "cholesky_solve": (torch.cholesky_solve, OTHER, SQUARE),
    "lu": (lambda a: torch.linalg.lu(a)[2], SQUARE),
    "qr": (torch.linalg.qr, SQUARE),
    "svdvals": (torch.linalg.svdvals, SQUARE),
    "eigvalsh": (torch.linalg.eigvalsh, DEFINITE),
    "pinv": (torch.linalg.pinv, SQUARE[:3]),
    "matrix_exp": (torch.matrix_exp, OTHER),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_cpu_passes_and_one_percent_more_does_not(name):
    check = Check.of(*FUNCTIONS[name])
    results = check.results()
    assert check.verdicts(results) == {}
    for result in ("output", "x0.grad"):
        for factor in (1.01, 0):
            scaled = changed(results, result, lambda array, factor=factor: array * factor)
            assert check.verdicts(scaled) == {result: "wrong-value"}


@pytest.mark.parametrize("scan", [torch.cumsum, torch.logcumsumexp])
def test_a_scan_that_drops_its_last_term_fails(scan):
    check = Check.of(lambda x: scan(x, 0), np.abs(normal((257,))) + 1)
    results = changed(check.results(), "output", lambda a: np.append(a[:-1], a[-2]))
    assert set(check.verdicts(results)) == {"output"}


def test_a_remainder_of_exact_multiples_is_zero():
    check = Check.of(torch.remainder, [6.0], [3.0])
    assert check.verdicts(changed(check.results(), "output", lambda a: a + 3)) == {
        "output": "wrong-value"
    }


@pytest.mark.parametrize(
    "function", [lambda x: x.median(0), lambda x: x.kthvalue(2), lambda x: x.mode()]
)
def test_any_index_of_a_tie_passes_if_the_gradient_follows_it(function):
    check = Check.of(function, [2.0, 5.0, 2.0, 1.0, 2.0])

    def naming(index, gradient_at):
        return check.verdicts(check.results(lambda x: (x[gradient_at], torch.tensor(index))))

    assert naming(0, 0) == naming(4, 4) == {}
    assert naming(0, 4) == {"x0.grad": "wrong-value"}
    assert "output1" in naming(1, 0)


def test_a_running_maximum_cannot_name_a_later_element():
    check = Check.of(lambda x: x.cummax(0), [2.0, 2.0])

    def naming(*indices):
        index = torch.tensor(indices)
        return check.verdicts(check.results(lambda x: (x[index], index)))

    assert naming(0, 0) == naming(0, 1) == {}
    assert "output1" in naming(1, 1)


@pytest.mark.parametrize("factorise", [torch.linalg.svd, torch.linalg.qr])
def test_vectors_may_change_their_signs_but_only_in_pairs(factorise):
    signs = torch.tensor([1.0, -1.0, -1.0, 1.0])

    def turned(a, row_signs):
        columns, *between, rows = factorise(a)
        return columns * signs, *between, rows * row_signs[:, None]

    a = torch.tensor(SQUARE, dtype=torch.float32)
    assert_gradients_match(lambda a: turned(a, signs), a, reference=factorise)
    with pytest.raises(AssertionError, match="wrong-value in output"):
        assert_gradients_match(lambda a: turned(a, signs.abs()), a, reference=factorise)


def test_the_bound_of_an_inverse_grows_with_the_condition():
    def detectable(gap):
        check = Check.of(torch.linalg.inv, [[1.0, 1.0], [1.0, 1.0 + gap]])
        comparison = check.expectation.compare(check.results())
        assert not comparison.failures
        return comparison.detectable["output"]

    assert detectable(0.7) < 1e-5 < 1e-3 < detectable(1e-3) < 1e-2


@pytest.mark.parametrize(
    ("function", "matrix", "cause"),
    [
        (torch.linalg.inv, [[1, 1], [1, 1 + 2**-22]], "may make singular"),
        (torch.linalg.lu_factor, [[1.0, 2.0], [-1.0, 3.0]], "may change a pivot"),
    ],
)
def test_a_matrix_that_rounding_decides_about_has_no_bound(function, matrix, cause):
    with pytest.raises(UsageError, match=cause):
        assert_gradients_match(function, torch.tensor(matrix))


def test_a_histogram_must_be_exact_unless_a_value_is_at_an_edge():
    def counted(x):
        return x.detach().histc(3, 0, 1) * x.sum()

    check = Check.of(counted, [0.0, 0.1, 0.5, 1.0])
    assert check.verdicts() == {}
    assert check.verdicts(changed(check.results(), "output", np.flip)) == {"output": "wrong-value"}
    with pytest.raises(UsageError, match="next bin"):
        assert_gradients_match(counted, torch.tensor([1 / 3]))


@pytest.mark.parametrize(
    "function", [torch.maximum, lambda x, n: torch.cat([x, n]), lambda x, n: (x * 0 + 1000) - n]
)
def test_a_promoted_integer_may_be_rounded_and_no_more(function):
    check = Check.of(lambda x: function(x, torch.tensor([1001])), [0.5], dtype="bfloat16")
    assert check.verdicts() == {}
    assert "output" in check.verdicts(changed(check.results(), "output", lambda a: a + 32))


@pytest.mark.filterwarnings("ignore:var")
def test_a_variance_without_degrees_of_freedom_is_not_finite():
    check = Check.of(lambda x: x.var(correction=2.5), [1.0, 2.0])
    assert check.verdicts() == {}
    negative = changed(check.results(), "output", lambda a: -1.0)
    assert check.verdicts(negative) == {"output": "wrong-value"}


def test_the_columns_past_a_matrixs_rank_are_open():
    a = torch.ones(1025, 3) * torch.tensor([1.0, 0.3, 0.7])
    assert_gradients_match(torch.linalg.qr, a)
    with pytest.raises(AssertionError, match="wrong-value in output"):
        assert_gradients_match(lambda a: torch.linalg.qr(a * 1.1), a, reference=torch.linalg.qr)


def test_a_product_may_be_added_term_by_term_to_its_bias():
    def term_by_term(bias, a, b):
        return sum((a[:, [k]] * b[[k]] for k in range(len(b))), bias)

    check = Check.of(torch.addmm, np.ones((1, 1)), np.ones((1, 40)), np.full((40, 1), 0.9 * 2**-24))
    results = check.results(term_by_term)
    assert check.verdicts(results) == {}
    assert "output" in check.verdicts(changed(results, "output", lambda a: a * 1.00001))
