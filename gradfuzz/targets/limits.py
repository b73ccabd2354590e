"""The limits that CANN documents, and that our cases can break.

A refusal of such a case is no bug. A target that accepts one is still compared.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from math import prod

from gradfuzz.model import formats
from gradfuzz.model.case import Case, Operand
from gradfuzz.model.chips import family_of
from gradfuzz.model.op import find_op
from gradfuzz.targets.spec import ASCEND, TargetInfo

_CAST_RANKS = range(2, 7)
_NEVER_CAST = ("int64", "bool")
# The 310P moves data in blocks, and npu_swiglu takes each half of a row in whole ones.
_SWIGLU_BLOCK_BYTES = 64
_NORM_ROW_BYTES = 32
_GEGLU_ERF = 0
_HAS_NO_ACLOP_FORM = re.compile(r"Current operator (\w+) do not support internal format")
_NAMES_ACLNN = "call aclnn"
_NAMES_BACKWARD_KERNEL = re.compile(r"call aclnn\w+Backward")
_NEWER_PARAMETER = re.compile(r"The param (sink|softmax_layout) is not supported")
_CHIPS_BEFORE_A2 = ("910A", "310P", "310B")
_ROTARY_WIDTH_WITH_JIT = 128
_GROUPED_COLUMNS_ON_310P = 16
# No strategy goes past these, but an edit of a model's call can.
_MOST_HEADS, _MOST_HEAD_WIDTH, _MOST_CHOICES, _MOST_INNER = 256, 768, 512, 65535
_MOST_ROTARY_WIDTH, _MOST_ROTARY_BATCH_BY_HEADS = 894, 999
_MOST_GELU_MUL_ROWS, _MOST_GELU_MUL_WIDTH = 200_000, 1024
_UNPOOLED_AXES = {"max_unpool1d": 1, "max_unpool2d": 2, "max_unpool3d": 3}


def documented_limit(case: Case, info: TargetInfo, stage: str, error: str = "") -> str | None:
    """The limit that `case` breaks in `stage`, which is "cast", "forward" or "backward"."""
    if info.kind not in ASCEND:
        return None
    if stage == "cast":
        return next(filter(None, map(_cast_limit, case.operands)), None)
    if newer := _NEWER_PARAMETER.search(error):
        return f"this release of torch_npu or CANN has no {newer[1]} for npu_fusion_attention"
    lacking = _HAS_NO_ACLOP_FORM.search(error)
    if lacking and case.private_formats and not find_op(case.op).is_declared:
        # For a declared op, each such step is a known issue of its own.
        return f"torch_npu's {lacking[1]} takes only base formats"
    if _NAMES_ACLNN in error:
        # A view of another rank leaves a private format, so the operands do not settle the route.
        base = tuple(replace(operand, format=formats.NO_CAST) for operand in case.operands)
        case, info = replace(case, operands=base), replace(info, jit=False)
    if _NAMES_BACKWARD_KERNEL.search(error):
        # The formula for a tangent calls it in the forward pass.
        stage = "backward"
    rule = _RULES.get((case.op, stage))
    return rule(case, info) if rule else None


def _cast_limit(operand: Operand) -> str | None:
    if operand.format not in formats.PRIVATE:
        return None
    # What is cast is the storage that a view is then cut from.
    stored = operand.strides.storage_shape(operand.shape) if operand.strides else operand.shape
    if operand.dtype in _NEVER_CAST:
        return "CANN documents no format cast of int64 or bool tensors"
    if len(stored) not in _CAST_RANKS:
        return "CANN documents format casts only for ranks 2 to 6"
    if 0 in stored:
        return "CANN documents no format cast of an empty tensor"
    return None


def _takes_aclnn(operands: tuple[Operand, ...], info: TargetInfo) -> bool:
    return not info.jit and not any(operand.format in formats.PRIVATE for operand in operands)


def _is_310p(info: TargetInfo) -> bool:
    return family_of(info.chip) == "310P"


def _bytes_each(operand: Operand) -> int:
    return 4 if operand.dtype == "float32" else 2


def _input(case: Case, name: str) -> Operand | None:
    return next((operand for operand in case.inputs if operand.name == name), None)


def _unpool(case: Case, info: TargetInfo) -> str | None:
    if not _takes_aclnn(case.inputs, info):
        return None
    if case.inputs[0].dtype == "bfloat16":
        return "aclnn's max_unpool takes no bfloat16"
    # It compares one channel of one sample, so an empty batch is refused too.
    pooled = slice(-_UNPOOLED_AXES[case.op], None)
    if prod(case.upstream.shape[pooled]) < prod(case.inputs[0].shape[pooled]):
        return "aclnn's max_unpool needs an output with at least as many elements as the input"
    return None


def _mse_backward(case: Case, info: TargetInfo) -> str | None:
    if _takes_aclnn(case.operands, info) and len({o.dtype for o in case.operands}) > 1:
        return "aclnn's mse_loss backward needs the gradient, input and target in one dtype"
    return None


def _bce_weight(case: Case, info: TargetInfo) -> str | None:
    weight = _input(case, "weight")
    if weight and weight.dtype != case.inputs[0].dtype and _takes_aclnn(case.inputs, info):
        return "aclnn's binary_cross_entropy needs a weight in the input's dtype"
    return None


def _swiglu(case: Case, info: TargetInfo) -> str | None:
    input, dim = case.inputs[0], case.options.get("dim", -1)
    if not _is_310p(info) or not isinstance(dim, int):
        return None
    # A row runs from the axis that is split to the last one.
    half_row_bytes = prod(input.shape[dim:]) // 2 * _bytes_each(input)
    if half_row_bytes % _SWIGLU_BLOCK_BYTES:
        return "on the 310P, npu_swiglu needs each half of a row to be a multiple of 64 bytes"
    return None


def _geglu_backward(case: Case, info: TargetInfo) -> str | None:
    if _is_310p(info) and case.options.get("approximate") == _GEGLU_ERF:
        return "on the 310P, npu_geglu's backward has only the tanh form"
    return None


def _rms_norm(case: Case, info: TargetInfo) -> str | None:
    input, gamma = case.inputs[0], _input(case, "gamma")
    if gamma and 0 in gamma.shape:
        return "npu_rms_norm takes no empty gamma"
    if _is_310p(info) and prod(input.shape[-1:]) * _bytes_each(input) < _NORM_ROW_BYTES:
        return "on the 310P, npu_rms_norm needs a last axis of at least 32 bytes"
    return None


def _add_rms_norm(case: Case, info: TargetInfo) -> str | None:
    return "the 910A has no npu_add_rms_norm" if family_of(info.chip) == "910A" else None


def _from_a2_on(case: Case, info: TargetInfo) -> str | None:
    family = family_of(info.chip)
    return f"the {family} has no {case.op}" if family in _CHIPS_BEFORE_A2 else None


def _fusion_attention(case: Case, info: TargetInfo) -> str | None:
    heads, width = case.options.get("head_num"), prod(case.inputs[0].shape[-1:])
    if not isinstance(heads, int):
        return None
    heads_in_width = heads if "H" in str(case.options.get("input_layout")).upper() else 1
    if case.has_empty or heads > _MOST_HEADS or width > _MOST_HEAD_WIDTH * heads_in_width:
        return "npu_fusion_attention takes no empty tensor, and up to 256 heads of width 768"
    return _from_a2_on(case, info)


def _token_routing(case: Case, info: TargetInfo) -> str | None:
    by_choice = _input(case, "indices") or _input(case, "probs")
    if case.has_empty or (by_choice and prod(by_choice.shape[1:]) > _MOST_CHOICES):
        return f"{case.op} takes no empty tensor, and up to 512 experts for a token"
    return _from_a2_on(case, info)


def _rotary_mul(case: Case, info: TargetInfo) -> str | None:
    shape, mode = case.inputs[0].shape, case.options.get("rotary_mode", "half")
    # Any of the leading axes may be the sequence, which has no limit.
    batch_by_heads = prod(sorted(shape[:-1])[:-1])
    if prod(shape[-1:]) > _MOST_ROTARY_WIDTH or batch_by_heads > _MOST_ROTARY_BATCH_BY_HEADS:
        return "npu_rotary_mul takes a width under 896, and a batch times heads under 1,000"
    if not (info.jit or family_of(info.chip) in _CHIPS_BEFORE_A2):
        return None
    if mode != "half" or shape[3:] != (_ROTARY_WIDTH_WITH_JIT,):
        return "on the aclop route, npu_rotary_mul takes only halves of four axes, 128 wide"
    return None


def _add_layer_norm(case: Case, info: TargetInfo) -> str | None:
    if not _is_310p(info):
        return _from_a2_on(case, info)
    input = case.inputs[0]
    if prod(input.shape[-1:]) * _bytes_each(input) < _NORM_ROW_BYTES:
        return "on the 310P, npu_add_layer_norm needs a last axis of at least 32 bytes"
    return None


def _add_rms_norm_quant(case: Case, info: TargetInfo) -> str | None:
    dtypes = {operand.dtype for operand in case.inputs}
    if "bfloat16" in dtypes and len(dtypes) > 1 and family_of(info.chip) != "950":
        return "before the 950, npu_add_rms_norm_quant in bf16 needs bf16 scales and zero points"
    return None


def _gelu_mul(case: Case, info: TargetInfo) -> str | None:
    *rows, width = case.inputs[0].shape
    if width > _MOST_GELU_MUL_WIDTH or prod(rows) > _MOST_GELU_MUL_ROWS:
        return "npu_gelu_mul takes at most 200,000 rows of 1,024 elements"
    return None


def _grouped_matmul(case: Case, info: TargetInfo) -> str | None:
    lists_by_tensor = _input(case, "group_list") is not None
    has_one_of_each = lists_by_tensor and not (_input(case, "x[1]") or _input(case, "weight[1]"))
    dtype = case.inputs[0].dtype
    if any(prod(operand.shape[-1:]) > _MOST_INNER for operand in case.inputs):
        return "npu_grouped_matmul takes a last axis under 65,536"
    if _is_310p(info):
        is_aligned = case.upstream.shape[-1] % _GROUPED_COLUMNS_ON_310P == 0
        if has_one_of_each and is_aligned and not case.options.get("group_type"):
            return None if dtype == "float16" else "on the 310P, npu_grouped_matmul takes only fp16"
        return "on the 310P, npu_grouped_matmul takes one x and one weight, of 16n columns"
    if dtype == "float32" and not (has_one_of_each or "group_list" in case.options):
        return "npu_grouped_matmul takes lists in fp32 only where group_list is one of integers"
    return _from_a2_on(case, info)


def _tensor_split(case: Case, info: TargetInfo) -> str | None:
    return "PyTorch takes a tensor of sections only on the CPU" if len(case.inputs) > 1 else None


_RULES: dict[tuple[str, str], Callable[[Case, TargetInfo], str | None]] = {
    ("max_unpool1d", "forward"): _unpool,
    ("max_unpool2d", "forward"): _unpool,
    ("max_unpool3d", "forward"): _unpool,
    ("tensor_split", "forward"): _tensor_split,
    ("mse_loss", "backward"): _mse_backward,
    ("binary_cross_entropy", "forward"): _bce_weight,
    ("npu_swiglu", "forward"): _swiglu,
    ("npu_swiglu", "backward"): _swiglu,
    ("npu_geglu", "backward"): _geglu_backward,
    ("npu_rms_norm", "forward"): _rms_norm,
    ("npu_add_rms_norm", "forward"): _add_rms_norm,
    ("npu_add_rms_norm_quant", "forward"): _add_rms_norm_quant,
    ("npu_fusion_attention", "forward"): _fusion_attention,
    ("npu_moe_token_permute", "forward"): _token_routing,
    ("npu_moe_token_unpermute", "forward"): _token_routing,
    ("npu_moe_token_unpermute", "backward"): _token_routing,
    ("npu_rotary_mul", "forward"): _rotary_mul,
    ("npu_rotary_mul", "backward"): _rotary_mul,
    ("npu_gelu_mul", "forward"): _gelu_mul,
    ("npu_add_layer_norm", "forward"): _add_layer_norm,
    ("npu_grouped_matmul", "forward"): _grouped_matmul,
}
