import torch
from hypothesis import strategies as st

import gradfuzz
from gradfuzz import strategies as gs


def careless_softmax(x, dim):
    powers = x.exp()
    return powers / powers.sum(dim, keepdim=True)


gradfuzz.implements(
    "softmax",
    careless_softmax,
    name="careless",
    dtypes=["float32"],
    where=lambda arguments: arguments["dtype"] is None,
)
gradfuzz.define(
    "silu",
    reference=lambda x: x * x.sigmoid(),
    implementation=lambda x: x * torch.sigmoid(x.detach()),
    arguments=st.fixed_dictionaries({"x": gs.shapes().map(gs.tensor)}),
    dtypes=["float32"],
)
