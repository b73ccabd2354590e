"""torch_npu's ops for a mixture of experts: sorting tokens by expert, the products, and back."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import TensorSpec, labels, shapes, tensor
from gradfuzz.strategies.shapes import Shape, halved, wanted
from gradfuzz.strategies.tables import below, draw_parts, one_of, weighted

# How many experts each token goes to. 512 is the most that is documented.
_CHOICES = weighted({1: 6, 2: 8, 3: 2, 4: 3, 6: 1, 8: 4, 17: 1, 512: 1})
_EXPERTS = weighted({1: 1, 2: 4, 3: 3, 4: 2, 8: 3, 64: 1, 256: 1})
_MOST_SORTED = 2**21


def _draw_tokens(draw: st.DrawFn) -> tuple[int, int, int]:
    """The number of tokens, of experts for each, and their width."""
    choices, most = draw(_CHOICES), min(wanted.get().most_elements, _MOST_SORTED)
    count, width = draw(shapes(min_rank=2, max_rank=2, min_size=1, scale=min(choices, 8)))
    return count, halved(choices, max(1, most // (count * width))), width


def _moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its experts, sorted by expert, and where each copy went."""
    if tokens.dim() != 2 or indices.dim() > 2 or len(indices) != len(tokens):
        raise ValueError("there is not one row of indices for each token")
    if (num_out_tokens or 0) <= -indices.numel():
        raise ValueError("no copy is left")
    order = indices.flatten().argsort(stable=True)
    sources = order[: num_out_tokens or None] // (indices.numel() // len(tokens))
    return tokens[sources], order.argsort().int()


@st.composite
def _permute_arguments(draw: st.DrawFn) -> Arguments:
    experts, dtype = draw(_EXPERTS), draw(one_of(("int64", "int32")))
    count, choices, width = _draw_tokens(draw)
    copies = count * choices
    kept = 1 + draw(below(copies))
    is_flat = choices == 1 and draw(st.booleans())
    return {
        "tokens": tensor((count, width)),
        "indices": labels((count,) if is_flat else (count, choices), classes=experts, dtype=dtype),
        # A negative number says how many copies to drop.
        "num_out_tokens": draw(one_of((None, None, copies, kept, kept - copies))),
    }


define(
    "npu_moe_token_permute",
    family="fused",
    by_default=False,
    reference=_moe_token_permute,
    implementation="torch_npu:npu_moe_token_permute",
    arguments=_permute_arguments(),
    formats=(),
)


def _moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None
) -> Tensor:
    rows, _ = permuted_tokens.shape
    wide = permuted_tokens.to(torch.promote_types(permuted_tokens.dtype, torch.float32))
    # A copy that was dropped counts as zeros.
    copies = F.pad(wide, (0, 0, 0, max(len(sorted_indices) - rows, 0)))[sorted_indices.long()]
    if probs is not None:
        copies = (torch.unflatten(copies, 0, probs.shape) * probs.to(wide.dtype)[..., None]).sum(1)
    return copies.to(permuted_tokens.dtype)


@st.composite
def _unpermute_arguments(draw: st.DrawFn) -> Arguments:
    has_probs = draw(one_of((False, True, True)))
    count, choices, width = _draw_tokens(draw)
    copies = count * choices
    return {
        "permuted_tokens": tensor((copies, width)),
        "sorted_indices": labels((copies,), classes=copies, dtype="int32"),
        "probs": tensor((count, choices)) if has_probs else None,
    }


def _as_a_permutation(arrays: dict[str, Array], options: Arguments) -> Arguments:
    return {"sorted_indices": arrays["sorted_indices"].argsort(kind="stable").argsort()}


define(
    "npu_moe_token_unpermute",
    family="fused",
    by_default=False,
    reference=_moe_token_unpermute,
    implementation="torch_npu:npu_moe_token_unpermute",
    arguments=_unpermute_arguments(),
    constrain=_as_a_permutation,
    formats=(),
    mixed_dtypes=True,
    fused=True,
)


# The values of group_type: which axis of x is cut into groups.
_UNCUT, _BY_ROWS, _BY_DEPTH = -1, 0, 2
# The values of group_list_type.
_ENDS, _SIZES = 0, 1
# From this split_item on, the results are joined into one.
_JOINED = 2


def _as_passed(
    x: list[Tensor], weight: list[Tensor], group_type: int | None, transposed: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Only one of the two may be transposed views, and the type of group says which."""
    if not transposed:
        return x, weight
    if group_type == _BY_DEPTH:
        return [each.mT for each in x], weight
    return x, [each.mT for each in weight]


def _check_form(
    x: list[Tensor],
    group_list: Tensor | Sequence[int] | None,
    split_item: int,
    group_type: int | None,
    group_list_type: int | None,
) -> None:
    is_joined = split_item >= _JOINED
    if isinstance(group_list, Tensor):
        is_valid = is_joined and group_type in (_BY_ROWS, _BY_DEPTH)
    elif group_list is None:
        is_valid = group_type in (None, _BY_ROWS if is_joined else _UNCUT)
    else:
        covers_x = group_list[-1] == sum(map(len, x)) and sorted(group_list) == list(group_list)
        is_valid = covers_x and group_type in (None, _BY_ROWS) and group_list_type != _SIZES
    if not is_valid or group_list_type not in (None, _ENDS, _SIZES):
        raise ValueError("group_list, its type, group_type and split_item do not go together")


def _grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int | None = None,
    *,
    transposed: bool = False,
) -> tuple[Tensor, ...]:
    _check_form(x, group_list, split_item, group_type, group_list_type)
    x, weight = _as_passed(x, weight, group_type, transposed)
    dtype, wide = x[0].dtype, torch.promote_types(x[0].dtype, torch.float32)
    lefts, rights = [each.to(wide) for each in x], [each.to(wide) for each in weight]
    if group_list is not None and len(x) == 1:
        listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list
        ends = accumulate(listed) if group_list_type == _SIZES else listed
        groups = [slice(start, end) for start, end in pairwise((0, *ends))]
        if group_type == _BY_DEPTH:
            if lefts[0].shape[1] != len(rights[0]):
                raise ValueError("x and weight differ in depth")
            products = [lefts[0][:, group] @ rights[0][group] for group in groups]
            return (torch.stack(products).to(dtype),)
        lefts = [lefts[0][group] for group in groups]
    is_stacked = rights[0].dim() == 3
    pairs = zip(lefts, rights[0] if is_stacked else rights, strict=True)
    products = [left @ right for left, right in pairs]
    if bias is not None:
        offsets = bias[0] if is_stacked else bias
        products = [y + offset.to(wide) for y, offset in zip(products, offsets, strict=True)]
    products = [torch.cat(products)] if split_item >= _JOINED else products
    return tuple(product.to(dtype) for product in products)


def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    transposed: bool = False,
    **options: Any,
) -> list[Tensor]:
    x, weight = _as_passed(x, weight, options.get("group_type"), transposed)
    if bias is not None and x[0].dtype == torch.bfloat16:
        # CANN takes no bias in bf16.
        bias = [each.float() for each in bias]
    results: list[Tensor] = torch.ops.npu.npu_grouped_matmul(
        x, weight, bias=bias, group_list=group_list, **options
    )
    return results


# The forms that are documented, as how x, weight and the result come, and how groups are listed.
_FORMS = weighted(
    {
        ("one", "one", "one", "tensor"): 6,
        ("one", "many", "one", "tensor"): 2,
        ("many", "many", "one", "none"): 1,
        ("many", "many", "many", "none"): 2,
        ("one", "many", "one", "ints"): 1,
        ("one", "many", "many", "ints"): 1,
        ("one", "one", "by depth", "tensor"): 2,
    }
)
_GROUPS = weighted({2: 6, 3: 4, 4: 2, 8: 2, 17: 1})
_COLUMNS = weighted({1: 2, 2: 3, 3: 2, 8: 1, 16: 3, 17: 3, 64: 1, 129: 1, 257: 1})
_MOST_INNER, _MOST_IN_A_PRODUCT = 65535, 2**20


def _constant(shape: Shape, transposed: bool = False) -> TensorSpec:
    """torch_npu gives this op no derivative."""
    stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    return tensor(stored, differentiable=False)


@st.composite
def _grouped_matmul_arguments(draw: st.DrawFn) -> Arguments:
    (xs, weights, results, listing), groups, columns = draw(_FORMS), draw(_GROUPS), draw(_COLUMNS)
    list_type, has_bias = draw(one_of((_ENDS, _SIZES))), draw(st.booleans())
    turned = listing != "ints" and draw(st.booleans())
    split_item = draw(below(2)) + (0 if results == "many" else _JOINED)
    most = min(wanted.get().most_elements, _MOST_IN_A_PRODUCT)
    rows, depth = draw(shapes(min_rank=2, max_rank=2, min_size=1))
    rows, depth = halved(rows, _MOST_INNER), halved(depth, _MOST_INNER)
    columns = halved(columns, max(1, most // (groups * max(rows, depth))))
    arguments: dict[str, Any]
    if results == "by depth":
        arguments = {
            "x": [_constant((rows, depth), transposed=True)],
            "weight": [_constant((depth, columns))],
            "group_list": labels((groups,), classes=depth + 1),
            "group_type": _BY_DEPTH,
            "transposed": True,
        }
        return arguments | {"split_item": split_item, "group_list_type": list_type}

    stack, count = ((groups,), 1) if weights == "one" else ((), groups)
    # Only a tensor may list a group without rows.
    sizes = [1 + part for part in draw_parts(draw, max(rows - groups, 0), groups)]
    heights = sizes if xs == "many" else [rows if listing == "tensor" else sum(sizes)]
    arguments = {
        "x": [_constant((height, depth)) for height in heights],
        "weight": [_constant((*stack, depth, columns), turned)] * count,
        "bias": [_constant((*stack, columns))] * count if has_bias else None,
        "split_item": split_item,
        "transposed": turned,
    }
    if listing == "ints":
        return arguments | {"group_list": tuple(accumulate(sizes))}
    if listing == "tensor":
        arguments["group_list"] = labels((groups,), classes=rows + 1)
        arguments["group_list_type"] = list_type
    return arguments | {"group_type": _UNCUT if results == "many" else _BY_ROWS}


def _groups_that_cover_x(arrays: dict[str, Array], options: Arguments) -> Arguments:
    if "group_list" not in arrays:
        return {}
    listed, lists_sizes = arrays["group_list"], options.get("group_list_type") == _SIZES
    if "x[1]" in arrays:
        ends = np.cumsum([len(arrays[f"x[{group}]"]) for group in range(len(listed))])
    else:
        is_by_depth = options.get("group_type") == _BY_DEPTH
        total = len(arrays["weight[0]" if is_by_depth else "x[0]"])
        if lists_sizes and listed.min() >= 0 and listed.sum() == total:
            return {}
        ends = np.append(np.sort(listed[:-1].clip(0, total)), total)
    return {"group_list": np.diff(ends, prepend=0) if lists_sizes else ends}


define(
    "npu_grouped_matmul",
    family="fused",
    by_default=False,
    reference=_grouped_matmul,
    implementation=npu_grouped_matmul,
    arguments=_grouped_matmul_arguments(),
    constrain=_groups_that_cover_x,
    formats=(),
    strided=False,
    fused=True,
)
