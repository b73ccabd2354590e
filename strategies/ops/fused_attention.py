"""npu_fusion_attention, in each layout and with each kind of mask, but without dropout."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import gcd
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradfuzz.model.dtypes import Array
from gradfuzz.model.op import Arguments, define
from gradfuzz.model.pytorch import F, Tensor, torch
from gradfuzz.strategies import TensorSpec, labels, shapes, tensor
from gradfuzz.strategies.shapes import Shape, halved, wanted
from gradfuzz.strategies.tables import below, draw_parts, one_of, weighted

UNLIMITED = 2**31 - 1
# The values of sparse_mode. Modes 7 and 8, for a sequence that is cut among cards, are left out.
_DEFAULT, _ALL, _TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX, _COMPRESSED_PREFIX = range(7)
# In these the mode says what is hidden, and the mask is a fixed one of 2,048 columns.
COMPRESSED_MODES = (_TOP_LEFT, _BOTTOM_RIGHT, _BAND, _COMPRESSED_PREFIX)
# With this inner_precise, a row may be masked whole, and then gives zeros.
_ALLOWS_MASKED_ROWS = 2


def _rounded_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


class _WeightedValues(torch.autograd.Function):
    """`scores.softmax(-1) @ value`, with the roundings of a flash kernel.

    What enters a matrix product is rounded to `dtype` first, and the backward pass reads the
    stored result. Autograd's own formula does neither, so its bound would be too tight.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        result = (_rounded_to(scores.softmax(-1), dtype) @ value).to(dtype)
        ctx.save_for_backward(scores, value, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        scores, value, result = ctx.saved_tensors
        weights, grad = scores.softmax(-1), grad.to(scores.dtype)
        along_result = (grad * result.to(scores.dtype)).sum(-1, keepdim=True)
        scores_grad = _rounded_to(weights * (grad @ value.mT - along_result), result.dtype)
        return scores_grad, _rounded_to(weights, result.dtype).mT @ grad, None


def _by_heads(x: Tensor, layout: str, width: int) -> Tensor:
    """As (batch, head, step, width). Packed sequences count as one batch."""
    if layout not in ("BNSD", "BSND", "BSH", "SBH", "TND") or x.dim() != len(layout):
        raise ValueError(f"shape {tuple(x.shape)} is not in a layout {layout!r}")
    if "H" in layout:
        x = torch.unflatten(x, 2, (-1, width))
    if layout == "SBH":
        return x.permute(1, 2, 0, 3)
    return x if layout == "BNSD" else (x[None] if layout == "TND" else x).transpose(1, 2)


def _in_layout(x: Tensor, layout: str) -> Tensor:
    if layout == "BNSD":
        return x
    x = x.permute(2, 0, 1, 3) if layout == "SBH" else x.transpose(1, 2)
    return x.flatten(2) if "H" in layout else x[0] if layout == "TND" else x


def _hidden_by_mode(
    mode: int, queries: int, keys: int, band: tuple[int, int], prefix: Sequence[int]
) -> Array:
    """The scores that are hidden whatever the mask holds."""
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    if mode not in (_DEFAULT, _TOP_LEFT):
        # The diagonal ends in the bottom right corner.
        ahead = ahead - (keys - queries)
    if mode in (_DEFAULT, _BAND):
        return (-ahead > band[0]) | (ahead > band[1])
    if mode in (_PREFIX, _COMPRESSED_PREFIX):
        return (ahead > 0) & (np.arange(keys) >= np.reshape(prefix, (-1, 1, 1, 1)))
    if mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        return ahead > 0
    if mode == _ALL:
        return np.zeros((queries, keys), bool)
    raise ValueError(f"sparse_mode {mode} has no reference")


def _spans(ends: Sequence[int], total: int) -> list[slice]:
    if not ends or list(ends) != sorted(ends) or ends[-1] != total:
        raise ValueError(f"the lengths {ends} do not rise to {total}")
    return [slice(start, end) for start, end in pairwise((0, *ends))]


def _check_prefix(prefix: Sequence[int], sequences: int, keys: int) -> None:
    if len(prefix) != sequences or not 0 <= min(prefix) <= max(prefix) <= keys:
        raise ValueError(f"prefix {prefix} does not suit {sequences} sequences of {keys} keys")


def _attend(
    scores: Tensor, value: Tensor, hidden: Tensor, sink: Tensor | None, dtype: torch.dtype
) -> Tensor:
    is_masked_whole = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~is_masked_whole, -torch.inf)
    if sink is not None:
        # One more score in each row, whose value is zero.
        column = sink.view(scores.shape[1], 1, 1).expand(*scores.shape[:3], 1)
        scores, value = torch.cat([scores, column], -1), F.pad(value, (0, 0, 0, 1))
    result: Tensor = _WeightedValues.apply(scores, value, dtype)  # type: ignore[no-untyped-call]
    return result.masked_fill(is_masked_whole, 0)


def _fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    sink: Tensor | None = None,
    scale: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = _DEFAULT,
    softmax_layout: str | None = None,
    *,
    compressed_mask: bool = False,
) -> Tensor:
    """`compressed_mask` stands for the fixed mask of such a mode, which is too large to store."""
    if (compressed_mask or atten_mask is not None) and compressed_mask != (
        sparse_mode in COMPRESSED_MODES
    ):
        raise ValueError(f"sparse_mode {sparse_mode} takes another kind of mask")
    layout, dtype = input_layout.upper(), query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    query = _by_heads(query.to(wide), layout, query.shape[-1] // head_num)
    key = _by_heads(key.to(wide), layout, query.shape[3])
    value = _by_heads(value.to(wide), layout, value.shape[-1] // key.shape[1])
    (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    if heads != head_num or heads % key_heads or not len(key) == len(value) == batch:
        raise ValueError("the batches or the heads do not agree")
    if value.shape[1:3] != key.shape[1:3] or value.shape[3] > key.shape[3]:
        raise ValueError("there is not one value for each key, and at most as wide")
    key, value = (x[:, torch.arange(heads) // (heads // key_heads)] for x in (key, value))

    is_packed = layout == "TND"
    if not is_packed and (actual_seq_qlen or actual_seq_kvlen or softmax_layout):
        raise ValueError("only the layout TND has lengths, and a layout for its statistics")
    if sparse_mode in (_PREFIX, _COMPRESSED_PREFIX):
        _check_prefix(prefix or (), len(actual_seq_qlen or query), keys)
    if sparse_mode == _PREFIX and atten_mask is not None and atten_mask.shape[:-3] != (batch,):
        raise ValueError("a prefix needs a mask for each sequence")
    query_spans = _spans(actual_seq_qlen or () if is_packed else (queries,), queries)
    key_spans = _spans(actual_seq_kvlen or () if is_packed else (keys,), keys)
    results = []
    for number, (rows, columns) in enumerate(zip(query_spans, key_spans, strict=True)):
        scores = query[:, :, rows] @ key[:, :, columns].mT
        if pse is not None:
            scores = scores + pse.to(wide).expand(scores.shape)
        height, width = scores.shape[2:]
        if compressed_mask:
            own_prefix = (prefix or ())[number : number + batch]
            band = (pre_tockens, next_tockens)
            hidden = torch.tensor(_hidden_by_mode(sparse_mode, height, width, band, own_prefix))
        elif atten_mask is not None:
            # Packed sequences share the top left corner of one mask.
            hidden = (atten_mask[:height, :width] if is_packed else atten_mask).bool()
            if hidden.shape[-2:] != (height, width):
                raise ValueError("the mask has not one entry for each score")
        else:
            hidden = torch.zeros(height, width, dtype=torch.bool)
        hidden = hidden.to(scores.device).expand(scores.shape)
        results.append(_attend(scores * scale, value[:, :, columns], hidden, sink, dtype))
    return _in_layout(torch.cat(results, 2), layout)


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse: Tensor | None = None,
    atten_mask: Tensor | None = None,
    sink: Tensor | None = None,
    compressed_mask: bool = False,
    **options: Any,
) -> Tensor:
    if compressed_mask:
        atten_mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        if options["sparse_mode"] == _COMPRESSED_PREFIX:
            halves = (torch.arange(2048) >= 1024).expand(1024, 2048)
            atten_mask = torch.cat([atten_mask, halves])
        atten_mask = atten_mask.to(query.device)
    if sink is not None:
        options["sink"] = sink
    function = torch.ops.npu.npu_fusion_attention
    for newer in ("sink", "softmax_layout"):
        if newer in options and newer not in str(function.default._schema):
            raise NotImplementedError(f"The param {newer} is not supported by this torch_npu")
    output: Tensor = function(query, key, value, pse=pse, atten_mask=atten_mask, **options)[0]
    return output


def _lengths_of(arrays: dict[str, Array], options: Arguments) -> list[tuple[int, int]]:
    """The numbers of queries and of keys in each sequence."""
    if options["input_layout"].upper() != "TND":
        return [arrays["atten_mask"].shape[-2:]]
    ends = (options["actual_seq_qlen"], options["actual_seq_kvlen"])
    return list(zip(*(np.diff(each, prepend=0) for each in ends), strict=True))


def _mask_that_fits_its_mode(arrays: dict[str, Array], options: Arguments) -> Arguments:
    """A kernel skips tiles by the mode and the band, so the mask must say the same."""
    if "atten_mask" not in arrays:
        return {}
    mask, mode = arrays["atten_mask"] != 0, options.get("sparse_mode", _DEFAULT)
    band = options.get("pre_tockens", UNLIMITED), options.get("next_tockens", UNLIMITED)
    hidden = _hidden_by_mode(mode, mask.shape[-2], mask.shape[-1], band, options.get("prefix", ()))
    if mode == _PREFIX:
        return {"atten_mask": np.broadcast_to(hidden, mask.shape)}
    mask = mask | hidden
    if options.get("inner_precise") != _ALLOWS_MASKED_ROWS:
        is_first_shown = ~hidden & ((~hidden).cumsum(-1) == 1)
        for queries, keys in _lengths_of(arrays, options):
            corner = mask[..., :queries, :keys]
            corner &= ~(corner.all(-1, keepdims=True) & is_first_shown[:queries, :keys])
    return {"atten_mask": mask}


_LAYOUTS = weighted({"BNSD": 4, "BSND": 2, "BSH": 2, "SBH": 2, "TND": 3})
# None is for no mask.
_MODES = weighted(
    {None: 4, _DEFAULT: 5, _ALL: 1, _TOP_LEFT: 3, _BOTTOM_RIGHT: 3, _BAND: 2}
    | {_PREFIX: 1, _COMPRESSED_PREFIX: 1}
)
# None keeps the width that was drawn, or gives as many keys as queries.
_WIDTHS = weighted({None: 8, 64: 1, 80: 1, 128: 1, 192: 1})
_KEYS = weighted({None: 12, 1: 1, 2: 2, 3: 2, 7: 1, 16: 1, 17: 2, 65: 1, 129: 2, 513: 1, 1025: 1})
_REACHES = weighted({UNLIMITED: 3, 0: 3, 1: 1, 2: 1, 16: 1, 127: 1})
_SOMETIMES = weighted({False: 3, True: 1})
_MOST_HEADS, _MOST_WIDTH, _MOST_PREFIXES = 256, 768, 32
# What keeps a case cheap: the most elements in the scores, or in an operand.
_MOST_ELEMENTS, _MOST_ELEMENTS_IF_LARGE = 2**16, 2**21


def _draw_sizes(draw: st.DrawFn, layout: str) -> tuple[int, int, int, int, int]:
    """The batch, the heads, the queries, the keys and the width."""
    wish, keys, usual_width = wanted.get(), draw(_KEYS), draw(_WIDTHS)
    batch, heads, queries, width = draw(shapes(min_rank=4, max_rank=4, min_size=1))
    if wish.shape is not None and len(wish.shape) == len(layout) and 0 not in wish.shape:
        given = dict(zip(layout.replace("T", "S"), wish.shape, strict=True))
        batch, queries = given.get("B", 1), given["S"]
        heads = given.get("N") or gcd(given["H"], 32)
        width = given.get("D") or given["H"] // heads
        most_keys = max(1, _MOST_ELEMENTS_IF_LARGE // (batch * heads * queries))
        if layout != "TND" or queries <= most_keys:
            return batch, heads, queries, halved(keys or queries, most_keys), width
    keys = keys or queries
    if layout == "TND":
        batch, keys = 1, max(keys, queries)
    most = min(wish.most_elements, _MOST_ELEMENTS_IF_LARGE if wish.above else _MOST_ELEMENTS)
    heads, width = halved(heads, _MOST_HEADS), halved(usual_width or width, min(_MOST_WIDTH, most))
    sizes = [batch, heads, queries, keys]
    while _elements(sizes, width) > most:
        longest = max(sizes)
        sizes = [(size + 1) // 2 if size == longest else size for size in sizes]
    return sizes[0], sizes[1], sizes[2], sizes[3], width


def _elements(sizes: list[int], width: int) -> int:
    """Those of the largest of the scores, the query and the key."""
    batch, heads, queries, keys = sizes
    return batch * heads * max(queries * keys, queries * width, keys * width)


def _shape_in(layout: str, batch: int, heads: int, steps: int, width: int) -> Shape:
    sizes = {"B": batch, "N": heads, "S": steps, "T": steps, "D": width, "H": heads * width}
    return tuple(sizes[letter] for letter in layout)


def _draw_packed(draw: st.DrawFn, queries: int, keys: int) -> list[tuple[int, int]]:
    """No sequence has fewer keys than queries, since no row may then be masked whole."""
    count = 1 + draw(below(min(queries, 5)))
    lengths = [1 + part for part in draw_parts(draw, queries - count, count)]
    spare = draw_parts(draw, max(keys - queries, 0), count)
    return [(length, length + more) for length, more in zip(lengths, spare, strict=True)]


def _draw_masking(
    draw: st.DrawFn, layout: str, batch: int, heads: int, lengths: list[tuple[int, int]]
) -> Arguments:
    mode, is_packed = draw(_MODES), layout == "TND"
    if mode is None:
        return {}
    if mode in (_PREFIX, _COMPRESSED_PREFIX) and (is_packed or batch > _MOST_PREFIXES):
        mode = _BOTTOM_RIGHT
    queries, keys = map(max, zip(*lengths, strict=True))
    masking: dict[str, Any] = {"sparse_mode": mode}
    if mode in (_DEFAULT, _BAND):
        masking |= {"pre_tockens": draw(_REACHES), "next_tockens": draw(_REACHES)}
    if mode in (_PREFIX, _COMPRESSED_PREFIX):
        least = max(keys - queries, 0)
        masking["prefix"] = tuple(least + draw(below(keys - least + 1)) for _ in range(batch))
    if not is_packed and (draw(_SOMETIMES) or queries > keys):
        masking["inner_precise"] = _ALLOWS_MASKED_ROWS
    if mode in COMPRESSED_MODES:
        return masking | {"compressed_mask": True}
    batched = ((batch, 1), (batch, heads))
    leading = (
        () if is_packed else draw(one_of(batched if mode == _PREFIX else ((), (1, 1), *batched)))
    )
    dtype = draw(one_of(("bool", "uint8")))
    return masking | {"atten_mask": labels((*leading, queries, keys), classes=2, dtype=dtype)}


def _draw_pse(draw: st.DrawFn, batch: int, heads: int, queries: int, keys: int) -> TensorSpec:
    forms = ((batch, heads, queries), (batch, heads, 1), (1, heads, queries))
    return tensor((*draw(one_of(forms)), keys), finite=True, differentiable=draw(_SOMETIMES))


@st.composite
def _arguments(draw: st.DrawFn) -> Arguments:
    layout = draw(_LAYOUTS)
    batch, heads, queries, keys, width = _draw_sizes(draw, layout)
    key_heads = draw(one_of((heads, heads, 1, heads // gcd(heads, 2), heads // gcd(heads, 3))))
    value_width = (width + 1) // 2 if draw(_SOMETIMES) else width
    options: dict[str, Any] = {"scale": draw(one_of((1.0, width**-0.5, width**-0.5, 0.3)))}
    lengths = [(queries, keys)]
    if layout == "TND":
        lengths = _draw_packed(draw, queries, keys)
        query_ends, key_ends = (tuple(accumulate(each)) for each in zip(*lengths, strict=True))
        options |= {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
        options["softmax_layout"] = "TND" if draw(_SOMETIMES) else None
        keys = key_ends[-1]
    options |= _draw_masking(draw, layout, batch, heads, lengths)
    has_pse = layout != "TND" and draw(_SOMETIMES)
    # A kernel skips masked tiles, so what an Inf or a NaN reaches is not defined.
    return {
        "query": tensor(_shape_in(layout, batch, heads, queries, width), finite=True),
        "key": tensor(_shape_in(layout, batch, key_heads, keys, width), finite=True),
        "value": tensor(_shape_in(layout, batch, key_heads, keys, value_width), finite=True),
        "pse": _draw_pse(draw, batch, heads, queries, keys) if has_pse else None,
        "atten_mask": options.pop("atten_mask", None),
        "sink": tensor((heads,), finite=True, dtype="float32") if draw(_SOMETIMES) else None,
        "head_num": heads,
        "input_layout": layout,
        **options,
    }


define(
    "npu_fusion_attention",
    family="fused",
    by_default=False,
    reference=_fusion_attention,
    implementation=npu_fusion_attention,
    arguments=_arguments(),
    constrain=_mask_that_fits_its_mode,
    formats=(),
    fused=True,
)
