"""Whether a layer of transformers is one that the mixer computes, judged by the words in its code.

A release that adds a projection, a factor or an option has a word that is not here.
"""

import inspect
import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

_NORM = "dtype to torch float32 pow mean rsqrt variance_epsilon weight ACT2FN activation"
_NORM_CONSTANTS = "None 2 -1 True keepdim"
# Those of transformers 5.17 and 5.27.
_IN_EVERY_LAYER = """
    apply_mask_to_padding_states conv1d activation sigmoid
    use_qk_l2norm_in_kernel update_recurrent_state layer_idx
"""
_IN_GATED_DELTANET = "A_log exp softplus dt_bias key_dim head_k_dim head_v_dim"
_IN_KDA = "forget_gate head_dim qkv_dim chunk_kimi_delta_attention recurrent_kimi_delta_attention"
_IN_SOME_LAYER = """
    in_proj_qkv in_proj_z in_proj_a in_proj_b norm out_proj
    in_proj_qkvz in_proj_ba fix_query_key_value_ordering
    q_proj k_proj v_proj a_proj b_proj g_proj g_a_proj g_b_proj o_norm o_proj allow_neg_eigval 2.0
    value_dim num_k_heads num_v_heads conv_kernel_size weight bias
    causal_conv1d_forward causal_conv1d_fn causal_conv1d_update
    torch_chunk_gated_delta_rule torch_recurrent_gated_delta_rule
    g beta initial_state output_final_state cu_seqlens cu_seq_lens_q
    layers state_idx has_previous_state record_past conv_states recurrent_states update_conv_state
    get_recurrent_state get_recurrent_states_to_keep
    torch F float float32 to shape dim view reshape squeeze transpose split tensor_split cat
    repeat_interleave append pop len min range -1 0 1 2 3 None True Ellipsis
"""


def _words(code: CodeType) -> Iterator[str]:
    """Its names in the order of their first use, and then its constants."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        else:
            yield from map(str, constant if isinstance(constant, tuple) else [constant])


def _forward_words(kind: Any) -> list[str]:
    forward = inspect.unwrap(kind.forward)
    return [word for word in _words(forward.__code__) if word != forward.__doc__]


def known_norm(module: ModuleType, layer: type) -> type | None:
    """The class of the layer's gated norm, if both are known. Remote code never is."""
    name = re.sub("GatedDeltaNet|DeltaAttention|LinearAttention", "RMSNormGated", layer.__name__)
    norm = getattr(module, name, layer)
    if norm is layer or not module.__name__.startswith("transformers.models."):
        return None
    words = set(_forward_words(layer))
    of_its_kind = _IN_KDA if "forget_gate" in words else _IN_GATED_DELTANET
    needed = {*_IN_EVERY_LAYER.split(), *of_its_kind.split()}
    if not needed <= words <= needed.union(_IN_SOME_LAYER.split()):
        return None
    of_norm, names = _forward_words(norm), _NORM.split()
    constants = set(of_norm[len(names) :])
    return (
        norm if of_norm[: len(names)] == names and constants <= {*_NORM_CONSTANTS.split()} else None
    )
