"""How a model calls torch_npu's fused ops, which has to be known where it is not installed too."""

from inspect import Parameter
from typing import Any

from gradfuzz.recording.seen import SeenTensor

Arguments = dict[str, Any]

_UNLIMITED = 2**31 - 1
# For each sparse_mode that says by itself what is hidden: the shape of its fixed mask.
_COMPRESSED_MASKS = {2: (2048, 2048), 3: (2048, 2048), 4: (2048, 2048), 6: (3072, 2048)}


def _unset(names: str) -> Arguments:
    return dict.fromkeys(names.split())


# The tensors that a function requires, and its other parameters with their defaults.
FUSED_PARAMETERS: dict[str, tuple[tuple[str, ...], Arguments]] = {
    "npu_fusion_attention": (
        ("query", "key", "value"),
        {"head_num": Parameter.empty, "input_layout": Parameter.empty}
        | _unset("pse padding_mask atten_mask")
        | {"scale": 1.0, "keep_prob": 1.0, "pre_tockens": _UNLIMITED, "next_tockens": _UNLIMITED}
        | {"inner_precise": 0}
        | _unset("prefix actual_seq_qlen actual_seq_kvlen")
        | {"sparse_mode": 0, "gen_mask_parallel": True, "sync": False}
        | _unset("softmax_layout sink dropout_mask")
        | {"seed": 0, "offset": 0},
    ),
    "npu_rotary_mul": (("input", "r1", "r2"), {"rotary_mode": "half", "rotate": None}),
    "npu_moe_token_permute": (
        ("tokens", "indices"),
        {"num_out_tokens": None, "padded_mode": False},
    ),
    "npu_moe_token_unpermute": (
        ("permuted_tokens", "sorted_indices"),
        {"probs": None, "padded_mode": False, "restore_shape": None},
    ),
    "npu_grouped_matmul": (
        ("x", "weight"),
        _unset("bias scale offset antiquant_scale antiquant_offset per_token_scale group_list")
        | _unset("activation_input activation_quant_scale activation_quant_offset")
        | {"split_item": 0, "group_type": None, "group_list_type": 0, "act_type": 0}
        | _unset("tuning_config output_dtype x_dtype weight_dtype scale_dtype")
        | _unset("per_token_scale_dtype"),
    ),
    "npu_add_layer_norm": (
        ("x1", "x2", "gamma", "beta"),
        {"epsilon": 1e-5, "additional_output": False},
    ),
}


def with_compressed_mask(attention: Arguments) -> Arguments:
    """A case names the fixed mask, whose values a recording does not hold."""
    mask, mode = attention.get("atten_mask"), attention.get("sparse_mode", 0)
    if not (isinstance(mask, SeenTensor) and mask.shape[-2:] == _COMPRESSED_MASKS.get(mode)):
        return attention
    others = {name: value for name, value in attention.items() if name != "atten_mask"}
    return others | {"compressed_mask": True}
