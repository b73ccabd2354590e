"""The public API: declaring an op, and the one-call assertion."""

import pytest

from gradfuzz import UsageError, assert_gradients_match
from gradfuzz.calling import taking
from gradfuzz.model.pytorch import F, torch

OPS = """
    import torch
    import torch.nn.functional as F
    from hypothesis import strategies as st

    import gradfuzz
    from gradfuzz import strategies as gs

    def careless_softmax(x, dim):
        powers = x.exp()
        return powers / powers.sum(dim, keepdim=True)

    gradfuzz.implements("glu", "kernels:glu", name="lazy_glu", dtypes=[torch.float32],
                        where=lambda arguments: arguments["dim"] == -1)
    gradfuzz.implements("softmax", careless_softmax, name="careless", dtypes=["float32"],
                        where=lambda arguments: arguments["dtype"] is None)
    gradfuzz.define("mish", reference=lambda x: x * F.softplus(x).tanh(), implementation=F.mish,
                    arguments=st.fixed_dictionaries({"x": gs.shapes().map(gs.tensor)}))
"""
KERNELS = """
    import torch

    def glu(x, dim):
        assert (dim, x.dtype) == (-1, torch.float32)
        return torch.nn.functional.glu(x, dim)
"""


def test_own_ops_get_the_whole_tool(here):
    here.write("mine.py", OPS)
    here.write("kernels.py", KERNELS)
    options = "--target cpu --op-file mine.py"
    done = here.gradfuzz(f"run {options} --cases 60 --seed 1 --max-elements 200")
    assert {op["op"] for op in done.summary["ops"]} == {"lazy_glu", "careless", "mish"}
    assert done.op("lazy_glu")["outcomes"]["passed"] > 25
    finding = next(finding for finding in done.new if finding["op"] == "careless")
    assert finding["elements"] == 1
    assert "AssertionError" in here.python(f"findings/{finding['script']}").output
    assert here.gradfuzz(f"keep findings/{finding['case']} --known overflow").status == 0
    replayed = here.pytest(
        "--pyargs gradfuzz.properties.test_corpus --fuzz-target cpu --fuzz-op-file mine.py"
    )
    assert "1 xfailed" in replayed.output


def test_an_op_file_that_raises_is_named_with_its_line(here):
    here.write("mine.py", "import gradfuzz\ngradfuzz.implements('glu', 3, name='mine')")
    done = here.gradfuzz("run --op-file mine.py")
    assert done.status == 2
    assert "mine.py, line 2: op 'mine': implementation=3" in done.output


def test_a_reference_that_cannot_be_bounded_is_bad_usage(here):
    here.write("mine.py", OPS.replace("x * F.softplus(x).tanh()", "x.cfloat().abs()"))
    done = here.gradfuzz("run --target cpu --op-file mine.py --ops mish")
    assert done.status == 2
    assert "cannot follow complex numbers. Rewrite" in done.output


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


REFERENCES = {
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "rms_norm": lambda x: x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype),
    "softplus": F.softplus,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "matmul": lambda x: x @ x.T,
    "linear": lambda x: F.linear(x, x, x[:, 0]),
    "linear of a vector": lambda x: F.linear(x[0], x, x[:, 0]),
    "views in place": lambda x: (2 * x).t_().unsqueeze_(0) * x[:, 0],
    "normalize": F.normalize,
    "variance": lambda x: x.var(-1),
    "by hand": lambda x: (x - x.max(-1, keepdim=True).values).exp().cumsum(0),
    "logsumexp": lambda x: x.logsumexp(-1) - x[torch.arange(4), torch.tensor([0, 5, 2, 2])],
    "clamp": lambda x: torch.where(x > 0, x.clamp(max=0.5), 0.1 * x).square(),
    "cat": lambda x: torch.cat([-x[:, 3:], x[:, :3]], -1) * x.sin(),
    "pad": lambda x: F.pad(x.sigmoid(), (1, 2), value=3.0).flip(0),
    "maximum": lambda x: torch.maximum(x, x.roll(1)).amax(0),
    "focal": lambda x: (1 - x.sigmoid()) ** 1.5 * F.logsigmoid(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", REFERENCES)
def test_plain_torch_gets_a_bound_that_accepts_it_and_little_else(name, dtype):
    function, x = REFERENCES[name], values(4, 6, dtype=dtype)
    assert_gradients_match(function, x)
    off = 1.001 if dtype == torch.float32 else 1.5
    with pytest.raises(AssertionError, match=r"args\[0\]\.grad"):
        assert_gradients_match(lambda x: function(x) * off, x, reference=function)


def test_the_assertion_takes_labels_options_and_a_gradient():
    x, labels = values(3, 5), torch.tensor([0, 4, 1])
    assert_gradients_match(
        F.nll_loss, x, labels, weight=values(5).abs(), reduction="none", grad=values(3)
    )
    assert x.grad is None
    with pytest.raises(AssertionError, match="missing-gradient"):
        assert_gradients_match(lambda x: x.detach().relu(), x, reference=F.relu)
    with pytest.raises(AssertionError, match="mutated-input"):
        assert_gradients_match(lambda x: x.detach().relu_(), x, reference=F.relu)


@pytest.mark.parametrize(
    ("reference", "named"),
    [
        (lambda x: torch.fft.rfft(x).abs(), "fft"),
        (lambda x: x * x.sum().item(), r"\.item\(\)"),
        (lambda x: x * x.detach().view(torch.int32), "view as another dtype"),
    ],
)
def test_what_the_bound_cannot_follow_is_named(reference, named):
    with pytest.raises(UsageError, match=f"cannot follow .*{named}"):
        assert_gradients_match(reference, values(2, 2))


def test_tensors_in_a_scripts_order_reach_the_parameters_that_the_worker_gives_them():
    def norm(x, weight=None, residual=None, eps=0):
        return x, weight, residual, eps

    assert taking(norm, ("x", "residual"))("x", "r", eps=1) == ("x", None, "r", 1)
    assert taking(norm, ("residual", "x"))("r", "x") == ("x", None, "r", 0)
    assert taking(norm, ("input", "gamma"))("x", "w") == ("x", "w", None, 0)
