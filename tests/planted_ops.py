"""A user's op file. While PLANTED_FAULTS is set, each kernel is wrong past its first result."""

import os

import torch
from hypothesis import strategies as st

from gradfuzz import define
from gradfuzz.strategies import shapes, tensor


def is_faulty():
    return bool(os.environ.get("PLANTED_FAULTS"))


def sum_and_product(x, y):
    return x + y, x * y


def sum_and_product_kernel(x, y):
    return x + y, x * y + (1 if is_faulty() else 0)


def largest(x):
    return tuple(torch.max(x, -1))


def largest_kernel(x):
    values, indices = largest(x)
    return values, torch.zeros_like(indices) if is_faulty() else indices


def scale_by_all(x, ws):
    for w in ws:
        x = x * w
    return x


def scale_by_all_kernel(x, ws):
    return scale_by_all(x, [ws[0], *(w.detach() if is_faulty() else w for w in ws[1:])])


@st.composite
def with_a_list(draw):
    count, shape = draw(st.integers(1, 3)), draw(shapes())
    return {"x": tensor(shape), "ws": [tensor(shape)] * count}


define(
    "sum_and_product",
    reference=sum_and_product,
    implementation=sum_and_product_kernel,
    arguments=shapes().map(lambda shape: {"x": tensor(shape), "y": tensor(shape)}),
)
define(
    "largest",
    reference=largest,
    implementation=largest_kernel,
    arguments=shapes(min_rank=1, min_size=1).map(lambda shape: {"x": tensor(shape)}),
)
define(
    "scale_by_all",
    reference=scale_by_all,
    implementation=scale_by_all_kernel,
    arguments=with_a_list(),
)
