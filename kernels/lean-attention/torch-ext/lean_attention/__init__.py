"""Decode attention, split-K and Lean, with the interfaces of SGLang, vLLM and Transformers."""

from . import reference
from ._runtime import explain, warm_up
from .decode.api import (
    decode_attention,
    decode_attention_fwd,
    decode_attention_fwd_grouped,
    decode_attention_fwd_normal,
)
from .decode.gates import _LEAN_BLOCK_M, _lean_decode_launch_params, lean_capture_policy, lean_decode_seqlen_gate
from .decode.portable.score_mods import relative_bias_score_mod
from .dense.api import decode_attention_dense, dense_decode_declines
from .interface.api import flash_attn_forward, supports_flash_attn
from .interface.misuse import missing_attribute as __getattr__  # noqa: F401
from .merge.api import merge_attention_states
from .paged.api import decode_attention_fwd_paged, flash_attn_with_kvcache

__all__ = [
    "_LEAN_BLOCK_M",
    "_lean_decode_launch_params",
    "decode_attention",
    "decode_attention_dense",
    "decode_attention_fwd",
    "decode_attention_fwd_grouped",
    "decode_attention_fwd_normal",
    "decode_attention_fwd_paged",
    "dense_decode_declines",
    "explain",
    "flash_attn_forward",
    "flash_attn_with_kvcache",
    "lean_capture_policy",
    "lean_decode_seqlen_gate",
    "merge_attention_states",
    "reference",
    "relative_bias_score_mod",
    "supports_flash_attn",
    "warm_up",
]
