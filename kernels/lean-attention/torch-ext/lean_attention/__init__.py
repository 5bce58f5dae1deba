"""Decode attention over a paged KV cache, split-K and Lean, with SGLang's interface."""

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
from .merge.api import merge_attention_states

__all__ = [
    "_LEAN_BLOCK_M",
    "_lean_decode_launch_params",
    "decode_attention",
    "decode_attention_fwd",
    "decode_attention_fwd_grouped",
    "decode_attention_fwd_normal",
    "explain",
    "lean_capture_policy",
    "lean_decode_seqlen_gate",
    "merge_attention_states",
    "reference",
    "relative_bias_score_mod",
    "warm_up",
]
